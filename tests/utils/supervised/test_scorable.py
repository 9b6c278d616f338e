"""A set that can give no score is refused before training, by a dry run too; and no score outlives its weights."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from running import NANO, checkpoint, refused, run

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.targets import ClassLabels
from selfsight.utils.supervised.labelled import in_order_of

COUNT = 20
HELD_OUT = ImageSet(None, np.arange(COUNT)).hold_out()[1].rows.tolist()


@pytest.fixture
def flags_for(clothes, tmp_path):
    def write(heading, cell_of):
        paths = sorted(clothes.glob("train/*/*"))[:COUNT]
        rows = "".join(f"{path},{cell_of(row)}\n" for row, path in enumerate(paths))
        (tmp_path / "table.csv").write_text(f"path,{heading}\n{rows}")
        small = f"{NANO} --img_size 16 --batch_size 4 -accu 1 --num_workers 0"
        return f"--root {tmp_path}/table.csv {small} --dry_run --output_dir {tmp_path}/run"

    return write


def test_rare_labels_that_the_held_out_tenth_lacks(flags_for):
    flags = flags_for("labels", lambda row: "[]" if row in HELD_OUT else f"rare{row}") + " --task multilabel"
    message = refused("finetune", f"{flags} --folds 0")
    assert "among the 2 held-out images" in message and "--folds 5" in message and "write 0" not in message
    assert "every check has passed" in run("finetune", f"{flags} --folds 5")


def test_labels_that_only_unscored_images_have(flags_for):
    flags = flags_for("labels,split", lambda row: "rust,train_only" if row < 4 else "[],train")
    assert "among the 16 cross-validated images" in refused("finetune", f"{flags} --task multilabel")


def test_numbers_that_the_held_out_tenth_lacks(flags_for):
    flags = flags_for("age", lambda row: "NA" if row == HELD_OUT[0] else row)
    assert "can give no rmse" in refused("finetune", f"{flags} --task regress --folds 0")


def test_a_metric_that_needs_a_class_that_the_validation_set_lacks(flags_for):
    flags = flags_for("label,split", lambda row: f"{'ab'[row < 8]},{'val' if row < 4 else 'train'}")
    assert "The 4 validation images can give no auroc" in refused("finetune", f"{flags} --metric auroc")


def test_validation_depth_that_is_all_invalid(flags_for, tmp_path):
    for name, millimetres in (("near", 900), ("none", 0)):
        Image.fromarray(np.full((28, 28), millimetres, np.uint16)).save(tmp_path / f"{name}.png")
    flags = flags_for("depth,split", lambda row: "none.png,val" if row < 4 else "near.png,train")
    assert "No depth of the 4 validation images" in refused("finetune", f"{flags} --task depth")


def test_folds_of_fewer_epochs_do_not_score_a_run_that_was_made_longer(flags_for, tmp_path):
    flags = flags_for("label", lambda row: "ab"[row < 13]).replace("--dry_run", "--folds 2 --resume auto")
    found = []
    for epochs in (1, 2):
        run("finetune", f"{flags} --max_epoch {epochs}")
        temperature = checkpoint(tmp_path / "run", "best")["calibration"]["temperature"]
        found.append((list(json.loads((tmp_path / "run/scores.json").read_text())), temperature is not None))
    assert found == [(["cross_validation"], True), ([], False)]


def test_gapped_numbers_are_classes_if_the_task_says_so(flags_for):
    assert "every check has passed" in run(
        "finetune", flags_for("label", lambda row: 70 * (row % 2)) + " --task classify"
    )


def test_imagenets_folders_have_their_published_indices():
    folders = ImageSet(
        None, np.arange(2), ClassLabels(np.arange(2), ("n01443537", "n15075141"))
    )  # goldfish, toilet tissue
    assert in_order_of(folders, SimpleNamespace(classes=None, is_own=False), 1000).labels.tolist() == [1, 999]
