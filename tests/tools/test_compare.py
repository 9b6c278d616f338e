"""tools.compare."""

import csv
import itertools
import shutil
import statistics
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image
from running import NANO, checkpoint, metrics, refused, run

from selfsight.models.tasks import TASKS
from selfsight.models.tasks.regress import Regress
from selfsight.models.tasks.task import LOWER


def test_seeds_share_a_row_and_other_runs_do_not(pretrained, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    probe = f"{tiny} --pretrained {pretrained}/encoder --cache_features --base_lr 5"
    names = {"s1": "--seed 1", "s2": "--seed 2 --print_freq 3", "=a|$b$": "--seed 1 --base_lr 0.5"}
    for name, flags in names.items():
        run("lincls", f"{probe} {flags} --output_dir '{name}'")
    run("lincls", f"{probe} --seed 3 --output_dir s3", stop=6)
    run("lincls", f"{probe} --eval --pretrained s1/checkpoint_last.pth --output_dir s2")
    runs = "s1 s2 s1/ '=a|$b$' s3"
    rows = list(csv.DictReader(run("compare", f"{runs} --format csv --output curves.png").splitlines()))
    assert list(rows[0]) == [
        "run",
        "seeds",
        "epochs",
        "acc1",
        "acc1_std",
        "train_minutes",
        "train_minutes_std",
        "base_lr",
    ]
    assert [(row["run"], row["seeds"], row["epochs"], row["base_lr"]) for row in rows] == [
        ("s{1,2}", "2", "2", "5.0"),
        ("'=a|$b$", "1", "2", "0.5"),
        ("s3", "1", "1 of 2", "5.0"),
    ]
    best = [checkpoint(name, "best")["best"] for name in ("s1", "s2")]
    scores = [found["acc1"] for found in best]
    assert [float(rows[0][key]) for key in ("acc1", "acc1_std")] == pytest.approx(
        [statistics.mean(scores), statistics.stdev(scores)], 1e-5
    )
    loss = metrics("s1")[best[0]["epoch"] - 1]["val_loss"]
    assert f"{loss:.4g}" in run("compare", "s1 --metric val_loss")
    assert r"| =a\|\$b\$ | 1 |" in run("compare", f"{runs} --format markdown")
    assert (np.asarray(Image.open("curves.png")) == (31, 119, 180)).all(2).any()  # the first line's colour

    assert "knn_acc1" in run("compare", f"s1 {pretrained} --output curves.png --overwrite")
    assert "They have acc1" in refused("compare", "s1 --metric miou")
    assert "not a run folder" in refused("compare", f"s1 {pretrained}/encoder")


def test_runs_on_what_one_path_held_at_different_times_are_no_seeds(pretrained, tiny, clothes, tmp_path):
    root = shutil.copytree(clothes, tmp_path / "data")
    probe = f"{tiny} --root {root} --pretrained {pretrained}/encoder --cache_features --max_epoch 1"

    def seeds_after(seed):
        run("lincls", f"{probe} --seed {seed} --output_dir {tmp_path}/{seed}")
        folders = " ".join(f"{tmp_path}/{number}" for number in range(seed + 1))
        return [int(row["seeds"]) for row in csv.DictReader(run("compare", f"{folders} --format csv").splitlines())]

    assert seeds_after(0) == [1]
    (tmp_path / "0" / "checkpoint_last.pth").rename(tmp_path / "kept.pth")
    assert seeds_after(1) == [2]
    (tmp_path / "kept.pth").rename(tmp_path / "0" / "checkpoint_last.pth")
    next(root.glob("train/bag/*.png")).rename(root / "train" / "bag" / "another.png")
    assert seeds_after(2) == [2, 1]
    next(root.glob("val/bag/*.png")).unlink()
    assert seeds_after(3) == [2, 1, 1]


def test_a_metric_and_a_setting_of_one_name_get_two(finetuned, tmp_path):
    config = shutil.copytree(finetuned, tmp_path / "other") / "config.yaml"
    config.write_text(config.read_text().replace("loss: ce", "loss: bce"))
    rows = csv.DictReader(run("compare", f"{finetuned} {config.parent} --metric loss --format csv").splitlines())
    assert [(float(row["loss"]) > 0, row["loss_setting"]) for row in rows] == [(True, "ce"), (True, "bce")]


def test_a_plugins_metric_keeps_its_direction_without_the_plugin(tiny, clothes, tmp_path, monkeypatch):
    errors = itertools.chain([3.0, 1.0], itertools.repeat(2.0))

    class Estimate(Regress):
        directions: ClassVar = {"error": LOWER}

        def metrics(self, records):
            return {"error": next(errors)}

    rows = [f"{path},{number}" for number, path in enumerate(sorted(clothes.glob("train/*/*.png")))]
    (tmp_path / "sizes.csv").write_text("\n".join(["path,size", *rows]))
    with monkeypatch.context() as patch:
        patch.setitem(TASKS, "estimate", Estimate)
        flags = f"--root {tmp_path}/sizes.csv --task estimate --max_epoch 3 --eval_epoch 1 --ema 0 --folds 0"
        run("finetune", f"{tiny} {NANO} {flags} --output_dir {tmp_path}/run")
    (row,) = csv.DictReader(run("compare", f"{tmp_path}/run --format csv").splitlines())
    assert float(row["error"]) == checkpoint(tmp_path / "run", "best")["best"]["error"] == 1


def test_the_time_is_shown_only_where_the_steps_ran_the_encoder(finetuned, tiny, pretrained, tmp_path):
    run("lincls", f"{tiny} --pretrained {pretrained}/encoder --knn --output_dir {tmp_path}")
    tuned, probed = csv.DictReader(run("compare", f"{finetuned} {tmp_path} --format csv").splitlines())
    seconds = sum(64 / line["images_per_s"] for line in metrics(finetuned))
    assert float(tuned["train_minutes"]) == pytest.approx(seconds / 60, 1e-4) and not probed["train_minutes"]
    header, row = (line.split() for line in run("compare", f"{tmp_path} --metric knn_acc1").splitlines())
    assert header[3:] == ["knn_acc1"] and float(row[3]) == pytest.approx(metrics(tmp_path)[0]["knn_acc1"])
