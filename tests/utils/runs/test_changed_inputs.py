"""Whatever is reused is checked against what it was made from."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from running import NANO, checkpoint, flip_a_bit, metrics, refused, resumed_steps, run

from selfsight.data.readers.layouts import open_splits
from selfsight.utils.training.trainer import Trainer


@pytest.fixture
def data(clothes, tmp_path):
    return shutil.copytree(clothes, tmp_path / "data")


def invert(paths):
    for path in paths:
        Image.fromarray(255 - np.asarray(Image.open(path))).save(path)


@pytest.mark.parametrize("change", ["overwrite", "pool", "pictures", "cut"])
def test_cached_features_are_made_again(change, tiny, data, pretrained, tmp_path):
    flags = f"{tiny} --root {data} --pretrained {pretrained}/encoder --cache_features --output_dir {tmp_path}/run"
    run("lincls", flags, stop=2)
    (cached,) = (tmp_path / "run").glob("features_*")
    if change == "pictures":
        invert(data.glob("train/bag/*"))
    if change == "cut":
        os.truncate(cached, 200)
    again = {"overwrite": "--overwrite", "pool": "--eval --knn --pool avg"}.get(change, "--resume auto")
    if change == "pictures":
        assert "have been replaced" in refused("lincls", f"{flags} {again}")
        again += " --accept_changed_data"
    printed = run("lincls", f"{flags} {again}")
    assert "Encoding 65 images" in printed and cached.exists() == (change == "pool")


def test_a_score_on_other_validation_images_does_not_compete(tiny, data, tmp_path):
    flags = f"{tiny} {NANO} --root {data} --max_epoch 4 --output_dir {tmp_path}/run --resume auto"
    run("finetune", flags, stop=6)
    saved = checkpoint(tmp_path / "run")
    for path in [path for path in data.glob("val/*/*") if path.parent.name != "bag"]:
        path.unlink()
    assert "on 5 validation images, and the best so far on 25 of another set" in run("finetune", flags, stop=10)
    assert checkpoint(tmp_path / "run", "best")["best"] == checkpoint(tmp_path / "run")["best"] == saved["best"]
    assert "restarts here" in run("finetune", f"{flags} --accept_changed_data")
    assert checkpoint(tmp_path / "run", "best")["best"]["val_images"] == 5
    assert checkpoint(tmp_path / "run" / "set_aside" / "1", "best")["best"] == saved["best"]


def during_step(monkeypatch, number, action):
    step = Trainer.step

    def step_and_act(self, micro_batches, now, flags=()):
        if now == number:
            action()
        return step(self, micro_batches, now, flags)

    monkeypatch.setattr(Trainer, "step", step_and_act)


def test_validation_files_that_vanish_in_mid_run_make_no_best(tiny, data, tmp_path, monkeypatch):
    during_step(monkeypatch, 5, lambda: [path.unlink() for path in sorted(data.glob("val/*/*"))[5:]])
    assert "not compared" in run("finetune", f"{tiny} {NANO} --root {data} --output_dir {tmp_path}/run")
    assert checkpoint(tmp_path / "run", "best")["epoch"] == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_whose_pack_is_rewritten_saves_and_stops(workers, tiny, clothes, tmp_path, monkeypatch):
    run("pack", f"--root {clothes}/train --output {tmp_path}/pack --num_workers 0")
    run("pack", f"--root {clothes}/val --output {tmp_path}/other --num_workers 0")
    during_step(
        monkeypatch, 1, lambda: os.replace(*(tmp_path / name / "shard-000000.tar" for name in ("other", "pack")))
    )
    flags = f"{tiny} {NANO} --root {tmp_path}/pack --max_epoch 5 --num_workers {workers} --output_dir {tmp_path}/run"
    message = refused("pretrain", flags)
    assert (
        "has been rewritten" in message
        and "The run is saved" in message
        and 2 <= checkpoint(tmp_path / "run")["step"] < 9
    )


def test_a_removed_training_file_is_named_and_the_run_can_go_on(tiny, data, tmp_path):
    flags = f"{tiny} {NANO} --root {data} --output_dir {tmp_path}/run --resume auto"
    run("pretrain", flags, stop=6)
    gone = sorted(data.glob("train/dress/*"))[:2]
    for path in gone:
        path.unlink()
    message = refused("pretrain", flags)
    assert (
        f"Gone: {gone[0].relative_to(data)}, {gone[1].relative_to(data)}." in message
        and "--accept_changed_data" in message
    )
    assert resumed_steps(run("pretrain", f"{flags} --accept_changed_data")) == [5]  # 63 images make 3 steps
    saved = checkpoint(tmp_path / "run")
    assert (saved["epoch"], saved["optimizer"]["encoder.cls_token"]["step"]) == (2, 7)
    assert [line["epoch"] for line in metrics(tmp_path / "run")] == [0, 1, 2]


@pytest.mark.parametrize("file", ["checkpoint_last.pth", "encoder/model.safetensors"])
def test_a_flipped_bit_in_pretrained_is_refused(file, pretrained, tiny, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    flip_a_bit(folder / file)
    assert "is damaged" in refused("export", f"--pretrained {folder / file} --output {tmp_path}/export")
    assert "is damaged" in refused("finetune", f"{tiny} --pretrained {folder / file} --output_dir {tmp_path}/tuned")


def test_a_damaged_listing_is_made_again_and_no_listing_is_replaced(data):
    first = open_splits(str(data)).train
    file, labels = first.source.file, first.labels.copy()
    content = bytearray(file.read_bytes())
    content[-40] ^= 1  # a folder's number
    file.unlink()
    file.write_bytes(content)
    second = open_splits(str(data)).train
    assert second.source.file != file and np.array_equal(second.labels, labels)
    before = second.source.file.read_bytes(), second.source.file.stat().st_ino
    os.utime(data / "train")  # as another node's copy differs
    assert open_splits(str(data)).train.source.file != second.source.file
    assert (second.source.file.read_bytes(), second.source.file.stat().st_ino) == before


def test_an_edited_manifest_is_read(clothes, tmp_path):
    run("pack", f"--root {clothes} --output {tmp_path} --num_workers 0")
    assert open_splits(str(tmp_path)).train.classes[0] == "bag"
    manifest = Path(tmp_path, "selfsight_pack.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text())).replace("bag", "sack"))
    assert open_splits(str(tmp_path)).train.classes[0] == "sack"


def test_a_run_that_ends_in_steps_that_are_not_finite_fails(tiny, tmp_path):
    assert "ended in 2 steps" in refused("pretrain", f"{tiny} {NANO} --output_dir {tmp_path}", nan=[6, 7])
    assert checkpoint(tmp_path)["epoch"] == 2


def test_outputs_that_are_not_finite_are_an_error(finetuned, tiny, clothes, tmp_path):
    saved = checkpoint(finetuned)
    saved["model"]["encoder.patch_embed.proj.weight"].fill_(3e38)
    torch.save(saved, tmp_path / "large.pth")
    for output in ("top.csv", "features.npz"):
        flags = f"--pretrained {tmp_path}/large.pth --root {clothes}/val --output {tmp_path}/{output} --num_workers 0"
        assert "not finite" in refused("predict", flags) and not (tmp_path / output).exists()
    assert "not finite" in refused(
        "finetune", f"{tiny} --eval --pretrained {tmp_path}/large.pth --output_dir {tmp_path}/run"
    )


def test_validation_files_replaced_under_their_names_are_another_set(tiny, data, tmp_path):
    flags = f"{tiny} {NANO} --root {data} --output_dir {tmp_path}/run --resume auto"
    run("finetune", flags, stop=6)
    for path in data.glob("val/*/*"):
        Image.new("L", (50, 50)).save(path)
    assert "of another set" in run("finetune", flags)
