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
