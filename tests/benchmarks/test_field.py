import json
import math
import shutil

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from test_manual import benchmark_flags

import selfsight
from selfsight.benchmarks import field
from selfsight.benchmarks.field import Curve, labels_to_match


def test_the_baselines_labels_are_read_off_its_curve_on_a_log_scale():
    baseline = Curve("frozen", {10: [[50.0]], 100: [[70.0]], 1000: [[80.0]]}, 0)
    assert labels_to_match(baseline, 60) == pytest.approx(math.sqrt(10 * 100))
    assert labels_to_match(baseline, 70) == pytest.approx(100)
    assert labels_to_match(baseline, 81) == math.inf


def test_the_interval_counts_draws_and_not_seeds():
    curve = Curve("adapted", {10: [[1.0, 2.0, 6.0], [3.0, 4.0, 4.0]]}, 0)
    assert curve.margin(10) == pytest.approx(4.303 * np.std([2, 3, 5], ddof=1) / math.sqrt(3), rel=1e-3)


def test_it_adapts_without_labels_scores_on_val_and_reuses_its_runs(clothes, pretrained, tmp_path, capsys):
    words = [*benchmark_flags("field", clothes), f"--pretrained={pretrained}/encoder", f"--output_dir={tmp_path}"]
    words += ["--img_size=32", "--draws=2", "--device=cpu"]
    words += ["--adapt", "adapted=--config adapt --max_epoch 1 --num_workers 0"]
    for started in (1, 0):
        field.main(words)
        printed = capsys.readouterr()
        assert printed.err.count("Running main_pretrain") == started
    assert "65 training and 0 validation images, no labels" in next(tmp_path.glob("runs/adapt_*.log")).read_text()
    assert "| adapted |" in printed.out and (tmp_path / "field.png").exists()

    model = selfsight.load(pretrained / "encoder", crop_pct=1)
    train, val = (sorted(clothes.glob(f"{split}/*/*.png")) for split in ("train", "val"))
    centred = [model.embed(paths) - model.embed(train).mean(0) for paths in (train, val)]
    known, new = (features / np.linalg.norm(features, axis=1, keepdims=True) for features in centred)
    fits = (LogisticRegression(C=c, max_iter=1000).fit(known, [p.parent.name for p in train]) for c in (10, 100, 1000))
    frozen = json.loads((tmp_path / "field.json").read_text())[clothes.name][0]
    assert frozen["accuracies"]["65"][0][0] in [100 * fit.score(new, [p.parent.name for p in val]) for fit in fits]


def test_a_set_without_val_is_refused_before_any_run(clothes, tmp_path, capsys):
    shutil.copytree(clothes / "train", tmp_path / "set")
    with pytest.raises(SystemExit):
        field.main(["--root", str(clothes), str(tmp_path / "set"), f"--output_dir={tmp_path}/out"])
    assert "needs train/ and val/" in capsys.readouterr().err and not (tmp_path / "out").exists()
