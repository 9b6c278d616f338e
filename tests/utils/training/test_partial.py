"""Partial training: a frozen trunk, LoRA, and the cache of the trunk's outputs."""

import copy
import os
import shutil

import pytest
import timm
import torch
from building import ALL, build_method, make_batch, shake
from running import attempt, checkpoint, metrics, refused, run, torchrun

import selfsight
from selfsight.models.encoders.build import build_encoder
from selfsight.models.encoders.lora import is_adapter, merge_adapters
from selfsight.models.encoders.trunk import Split, freeze

FIRST_TRAINED = {
    "test_vit": "blocks.4.",
    "test_resnet": "layer3.0.",
    "test_convnext": "stages.3.downsample.",
    "test_efficientnet": "blocks.3.0.",
}


@pytest.mark.parametrize("model", FIRST_TRAINED)
def test_the_two_parts_make_the_whole_and_the_trunk_builds_no_graph(model):
    encoder = shake(timm.create_model(model)).eval()
    images = torch.rand(2, *encoder.pretrained_cfg["input_size"])
    expected = encoder(images)
    freeze(encoder, 2)
    trains = [parameter.requires_grad for parameter in encoder.parameters()]
    assert trains == sorted(trains) and list(dict(encoder.named_parameters()))[trains.index(True)].startswith(
        FIRST_TRAINED[model]
    )
    split = Split.at_first_trained(encoder)
    hidden = split.trunk(encoder, images)
    assert not hidden.requires_grad
    for top in (encoder, split.copy_of_top(encoder)):
        torch.testing.assert_close(top.forward_head(split.top(top, hidden)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["mae", "spark-resnet", "spark-convnext", "moco-vit", "dinov2-sinkhorn", "distill"])
def test_every_adapter_learns_and_merges_into_a_plain_encoder(case):
    name, spec, chosen = ALL[case]
    method = shake(build_method(name, spec, chosen))
    batch = make_batch(method, spec)
    unadapted = copy.deepcopy(method)
    method.train_partly(1, lora_rank=2)
    losses = []
    for each in (unadapted.eval(), method.eval()):
        torch.manual_seed(0)
        each.before_step([batch], 0.0)
        losses.append(each(batch)["loss"])
    torch.testing.assert_close(*losses)
    losses[1].backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in method.parameters())
    adapters = [weight for name, weight in method.encoder.named_parameters() if is_adapter(name)]
    assert adapters and all(weight.requires_grad for weight in adapters)
    for weight in adapters:
        torch.nn.init.normal_(weight, std=0.1)
    plain = build_encoder(spec).eval()
    plain.load_state_dict(merge_adapters(method.encoder.state_dict()))
    torch.testing.assert_close(plain(batch["images"]), method.encoder(batch["images"]), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def tune(tiny, pretrained):
    recipe = "--config few_labels --no_closed_form"  # training must run, even where the closed form would win
    return f"{tiny} {recipe} --pretrained {pretrained}/encoder --max_epoch 3 --fixed_views 2 --eval_epoch 1"


def test_only_the_last_blocks_change_and_have_an_optimisers_state(tiny, tmp_path):
    start = shake(timm.create_model("test_resnet", num_classes=0, in_chans=1)).state_dict()
    torch.save(start, tmp_path / "weights.pth")
    flags = f"-m test_resnet --pretrained {tmp_path}/weights.pth --mean 0.5 --std 0.5 --train_blocks 1 --ema 0"
    run("finetune", f"{tiny} {flags} --output_dir {tmp_path}/run")
    saved = checkpoint(tmp_path / "run")
    changed = {name for name, tensor in start.items() if not torch.equal(tensor, saved["model"][f"encoder.{name}"])}
    assert changed == {name for name in start if name.startswith("layer4.")}  # with BatchNorm's statistics
    assert {name.split(".")[1] for name in saved["optimizer"]} == {"layer4", "fc"}


def test_a_run_with_lora_resumes_exactly_and_predicts_as_it_was_scored(tune, clothes, tmp_path):
    flags = f"{tune} --lora_rank 4 --encoder_lr 1 --freeze_encoder 0 --output_dir {tmp_path}"
    run("finetune", f"{flags}/whole")
    for faults in ({"stop": 5}, {}):
        attempt("finetune", f"{flags}/broken --resume auto", **faults)
    whole, broken = (checkpoint(tmp_path / name)["model"] for name in ("whole", "broken"))
    torch.testing.assert_close(whole, broken, rtol=0, atol=0)
    assert all(tensor.any() for name, tensor in whole.items() if is_adapter(name))
    run(
        "finetune",
        f"--eval --root {clothes} --pretrained {tmp_path}/whole/checkpoint_last.pth --output_dir {tmp_path}/e",
    )
    assert metrics(tmp_path / "e")[-1]["val_loss"] == pytest.approx(
        metrics(tmp_path / "whole")[-1]["val_loss"], abs=1e-4
    )
    assert not any(map(is_adapter, selfsight.load(tmp_path / "whole/checkpoint_last.pth").model.state_dict()))


def test_cached_and_uncached_trunks_give_the_same_losses_and_scores(tune, tmp_path):
    for name, room in (("cached", 1), ("afresh", 1e-6)):
        printed = run("finetune", f"{tune} --folds 2 --cache_gb {room} --output_dir {tmp_path}/{name}")
        assert printed.count("Caching the frozen blocks") == (3 if name == "cached" else 0)
        assert ("computed in every step" in printed) == (name == "afresh")
    for cached, afresh in zip(metrics(tmp_path / "cached"), metrics(tmp_path / "afresh"), strict=True):
        assert cached["loss"] == pytest.approx(afresh["loss"], rel=1e-3)
    cached, afresh = (checkpoint(tmp_path / name)["cross_validation"] for name in ("cached", "afresh"))
    assert cached["scores"]["acc1"] == afresh["scores"]["acc1"]
    assert cached["temperature"] == pytest.approx(afresh["temperature"], rel=0.01)
    assert not list(tmp_path.glob("*/features_*"))


def test_a_restart_reads_the_cache_unless_an_image_or_a_view_has_changed(tune, clothes, tmp_path):
    root = shutil.copytree(clothes, tmp_path / "images")
    flags = f"{tune} --root {root} --output_dir {tmp_path}/run --resume auto --accept_changed_data"

    steps = iter(range(2, 12, 2))

    def passes(more=""):
        return attempt("finetune", f"{flags} {more}", stop=next(steps))[1].count("Caching the frozen blocks")

    assert [passes(), passes()] == [2, 0]
    first, second = sorted((root / "train" / "bag").iterdir())[:2]
    shutil.copyfile(second, first)
    assert passes() == 2
    os.utime(first)
    assert [passes(), passes("--hflip 0.5")] == [2, 2]
    assert len(list((tmp_path / "run").glob("features_*"))) == 2


def test_two_ranks_fill_one_cache_and_train_as_one_does(tune, tmp_path):
    run("finetune", f"{tune} --output_dir {tmp_path}/one")
    torchrun(2, ("finetune", f"{tune} --output_dir {tmp_path}/two"))
    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        assert one["loss"] == pytest.approx(two["loss"], rel=1e-3)


@pytest.mark.parametrize(("closed_form", "summaries"), [(False, 0), (True, 4 * 96)])
def test_a_dry_run_tells_the_size_that_the_cache_then_has(closed_form, summaries, tune, tmp_path):
    flags = f"{tune.replace('--no_closed_form', '') if closed_form else tune} --output_dir {tmp_path}/run"
    printed = run("finetune", f"{flags} --dry_run")
    assert not (tmp_path / "run").exists()
    attempt("finetune", flags, stop=2)
    size = sum(path.stat().st_size for path in (tmp_path / "run").glob("features_*"))
    assert size == 2 * 65 * (17 * 96 + summaries + 1) * 2
    assert f"2 random views of each image and any unaugmented view, {size / 2**20:.1f} MB" in printed


def test_flags_that_cannot_work_are_refused(tiny, tune, tmp_path):
    folder = f"--output_dir {tmp_path}"
    assert "would leave the other blocks random" in refused(
        "finetune", f"{tiny} -m test_resnet --train_blocks 1 {folder}"
    )
    assert "Add --train_blocks" in refused("finetune", f"{tune} --train_blocks all --lora_rank 2 {folder}")
    attempt("finetune", f"{tune} {folder}", stop=2)
    assert "this command all" in refused("finetune", f"{tune} {folder} --resume auto --train_blocks all")
