"""Predicted masks that an editor has saved again are read as they look, or are refused with the cause."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from label_files import paint, save, write_lines
from PIL import Image
from running import run

from selfsight.data.readers.layouts import open_everything, open_for_packing, open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.mask_rule import MaskRule
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError
from selfsight.utils.runs.manifest import Manifest, Role

NAMES = ("background", "car", "sky")
PREDICTED = np.uint8([(255, 65, 65), (52, 99, 205), (107, 155, 40)])  # as in the predictions that users have kept
OWN = np.uint8([(0, 0, 0), (200, 200, 0), (0, 0, 128)])
TRUTH = np.uint8([[0, 0, 0, 0], [0, 1, 2, 0], [0, 1, 1, 0], [0, 0, 0, 0]]).repeat(4, 0).repeat(4, 1)
OF_POLYGONS = asdict(MaskRule("shapes", NAMES, (0, 1, 2)))
MASKS = TableOptions(holds="mask", needs_targets=True)


def saved_as(form, colours=PREDICTED):
    if form == "indices":
        return Image.fromarray(TRUTH)
    order = np.uint8([2, 0, 1] if form == "reordered" else [0, 1, 2])
    mask = Image.fromarray(order[TRUTH])
    mask.putpalette(colours[np.argsort(order)].tobytes())
    return mask if form == "reordered" else mask.convert(form)


def write_set(root, forms, colours=PREDICTED, lines=NAMES):
    (root / "masks").mkdir(parents=True)
    for number, form in enumerate(forms):
        save(root / f"images/{number}a.png", paint(TRUTH, number))
        saved_as(form, colours).save(root / f"masks/{number:06d}_{number}a.png")
    if lines:
        write_lines(root / "classes.txt", lines)
    return root


def write_polygons(root, label="car"):
    save(root / "drawn.jpg", paint(TRUTH, 9))
    boxes = {label: [[4, 4], [11, 11]], "sky": [[8, 4], [11, 7]]}
    shapes = [{"label": name, "points": box, "shape_type": "rectangle"} for name, box in boxes.items()]
    (root / "drawn.json").write_text(json.dumps({"shapes": shapes}))
    return root


def with_colours(colours):
    return [f"{name}:{red},{green},{blue}" for name, (red, green, blue) in zip(NAMES, colours, strict=True)]


def opened(root, test_root=None, **options):
    splits = open_splits(str(root), test_root=test_root, table=MASKS, target_options=TargetOptions(**options))
    return (splits.test or splits.train).targets


def names_in(masks):
    return [masks.source.name(row) for row in masks.image_rows]


def assert_true(masks, count):
    named = np.array(masks.names)[[masks.read(item) for item in range(len(masks.rows))]]
    np.testing.assert_array_equal(named, [np.array(NAMES)[TRUTH]] * count)
    assert [masks.shares[masks.names.index(name)] for name in NAMES] == [12 / 16, 3 / 16, 1 / 16]


@pytest.mark.parametrize("forms", ["P reordered", "reordered reordered", "P RGBA", "RGB RGB", "indices reordered"])
@pytest.mark.parametrize(("colours", "lines"), [(PREDICTED, NAMES), (OWN, with_colours(OWN))])
def test_colours_tell_the_classes_in_training_and_for_any_model(forms, colours, lines, tmp_path):
    root = write_set(tmp_path / "masks", forms.split(), colours, lines)
    assert_true(opened(root), 2)
    assert_true(opened(root, mask_rule=OF_POLYGONS), 2)
    assert_true(opened(root, mask_rule=OF_POLYGONS, mask_values="colours"), 2)
    assert_true(opened(write_polygons(tmp_path / "polygons"), str(root)), 2)
    other = MaskRule("levels", ("background", "sky", "tree", "car"), (0, 50, 100, 150))
    masks = opened(root, mask_rule=asdict(other))
    assert masks.names == other.names
    assert_true(masks, 2)


def test_a_model_knows_its_predictions_colours_and_its_training_palette_without_a_list(tmp_path):
    stored = opened(write_set(tmp_path / "train", ["P"], OWN)).state()
    for name, colours in (("own", OWN), ("predicted", PREDICTED)):
        assert_true(opened(write_set(tmp_path / name, ["reordered"], colours, ()), **stored), 1)


def test_predictions_of_soft_masks_keep_their_foreground(tmp_path):
    root = write_set(tmp_path, ["P"], np.uint8([[0] * 3, [255] * 3, [255] * 3]), ())
    masks = opened(root, mask_rule=asdict(MaskRule("soft", ("background", "foreground"), (0, 128))))
    np.testing.assert_array_equal(masks.read(0), TRUTH > 0)


@pytest.mark.parametrize("rule", [None, OF_POLYGONS])
@pytest.mark.parametrize(
    ("forms", "colours", "lines", "words"),
    [
        (["L"], PREDICTED, NAMES, "saved in grey"),
        (["P", "L"], OWN, with_colours(OWN), "saved in grey"),
        (["RGB"], OWN, NAMES, "does not give each class's colour"),
        (["P", "reordered"], OWN, NAMES, "palettes of .* differ"),
        (["reordered"], np.uint8([*PREDICTED[:2], (1, 2, 3)]), NAMES, "the colour #010203"),
    ],
)
def test_what_has_lost_its_colours_is_refused(forms, colours, lines, words, rule, tmp_path):
    with pytest.raises(UserError, match=words):
        opened(write_set(tmp_path, forms, colours, lines), mask_rule=rule)


def test_a_class_that_the_model_lacks_is_named(tmp_path):
    masks = write_set(tmp_path / "masks", ["indices"], lines=["background", "van", "sky"])
    for root in (masks, write_polygons(tmp_path / "polygons", "van")):
        with pytest.raises(UserError, match="has the class 'van'"):
            opened(root, mask_rule=OF_POLYGONS)


def write_predictions(folder, images):
    with Manifest(folder).writing_set(folder, Role.TOOL_MAPS, print) as staging:
        rows = [f"{images}/{number}a.png,{number:06d}_{number}a.png" for number in range(3)]
        write_lines(staging / "predictions.csv", ["path,file_predicted", *rows])
        write_lines(staging / "classes.txt", with_colours(PREDICTED))
        for number in range(3):
            save(images / f"{number}a.png", paint(TRUTH, number))
            Image.fromarray(TRUTH.T).save(staging / f"{number:06d}_{number}a.png")


def test_only_corrected_predictions_are_truth(tmp_path):
    write_predictions(folder := tmp_path / "predicted", tmp_path / "new")
    with pytest.raises(UserError, match="predictions that nobody has changed"):
        opened(folder / "predictions.csv")
    saved_as("RGB").save(folder / "000001_1a.png")
    for root in (folder, folder / "predictions.csv"):
        assert_true(opened(root), 1)
        assert len(open_for_packing(str(root), None, MASKS).train) == 1


@pytest.mark.parametrize("layout", ["subfolders", "beside", "table"])
def test_polygons_beside_mask_files_are_refused(layout, tmp_path):
    root = write_polygons(tmp_path / "polygons")
    if layout == "subfolders":
        root = write_set(tmp_path / "corrected", ["P"]).parent
    elif layout == "beside":
        save(root / "new.jpg", paint(TRUTH, 0))
        saved_as("P").save(root / "new.png")
    else:
        write_lines(root := root / "table.csv", ["path,mask", "drawn.jpg,drawn.json"])
    with pytest.raises(UserError, match="Polygons and mask files are not read together"):
        opened(root, missing_is_background=True)


def write_coco(root):
    save(root / "images/drawn.jpg", paint(TRUTH, 9))
    content = {
        "images": [{"id": 1, "file_name": "drawn.jpg"}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[4, 4, 11, 4, 11, 11]]}],
    }
    (root / "annotations.json").write_text(json.dumps(content))


def write_yolo(root):
    save(root / "images/drawn.jpg", paint(TRUTH, 9))
    write_lines(root / "labels/drawn.txt", ["0 .2 .2 .7 .2 .7 .7"])
    write_lines(root / "data.yaml", ["names: [car]"])


EXPORTS = [write_coco, write_yolo, lambda root: write_polygons(root / "images")]


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("mask", ["masks/new", "labels/new", "gt/new", "images/new_mask", "images/000000_new"])
def test_a_mask_that_is_added_to_any_export_is_refused(export, mask, tmp_path):
    export(tmp_path)
    assert opened(tmp_path).read(0).any()
    save(tmp_path / "images/new.jpg", paint(TRUTH, 0))
    save(tmp_path / f"{mask}.png", TRUTH)
    for missing_is_background in (False, True):
        with pytest.raises(UserError, match="Polygons and mask files are not read together"):
            opened(tmp_path, missing_is_background=missing_is_background)


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("folder", ["predicted", "images/predicted", "masks"])
def test_predictions_inside_an_export_are_refused_once_they_are_corrected(export, folder, tmp_path):
    export(tmp_path)
    write_predictions(tmp_path / folder, tmp_path / "images")
    if folder != "masks":
        assert all("predicted/" not in name for name in names_in(opened(tmp_path)))
    saved_as("RGB").save(tmp_path / folder / "000001_1a.png")
    with pytest.raises(UserError, match="Polygons and mask files are not read together"):
        opened(tmp_path)


@pytest.mark.parametrize("export", EXPORTS)
def test_a_corrected_mask_without_its_photo_is_no_photo_of_an_export(export, tmp_path):
    export(tmp_path)
    save(tmp_path / "images/000000_new.png", paint(TRUTH, 0))
    assert opened(tmp_path).shares[1] > 0
    saved_as("RGB").save(tmp_path / "images/000000_new.png")
    with pytest.raises(UserError, match=r"000000_new\.png looks like a mask"):
        opened(tmp_path)


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("folder", ["masks", "gt"])
def test_masks_that_were_exported_from_the_same_polygons_do_no_harm(export, folder, tmp_path):
    export(tmp_path)
    save(tmp_path / folder / "drawn.png", TRUTH)
    assert opened(tmp_path).read(0).any()


def test_cocos_file_chooses_its_own_images_and_yolos_does_not(tmp_path):
    write_coco(tmp_path)
    write_yolo(tmp_path)
    write_set(tmp_path, ["P"])
    assert len(opened(tmp_path / "annotations.json").rows) == 1
    with pytest.raises(UserError, match=r"0a\.png has the mask"):
        opened(tmp_path / "data.yaml")


def test_polygons_and_corrected_masks_combine_as_the_manual_says(tmp_path):
    polygons, every = write_polygons(tmp_path / "polygons"), tmp_path / "all"
    run("check_data", f"--task segment --root {polygons} --dump {every}/masks/polygons --num_workers 0")
    write_predictions(every / "masks/corrected", every / "images")
    shutil.copy(polygons / "drawn.jpg", every / "images")
    saved_as("reordered").save(every / "masks/corrected/000002_2a.png")
    assert_true(opened(every), 2)
    write_lines(every / "masks/polygons/classes.txt", ["background", "sky", "car"])
    with pytest.raises(UserError, match=r"or in their order.*must number their classes alike"):
        opened(every)


def test_a_list_that_a_model_without_names_cannot_match_is_refused(tmp_path):
    stored = opened(write_set(tmp_path / "train", ["P"], OWN, ())).state()
    root = write_set(tmp_path / "named", ["P"], OWN)
    with pytest.raises(UserError, match=r"names none of the model's classes \(0, 1, 2\)"):
        opened(root, **stored)
    np.testing.assert_array_equal(opened(root, **stored, mask_values="indices").read(0), TRUTH)


def test_another_palette_without_a_list_is_refused(tmp_path):
    stored = opened(write_set(tmp_path / "train", ["P"], OWN)).state()
    root = write_set(tmp_path / "other", ["P"], np.uint8([(0, 0, 0), (9, 90, 9), (90, 9, 9)]), ())
    with pytest.raises(UserError, match="another palette than the training masks"):
        opened(root, **stored)
    assert_true(opened(root, **stored, mask_values="indices"), 1)
    for number, colours in enumerate((OWN, PREDICTED, np.uint8([[0] * 3, [1] * 3, [2] * 3]))):
        assert_true(opened(write_set(tmp_path / str(number), ["P"], colours, ()), **stored), 1)


def test_hugging_faces_id2label_names_the_classes(tmp_path):
    root = write_set(tmp_path, ["indices"], lines=())
    (root / "id2label.json").write_text('{"2": "sky", "0": "background", "1": "car"}')
    assert_true(opened(root), 1)
    assert_true(opened(root, mask_rule=asdict(MaskRule.of_indices(["background", "sky", "car"]))), 1)
    (root / "id2label.json").write_text('{"sky": 2}')
    with pytest.raises(UserError, match="does not give each mask value a name"):
        opened(root)


def test_a_list_of_classes_is_not_called_an_unread_table(tmp_path):
    write_lines(write_set(tmp_path, ["RGB"], OWN, ()) / "class_dict.csv", ["name,r,g,b"])
    write_lines(tmp_path / "notes.csv", ["day,weather"])
    remarks = open_everything(str(tmp_path)).index.tables.remarks
    assert [remark.split()[0] for remark in remarks if "is not read" in remark] == [f"{tmp_path}/notes.csv"]


@pytest.mark.parametrize(("border", "line"), [((224, 224, 192), []), ((7, 7, 70), ["void:7,7,70"])])
def test_a_border_of_vocs_colour_or_of_a_void_one_is_ignored(border, line, tmp_path):
    stored = opened(write_set(tmp_path / "train", ["P"], OWN)).state()
    root = write_set(tmp_path / "rgb", ["RGB"], OWN, [*with_colours(OWN), *line])
    painted, expected = OWN[TRUTH], TRUTH.astype(int)
    painted[:2], expected[:2] = border, -1
    Image.fromarray(painted).save(root / "masks/000000_0a.png")
    for options in ({}, stored):
        np.testing.assert_array_equal(opened(root, **options).read(0), expected)


def test_predictions_have_the_palette_of_the_training_masks(tmp_path):
    np.testing.assert_array_equal(opened(write_set(tmp_path, ["P"], OWN)).rule.palette(), OWN)


def test_predictions_that_were_copied_without_their_manifest_are_refused(tmp_path):
    root = write_set(tmp_path, ["P"])
    table = root / "masks/predictions.csv"
    write_lines(table, ["path,file_predicted", "../images/0a.png,000000_0a.png"])
    with pytest.raises(UserError, match="but not the hidden file"):
        opened(table)
    table.write_text(table.read_text().replace("file_predicted", "mask"))
    assert_true(opened(table, mask_rule=OF_POLYGONS), 1)
