"""Thousands of labels, of which each image has a few."""

import numpy as np
import pytest
import torch
from peaks import python_peak
from running import run
from sklearn import metrics as reference

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.multilabel import MultiLabel, MultiLabelOptions
from selfsight.utils.evaluation.intervals import deal_blocks
from selfsight.utils.evaluation.scores import Scored


def open_table(folder, cells):
    """Every fifth row is for validation."""
    lines = [f"{row}.png,{cell},{'train' if row % 5 else 'val'}\n" for row, cell in enumerate(cells)]
    (folder / "labels.csv").write_text("path,labels,split\n" + "".join(lines))
    for row in range(len(cells)):
        (folder / f"{row}.png").touch()
    return open_splits(str(folder / "labels.csv"), table=TableOptions(holds="labels"))


def test_a_tables_memory_follows_the_labels_that_are_present(tmp_path):
    rows, each = 5000, 4  # and so 20,000 labels
    cells = ["|".join(f"l{each * row + n}" for n in range(each)) for row in range(rows)]
    with python_peak() as peak:
        splits = open_table(tmp_path, cells)
        train, options = splits.train, MultiLabelOptions(balance_classes=True)
        weights = MultiLabel.study(train.targets.to_study(), train.classes, options)["class_weights"]
        MultiLabel(train.classes).require_scorable(splits.val.targets, len(splits.val), "validation")
        train.fingerprint()
    assert peak.bytes < rows * len(train.classes) / 4
    assert [weights[train.classes.index(name)] for name in ("l0", "l4")] == [4000, 3999]
    assert [train.classes[label] for label in train.targets.of_batch([0])[0].nonzero()[0]] == ["l4", "l5", "l6", "l7"]


def test_sparse_labels_have_the_counts_and_the_fingerprint_of_dense_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.data.sets.table_targets.CELLS_AT_ONCE", 9)
    targets = open_table(tmp_path, ["a", "c|a", "", "[]", "c|a"]).train.targets.in_order("cba", "the model")
    dense = np.int8([[1, 0, 1], [-1, -1, -1], [0, 0, 0], [1, 0, 1]])
    assert targets.counts().tolist() == [[1, 3, 1], [2, 0, 2]]
    assert b"".join(targets.identity_in_parts()) == dense.tobytes()


def records_of(task, images=90):
    """With ties, unknown labels, and labels that one image has, or none, or all."""
    rng, labels = np.random.default_rng(0), len(task.names)
    truth = (rng.random((images, labels)) < np.linspace(0, 1, labels) ** 3).astype(np.float32)
    truth[:, 1] = np.arange(images) == 7
    logits = (truth + rng.normal(-0.5, 1, truth.shape)).round(1).astype(np.float32)
    truth[rng.random(truth.shape) < 0.1] = -1
    found = {key: value.numpy() for key, value in task.record(torch.tensor(logits), torch.tensor(truth)).items()}
    return found | {"items": np.arange(images), "loss": np.zeros(images), "known": (truth >= 0).sum(1)}, logits, truth


def by_scikit_learn(logits, truth):
    pairs = [(t[t >= 0], own[t >= 0]) for t, own in zip(truth.T, logits.T, strict=True) if 0 in t and 1 in t]
    scores = (reference.average_precision_score, reference.roc_auc_score, lambda t, own: reference.f1_score(t, own > 0))
    return [100 * np.mean([score(*pair) for pair in pairs]) for score in scores]


def test_the_scores_and_their_replicates_are_scikit_learns():
    task = MultiLabel("abcdef")
    records, logits, truth = records_of(task)
    assert list(task.metrics(records).values()) == pytest.approx(by_scikit_learn(logits, truth))
    blocks = deal_blocks(records["items"])
    replicates = task.replicates(records, blocks)
    for block in (0, 29, blocks[7]):
        expected = by_scikit_learn(logits[blocks != block], truth[blocks != block])
        assert [own[block] for own in replicates.values()] == pytest.approx(expected)


def test_an_interval_does_not_rank_the_images_again_for_each_block(monkeypatch):
    task, metrics, calls = MultiLabel("abcdef"), MultiLabel.metrics, []
    records, *_ = records_of(task)
    monkeypatch.setattr(MultiLabel, "metrics", lambda *arguments: calls.append(None) or metrics(*arguments))
    found = Scored(task, records, ImageSet(None, records["items"])).entry()["map"]
    assert found["low"] < found["value"] < found["high"] and len(calls) == 1


def test_a_report_of_many_labels_lists_each_images_own():
    task = MultiLabel([f"l{label}" for label in range(1000)])
    logits, truth = torch.full((1, 1000), -9.0), torch.zeros(1, 1000)
    logits[0, [5, 6, 7, 8, 9]], truth[0, [7, 900]] = torch.tensor([2.0, 1, 0, -1, -2]), 1
    header, rows = task.per_image({key: value.numpy() for key, value in task.record(logits, truth).items()})
    assert dict(zip(header, *rows, strict=True)) == {
        "truth": "l7|l900",
        "truth_probabilities": "0.5|0.000123",
        "likeliest": "l5|l6|l7|l8|l9",
        "likeliest_probabilities": "0.881|0.731|0.5|0.269|0.119",
    }


def test_check_data_counts_each_label(clothes, tmp_path):
    rows = zip(clothes.glob("val/*/*"), ["a|b", "a", "?", "[]"], strict=False)
    (tmp_path / "labels.csv").write_text("path,labels\n" + "".join(f"{path},{cell}\n" for path, cell in rows))
    printed = run("check_data", f"--task multilabel --root {tmp_path}/labels.csv --num_workers 0")
    assert "b: 1 with it, 2 without, 1 unknown" in printed
