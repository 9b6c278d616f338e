"""A dry run counts what a supervised run does after its last step."""

import re
import shutil

import pytest
from running import NANO, checkpoint, run

from selfsight.utils.supervised import final_scores, scoring
from selfsight.utils.training import dry_run


def test_it_counts_the_images_that_are_scored_and_the_weights_that_are_loaded(tiny, clothes, tmp_path, monkeypatch):
    for split in ("train", "val"):
        shutil.copytree(clothes / split, tmp_path / split)
    sets = f"--root {tmp_path}/train --test_root {tmp_path}/val --folds 2"
    flags = f"{tiny} {NANO} {sets} --ema 0 --max_epoch 1 --output_dir {tmp_path}/run"
    monkeypatch.setattr(scoring, "try_evaluation", lambda *_: ([60.0], 0))  # a minute for each image
    monkeypatch.setattr(dry_run, "peak_memory", lambda _: 0)
    printed = run("finetune", f"{flags} --dry_run")

    scored, collect = [], final_scores.collect_records
    monkeypatch.setattr(
        final_scores, "collect_records", lambda *own, **options: scored.append(len(own[1])) or collect(*own, **options)
    )
    run("finetune", flags)
    hours, minutes = map(int, re.search(r"about (\d+):(\d+):", printed).groups())
    assert 60 * hours + minutes == sum(scored) == 90
    model = sum(tensor.nbytes for tensor in checkpoint(tmp_path / "run")["model"].values())
    file = (tmp_path / "run/checkpoint_last.pth").stat().st_size
    assert 2**20 * float(re.search(r"Peak memory: (\S+) MB", printed)[1]) == pytest.approx(file + model, rel=0.1)
