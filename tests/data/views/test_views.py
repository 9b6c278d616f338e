"""Crops and augmentation, against Pillow, torchvision and timm."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from timm.data import auto_augment as timm_augment
from torchvision import transforms
from torchvision.transforms import functional

from selfsight.data.loading.sampler import sample_rng
from selfsight.data.views import colour
from selfsight.data.views.auto_augment import (
    RAND_OPERATIONS,
    TRIVIAL_OPERATIONS,
    RandAugment,
    TrivialAugment,
    apply_step,
    parse_policy,
)
from selfsight.data.views.geometry import random_crop, resize
from selfsight.data.views.transforms import AugmentedView, CentreView, RandomView, TwoViews


@pytest.fixture(scope="module")
def photo(sample):
    """A colour picture with real edges: three mosaics of the sample, enlarged."""
    mosaic = (
        sample.train.source.pixels[:36, ..., 0].reshape(3, 3, 4, 28, 28).transpose(1, 3, 2, 4, 0).reshape(84, 112, 3)
    )
    return np.asarray(Image.fromarray(mosaic // 5 * 4 + 20).resize((336, 252), Image.BICUBIC))


def distance(found, expected):
    return np.abs(found.astype(float) - np.asarray(expected)).mean()


@pytest.mark.parametrize("size", [(64, 64), (100, 37), (300, 400)])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_resizing_is_pillows(photo, size, interpolation):
    crop = photo[7:201, 30:290]
    expected = Image.fromarray(crop).resize(size[::-1], getattr(Image, interpolation.upper()))
    assert distance(resize(crop, size, interpolation), expected) < 0.05
    assert distance(resize(np.float32(crop / 255), size, interpolation) * 255, expected) < 0.4  # Pillow rounds twice


@pytest.mark.parametrize("turned", [False, True])
def test_the_evaluation_view_is_torchvisions(photo, turned):
    photo = photo.swapaxes(0, 1) if turned else photo
    expected = transforms.CenterCrop(97)(transforms.Resize(110, Image.BICUBIC)(Image.fromarray(photo)))
    assert distance(CentreView(size=(97, 97), crop_pct=0.875)(photo, None)["images"], expected) < 0.05


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    places, rng = np.moveaxis(np.mgrid[:120, :200], 0, -1), np.random.default_rng(0)
    crops = [random_crop(places, (32, 32), 0.2, rng) for _ in range(3000)]
    ours = np.array([(*crop[0, 0], *crop.shape[:2]) for crop in crops])
    blank = torch.empty(1, 120, 200)
    theirs = np.array([transforms.RandomResizedCrop.get_params(blank, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    assert np.abs(np.percentile(ours, [10, 50, 90], axis=0) - np.percentile(theirs, [10, 50, 90], axis=0)).max() <= 3


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 2, 3, 4, 13])),
    is_8_bit=st.booleans(),
    seed=st.integers(0, 10**6),
)
def test_every_view_takes_every_image(shape, is_8_bit, seed):
    rng, channels = np.random.default_rng(seed), shape[2]
    image = rng.integers(0, 256, shape, np.uint8) if is_8_bit else rng.random(shape, np.float32)
    image.flags.writeable = False
    common = {"size": (16, 24), "reprob": 0.5, "mean": [0.5] * channels, "std": [0.2] * channels}
    views = [kind(size=(16, 24)) for kind in (CentreView, RandomView, TwoViews)]
    views += [AugmentedView(policy=policy, **common) for policy in (RandAugment(9, 0.5, 8, 1.0), TrivialAugment())]
    for view in views:
        for result in view(image, rng).values():
            assert (result.shape, result.dtype) == ((16, 24, channels), image.dtype) and np.isfinite(result).all()


TIMM_NAMES = {
    "autocontrast": "AutoContrast", "equalize": "Equalize", "invert": "Invert", "posterize": "PosterizeIncreasing",
    "solarize": "SolarizeIncreasing", "solarize_add": "SolarizeAdd", "saturation": "ColorIncreasing",
    "contrast": "ContrastIncreasing", "brightness": "BrightnessIncreasing", "sharpness": "SharpnessIncreasing",
    "rotate": "Rotate", "shear_x": "ShearX", "shear_y": "ShearY", "translate_x": "TranslateXRel",
    "translate_y": "TranslateYRel",
}  # fmt: skip


@pytest.mark.parametrize("name", RAND_OPERATIONS)
@pytest.mark.parametrize("sign", [1, -1])
def test_rand_augment_is_timms(name, sign, photo, monkeypatch):
    assert set(TIMM_NAMES.values()) == set(timm_augment._RAND_INCREASING_TRANSFORMS)
    monkeypatch.setattr(random, "random", lambda: 0.25 if sign > 0 else 0.75)
    options = {"img_mean": (51, 102, 153), "interpolation": Image.BICUBIC}
    expected = timm_augment.AugmentOp(TIMM_NAMES[name], prob=1.0, magnitude=7, hparams=options)(Image.fromarray(photo))
    step = (name, RandAugment.amount(name, 0.7, sign))
    found = apply_step(photo, step, (0.2, 0.4, 0.6), "bicubic")
    assert distance(found, expected) < min(1.0, distance(photo, expected) / 2)
    if name not in colour.NEEDS_8_BIT:
        assert distance(apply_step(np.float32(photo / 255), step, (0.2, 0.4, 0.6), "bicubic") * 255, found) < 1


@pytest.mark.parametrize("name", TRIVIAL_OPERATIONS)
def test_trivial_augment_has_torchvisions_magnitudes(name):
    space = {key.lower(): bins for key, (bins, _) in transforms.TrivialAugmentWide()._augmentation_space(31).items()}
    assert len(space) == len(TRIVIAL_OPERATIONS)
    bins = space[name.replace("_", "").replace("saturation", "color")].expand(31)
    offset, scale = name in ("saturation", "contrast", "brightness", "sharpness"), 224 if "translate" in name else 1
    ours = [(TrivialAugment.amount(name, level / 30, 1) - offset) * scale for level in range(31)]
    assert ours == pytest.approx(bins.tolist(), abs=1e-4)


def test_policies():
    assert parse_policy("rand-m9-mstd0.5-inc1") == RandAugment(9, 0.5, 2, 0.5) and parse_policy("None") is None
    rng = np.random.default_rng(0)
    assert np.mean([len(RandAugment().draw(RAND_OPERATIONS, rng)) for _ in range(2000)]) == pytest.approx(1, abs=0.05)


def test_moco_colour_changes_are_pillows(photo):
    image = Image.fromarray(photo)
    for ours, expected in [
        (colour.hue(photo, 0.1), functional.adjust_hue(image, 0.1)),
        (colour.hue(photo, -0.07), functional.adjust_hue(image, -0.07)),
        (colour.hue(np.float32(photo / 255), -0.07) * 255, functional.adjust_hue(image, -0.07)),
        (colour.grey(photo), image.convert("L").convert("RGB")),
        (colour.blur(photo, 1.7), image.filter(ImageFilter.GaussianBlur(1.7))),
    ]:
        assert distance(ours, expected) < min(1.5, distance(photo, expected) / 3)


def test_only_the_second_view_is_solarised_and_a_fifth_of_each_is_grey():
    image, rng = np.full((8, 8, 3), (255, 230, 215), np.uint8), np.random.default_rng(0)
    views = np.array([list(TwoViews(size=(8, 8))(image, rng).values()) for _ in range(1500)])[:, :, 0, 0]
    assert (views.max(2) < 128).mean(0) == pytest.approx([0, 0.2], abs=0.03)
    assert ((np.ptp(views[:, 0], axis=1) == 0) & (views[:, 0, 0] < 255)).sum() > 150


def test_random_erasing():
    view = AugmentedView(size=(64, 64), policy=None, reprob=0.25, mean=[0.5], std=[0.1])
    results = np.array([view(np.zeros((64, 64, 1), np.uint8), sample_rng(0, 0, n))["images"] for n in range(1000)])
    shares, noise = (results > 0).mean((1, 2, 3)), (results[results > 0] / 255 - 0.5) / 0.1
    assert (shares > 0).mean() == pytest.approx(0.25, abs=0.04) and 0.015 < shares[
        shares > 0
    ].min() < shares.max() < 0.35
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)
