"""Muon against torch's own, and through the scripts."""

import copy

import pytest
import timm
import torch
from building import ALL, build_method
from running import METHODS, NANO, assert_same_losses, assert_same_run, checkpoint, losses, refused, run, torchrun

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.lr_decay import lr_scales
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.muon import block_matrices
from selfsight.utils.optim.optimizer import (
    build_optimizer,
    load_optimizer_state,
    optimizer_state,
    set_lr_and_decay,
)


def names_on_muon(module):
    matrices = block_matrices(module)
    return {name for name, parameter in module.named_parameters() if parameter in matrices}


def test_steps_are_those_of_torchs_muon_and_adamw_under_layer_decay(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda self: self.clone())  # or its rounding blurs the test
    monkeypatch.setattr("selfsight.utils.optim.muon.MAX_VALUES_AT_ONCE", 3 * 96 * 384)
    torch.manual_seed(0)
    ours = build_encoder(EncoderSpec("vit_nano", (16, 16), 1, 8, "avg", 5))
    plain, scales = copy.deepcopy(ours), lr_scales(ours, 0.7)
    optimizer = build_optimizer(ours, OptimizerOptions("muon", 0.95, (0.9, 0.95), scales))
    set_lr_and_decay(optimizer, 0.01, 0.1)
    peers = []
    for name, parameter in plain.named_parameters():
        options = {"lr": 0.01 * scales[name], "weight_decay": 0.1 * (name.endswith("weight") and parameter.ndim > 1)}
        if name.startswith("blocks.") and parameter.ndim == 2:
            peers.append(torch.optim.Muon([parameter], adjust_lr_fn="match_rms_adamw", **options))
        else:
            peers.append(torch.optim.AdamW([parameter], betas=(0.9, 0.95), **options))
    for _ in range(3):
        for own, other in zip(ours.parameters(), plain.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for each in (optimizer, *peers):
            each.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


def test_a_channels_last_convolution_moves_as_timms_muon_moves_it():
    torch.manual_seed(0)
    net = timm.create_model("resnet10t").to(memory_format=torch.channels_last)
    weight = net.layer1[0].conv1.weight
    before, plain = weight.detach().clone(), weight.detach().contiguous().requires_grad_()
    weight.grad = torch.randn_like(weight)
    plain.grad = weight.grad.contiguous()
    optimizer = build_optimizer(net, OptimizerOptions("muon", 0.95))
    set_lr_and_decay(optimizer, 0.01, 0.0)
    optimizer.step()
    timm.optim.Muon([plain], 0.01, nesterov=True, ns_coefficients="original").step()
    assert (weight - plain).norm() < 0.05 * (plain - before).norm()  # timm's is in bf16


@pytest.mark.parametrize(
    ("case", "inside", "outside"),
    [
        ("mae", ["decoder.blocks.1.mlp.fc2"], ["encoder.patch_embed.proj", "decoder.embed", "decoder.pred"]),
        ("cross", ["decoder.blocks.0.kv", "encoder.blocks.3.attn.qkv"], ["decoder.pred"]),
        ("moco-resnet", ["encoder.layer2.0.downsample.1"], ["encoder.conv1.0", "projector.0", "predictor.3"]),
        ("spark-convnext", ["encoder.stages.3.blocks.0.mlp.fc1"], ["encoder.stages.3.blocks.0.conv_dw", "pred"]),
        ("simmim-mobilenet", ["encoder.blocks.1.0.conv_pw"], ["encoder.conv_stem", "encoder.blocks.1.0.conv_dw"]),
    ],
)
def test_only_the_blocks_matrices_are_on_muon(case, inside, outside):
    method = build_method(*ALL[case])
    found = names_on_muon(method)
    assert {f"{name}.weight" for name in inside} <= found and not any(name.startswith("momentum") for name in found)
    assert {f"{name}.weight" for name in outside} <= dict(method.named_parameters()).keys() - found


# The methods with a moving average, and one without. `test_main_pretrain.py` resumes them all with their own optimiser.
@pytest.mark.parametrize("method", ["mae", "moco", "dinov2", "data2vec", "finetune"])
def test_methods_and_fine_tuning_resume_exactly(method, tiny, tmp_path):
    script, flags = ("pretrain", f"{METHODS[method]} --knn_images 0") if method in METHODS else (method, NANO)
    flags = f"{tiny} {flags} -opt muon --base_lr 0.02 --batch_size 32 --output_dir {tmp_path}"
    run(script, f"{flags}/whole")
    run(script, f"{flags}/broken", stop=3)
    run(script, f"{flags}/broken --resume auto")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    saved = checkpoint(tmp_path / "whole")
    assert saved["settings"]["momentum"] == 0.95
    assert {tuple(state) for state in saved["optimizer"].values()} == {
        ("momentum_buffer",),
        ("step", "exp_avg", "exp_avg_sq"),
    }


def test_ranks_that_divide_the_matrices_train_as_one_does(tiny, tmp_path):
    flags = f"{tiny} {NANO} -opt muon --base_lr 0.1 --knn_images 0 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/one")
    broken = f"{flags}/broken --resume auto"
    torchrun(2, ("pretrain", f"{flags}/two"), ("pretrain", broken, {"stop": 3}), ("pretrain", broken))
    assert losses(tmp_path / "one")[1] < 0.8 * losses(tmp_path / "one")[0]
    assert_same_losses(tmp_path / "one", tmp_path / "two")
    assert_same_run(tmp_path / "two", tmp_path / "broken")


def test_where_muon_cannot_serve_it_says_why(tiny, tmp_path):
    flags = f"{tiny} {NANO} -opt muon --output_dir {tmp_path}/run"
    assert "trains none" in refused("lincls", f"{flags} --pretrained random")
    assert "muon needs the singular vectors" in refused("pretrain", f"{flags} --fsdp")


def test_optimiser_state_may_hold_plain_values():
    layer = torch.nn.Linear(8, 8)
    first, second = (timm.optim.Muon(layer.named_parameters()) for _ in range(2))
    layer(torch.ones(8)).sum().backward()
    first.step()
    load_optimizer_state(second, optimizer_state(first))
    assert second.state[layer.weight]["use_muon"] is True
    torch.testing.assert_close(optimizer_state(second), optimizer_state(first))
