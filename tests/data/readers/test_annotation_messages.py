"""What a user of a labelling tool is told, and which classes their files give."""

import json

import numpy as np
import pytest
from label_files import save
from running import refused, run

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions

PHOTO, TRIANGLE = np.zeros((8, 8, 3), np.uint8), [[0, 0], [6, 0], [0, 6]]
MASKS = TableOptions(holds="mask", needs_targets=True)


def write_labelme(root, *labels):
    for number, label in enumerate(labels):
        save(root / f"{number}.png", PHOTO + number)
        (root / f"{number}.json").write_text(json.dumps({"shapes": [{"label": label, "points": TRIANGLE}]}))


def test_each_spelling_of_a_label_is_named_with_a_file_that_has_it(tmp_path):
    write_labelme(tmp_path, "road", "car", "Car")
    error = refused("check_data", f"--task segment --root {tmp_path}")
    assert "The labels 'Car' in 2.json and 'car' in 1.json differ only in letter case" in error


def write_roboflow(folder, drawn, project="street", parent=None):
    categories = [{"id": 0, "name": project, "supercategory": "none"}]
    categories += [{"id": n, "name": name, "supercategory": parent or project} for n, name in ((1, "car"), (2, "sky"))]
    save(folder / "a.png", PHOTO)
    shapes = [{"image_id": 0, "category_id": drawn, "segmentation": [np.ravel(TRIANGLE).tolist()]}]
    content = {"images": [{"id": 0, "file_name": "a.png"}], "categories": categories, "annotations": shapes}
    (folder / "_annotations.coco.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("drawn", "options", "names"),
    [
        (1, {}, ("car", "sky")),
        (1, {"project": "sky"}, ("car", "sky")),
        (0, {}, ("street", "car", "sky")),
        (1, {"parent": "thing"}, ("street", "car", "sky")),
    ],
)
def test_roboflows_placeholder_is_no_class(drawn, options, names, tmp_path):
    write_roboflow(tmp_path / "train", drawn, **options)
    write_roboflow(tmp_path / "valid", 2, **options)
    splits = open_splits(str(tmp_path), table=MASKS)
    assert splits.train.classes == splits.val.classes == ("background", *names)
    assert splits.val.classes[splits.val.targets.read(0)[1, 1]] == "sky"


@pytest.mark.parametrize("found", ["LabelMe annotations", "COCO annotations", "masks"])
def test_images_without_classes_are_sent_to_the_task_that_reads_their_targets(found, tmp_path):
    if found == "masks":
        save(tmp_path / "images/a.png", PHOTO)
        save(tmp_path / "masks/a.png", np.tri(8, dtype=np.uint8))
    elif found == "COCO annotations":
        write_roboflow(tmp_path / "train", 1)
    else:
        write_labelme(tmp_path, "car")
    flags, advice = f"--root {tmp_path} --num_workers 0", f"{found}. To read them, give --task segment"
    printed = run("check_data", flags)
    assert advice in printed and "Flags for training from scratch: --img_dim" in printed
    assert advice in refused("finetune", f"{flags} -m vit_nano --dry_run")
    *_, on_weights, last = run("check_data", f"{flags} --task segment").splitlines()
    assert "with --pretrained" in on_weights and on_weights.endswith(": --task segment --img_dim 3")
    assert "from scratch: --task segment --img_dim 3 --mean" in last


def test_masks_in_another_order_are_matched_by_name(tmp_path):
    for split, names in (("train", "background car road sky tree"), ("val", "background sky road tree car")):
        save(tmp_path / split / "images/a.png", PHOTO)
        save(tmp_path / split / "masks/a.png", np.tri(8, dtype=np.uint8))
        (tmp_path / split / "classes.txt").write_text(names.replace(" ", "\n"))
    val = open_splits(f"{tmp_path}/train", f"{tmp_path}/val", table=MASKS).val
    assert val.classes == ("background", "car", "road", "sky", "tree")
    np.testing.assert_array_equal(val.targets.read(0), 3 * np.tri(8))
