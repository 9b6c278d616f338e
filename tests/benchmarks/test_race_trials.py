"""The long race: its recipe, and the trials that choose it."""

import json
from unittest.mock import Mock

import pytest
import yaml
from running import ROOT, checkpoint, run

from selfsight.benchmarks import race, race_trials
from selfsight.benchmarks.race_runs import Runner, recipe_entry

SET_BY_SIZE = {"model", "decoder_depth", "base_lr", "max_epoch", "batch_size", "max_batch_per_gpu", "crop_min"}


@pytest.mark.parametrize("large", ["pretrain_fast_vit_s", "pretrain_fast_vit_b"])
def test_the_long_race_has_only_the_settings_that_the_large_recipes_ship(large):
    ours, theirs = (yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text()) for name in ("race_long", large))
    assert {flag: ours[flag] for flag in ours.keys() - SET_BY_SIZE} == {
        flag: theirs[flag] for flag in theirs.keys() - SET_BY_SIZE
    }


def test_a_long_race_tunes_its_baseline_at_that_length():
    """Here the higher rate is the better one for up to 20 epochs."""

    def score(entry):
        return {"baseline-0.1": entry.epochs, "baseline-0.2": 21}.get(entry.name, 4 * entry.epochs)

    runner = Mock(model=(), pretrain=lambda entry, timed: entry.epochs, probe=score, finetune=score)
    result = race.Race(runner, "race_long --max_epoch 20", [0.1, 0.2], [1], [0], jobs=1, baseline_epochs=80).run()
    assert (result["baseline_lr"], result["speed_up"]["probe"]) == (0.1, 4)


def test_recipes_that_differ_in_a_flag_share_no_run(tmp_path):
    runner = Runner(tmp_path, "images", (), "cpu", 1)
    assert len({runner._home(recipe_entry(f"race_long {flags}")) for flags in ("", "-wd 0.1", "-wd 0.2")}) == 3


def test_a_trial_takes_its_own_model_and_scores_no_validation_image(clothes, tmp_path, monkeypatch, capsys):
    scripts = []

    def in_this_process(runner, command, environment, output):
        scripts.append(command[1].rpartition("main_")[2].removesuffix(".py"))
        run(scripts[-1], " ".join(command[2:]))
        return 7

    monkeypatch.setattr(Runner, "_time", in_this_process)
    monkeypatch.setattr("selfsight.benchmarks.race_runs.PROBE", "--cache_features --lr 0.1 --max_epoch 1")
    monkeypatch.setattr("selfsight.benchmarks.race_runs.FOLDS", 2)
    recipe = "race_long --method data2vec -m data2vec_vit_nano --masks_per_image 1 --batch_size 64 --max_epoch 1"
    argv = [recipe, "--root", str(clothes), "--output_dir", f"{tmp_path}/runs", "--device", "cpu"]
    for _ in range(2):
        race_trials.main([*argv, "--model_flags", "-m vit_nano --img_size 16 --patch_size 4"])
    (home,) = tmp_path.glob("runs/recipe-1ep-seed0-*")
    scores = json.loads((home / "folds" / "scores.json").read_text())
    assert scripts == ["pretrain", "lincls"] and list(scores) == ["cross_validation"]
    assert scores["cross_validation"]["images"] == 65
    assert checkpoint(home / "folds")["settings"]["model"] == "data2vec_vit_nano"
    line = f"Probe {scores['cross_validation']['acc1']['value']:.1f} after 1 epochs, 7 CPU seconds: {recipe}"
    assert capsys.readouterr().out.count(line) == 2
