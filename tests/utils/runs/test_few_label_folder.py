"""A finished few-label run keeps what is needed to resume it and to use it."""

import shutil

import pytest
import torch
from running import checkpoint, run

FEW = "--config few_labels --no_closed_form --eval_epoch 1"


def large_files(folder):
    names = ("*.pth", "*.safetensors", "features_*", "*.partial", "*.npz")
    return {str(path.relative_to(folder)) for name in names for path in folder.rglob(name)}


@pytest.mark.parametrize(
    ("script", "flags", "kept"),
    [
        ("finetune", f"{FEW} --folds 2", {"checkpoint_best.pth"}),
        (
            "pretrain",
            "--config adapt",
            {"encoder/model.safetensors", "encoder_best/model.safetensors"},
        ),
    ],
    ids=["few_labels", "adapt"],
)
def test_no_numbered_checkpoint_cache_or_fold_is_left(script, flags, kept, tiny, clothes, pretrained, tmp_path):
    flags += f" --pretrained {pretrained}/encoder --train_blocks 1 --fixed_views 1"
    assert "Caching" in run(script, f"{tiny} {flags} --root {clothes}/val --batch_size 8 --output_dir {tmp_path}")
    assert large_files(tmp_path) == {"checkpoint_last.pth", *kept}


def test_a_run_that_began_with_numbered_checkpoints_keeps_them(tiny, pretrained, tmp_path):
    flags = f"{tiny} {FEW} --pretrained {pretrained}/encoder --output_dir {tmp_path} --resume auto"
    run("finetune", flags, stop=6)
    earlier = checkpoint(tmp_path) | {"recipe_edition": 3}
    del earlier["settings"]["keep_checkpoints"]
    torch.save(earlier, tmp_path / "checkpoint_last.pth")
    shutil.copy(tmp_path / "checkpoint_best.pth", tmp_path / "checkpoint_0001.pth")
    run("finetune", flags)
    assert {"checkpoint_0001.pth", "checkpoint_0002.pth"} < large_files(tmp_path)


def test_checkpoints_that_would_not_be_kept_are_not_written_or_counted(tiny, pretrained):
    assert "with 2 checkpoints of" in run("finetune", f"{tiny} {FEW} --pretrained {pretrained}/encoder --dry_run")
