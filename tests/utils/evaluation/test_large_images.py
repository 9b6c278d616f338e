"""Images far larger than the model's window."""

import json
import math

import numpy as np
import pytest
import torch
from peaks import LargestTensor
from PIL import Image
from running import NANO, run

import selfsight
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks.depth import Depth
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.segment import Segment
from selfsight.models.tasks.supervised import HeadedModel
from selfsight.utils.evaluation.pictures import LINE
from selfsight.utils.evaluation.report import PREVIEW_WIDTH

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
        model = selfsight.load(tmp_path / "checkpoint_best.pth")
        predicted = model.predict(scenes / "val/images/9.png")[0]
    assert largest.bytes < ALL_LOGITS / 4
    truth = np.asarray(Image.open(scenes / "val/masks/9.png"))
    found = json.loads((tmp_path / "scores.json").read_text())["validation"]
    assert found["pixel_acc"]["value"] == pytest.approx(100 * (predicted == truth).mean())

    previews = np.asarray(Image.open(tmp_path / "report/pictures.png"))[LINE : LINE + PREVIEW_WIDTH * HEIGHT // WIDTH]
    *_, of_truth, of_prediction = np.hsplit(previews, 3)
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


@pytest.mark.parametrize(("split", "flags"), [("val", ""), ("test", "--folds 0"), ("train", "--folds 2")])
def test_a_dry_run_evaluates_the_largest_image_whole(split, flags, tmp_path, monkeypatch):
    for name in range(6):
        write_scene(tmp_path, "train", name, (64, 40))
    for name in range(10, 20):
        write_scene(tmp_path, split, name, (90, 70) if name == 12 else (64, 40))
    sizes, losses = [], Segment.losses
    monkeypatch.setattr(Segment, "losses", lambda *own: sizes.append(own[2].shape[1:]) or losses(*own))
    run("finetune", f"--task segment --root {tmp_path} {COMMON} {flags} --dry_run --output_dir {tmp_path}/run")
    assert (70, 90) in sizes


def test_depth_far_from_its_mean_is_not_rounded_in_half_precision():
    spec = EncoderSpec("vit_nano", (32, 32), 1, 8, "token")
    task, encoder = Depth(["depth"], {"mean_log": 0.0, "range": [0.001, 1000]}), build_encoder(spec).eval()
    batch = {"images": torch.rand(1, 1, 40, 70), "shape": torch.tensor([[80, 140]])}
    for name in ("pyramid", "linear_map"):
        head = build_head(name, encoder, spec, 1)
        last, model = (
            head.get_submodule(head.last_layer),
            HeadedModel(encoder, Normalise([0], [1]), task, head=head, spec=spec).eval(),
        )
        with torch.no_grad():
            last.bias.fill_(math.log(500))  # where a logarithm in bf16 counts in steps of 16 m, and in fp16 of 2 m
            last.weight.mul_(0.01)
            expected = task.predict_image(model.logits, batch, (32, 32))
            for precision in (torch.bfloat16, torch.float16):
                with torch.autocast("cpu", precision):
                    torch.testing.assert_close(
                        task.predict_image(model.logits, batch, (32, 32)), expected, atol=0.1, rtol=0
                    )
