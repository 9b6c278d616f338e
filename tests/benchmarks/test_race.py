"""The race's arithmetic, its runs through the real scripts, and what won it."""

import json
import threading
from unittest.mock import Mock

import numpy as np
import preloaded
import pytest
import torch
import yaml
from building import NANO, build_method, make_batch
from PIL import Image
from running import ROOT, assert_same_run, checkpoint, metrics, run, torchrun
from test_manual import benchmark_flags

from selfsight.benchmarks import race, race_runs
from selfsight.benchmarks.race_runs import Entry, Runner
from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.encoders.vit import forward_vit
from selfsight.models.methods.mae import MAEOptions


def curve(*points):
    return [{"seconds": seconds, "probe": scores} for seconds, *scores in points]


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (curve((10, 40, 42), (30, 50, 52), (60, 52, 54)), 120 / 45),  # half-way from the second budget to the third
        (curve((10, 53, 53), (30, 55, 55)), 12),
        (curve((10, 40, 42), (30, 49, 54)), None),  # one seed is not the mean
    ],
)
def test_the_speed_up_is_read_from_the_means(recipe, expected):
    assert race.speed_up(curve((40, 45, 45), (120, 51, 53)), recipe, "probe") == expected


def test_a_small_race_reports_what_its_runs_logged_and_repeats_none(clothes, tmp_path, capsys, monkeypatch):
    for module in (race, race_runs):
        monkeypatch.setattr(module, "BASELINE_BATCH", 32)
    monkeypatch.setattr(race.Race, "has_time_left", lambda *_: False)  # at this size, times are noise
    for name in ("PROBE", "FINETUNE"):
        monkeypatch.setattr(race_runs, name, f"{getattr(race_runs, name)} --max_epoch 3")
    timed = Runner._time

    def launch(runner, command, environment, output):
        """Only pre-training's time is read, so the other scripts may skip their imports."""
        if command[1].endswith("main_pretrain.py"):
            return timed(runner, command, environment, output)
        preloaded.python(*command[1:])
        return 0

    monkeypatch.setattr(Runner, "_time", launch)
    (tmp_path / "mine.yaml").write_text("optimizer: muon\nbatch_size: 32\ngrad_accumulate: 1\nmax_epoch: 1")
    monkeypatch.chdir(tmp_path)
    flags = f"--recipe {tmp_path}/mine.yaml --output_dir {tmp_path}/runs"
    flags += " --seeds 3 --budgets 1 --learning_rates 0.01 --labels 10 --jobs 1 --baseline_epochs 2"
    argv = [
        *benchmark_flags("race", clothes),
        *flags.split(),
        "--model_flags",
        "-m vit_nano --img_size 16 --patch_size 8",
    ]
    race.main(argv)
    result = json.loads((tmp_path / "race.json").read_text())
    for lane, name in (("untrained", "untrained-0ep"), ("baseline", "baseline-0.01-2ep"), ("recipe", "recipe-1ep")):
        (home,), (point,) = tmp_path.glob(f"runs/{name}-seed3-*"), result["curves"][lane]
        assert (point["probe"], point["finetune"]) == tuple(
            [metrics(home / s)[-1]["acc1"]] for s in ("lincls", "finetune")
        )
        assert (point["seconds"] > 1) == (lane != "untrained")
    assert checkpoint(home / "pretrain")["settings"]["optimizer"] == "muon"
    assert checkpoint(home / "finetune")["data"]["images"] == 10
    assert Image.open(tmp_path / "race.png").size == (900, 340) and capsys.readouterr().out.count("pretrain ") == 2
    race.main(argv)
    assert "pretrain " not in capsys.readouterr().out and json.loads((tmp_path / "race.json").read_text()) == result


@pytest.mark.parametrize(
    ("gain", "lengths", "ratio"), [(3, [4, 5, 7], 20 / (20 / 3)), (0.5, [4, 5, 7, 9, 12, 15, 19], None)]
)
def test_a_recipe_that_falls_short_trains_for_longer(gain, lengths, ratio, tmp_path):
    """In this race an epoch takes a second, and adds a point for the baseline and `gain` points for the recipe."""

    def score(entry):
        return entry.epochs * {"recipe": gain, "baseline-0.2": 1}.get(entry.name, 0.1)

    (tmp_path / "mine.yaml").write_text("max_epoch: 4")
    runner = Mock(model=(), pretrain=lambda entry, timed: entry.epochs, probe=score, finetune=score)
    result = race.Race(runner, f"{tmp_path}/mine.yaml", [0.1, 0.2, 0.4], [1], [0, 1], jobs=2).run()
    assert result["baseline_lr"] == 0.2 and [point["epochs"] for point in result["curves"]["recipe"]] == lengths
    assert result["speed_up"]["probe"] == pytest.approx(ratio)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--budgets 0", "above 0"), ("--recipe nope", "--recipe nope is neither"), ("", "has 65 training images")],
)
def test_a_race_that_cannot_run_is_refused_at_once(flags, words, clothes, capsys):
    with pytest.raises(SystemExit):
        race.main(["--root", str(clothes), *flags.split()])
    assert words in capsys.readouterr().err


def test_a_stopped_race_ends_its_run_and_records_nothing(clothes, tmp_path):
    runner = Runner(tmp_path, str(clothes), ("-m", "vit_nano", "--img_size", "32"), "cpu", 65, 10)
    threading.Timer(1, runner.stop).start()
    with pytest.raises(SystemExit, match="did not finish"):
        runner.pretrain(Entry("endless", ("--batch_size", "8", "-accu", "1"), 10**5, 0))
    assert not list(tmp_path.glob("*/*.json"))


def test_typed_flags_overrule_what_a_recipe_sets_for_its_own_method_optimiser_and_length(tiny, tmp_path):
    flags = f"{tiny} -m vit_nano --patch_size 8 --knn_images 0 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/a --config race_fast -opt adamw --method simmim", stop=2)
    assert not checkpoint(tmp_path / "a")["settings"].keys() & {"momentum", "zero_init", "predict_ratio"}
    assert "8 images are too few" in run("pretrain", f"{flags}/c --config race_fast --batch_size 8", stop=2)
    run("pretrain", f"{flags}/b --config pretrain_fastmim_vit_b_800ep", stop=2)
    assert checkpoint(tmp_path / "b")["settings"]["wp_epoch"] == 0.2


def test_the_winner_names_no_data_model_or_seed():
    named = yaml.safe_load((ROOT / "configs" / "race_fast.yaml").read_text()).keys()
    assert not named & {"dataset", "root", "model", "img_size", "patch_size", "seed"}


def test_predicting_fewer_patches_is_mae_on_an_image_without_the_others():
    torch.manual_seed(0)
    method = build_method("mae", NANO, {"predict_ratio": 0.25})
    batch = make_batch(method, NANO)
    some, ids = method.predict(batch["images"], batch["ids_shuffle"])
    assert torch.equal(ids, batch["ids_shuffle"][:, 6:12]) and MAEOptions(predict_ratio=0.25).lr_factor == 1
    torch.testing.assert_close(some, method.predict(batch["images"], batch["ids_shuffle"][:, :12], every_patch=True)[0])


def test_decorrelation_adds_the_squared_correlation_of_the_pooled_patches():
    torch.manual_seed(0)
    plain, method = build_method("mae", NANO, {}), build_method("mae", NANO, {"decorrelation": 0.5})
    method.load_state_dict(plain.state_dict())
    batch = make_batch(method, NANO, 8)
    (tokens,) = method.forward_encoder(method.normalise(batch["images"]), batch["ids_shuffle"][:, : method.visible])
    matrix = np.corrcoef(tokens[:, 1:].mean(1).detach().numpy(), rowvar=False)
    expected = np.mean(matrix[np.triu_indices_from(matrix, 1)] ** 2)
    losses, without = method(batch), plain(batch)
    assert losses["correlation"].item() == pytest.approx(expected, rel=1e-3) and without.keys() == {"loss"}
    assert losses["loss"].item() == pytest.approx(without["loss"].item() + 0.5 * expected, rel=1e-3)

    method(make_batch(method, NANO, 1))["loss"].backward()  # one image has no variance
    assert all(weight.grad.isfinite().all() for weight in method.parameters() if weight.requires_grad)


@pytest.mark.parametrize("decoder", ["self", "cross"])
def test_zero_init_starts_as_the_identity_and_leaves_loaded_weights_alone(decoder, tiny, pretrained, tmp_path):
    flags = f"{tiny} -m vit_nano --patch_size 8 --zero_init --knn_images 0 --max_epoch 1 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/fresh --decoder {decoder} --base_lr 0")
    method = build_method("mae", EncoderSpec("vit_nano", (32, 32), 1, 8), {"decoder": decoder})
    method.load_state_dict(checkpoint(tmp_path / "fresh")["model"])
    images = torch.rand(2, 1, 32, 32)
    first, *others = forward_vit(method.encoder, images, every_layer=True)
    assert all(torch.equal(first, other) for other in others)
    assert not method.predict(images, torch.arange(16).expand(2, -1))[0].any()

    run("pretrain", f"{flags}/loaded --pretrained {pretrained}/checkpoint_last.pth --base_lr 0")
    torch.testing.assert_close(checkpoint(tmp_path / "loaded")["model"], checkpoint(pretrained)["model"])


def test_the_fast_recipe_resumes_exactly_on_two_ranks(tiny, tmp_path):
    flags = f"--config pretrain_fast_vit_s {tiny} -m vit_nano --patch_size 4 --knn_images 0 --output_dir {tmp_path}"
    broken = f"{flags}/broken --resume auto"
    torchrun(2, ("pretrain", f"{flags}/whole"), ("pretrain", broken, {"stop": 5}), ("pretrain", broken))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert checkpoint(tmp_path / "whole")["settings"]["optimizer"] == "muon"
