"""A guess that would decide the outputs is refused, and the flag that the refusal names settles it."""

import re

import pytest
import timm
import torch
from foreign_weights import create, dinov3, prefixed, timm_vit
from running import NANO, refused, run
from timm.models._hub import save_for_hf

import selfsight
from selfsight.utils.errors import UserError


@pytest.mark.parametrize("container", ["model", "state_dict"])
def test_statistics_on_which_published_weights_differ(container, tiny, tmp_path):
    torch.save({container: timm_vit().state}, file := tmp_path / "vit.pth")
    for script, flags in (
        ("export", f"--output {tmp_path}/a"),
        ("lincls", f"{tiny} --mean 0.5 --output_dir {tmp_path}/b"),
    ):
        assert re.search("normalised.* Give (--mean )?--std", refused(script, f"--pretrained {file} {flags}"))
    assert list(selfsight.load(file, mean=0.4, std=0.3).trained.io.std) == [0.3] * 3


def test_dinos_own_checkpoint_needs_no_statistics(tmp_path):
    state = prefixed(timm_vit().state, "backbone.") | {"head.last_layer.weight_v": torch.ones(2, 2)}
    torch.save({"teacher": state}, tmp_path / "dino.pth")
    known = timm.get_pretrained_cfg("vit_small_patch16_224.dino")
    assert tuple(selfsight.load(tmp_path / "dino.pth").trained.io.mean) == known.mean


def test_attention_heads_that_no_shape_tells(tiny, tmp_path):
    with torch.device("meta"):
        shapes = timm.create_model("vit_small_patch16_224", num_classes=0).state_dict()
    state = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in shapes.items()}
    torch.save({"model": state}, file := tmp_path / "converted.pth")
    with pytest.raises(UserError, match=r"vit_s has 6 and moco_vit_small has 12\. Give --model"):
        selfsight.load(file)
    assert "--teacher_model" in refused("pretrain", f"{tiny} {NANO} --teacher {file} --output_dir {tmp_path}/run")


def test_a_renamed_dinov3_that_may_be_for_satellites(tmp_path):
    torch.save(dinov3().state | {"local_cls_norm.weight": torch.ones(384)}, tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"--mean 0\.43 0\.411 0\.296"):
        selfsight.load(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("flag", "theirs", "ours"),
    [("crop_pct", 1.15, 1), ("crop_mode", "border", "squash"), ("interpolation", "lanczos", "bicubic")],
)
def test_a_preparation_that_selfsight_lacks(flag, theirs, ours, tmp_path):
    save_for_hf(create("test_resnet", pretrained_cfg_overlay={flag: theirs}), tmp_path)
    with pytest.raises(UserError, match=f"{theirs}.* Give --{flag}"):
        selfsight.load(tmp_path)
    assert getattr(selfsight.load(tmp_path, **{flag: ours}).trained.io, flag) == ours


def test_a_run_that_began_on_a_guess_about_its_teacher_goes_on(tiny, tmp_path, monkeypatch):
    torch.save(timm_vit().state, tmp_path / "teacher.pth")
    flags = f"{tiny} {NANO} --teacher {tmp_path}/teacher.pth --max_epoch 1 --knn_images 0 --output_dir {tmp_path}/run"
    with monkeypatch.context() as as_released:
        as_released.setattr("selfsight.utils.setup.teacher.undecided_flags", lambda *_: {})
        run("pretrain", flags, stop=2)
    run("pretrain", f"{flags} --resume auto")


def test_a_wrappers_own_mean_must_not_contradict_ours(tmp_path):
    state = {f"net.{name}": tensor for name, tensor in timm.create_model("resnet10t").state_dict().items()}
    for name, mean in (("alike", [123.675, 116.28, 103.53]), ("other", [0.5] * 3)):
        torch.save(state | {"pixel_mean": torch.tensor(mean).view(3, 1, 1)}, tmp_path / f"{name}.pth")
    run("export", f"--pretrained {tmp_path}/alike.pth -m resnet10t --output {tmp_path}/a")
    assert "holds pixel_mean" in refused(
        "export", f"--pretrained {tmp_path}/other.pth -m resnet10t --output {tmp_path}/b"
    )
