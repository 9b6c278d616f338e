"""--resume auto, which a job script adds to every command, never credits one experiment with another's score."""

import shutil

import pytest
from running import NANO, checkpoint, digest, refused, resumed_steps, run


@pytest.fixture
def first(tiny, pretrained, finetuned, tmp_path):
    """The command of a finished run, as a job script repeats it."""
    shutil.copytree(finetuned, tmp_path / "run")
    flags = f"{tiny} --pretrained {pretrained}/encoder --base_lr 0.02 --max_epoch 3"
    return f"{flags} --output_dir {tmp_path}/run --resume auto"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("--pretrained random", "this command has random"),
        ("--pretrained random --max_epoch 4", "this command has random"),
        ("--pretrained random --eval", "this command has random"),
        ("--seed 1 --max_epoch 4", "--seed 42, and this command has 1"),
        ("--base_lr 0.1", "--base_lr 0.02, and this command has 0.1"),
        ("--weight_decay 0", "has already finished"),
        ("--ema 0.5 --dry_run", "has already finished"),
    ],
)
def test_a_second_experiment_is_refused_and_changes_no_file(change, words, first, tmp_path):
    before = digest(tmp_path)
    message = refused("finetune", f"{first} {change}")
    assert words in message and "another --output_dir" in message
    assert digest(tmp_path) == before


def test_the_same_experiment_ends_at_once_or_goes_further(first, pretrained, tmp_path):
    (tmp_path / "link").symlink_to(pretrained)
    same = f"--pretrained {tmp_path}/link/encoder/ --seed 42 --batch_size 8 -accu 2 --keep_checkpoints 1"
    assert "has finished" in run("finetune", f"{first} {same}")
    assert resumed_steps(run("finetune", f"{first} --max_epoch 4 --base_lr 0.1")) == [12]


def test_a_project_that_has_moved_resumes_by_its_own_command(tiny, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pretrained / "encoder", tmp_path / "here" / "encoder").parent)
    flags = f"{tiny} --pretrained ./encoder --max_epoch 1 --output_dir run --resume auto"
    run("finetune", flags, stop=2)
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "there"))
    assert resumed_steps(run("finetune", flags)) == [2]


def test_the_folds_score_is_not_passed_to_other_settings_or_images(tiny, clothes, tmp_path):
    images = shutil.copytree(clothes / "val", tmp_path / "images")
    flags = f"{tiny} {NANO} --root {images} --batch_size 4 --folds 2 --max_epoch 1 --output_dir {tmp_path}/run"
    run("finetune", flags)
    assert checkpoint(tmp_path / "run")["cross_validation"]
    longer = f"{flags} --resume auto --max_epoch 2"
    assert "cross-validated with --base_lr" in refused("finetune", f"{longer} --base_lr 0.1")
    next(images.glob("bag/*")).unlink()
    assert "measured on the earlier images" in refused("finetune", f"{longer} --accept_changed_data")


def test_a_held_out_tenth_is_not_drawn_anew(tiny, clothes, tmp_path):
    images = shutil.copytree(clothes / "train", tmp_path / "images")
    flags = f"{tiny} {NANO} --root {images} --folds 0 --output_dir {tmp_path}/run --resume auto"
    run("finetune", flags, stop=2)
    next(images.glob("bag/*")).unlink()
    assert "drawn again" in refused("finetune", f"{flags} --accept_changed_data")


def test_an_ablation_that_only_leaves_a_flag_out_does_not_get_the_first_score(tiny, tmp_path):
    flags = f"{tiny} {NANO} --max_epoch 1 --resume auto --output_dir {tmp_path}"
    for _ in range(2):
        run("finetune", f"{flags} --balance_classes")
        assert "--balance_classes on, which this command lacks" in refused("finetune", flags)
        run("finetune", f"--resume auto --output_dir {tmp_path} --num_workers 0")
