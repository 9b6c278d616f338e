"""A slip in a typed label is refused, and true names that are alike are not."""

import json
import shutil

import pytest
from running import NANO, refused, run

from selfsight.data.sets.misspellings import is_short_for, is_slip

PROBE = f"{NANO} --pretrained random --img_size 32 --img_dim 1 --num_workers 0 --folds 2"


@pytest.mark.parametrize(
    "pair",
    [
        *("raod|road", "cars|car", "Residental|Residential", "forrest|forest", "rivet|river", "orad|road"),
        *("Annual Crop|AnnualCrop", "Pasture?|Pasture", "leaf-mold|leaf_mold", "late blihgt|late blight"),
    ],
)
def test_slips(pair):
    first, second = pair.split("|")
    assert is_slip(first, second) and is_slip(second, first)


@pytest.mark.parametrize(
    "pair",
    [
        *("cat|car", "type I|type II", "grade_a|grade_b", "stage1|stage2", "n01440764|n01440765", "HER2+|HER2-"),
        *("Tomato___Early_blight|Potato___Early_blight", "male|female", "1-12|11-2", "road|road sign", "stop|pots"),
    ],
)
def test_other_classes(pair):
    first, second = pair.split("|")
    assert not is_slip(first, second) and not is_slip(second, first)


def test_a_word_that_is_cut_short():
    assert is_short_for("Resid", "Residential") and is_short_for("resid.", "Residential")
    others = [("car", "carpet"), ("road", "road sign"), ("Annual", "AnnualCrop"), ("Residential", "Resid")]
    assert not any(is_short_for(*pair) for pair in others)


def table_with(folder, clothes, changed):
    paths = [path for name in ("boot", "dress") for path in sorted((clothes / "train" / name).iterdir())]
    labels = [*changed, *(path.parent.name for path in paths[len(changed) :])]
    lines = [f"{path},{label}\n" for path, label in zip(paths, labels, strict=True)]
    (folder / "labels.csv").write_text("".join(["path,label\n", *lines]))
    return f"{folder}/labels.csv {PROBE} --output_dir {folder}/run", paths


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_every_slip_in_a_table_is_named_with_its_image(task, clothes, tmp_path):
    flags, paths = table_with(tmp_path, clothes, ["bot", "dres", "dres", "unsure?"])
    error = refused("lincls", f"{flags} --task {task} --dry_run")
    assert f"'bot', as for {paths[0]}, may be a slip for 'boot'" in error and "slip for 'dress'" in error
    assert f"'unsure?', as for {paths[3]}, may stand for no label" in error


def test_the_flag_keeps_a_similar_label_and_a_resume_does_not_ask_again(clothes, tmp_path):
    flags, _ = table_with(tmp_path, clothes, ["boat"])
    assert "3 classes" in run("lincls", f"{flags} --accept_similar_labels")
    assert "has finished" in run("lincls", f"{flags} --resume auto")


def test_a_label_that_three_images_have_is_meant(clothes, tmp_path):
    assert "3 classes" in run("lincls", f"{table_with(tmp_path, clothes, ['boat'] * 3)[0]} --dry_run")


def test_a_slip_in_a_polygons_label(clothes, tmp_path):
    (root := tmp_path / "drawn").mkdir()
    for number, path in enumerate(sorted((clothes / "val" / "bag").iterdir())):
        shutil.copy(path, root / f"{number}.png")
        shape = {"label": "raod" if number == 3 else "road", "points": [[0, 0], [20, 0], [0, 20]]}
        (root / f"{number}.json").write_text(json.dumps({"shapes": [shape]}))
    error = refused("lincls", f"{root} {PROBE} --task segment --output_dir {tmp_path}/run")
    assert f"'raod', as for {root}/3.png, may be a slip for 'road'" in error
    assert "may be a slip for 'road'" in run("check_data", f"--root {root} --task segment --num_workers 0")
