"""Images far larger than the model's window."""

import json

import numpy as np
import pytest
from peaks import LargestTensor
from PIL import Image
from running import NANO, run

import selfsight

CLASSES, HEIGHT, WIDTH = 40, 530, 700
ALL_LOGITS = 4 * CLASSES * HEIGHT * WIDTH  # bytes
COMMON = f"{NANO} --img_dim 1 --img_size 32 --batch_size 4 --max_epoch 1 --num_workers 0"


def write_scene(root, split, name, size):
    mask = Image.fromarray(np.random.default_rng(name).permutation(CLASSES).reshape(5, 8).astype(np.uint8))
    mask = np.asarray(mask.resize(size, Image.Resampling.NEAREST))
    for folder, array in (("images", 6 * mask), ("masks", mask), ("depth", 500 + 100 * mask.astype(np.uint16))):
        (root / split / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(root / split / folder / f"{name}.png")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    for name in range(4):
        write_scene(root, "train", name, (64, 40))
    write_scene(root, "val", 9, (WIDTH, HEIGHT))
    return root


def test_no_tensor_has_every_class_at_every_pixel_and_the_tiles_add_up(scenes, tmp_path):
    with LargestTensor() as largest:
        run("finetune", f"--task segment --root {scenes} {COMMON} --output_dir {tmp_path}")
    assert largest.bytes < ALL_LOGITS / 4
    model = selfsight.load(tmp_path / "checkpoint_best.pth")
    predicted, truth = model.predict(scenes / "val/images/9.png")[0], np.asarray(Image.open(scenes / "val/masks/9.png"))
    found = json.loads((tmp_path / "scores.json").read_text())["validation"]
    assert found["pixel_acc"]["value"] == pytest.approx(100 * (predicted == truth).mean())

    *_, of_truth, of_prediction = np.hsplit(np.asarray(Image.open(tmp_path / "report/pictures.png")), 3)
    rows, columns = (
        2 * (np.arange(shown) * (whole // 2) // shown)
        for shown, whole in zip(of_truth.shape, truth.shape, strict=False)
    )
    for picture, values in ((of_truth, truth), (of_prediction, predicted)):
        expected = model.objective.task.colours(values[rows[:, None], columns], truth)
        assert (picture == expected).all(2).mean() > 0.995


def test_the_errors_of_depth_add_up_over_tiles(scenes, tmp_path):
    run("finetune", f"--task depth --root {scenes} {COMMON} --output_dir {tmp_path}")
    predicted = selfsight.load(tmp_path / "checkpoint_best.pth").predict(scenes / "val/images/9.png")[0]
    truth = np.asarray(Image.open(scenes / "val/depth/9.png")) / 1000
    found = json.loads((tmp_path / "scores.json").read_text())["validation"]
    assert found["rmse"]["value"] == pytest.approx(np.sqrt(np.square(predicted - truth).mean()), rel=1e-5)
    assert found["abs_rel"]["value"] == pytest.approx((abs(predicted - truth) / truth).mean(), rel=1e-5)
