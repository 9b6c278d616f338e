import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import texture
from PIL import Image

from selfsight.data.readers.layouts import open_everything
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.targets import ClassLabels
from selfsight.data.splits import signatures
from selfsight.data.splits.copies import find_copies
from selfsight.data.splits.folds import deal_folds


def copies_among(images):
    return find_copies(np.array([signatures.sign(np.atleast_3d(pixels)) for pixels in images]))


def saved_again(pixels, scale, quality=60):
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.resize((int(image.width * scale), int(image.height * scale))).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("scale", [0.5, 1, 1.7])
def test_rescaled_and_recompressed_copies_are_found_and_nothing_else(scale):
    originals = [texture(seed, 96) for seed in range(100)]
    found = copies_among([*originals, *(saved_again(pixels, scale) for pixels in originals)])
    assert (found[:100] == found[100:]).all() and len(set(found)) == 100


def test_look_alikes_are_no_copies(sample):
    rng = np.random.default_rng(0)
    sea = [(rng.normal(0, 1.5, (64, 64, 1)) + np.array([40, 80, 110])).astype(np.uint8) for _ in range(200)]
    plates = [cv2.circle(texture(0, 256), (20 + 24 * at, 128), 6, (0, 0, 0), -1) for at in range(10)]  # one defect each
    trousers = [sample.train.decode(item).pixels for item in np.flatnonzero(sample.train.labels == 1)[:300]]
    for images in (sea, plates, trousers):
        assert len(set(copies_among(images))) == len(images)


def test_a_high_bit_depth_is_compared_by_its_own_range():
    scans = [texture(seed, 128)[..., 0].astype(np.uint16) * 16 for seed in range(20)]
    found = copies_among([*scans, *(cv2.resize(scan, (64, 64), interpolation=cv2.INTER_AREA) for scan in scans)])
    assert (found[:20] == found[20:]).all() and len(set(found)) == 20


def test_signatures_are_cached_until_a_file_changes_and_unreadable_files_are_no_copies(tmp_path, monkeypatch):
    for name in "ab":
        Image.fromarray(texture(1, 40)).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}_broken.png").write_bytes(b"no image")
    images = open_everything(str(tmp_path))
    assert find_copies(signatures.signatures_of(images, None, 0)).tolist() == [0, 1, 0, 2]
    with monkeypatch.context() as patch:
        patch.delattr(signatures, "sign")
        signatures.signatures_of(images, None, 0)
    Image.fromarray(texture(2, 40)).save(tmp_path / "b.png")
    assert len(set(find_copies(signatures.signatures_of(images, None, 0)))) == 4


@given(st.lists(st.integers(0, 3), min_size=2, max_size=80), st.integers(2, 10), st.integers(1, 4))
def test_folds_keep_groups_whole_and_spread_each_class(classes, count, size):
    labels, groups = np.repeat(classes, size), np.repeat(np.arange(len(classes)), size)
    folds = deal_folds(ImageSet(None, np.arange(len(labels)), ClassLabels(labels, tuple("abcd")), groups=groups), count)
    assert set(folds) == set(range(min(count, len(classes))))
    assert len(set(zip(groups, folds, strict=True))) == len(classes)
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=count)) <= size for label in set(classes))
