"""The quick start, on fewer images and for one epoch."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

import selfsight
from selfsight import main_pretrain
from selfsight.scripts import quickstart


def pixels(paths):
    return np.stack([np.asarray(Image.open(path)).ravel() for path in paths]) / 255


def test_it_prints_what_three_models_score_from_the_same_labels(sample, tmp_path, monkeypatch, capsys):
    few = replace(sample, train=sample.train.select(np.arange(200)), val=sample.val.select(np.arange(100)))
    shorter = ["--max_epoch", "1", "--knn_images", "0", "--patch_size", "14", "--batch_size", "500"]
    monkeypatch.setattr(quickstart, "open_built_in", lambda _: few)
    monkeypatch.setitem(quickstart.PROGRAMS, "main_pretrain.py", lambda flags: main_pretrain.main([*flags, *shorter]))
    monkeypatch.chdir(tmp_path)
    quickstart.main()
    printed = [float(figure) for figure in re.findall(r"^  [AT].* ([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)]

    monkeypatch.chdir(quickstart.FOLDER)
    rows, paths = list(csv.DictReader(Path("labelled.csv").read_text().splitlines())), sorted(Path().glob("test/*/*"))
    truth = np.array([path.parent.name for path in paths])
    known = pixels(row["path"] for row in rows), [row["label"] for row in rows]
    linear = LogisticRegression(max_iter=1000).fit(*known).score(pixels(paths), truth)
    assert len(rows) == len(paths) == 100 and printed[0] >= round(100 * linear, 1) > 50
    for name, accuracy in zip(("untrained", "model"), printed[1:], strict=True):
        model = selfsight.load(f"{name}/checkpoint_best.pth")
        assert accuracy == pytest.approx(
            100 * (np.array(model.classes)[model.predict(paths).argmax(1)] == truth).mean()
        )
