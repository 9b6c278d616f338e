"""A label may be about an image's edge, or about left and right. No default may hide either."""

import json

import numpy as np
import pytest
from PIL import Image
from resolving import resolve
from running import NANO, checkpoint, run

from selfsight.data.views.transforms import RandomView

QUICK = f"{NANO} --img_size 16 --num_workers 0"


def write_spots(root, target_of, shape=(16, 48), lefts=(0, 43), count=48):
    """Noise with a bright spot. `target_of` is given its left edge."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        pixels, left = rng.integers(0, 60, (*shape, 3), np.uint8), int(lefts[number % len(lefts)])
        pixels[2:-2, left : left + 5] = 255
        Image.fromarray(pixels).save(root / f"{number}.png")
        rows.append(f"{number}.png,{target_of(left)},{'val' if number >= 0.75 * count else 'train'}\n")
    (root / "labels.csv").write_text("path,label,split\n" + "".join(rows))
    return f"--root {root}/labels.csv --output_dir {root}/run"


def score(root, metric):
    return json.loads((root / "run" / "scores.json").read_text())["validation"][metric]["value"]


@pytest.mark.parametrize(
    ("script", "flags"),
    [("lincls", "--max_epoch 20"), ("finetune", "--config few_labels --no_closed_form --max_epoch 12 --crop_min 1")],
)
def test_the_side_of_a_defect_at_the_edge_is_learnt(script, flags, tmp_path):
    data = write_spots(tmp_path, lambda left: "right" if left else "left")
    run(script, f"{data} {QUICK} --pretrained random {flags}")
    assert score(tmp_path, "acc1") == 100


def test_a_position_is_learnt(tmp_path):
    data = write_spots(tmp_path, float, shape=(16, 16), lefts=range(12))
    run("finetune", f"{data} {QUICK} --task regress --max_epoch 40 --batch_size 12 --base_lr 0.03 --eval_epoch 40")
    assert score(tmp_path, "r2") > 0.9


def test_masks_are_not_mirrored(tmp_path):
    write_spots(tmp_path, float, count=8)
    (tmp_path / "labels.csv").write_text("path,mask\n" + "".join(f"{n}.png,mask.png\n" for n in range(8)))
    Image.fromarray(np.tile(np.uint8(np.arange(48) >= 24), (16, 1))).save(tmp_path / "mask.png")
    flags = f"--root {tmp_path}/labels.csv --task segment --batch_size 4 --max_epoch 1 --folds 0"
    run("finetune", f"{flags} {QUICK} --output_dir {tmp_path}/run")
    assert checkpoint(tmp_path / "run")["settings"]["hflip"] == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--pretrained STORED/export", (1.0, "squash", 0.6, 0.0)),
        ("--crop_pct 0.9 --hflip 0.5", (0.9, "center", 0.6, 0.5)),
        ("--config finetune_vit_b_100ep", (0.875, "center", 0.08, 0.5)),
    ],
)
def test_only_published_protocols_and_the_user_crop(flags, expected):
    found = resolve(f"finetune --root PACK {flags}", images=1000)
    assert tuple(found[flag] for flag in ("crop_pct", "crop_mode", "crop_min", "hflip")) == expected


def test_a_squashed_crop_has_the_shape_of_its_image():
    columns = np.tile(np.arange(200, dtype=np.uint8)[:, None], (20, 1, 1))
    view, rng = RandomView(size=(16, 16), crop_mode="squash", crop_min=0.6), np.random.default_rng(0)
    assert min(np.ptp(view(columns, rng)["images"]) for _ in range(50)) > 120
