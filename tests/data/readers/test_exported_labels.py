"""Labels as their tools export them: each set is read right, or refused with the cause and the cure."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from image_files import texture
from label_cases import CASES
from label_files import save, scenes, write_pairs
from PIL import Image
from running import NANO, checkpoint, refused, run

import selfsight

READ = dict.fromkeys(
    [
        *("soft_edges", "grey_levels", "masks_once_jpeg", "mask_in_alpha", "masks_white_is_zero", "one_hot_masks"),
        *("mask_nodata_negative", "labels_over_nodata", "exif_quarter_turn", "beside_same_stem", "isic", "voc", "cvat"),
        *("coco_polygons", "coco_rle", "labelme", "yolo", "label_studio_paths", "label_studio_choices"),
    ],
    "",
) | {"zero_is_unlabelled": "--ignore_index 0"}
# What the refusal says, and the flags that then give the right reading.
REFUSED = {
    "palettes_differ": ("palettes", "--mask_values colours"),
    "exif_half_turn": ("EXIF", "--target_orientation stored"),
    "exif_masks_upright": ("EXIF", "--target_orientation shown"),
    "instance_ids": ("instance masks", "--mask_values binary"),
    "good_parts_lack_masks": ("have no mask", "--missing_is_background"),
    "depth_times_256": ("sparse", "--depth_scale 256"),
    "headerless_spaces": ("several columns", "--label_column 3"),
    "geotiff_offset": ("coordinates", None),
    "names_lack_background": ("classes.txt calls it 'rust'", None),
    "names_one_short": ("classes.txt has 2 names", None),
    "numbered_for_each_image": ("label_names.txt differ", None),
    "line_for_each_mask": ("several lines", None),
    "mvtec": ("ground_truth.*--missing_is_background", None),
    "cityscapes": ("gtFine.*--target_name", None),
    "drive": ("1st_manual.*--target_name", None),
    "kaggle_rle": ("run-length", None),
    "depth_two_units": ("one unit", None),
    "depth_splits_differ": ("8 bits", None),
    "plus_and_minus_one": ("-1 marks an image without a label", None),
    "blank_means_absent": ("blank", None),
    "table_and_val_folder": ("train.csv.*--label_column", None),
}


def dumped(flags, folder):
    """By each image's path without its suffix, its split and its target; and the classes."""
    run("check_data", f"{flags} --dump {folder} --num_workers 0")
    found = {}
    for row in csv.DictReader((folder / "targets.csv").read_text("utf-8-sig").splitlines()):
        target = np.load(folder / row["target"]) if row["target"].endswith(".npy") else row["target"]
        found[str(Path(row["path"]).with_suffix(""))] = row["split"], target
    return found, (folder / "classes.txt").read_text().splitlines()


def assert_read_right(truth, flags, folder, task=None):
    task = task or truth.task
    found, names = dumped(f"--task {task} {flags}", folder)
    expected = truth.maps if task in ("segment", "depth") else truth.labels
    found = {key: own for key in expected for path, own in found.items() if re.search(f"[/_]{key}$", path)} | {
        "count": len(found)
    }
    assert found.pop("count") == len(found) == len(expected)
    assert {key for key, (split, _) in found.items() if split == "val"} == set(truth.val)
    pairs = set()
    for key, (_, target) in found.items():
        if task == "depth":
            np.testing.assert_allclose(target, expected[key], atol=0.05)
        elif task == "segment":
            pairs |= set(zip(expected[key].ravel().tolist(), target.ravel().tolist(), strict=True))
        else:
            assert set(filter(None, target.split("|"))) == set(np.atleast_1d(expected[key]))
    assert len(pairs) == len(dict(pairs)) == len({read for _, read in pairs})
    for true, read in pairs if truth.is_named else ():
        assert true == read and (true < 0 or names[read] in (truth.classes[true], str(read)))


@pytest.mark.parametrize("name", READ)
def test_it_is_read_right(name, tmp_path):
    assert_read_right(CASES[name](tmp_path / "data"), f"--root {tmp_path}/data {READ[name]}", tmp_path / "dump")


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_is_refused_until_a_flag_decides(name, tmp_path):
    truth, (words, flags) = CASES[name](tmp_path / "data"), REFUSED[name]
    message = refused("check_data", f"--task {truth.task} --root {tmp_path}/data --num_workers 0")
    assert re.search(words, message)
    if flags:
        assert flags.split()[0] in message
        assert_read_right(truth, f"--root {tmp_path}/data {flags}", tmp_path / "dump")


@pytest.mark.parametrize(
    "name",
    [
        "soft_edges",
        "mask_in_alpha",
        "masks_white_is_zero",
        "one_hot_masks",
        "cvat",
        "voc",
        "labelme",
        "coco_rle",
        "exif_quarter_turn",
        "mask_nodata_negative",
    ],
)
def test_a_pack_holds_the_same_masks(name, tmp_path):
    truth = CASES[name](tmp_path / "data")
    run("pack", f"--task segment --root {tmp_path}/data --output {tmp_path}/pack --encoding raw --num_workers 0")
    assert_read_right(truth, f"--root {tmp_path}/pack", tmp_path / "dump")


@pytest.mark.parametrize("name", ["beside_same_stem", "pets", "mvtec", "cityscapes", "drive", "isic", "cvat"])
def test_masks_are_never_taken_for_photos(name, pretrained, tmp_path):
    truth = CASES[name](tmp_path / "data")
    run(
        "predict", f"--root {tmp_path}/data --pretrained {pretrained}/encoder --output {tmp_path}/f.npz --num_workers 0"
    )
    assert len(np.load(tmp_path / "f.npz")["paths"]) == len(truth.maps) + 2 * (name == "cityscapes")
    if name == "beside_same_stem":
        assert_read_right(truth, f"--root {tmp_path}/data", tmp_path / "dump", "classify")


def test_photos_in_a_class_called_mask_stay_photos(tmp_path):
    CASES["probe_few_images"](tmp_path / "data")
    for old, new in (("rust", "mask"), ("mould", "no_mask")):
        folder = (tmp_path / "data/train" / old).rename(tmp_path / "data/train" / new)
        for number, file in enumerate(sorted(folder.iterdir())):
            file.rename(folder / f"{number}.png")
    found, names = dumped(f"--root {tmp_path}/data/train", tmp_path / "dump")
    assert len(found) == 16 and names == ["mask", "no_mask"]


@pytest.mark.parametrize("name", ["coco_polygons", "labelme", "yolo", "cvat"])
def test_annotations_serve_several_labels_too(name, tmp_path):
    truth = CASES[name](tmp_path / "data")
    truth.labels = {key: [truth.classes[n] for n in np.unique(mask) if n > 0] for key, mask in truth.maps.items()}
    assert_read_right(truth, f"--root {tmp_path}/data", tmp_path / "dump", "multilabel")


def test_an_edited_annotation_is_changed_data_and_classes_are_matched_by_name(tmp_path):
    CASES["coco_polygons"](tmp_path / "data")
    train, val = (tmp_path / f"data/annotations/instances_{split}2017.json" for split in ("train", "val"))
    flags = f"--task segment --root {train} --val_root {val} {NANO} --img_size 16 --batch_size 8 --max_epoch 2"
    flags += f" --num_workers 0 --resume auto --output_dir {tmp_path}/run"
    assert "Masks, read as shapes: background" in run("finetune", flags)
    before = dumped(f"--task segment --root {train} --val_root {val}", tmp_path / "before")
    content = json.loads(val.read_text())
    for entry, key in [
        *((each, "id") for each in content["categories"]),
        *((each, "category_id") for each in content["annotations"]),
    ]:
        entry[key] = 20 - entry[key]
    val.write_text(json.dumps(content))
    np.testing.assert_equal(dumped(f"--task segment --root {train} --val_root {val}", tmp_path / "after"), before)

    content = json.loads(train.read_text())
    content["annotations"][0]["segmentation"][0][0] += 3
    train.write_text(json.dumps(content))
    assert "Their names or labels differ" in refused("finetune", flags)


def test_the_rule_stays_with_the_weights_and_predicted_masks_look_as_the_users_own(tmp_path):
    CASES["grey_levels"](tmp_path / "data")
    flags = f"--task segment {NANO} --img_size 16 --batch_size 8 --num_workers 0"
    run("finetune", f"{flags} --root {tmp_path}/data --folds 0 --max_epoch 1 --output_dir {tmp_path}/run")
    assert checkpoint(tmp_path / "run")["task"]["state"]["mask_rule"]["values"] == [0, 128, 255]
    write_pairs(
        tmp_path / "new", scenes([2]), lambda item: (item.mask > 0) * np.uint8(255)
    )  # alone, 255 would be class 1
    best = tmp_path / "run/checkpoint_best.pth"
    scoring = f"--eval --pretrained {best} --root {tmp_path}/new --num_workers 0 --output_dir {tmp_path}/eval"
    assert "Masks, read as levels" in run("finetune", scoring)
    pixels = {
        row["class"]: int(row["pixels"]) for row in csv.DictReader((tmp_path / "eval/report_eval/per_class.csv").open())
    }
    assert pixels["255"] > 0 == pixels.get("128", 0)
    save(tmp_path / "new/masks/s03.png", np.full((24, 32), 7, np.uint8))
    assert "s03.png: it has the value 7" in refused("finetune", f"--eval --pretrained {best} --root {tmp_path}/new")

    photo = tmp_path / "data/images/s00.png"
    run("predict", f"--pretrained {best} --root {photo} --output {tmp_path}/masks --num_workers 0")
    shown = np.array(Image.open(next((tmp_path / "masks").glob("*.png"))).convert("L"))
    assert np.array_equal(shown, np.array([0, 128, 255])[selfsight.load(best).predict(photo)[0]])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("annotations.xml", "<annotations><image/></annotations>", "CVAT's XML.*COCO 1.0"),
        ("export.json", '[{"annotations": [{"result": []}], "data": {}}]', "Label Studio.*COCO"),
        ("fields.geojson", "{}", "gdal_rasterize"),
        ("labels/s00.txt", "0 0.5 0.5 0.2 0.2", "only a box"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_the_way_to_convert_it(name, text, words, tmp_path):
    CASES["labels_in_names"](tmp_path)
    next(tmp_path.glob("images/*")).rename(tmp_path / "images/s00.jpg")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert re.search(words, refused("check_data", f"--task segment --root {tmp_path}"))


def test_small_defects_keep_their_pixels_and_scenes_shrink(tmp_path):
    for name, width in (("cracks", 2), ("halves", 48)):
        for number in range(6):
            mask = np.zeros((96, 96), np.uint8)
            mask[:, number : number + width] = 255
            save(tmp_path / name / f"images/{number}.png", texture(number, 96))
            save(tmp_path / name / f"masks/{number}.png", mask)
        flags = f"--task segment --root {tmp_path}/{name} {NANO} --img_size 32 --folds 0 --batch_size 4 --max_epoch 1"
        run("finetune", f"{flags} --num_workers 0 --output_dir {tmp_path}/{name}_run")
        assert checkpoint(tmp_path / f"{name}_run")["task"]["flags"]["scale_to"] == ("native" if width == 2 else "fit")


@pytest.mark.parametrize("name", ["mask", "depth", "target"])
def test_a_class_of_drawings_or_grey_photos_is_kept_whatever_it_is_called(name, tmp_path):
    for label in ("cat", name):
        for item in scenes()[:4]:
            save(
                tmp_path / f"data/{label}/{label}_{item.number}.png",
                item.photo[..., 0] if name == "depth" else item.mask * 99,
            )
    assert dumped(f"--root {tmp_path}/data", tmp_path / "dump")[1] == ["cat", name]


@pytest.mark.parametrize(
    "folders", [("seg_train/seg_train", "seg_test/seg_test", "seg_pred/x"), ("TrainSet", "ValSet")]
)
def test_splits_are_never_taken_for_classes(folders, tmp_path):
    for number, (folder, label) in enumerate(itertools.product(folders, ("cat", "dog"))):
        save(tmp_path / f"data/{folder}/{label}/{number}.png", texture(number, 8))
    found, names = dumped(f"--root {tmp_path}/data", tmp_path / "dump")
    assert names == ["cat", "dog"] and [split for split, _ in found.values()].count("train") == 2


def test_a_missing_mask_is_the_class_called_background_wherever_that_is_listed(tmp_path):
    truth = CASES["cvat"](tmp_path / "data")
    lines = (tmp_path / "data/labelmap.txt").read_text().splitlines()
    (tmp_path / "data/labelmap.txt").write_text("\n".join(reversed(lines)))
    (tmp_path / "data/SegmentationClass/s00.png").unlink()
    found, names = dumped(f"--task segment --root {tmp_path}/data --missing_is_background", tmp_path / "dump")
    assert len(found) == len(truth.maps) and (next(iter(found.values()))[1] == names.index("background")).all()


def test_lists_give_the_splits_and_a_folder_for_each_class_is_not_merged(tmp_path):
    truth = CASES["yolo"](tmp_path / "yolo")
    for part in ("images", "labels"):
        (tmp_path / f"yolo/{part}/val").rename(tmp_path / f"yolo/{part}/day2")
    (tmp_path / "yolo/data.yaml").write_text("train: images/train\nval: /content/set/images/day2\nnames: [rust, mould]")
    assert_read_right(truth, f"--root {tmp_path}/yolo/data.yaml", tmp_path / "a")

    truth = CASES["soft_edges"](tmp_path / "listed")
    truth.val = ["s03", "s04"]
    (tmp_path / "listed/val.txt").write_text("s03\nimages/s04.png masks/s04.png\n")
    (tmp_path / "listed/train.txt").write_text("\n".join(truth.maps.keys() - set(truth.val)))
    assert_read_right(truth, f"--root {tmp_path}/listed", tmp_path / "b")

    for item in scenes([1])[:4]:
        save(tmp_path / f"sorted/images/{item.stem}.png", item.photo)
        save(tmp_path / f"sorted/masks/{'ab'[item.number % 2]}/{item.stem}.png", item.mask * 255)
    assert "a different class in each folder" in refused("check_data", f"--task segment --root {tmp_path}/sorted")
