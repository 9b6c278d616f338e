"""FastMIM's targets and pictures, and the way from its small images to fine-tuning."""

import itertools
import math

import numpy as np
import pytest
import torch
from building import build_method
from running import checkpoint, run

from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.methods.hog import hog
from selfsight.utils.evaluation.pictures import draw_reconstructions


@pytest.mark.parametrize(("channels", "cell"), [(1, 7), (5, 4)])
def test_hog_is_its_definition_pixel_by_pixel(channels, cell):
    image = torch.randn(channels, 2 * cell, 3 * cell, generator=torch.Generator().manual_seed(0)).double()
    padded, expected = np.pad(image.numpy(), ((0, 0), (1, 1), (1, 1)), "reflect"), np.zeros((channels, 9, 2, 3))
    for channel, y, x in itertools.product(*map(range, image.shape)):
        window = padded[channel, y : y + 3, x : x + 3]
        gx, gy = (window[:, 0] - window[:, 2]) @ [1, 2, 1], (window[0] - window[2]) @ [1, 2, 1]
        expected[channel, math.floor(math.atan2(gx, gy) / math.pi * 9) % 9, y // cell, x // cell] += math.hypot(gx, gy)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(hog(image[None], cell)[0], expected.reshape(-1, 2, 3), atol=1e-9)


def test_a_flat_image_has_empty_histograms():
    assert not hog(torch.ones(1, 3, 16, 16), 8).any()


@pytest.mark.parametrize("slope", [1, -1])
def test_the_pictures_strokes_run_along_the_edges(slope):
    method = build_method("fastmim", EncoderSpec("vit_nano", (96, 96), 1, 16), {"decoder_dim": 32})
    stripes = (0.5 + 0.4 * ((torch.arange(96)[:, None] - slope * torch.arange(96)) / 3).sin())[None, None]
    picture = draw_reconstructions(method, stripes, torch.arange(36)[None])[22:202, :, 0].astype(int)
    true = picture[:, 2 * 184 + 2 : 3 * 184 - 2]  # 12 × 12 cells of 15 pixels
    assert not true[:30].any()  # the first row of patches is visible
    cell = true[90:105, 90:105]
    along, across = np.trace(cell[:, ::slope]), np.trace(cell[:, ::-slope])
    assert along > 4 * across


def test_the_recipes_go_from_128_pixels_to_224_without_a_flag(clothes, tmp_path):
    small = f"--root {clothes} -m vit_nano --batch_size 64 -accu 1 --max_epoch 1 --wp_epoch 0 --num_workers 0"
    run("pretrain", f"{small} --method fastmim --knn_images 0 --output_dir {tmp_path}/pre")
    assert checkpoint(tmp_path / "pre")["settings"]["img_size"] == [128, 128]
    tuning = f"--config finetune_fastmim_vit_b_100ep --pretrained {tmp_path}/pre/encoder --output_dir {tmp_path}/tuned"
    assert "pos_embed (8×8 to 14×14)" in run("finetune", f"{small} {tuning}")
