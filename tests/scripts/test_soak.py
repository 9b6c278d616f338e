"""The soak itself takes too long for CI. This keeps its commands valid, and its comparison able to fail."""

import importlib
import shutil

import torch
from running import checkpoint

from selfsight.models.methods import METHODS
from selfsight.models.tasks import TASKS
from selfsight.scripts.soak import differences
from selfsight.scripts.soak_runs import every_run


def test_its_commands_parse_and_cover_every_method_and_task(tmp_path):
    covered = set()
    for script, *flags in map(str.split, every_run(tmp_path).values()):
        values = importlib.import_module(f"selfsight.{script[:-3]}").build_parser().parse(flags).values()
        covered.add((script, values.get("method") or values.get("task")))
    supervised = {(script, task) for script in ("main_finetune.py", "main_lincls.py") for task in TASKS}
    assert covered == supervised | {("main_pretrain.py", method) for method in METHODS}


def test_it_notices_a_changed_bit_a_changed_score_and_a_lost_file(finetuned, tmp_path):
    folder = shutil.copytree(finetuned, tmp_path / "run")
    assert differences(folder, finetuned) == ""
    (folder / "scores.json").write_text("{}")
    assert differences(folder, finetuned) == "scores.json differs"
    best = checkpoint(folder, "best")
    bias = best["model"]["encoder.head.bias"]
    bias[0] = bias[0].nextafter(bias[0] + 1)
    torch.save(best, folder / "checkpoint_best.pth")
    assert differences(folder, finetuned) == "the model of checkpoint_best.pth differs"
    (folder / "report" / "predictions.csv").unlink()
    assert "report/predictions.csv" in differences(folder, finetuned)
