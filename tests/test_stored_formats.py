"""What users have stored must open in every later release.

format_1/ holds a stopped run of each script, an export and a pack, all made from the bundled sample. expected.json
has what the unbroken runs ended with. Never rewrite these files: a new format version gets a folder of its own.
"""

import csv
import importlib
import json
import shutil

import pytest
from running import ROOT, checkpoint, metrics, resumed_steps, run

from selfsight.data.readers.layouts import open_splits

STORED = ROOT / "tests" / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
SCRIPTS = ("pretrain", "finetune", "lincls")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_stored_checkpoint_resumes_to_the_end_of_its_unbroken_run(script, tmp_path):
    shutil.copytree(STORED / script, tmp_path, dirs_exist_ok=True)
    expected, before = EXPECTED[script], checkpoint(tmp_path)
    assert before["format_version"] == 1
    assert resumed_steps(run(script, f"--resume {tmp_path}/checkpoint_last.pth --num_workers 0")) == [expected["step"]]

    last_line, after = metrics(tmp_path)[-1], checkpoint(tmp_path)["model"]
    assert {key: last_line[key] for key in expected["last_line"]} == pytest.approx(expected["last_line"], rel=1e-3)
    # How far the weights moved shows that the optimiser's state was restored too.
    moves = [after[name] - tensor for name, tensor in before["model"].items() if tensor.is_floating_point()]
    assert sum(float(move.square().sum()) for move in moves) ** 0.5 == pytest.approx(expected["distance"], rel=1e-3)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_stored_config_gives_the_settings_of_its_run(script):
    parser = importlib.import_module(f"selfsight.main_{script}").build_parser()
    values, saved = parser.parse(["--config", f"{STORED}/{script}/config.yaml"]).values(), checkpoint(STORED / script)
    assert {flag: values[flag] for flag in saved["settings"]} == saved["settings"]


def test_a_stored_export_labels_a_stored_pack(tmp_path):
    truths, classes, chances = zip(*EXPECTED["predictions"], strict=True)
    images = open_splits(f"{STORED}/pack").train
    assert tuple(images.classes[label] for label in images.labels) == truths
    run("predict", f"--pretrained {STORED}/export --root {STORED}/pack --output {tmp_path}/top.csv --num_workers 0")
    rows = list(csv.DictReader((tmp_path / "top.csv").read_text().splitlines()))
    assert tuple(row["class_1"] for row in rows) == classes
    assert [float(row["probability_1"]) for row in rows] == pytest.approx(chances, abs=1e-4)
