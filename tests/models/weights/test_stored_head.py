"""Further training from weights that have a head. At a learning rate of 0, a kept head must predict as it did."""

import json
import shutil

import numpy as np
import pytest
import torch
from label_files import save, write_lines
from running import NANO, checkpoint, run

import selfsight

SMALL = "--img_size 16 --batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"
NAMES = ["background", "car", "sky"]


def write_scenes(root, seeds, names=NAMES, metres=1):
    for seed in seeds:
        random = np.random.default_rng(seed)
        save(root / f"images/{seed}.png", random.integers(0, 256, (16, 16, 3), np.uint8))
        mask = random.permutation(16).reshape(4, 4).repeat(4, 0).repeat(4, 1) % 3
        save(root / f"masks/{seed}.png", mask.astype(np.uint8))
        save(root / f"depth/{seed}.png", (1000 * metres * (1 + mask)).astype(np.uint16))
    write_lines(root / "classes.txt", names)
    return root


def train(task, root, output, flags):
    return run("finetune", f"--task {task} --root {root} {SMALL} {flags} --output_dir {output}")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    train("segment", write_scenes(folder / "data", range(5)), folder / "run", f"{NANO} --folds 0")
    return folder / "run/checkpoint_best.pth"


def test_masks_keep_their_head_in_another_order_and_folds_score_only_new_images(segmenter, tmp_path):
    order = ["background", "sky", "car"]
    root = write_scenes(tmp_path / "data", range(8), order)
    printed = train("segment", root, tmp_path / "run", f"--pretrained {segmenter} --base_lr 0 --folds 2")
    assert "The stored head is kept" in printed and "dropped" not in printed
    before, after = (
        np.array(names)[selfsight.load(file).predict(root / "images/7.png")[0]]
        for names, file in ((NAMES, segmenter), (order, tmp_path / "run/checkpoint_best.pth"))
    )
    assert len(np.unique(before)) > 1 and (before == after).all()

    scores = json.loads((tmp_path / "run/scores.json").read_text())["cross_validation"]
    seen = (segmenter.parent / "split.csv").read_text().count(",train")
    assert seen and (scores["images"], scores["left_out"]) == (8 - seen, seen)


def test_depth_keeps_its_head_for_scenes_at_another_distance(tmp_path):
    near, far = write_scenes(tmp_path / "near", range(5)), write_scenes(tmp_path / "far", range(5, 10), metres=5)
    first, second = (tmp_path / name / "checkpoint_best.pth" for name in ("first", "second"))
    train("depth", near, first.parent, f"{NANO} --folds 0")
    train("depth", far, second.parent, f"--pretrained {first} --base_lr 0 --folds 0")
    before, after = (selfsight.load(file).predict(far / "images/7.png")[0] for file in (first, second))
    np.testing.assert_allclose(after, before, rtol=1e-5)


def test_a_classifier_goes_on_from_its_weights_before_calibration(tiny, tmp_path):
    run("finetune", f"{tiny} {NANO} --max_epoch 1 --ema 0 --output_dir {tmp_path}/first")
    flags = f"{tiny} --pretrained {tmp_path}/first/checkpoint_last.pth --max_epoch 1"
    run("finetune", f"{flags} --base_lr 0 --output_dir {tmp_path}/second")
    first, second = checkpoint(tmp_path / "first"), checkpoint(tmp_path / "second")
    assert abs(first["calibration"]["temperature"] - 1) > 0.1
    torch.testing.assert_close(second["model"]["encoder.head.weight"], first["model"]["encoder.head.weight"])
    printed = run("finetune", f"{flags} --closed_form --dry_run --output_dir {tmp_path}/third")
    assert "not kept: the closed-form head is fitted afresh" in printed


@pytest.mark.parametrize(
    ("task", "names", "reason"),
    [("depth", NAMES, "it is for --task segment"), ("segment", [*NAMES[:2], "tree"], "it has no output 'tree'")],
)
def test_the_log_says_why_a_head_is_not_kept(task, names, reason, segmenter, tmp_path):
    root = write_scenes(tmp_path / "data", range(4, 9), names)
    assert f"not kept: {reason}" in train(task, root, tmp_path / "run", f"--pretrained {segmenter} --folds 0 --dry_run")


def test_folds_leave_out_what_weights_without_a_record_of_their_images_were_trained_on(segmenter, tmp_path):
    folder = shutil.copytree(segmenter.parent, tmp_path / "released")
    content = checkpoint(folder, "best")
    del content["data"]["digests"]
    torch.save(content, folder / segmenter.name)
    train(
        "segment", segmenter.parents[1] / "data", tmp_path / "run", f"--pretrained {folder / segmenter.name} --folds 2"
    )
    scores = json.loads((tmp_path / "run/scores.json").read_text())["cross_validation"]
    assert scores["left_out"] == (folder / "split.csv").read_text().count(",train") > 0
