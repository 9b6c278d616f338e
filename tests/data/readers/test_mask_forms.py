"""Random masks, written in every form and layout, are read back as the same classes."""

import base64
import json

import numpy as np
import pytest
import tifffile
from label_files import encoded, runs, save, save_palette
from PIL import Image

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions

COLOURS = np.array([(0, 0, 0), (10, 20, 200), (30, 200, 0), (220, 0, 90)], np.uint8)  # in the order of their codes


def with_gap(mask, value, dtype):
    return np.where(mask < 0, value, mask).astype(dtype)


def soft(mask):
    large = Image.fromarray(np.uint8(mask * 255)).resize(
        [3 * side for side in mask.shape[::-1]], Image.Resampling.NEAREST
    )
    return np.array(large.resize(mask.shape[::-1], Image.Resampling.LANCZOS)).clip(3, 250)


# The number of classes, whether it can mark ignored pixels, its suffix, and how to write it.
FORMS = {
    "indices": (4, True, "png", lambda file, mask: save(file, with_gap(mask, 255, np.uint8))),
    "indices_as_rgb": (4, True, "png", lambda file, mask: save(file, np.dstack([with_gap(mask, 255, np.uint8)] * 3))),
    "16_bits": (4, True, "png", lambda file, mask: save(file, with_gap(mask, 255, np.uint16))),
    "palette": (4, True, "png", lambda file, mask: save_palette(file, mask % 256, np.resize(COLOURS, (256, 3)))),
    "levels": (4, False, "bmp", lambda file, mask: save(file, np.uint8(mask * 85))),
    "codes": (4, False, "tif", lambda file, mask: tifffile.imwrite(file, np.uint16([11, 21, 82, 95])[mask])),
    "colours": (4, False, "png", lambda file, mask: save(file, COLOURS[mask])),
    "strokes": (4, False, "png", lambda file, mask: save(file, np.dstack([COLOURS[mask], np.uint8(mask > 0) * 200]))),
    "one_hot": (
        4,
        False,
        "npy",
        lambda file, mask: np.save(file, np.eye(4, dtype=np.float32)[mask].transpose(2, 0, 1)),
    ),
    "nan": (4, True, "npy", lambda file, mask: np.save(file, with_gap(mask, np.nan, np.float32))),
    "nodata": (
        4,
        True,
        "tif",
        lambda file, mask: tifffile.imwrite(file, with_gap(mask, 99, np.uint8), extratags=[(42113, "s", 0, "99")]),
    ),
    "one_bit": (2, False, "png", lambda file, mask: save(file, mask > 0)),
    "white_is_zero": (2, False, "tif", lambda file, mask: tifffile.imwrite(file, mask > 0, photometric="miniswhite")),
    "soft": (2, False, "png", lambda file, mask: save(file, soft(mask))),
    "jpeg": (2, False, "jpg", lambda file, mask: save(file, np.dstack([np.uint8(mask * 255)] * 3))),
    "probabilities": (2, False, "npy", lambda file, mask: np.save(file, 0.1 + 0.8 * mask)),
}
LAYOUTS = [
    ("images/{}.jpeg", "masks/{}"),
    ("{}.jpeg", "{}"),
    ("{}.jpeg", "{}_drawn"),
    ("all/img_{}.jpeg", "all/gt_{}"),
    ("raw/a/{}.jpeg", "painted/a/{}"),
    ("{}/image.jpeg", "{}/mask"),
    ("x/{}_sat.jpeg", "y/{}-label"),
    ("imagesTr/{}_0000.jpeg", "labelsTr/{}"),
]


def random_masks(rng, classes, has_gaps):
    for _ in range(5):
        cells = np.resize([*range(classes), *[-1] * has_gaps, 0], 12)
        yield rng.permutation(cells).reshape(3, 4).repeat(rng.integers(7, 12), 0).repeat(rng.integers(7, 12), 1)


def write_photo(file, mask, rng):
    save(file, rng.integers(0, 256, (*mask.shape, 3), np.uint8))


def read_back(root):
    images = open_splits(str(root), table=TableOptions(holds="mask", needs_targets=True)).train
    return [images.targets.read(item) for item in range(len(images))]


@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
@pytest.mark.parametrize("form", FORMS)
def test_files(form, seed, tmp_path):
    (classes, has_gaps, suffix, write), (photo, target) = FORMS[form], LAYOUTS[seed]
    masks = list(random_masks(rng := np.random.default_rng(seed), classes, has_gaps))
    for number, mask in enumerate(masks):
        write_photo(tmp_path / photo.format(f"n{number}"), mask, rng)
        (file := tmp_path / f"{target.format(f'n{number}')}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        write(file, mask)
    np.testing.assert_equal(read_back(tmp_path), masks)


def outlines(mask):
    """A rectangle for each cell of an object's class."""
    tall, wide = mask.shape[0] // 3, mask.shape[1] // 4
    for top, left in np.ndindex(3, 4):
        if value := int(mask[top * tall, left * wide]):
            x0, y0, x1, y1 = left * wide + 0.2, top * tall + 0.2, (left + 1) * wide - 0.2, (top + 1) * tall - 0.2
            yield value, [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["coco", "coco_crowds", "labelme", "labelme_bitmaps", "yolo"])
def test_annotations(form, seed, tmp_path):
    masks, images, objects = list(random_masks(rng := np.random.default_rng(seed), 4, False)), [], []
    for number, mask in enumerate(masks):
        write_photo(tmp_path / f"images/{number}.png", mask, rng)
        (height, width), shapes = mask.shape, list(outlines(mask))
        images.append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
        if form == "coco":
            objects += [
                {"image_id": number, "category_id": n, "segmentation": [np.ravel(xy).tolist()]} for n, xy in shapes
            ]
        elif form == "coco_crowds":
            crowds = ({"size": mask.shape, "counts": runs((mask == n).ravel("F"))} for n in (1, 2, 3))
            objects += [
                {"image_id": number, "category_id": n, "segmentation": own, "iscrowd": 1}
                for n, own in enumerate(crowds, 1)
            ]
        elif form == "yolo":
            (tmp_path / "labels").mkdir(exist_ok=True)
            lines = (" ".join(map(str, [n - 1, *(np.divide(xy, (width, height))).ravel()])) for n, xy in shapes)
            (tmp_path / f"labels/{number}.txt").write_text("\n".join(lines))
        else:
            own = [{"label": "xabc"[n], "points": xy} for n, xy in shapes]
            if form == "labelme_bitmaps":
                patches = (base64.b64encode(encoded(mask[:, 2:] == n)).decode() for n in (1, 2, 3))
                own = [
                    {"label": name, "shape_type": "mask", "points": [[2, 0], [width, height]], "mask": patch}
                    for name, patch in zip("abc", patches, strict=True)
                ]
                mask[:, :2] = 0
            (tmp_path / f"images/{number}.json").write_text(json.dumps({"shapes": own, "imagePath": "renamed.png"}))
    if objects:
        categories = [{"id": n, "name": "xabc"[n]} for n in (3, 1, 2)]
        (tmp_path / "result.json").write_text(
            json.dumps({"images": images, "annotations": objects, "categories": categories})
        )
    np.testing.assert_equal(read_back(tmp_path), masks)
