"""The paired intervals of tools.compare, and the metrics that it finds."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from running import metrics, refused, run
from scipy import stats

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks import TASKS
from selfsight.tools.compare import paired_difference
from selfsight.utils.evaluation.scores import Scored
from selfsight.utils.runs.results import Result
from selfsight.utils.runs.run_folder import RunFolder


def result_of(folder, sample, is_right, groups=None, role="test", order=slice(None)):
    """A run with these answers, which it gave in this order."""
    task, items = TASKS["classify"]("ab"), np.arange(len(is_right))
    found = task.record(torch.eye(2)[(items + ~is_right) % 2], torch.tensor(items % 2))
    records = {key: value.numpy() for key, value in found.items()}
    records |= {"items": items, "loss": np.zeros(len(items)), "known": np.ones(len(items), int)}
    images = ImageSet(sample.val.source, sample.val.rows[items], groups=groups)
    folder.mkdir()
    scored = Scored(task, {key: value[order] for key, value in records.items()}, images)
    entry = scored.report(RunFolder(folder, writes=True), "report_test" if role == "test" else "report")
    (folder / "scores.json").write_text(json.dumps({role: entry}))
    return [Result(folder, {}, [])]


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr(TASKS["classify"], "confusion", lambda *_: None)


@pytest.mark.parametrize(("role", "metric", "factor"), [("test", "test_acc1", 1), ("cross_validation", "cv_acc1", 1.2)])
@pytest.mark.parametrize("size", [1, 3])
def test_accuracies_get_the_interval_of_a_paired_t_test_on_the_groups(sample, tmp_path, role, metric, factor, size):
    rng = np.random.default_rng(0)
    first, second = rng.random((2, 120)) < 0.8
    groups = np.arange(120) // size if size > 1 else None
    one = result_of(tmp_path / "a", sample, first, groups, role)
    other = result_of(tmp_path / "b", sample, second, groups, role, rng.permutation(120))
    by_group = (100 * is_right.reshape(-1, size).mean(1) for is_right in (first, second))
    low, high = stats.ttest_rel(*by_group).confidence_interval()
    assert paired_difference(one, other, metric) == pytest.approx(((low + high) / 2, factor * (high - low) / 2))


@pytest.mark.parametrize("metric", ["test_acc1", "test_balanced_acc1"])
def test_runs_that_never_disagree_may_still_differ(sample, tmp_path, metric):
    one, other = (result_of(tmp_path / name, sample, np.arange(20) < 15) for name in "ab")
    assert paired_difference(one, other, metric) == pytest.approx(
        (0, 100 * stats.binomtest(0, 20).proportion_ci().high)
    )


def test_a_report_without_counts_is_paired_by_its_blocks(sample, tmp_path):
    first, second = np.random.default_rng(0).random((2, 30)) < 0.6  # each image is a block
    one, other = result_of(tmp_path / "a", sample, first), result_of(tmp_path / "b", sample, second)
    file = tmp_path / "a" / "report_test" / "jackknife.json"
    file.write_text(json.dumps({key: json.loads(file.read_text())[key] for key in ("set", "replicates")}))
    low, high = stats.ttest_rel(100 * first, 100 * second).confidence_interval()
    assert paired_difference(one, other, "test_acc1")[1] == pytest.approx((high - low) / 2)


def test_two_cross_validated_probes_and_their_later_evaluations(clothes, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = shutil.copytree(clothes / "train", tmp_path / "images")
    for name, flags in {"a": "--max_epoch 10", "b": "--max_epoch 1 --pool avg"}.items():
        shared = f"{root} --pretrained {pretrained}/encoder --knn --folds 2 --num_workers 0"
        run("lincls", f"{shared} {flags} --output_dir {name}")

    *table, _, line = run("compare", "a b --metric knn_acc1").splitlines()
    expected = [metrics(name)[0]["knn_acc1"] for name in "ab"]
    assert [float(row.split()[3]) for row in table[1:]] == pytest.approx(expected, 1e-3)
    assert "keep none for knn_acc1" in line
    assert run("compare", "a b --metric balanced_acc1") == run("compare", "a b --metric cv_balanced_acc1")
    listed = re.search(r"They have (.*)\.", refused("compare", "a b --metric miou"))[1].split(", ")
    assert listed == ["cv_acc1", "cv_acc5", "cv_balanced_acc1", "cv_f1", "knn_acc1", "loss"]
    for row in csv.DictReader(run("compare", f"a b --format csv --metric {' '.join(listed)}").splitlines()):
        assert all(row[name] for name in listed)

    right = []
    for name in "ab":
        flags = f"--root {clothes}/val --pretrained {name}/checkpoint_best.pth --output_dir {name} --num_workers 0"
        run("finetune", f"--eval {flags}")
        rows = csv.DictReader((tmp_path / name / "report_eval" / "predictions.csv").read_text().splitlines())
        right.append([100 * (row["truth"] == row["predicted"]) for row in sorted(rows, key=lambda row: row["path"])])
    low, high = stats.ttest_rel(right[1], right[0]).confidence_interval()
    assert f"({low:+.3g} to {high:+.3g}, paired" in run("compare", "a b --metric eval_acc1")
    assert "cv_acc1 or eval_acc1" in refused("compare", "a b --metric acc1")
