"""What users have stored must open in every later release.

format_1/ holds a stopped run of each script, an export and a pack, all made from the bundled sample. expected.json
has what the unbroken runs ended with. format_1_6427e94/ has the same for every method and task, in the folders as that
release left them, without a manifest. Never rewrite these files: a new format version gets a folder of its own.
"""

import csv
import importlib
import json
import re
import shutil

import pytest
import torch
from running import ROOT, checkpoint, digest, metrics, refused, resumed_steps, run

from selfsight.data.readers.layouts import open_splits

STORED = ROOT / "tests" / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
LATER = ROOT / "tests" / "format_1_6427e94"
ENDS = json.loads((LATER / "expected.json").read_text())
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


def stopped_run(name, folder):
    """Its script, and the flags that say where it and its inputs are now."""
    shutil.copytree(LATER / "stopped" / name, folder, dirs_exist_ok=True)
    saved = checkpoint(folder)["settings"]
    root = LATER / "scenes" / saved["root"].partition("scenes")[2].lstrip("/")
    teacher = f"--teacher {STORED}/export" if "teacher" in saved else ""
    return name.partition("_")[0], f"--root {root} {teacher} --output_dir {folder} --num_workers 0"


@pytest.mark.parametrize("name", ENDS)
def test_a_released_run_of_every_method_and_task_resumes_to_its_end(name, tmp_path):
    script, flags = stopped_run(name, tmp_path)
    printed = run(script, f"{flags} --resume auto")
    assert resumed_steps(printed) == [5] and "backed up" not in printed
    assert set(re.findall(r"--(\w+) was ", printed)) <= {"root", "teacher", "output_dir"}
    last_line = metrics(tmp_path)[-1]
    for key, expected in ENDS[name].items():
        assert last_line[key] == (pytest.approx(expected, rel=1e-3) if isinstance(expected, float) else expected), key
    assert not list(tmp_path.glob("selfsight_*")) and not list(tmp_path.glob("features_*"))
    assert not checkpoint(tmp_path).get("calibration")  # which would change the probabilities that it gives


@pytest.mark.parametrize("name", ENDS)
def test_overwrite_replaces_a_released_run_and_spares_the_users_files(name, tmp_path):
    script, flags = stopped_run(name, folder := tmp_path / "run")
    config, before = shutil.copy(folder / "config.yaml", tmp_path / "again.yaml"), checkpoint(folder)["run_id"]
    own = [folder / file for file in ("notes.txt", "split.csv", "pictures/mine.png", "report/a.csv", "encoder/README")]
    for file in own:
        file.parent.mkdir(exist_ok=True)
        file.write_text("path,split\r\n")
    own.append(shutil.copy(folder / "checkpoint_last.pth", folder / "checkpoint_keep.pth"))
    kept = {path: value for path, value in digest(folder).items() if path in own}

    flags += f" --config {config} --pretrained random --max_epoch 1"
    assert "already holds a run" in refused(script, flags)
    run(script, f"{flags} --overwrite")
    assert len(kept) == len(own) and kept.items() <= digest(folder).items()
    checkpoints = {torch.load(path, weights_only=True)["run_id"] for path in folder.rglob("*.pth") if path not in own}
    assert len(checkpoints) == 1 and before not in checkpoints
    assert [line["epoch"] for line in metrics(folder) if "loss" in line] == [1]
