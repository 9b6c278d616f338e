"""Each photo gets its own mask, however the two are named."""

from pathlib import Path

import numpy as np
import pytest
from label_files import paint, save
from running import run

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError

PHOTOS = [
    ("img_000", "new_000", "img_001", "new_001"),
    ("img_000", "a_000", "img_001", "a_001"),
    ("IMG_0030", "DSC_0030", "IMG_0031", "0031"),
    ("cam_img_1", "cam_img_2", "top_img_1", "top_img_2"),
    ("photo 1", "photo 1 (2)", "photo 2", "1"),
    ("image_1_rgb", "image_2_rgb", "sat_1", "sat_2"),
]
MASKS = [
    "masks/{stem}",
    "masks/{number:06d}_{stem}",
    "masks/polygons/train_{number:06d}_{stem}",
    "masks/{stem}_mask",
    "gt/{stem}",
    "gt/mask_{stem}",
    "images/{stem}_mask",
    "images/mask_{stem}",
]


def truth(number):
    mask = np.zeros((16, 16), np.uint8)
    mask[4 * number : 4 * number + 4] = 1
    return mask


def opened(root, **options):
    table = TableOptions(holds="mask", needs_targets=True)
    return open_splits(str(root), table=table, target_options=TargetOptions(**options)).train


def write_pairs(root, stems, pattern):
    for number, stem in enumerate(stems):
        save(root / f"images/{stem}.jpg", paint(truth(number), number))
        save(root / f"{pattern.format(stem=stem, number=number)}.png", truth(number))


@pytest.mark.parametrize("pattern", MASKS)
@pytest.mark.parametrize("stems", PHOTOS, ids=lambda stems: stems[1])
def test_photos_whose_names_share_a_part_keep_their_own_masks(stems, pattern, tmp_path):
    write_pairs(tmp_path, stems, pattern)
    images = opened(tmp_path)
    assert len(images) == len(stems)
    for item in range(len(images)):
        np.testing.assert_array_equal(images.targets.read(item), truth(stems.index(Path(images.name(item)).stem)))


def test_a_misnamed_mask_is_named_and_its_photo_is_not_called_background(tmp_path):
    write_pairs(tmp_path, ("road", "lane", "path"), "masks/{stem}")
    (tmp_path / "masks/path.png").rename(tmp_path / "masks/paht.png")
    with pytest.raises(UserError, match=r"path\.jpg.*paht\.png belongs to no image") as refusal:
        opened(tmp_path)
    assert "--missing_is_background" not in str(refusal.value)


@pytest.mark.parametrize("pattern", ["masks/{stem}", "gt/{stem}", "masks/polygons/train_{number:06d}_{stem}"])
@pytest.mark.parametrize(("bare", "lost"), [("DSC_30", "IMG_30"), ("IMG_30", "DSC_30"), ("new_30", "old_30")])
def test_a_photo_does_not_take_the_mask_of_a_lost_photo_with_its_number(bare, lost, pattern, tmp_path):
    write_pairs(tmp_path, (f"{bare}1", f"{lost}2", f"{lost}3", lost), pattern)
    (tmp_path / f"images/{lost}.jpg").rename(tmp_path / f"images/{bare}.jpg")
    with pytest.raises(UserError, match=rf"{bare}\.jpg.*{lost}\.png belongs to no image"):
        opened(tmp_path)


def test_a_whole_set_may_have_one_prefix_for_photos_and_another_for_masks(tmp_path):
    write_pairs(tmp_path, ("x_0", "x_1", "x_2"), "masks/y_{number}")
    np.testing.assert_array_equal(
        [opened(tmp_path).targets.read(item) for item in range(3)], list(map(truth, range(3)))
    )


def test_masks_whose_photos_were_forgotten_are_counted(tmp_path):
    write_pairs(tmp_path, ("DSC_1", "DSC_2", "IMG_1", "IMG_2"), "masks/{number:06d}_{stem}")
    for photo in tmp_path.glob("images/IMG*"):
        photo.unlink()
    printed = run("check_data", f"--task segment --root {tmp_path} --num_workers 0")
    assert "000002_IMG_1.png belongs to no image (2 such files)" in printed
