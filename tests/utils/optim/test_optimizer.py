"""Schedules, parameter groups, optimisers and the step itself, against their definitions."""

import copy
from itertools import pairwise

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.lr_decay import lr_scales
from selfsight.models.objective import Normalise, Objective
from selfsight.models.tasks.classify import Classify, ClassifyOptions
from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.optimizer import build_optimizer, set_lr_and_decay, undecayed
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.training.trainer import Trainer, TrainerOptions


@given(
    kind=st.sampled_from(["cosine", "step", "onecycle", "constant"]),
    update=st.sampled_from(["step", "epoch"]),
    per_epoch=st.integers(1, 9),
    epochs=st.integers(1, 12),
    warm_share=st.sampled_from([0, 0.1, 0.5, 1]),
    floor=st.sampled_from([0, 0.03]),
)
def test_rates_rise_to_the_peak_and_then_only_fall(kind, update, per_epoch, epochs, warm_share, floor):
    schedule = Schedule(2.0, per_epoch, epochs, warm_share * epochs, floor, kind, update)
    rates = [schedule.lr(step) for step in range(per_epoch * epochs)]
    top = rates.index(max(rates))
    assert all(a <= b for a, b in pairwise(rates[: top + 1])) and all(a >= b >= floor for a, b in pairwise(rates[top:]))
    assert 0 <= min(rates) <= max(rates) <= 2.0


def test_schedules_are_torchs():
    def torchs(make):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
        scheduler, rates = make(optimizer), []
        for _ in range(600):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return rates

    def ours(**options):
        return [Schedule(2.0, 100, 6, **options).lr(step) for step in range(600)]

    kinds = torch.optim.lr_scheduler
    warm_up = [2.0 * step / 100 for step in range(100)]
    assert ours(wp_epoch=1, min_lr=0.1) == pytest.approx(
        warm_up + torchs(lambda o: kinds.CosineAnnealingLR(o, 500, 0.1))[:500]
    )
    assert ours(lr_update="epoch")[50::100] == pytest.approx(torchs(lambda o: kinds.CosineAnnealingLR(o, 6))[:6])
    assert ours(lr_scheduler="step") == pytest.approx(torchs(lambda o: kinds.MultiStepLR(o, [200, 400])))
    assert ours(lr_scheduler="onecycle") == pytest.approx(torchs(lambda o: kinds.OneCycleLR(o, 2.0, 601)), abs=0.02)
    decay = Schedule(2.0, 100, 6, weight_decay=0.04, weight_decay_end=0.2).decay
    assert [decay(step) for step in (0, 300, 600)] == pytest.approx([0.04, 0.12, 0.2])


LEVELS = {
    "vit_b": {"cls_token": 0, "pos_embed": 0, "patch_embed.proj.weight": 0, "blocks.0.norm1.bias": 1,
              "blocks.11.mlp.fc2.weight": 12, "fc_norm.weight": 13, "head.weight": 13},
    "convnext_small": {"stem.0.weight": 0, "stages.0.blocks.2.gamma": 1, "stages.1.downsample.1.weight": 2,
                       "stages.2.downsample.1.weight": 3, "stages.2.blocks.2.gamma": 3, "stages.2.blocks.3.gamma": 4,
                       "stages.2.blocks.26.gamma": 11, "stages.3.downsample.0.bias": 12, "stages.3.blocks.2.gamma": 12,
                       "head.norm.weight": 13, "head.fc.weight": 13},
    "resnet50": {"conv1.weight": 0, "bn1.bias": 0, "layer1.2.conv1.weight": 1, "layer2.1.bn1.weight": 2,
                 "layer2.2.bn1.weight": 3, "layer3.2.conv1.weight": 4, "layer3.3.conv1.weight": 5,
                 "layer4.0.downsample.0.weight": 6, "layer4.2.conv3.weight": 6, "fc.weight": 7},
    "resnet152": {"layer2.3.conv1.weight": 2, "layer2.4.conv1.weight": 3, "layer3.0.conv1.weight": 4,
                  "layer3.35.conv1.weight": 12, "layer4.0.conv1.weight": 13, "fc.weight": 14},
}  # fmt: skip


@pytest.mark.parametrize(
    ("model", "decay"), [("vit_b", 0.65), ("convnext_small", 0.7), ("resnet50", 0.7), ("resnet152", 0.8)]
)
def test_each_parameter_gets_the_recipes_rate_and_decay(model, decay):
    with torch.device("meta"):
        encoder = build_encoder(EncoderSpec(model, pool="avg", num_classes=10))
    assert Classify.fine_tuning_recipe(model)["layer_decay"] == decay
    optimizer = build_optimizer(encoder, OptimizerOptions("lamb", lr_scales=lr_scales(encoder, decay)))
    set_lr_and_decay(optimizer, 2.0, 0.05)
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert groups.keys() == dict(encoder.named_parameters()).keys()
    for name, level in LEVELS[model].items():
        assert groups[name]["lr"] == pytest.approx(2.0 * decay ** (max(LEVELS[model].values()) - level)), name
    layers = (torch.nn.Linear, torch.nn.Conv2d)
    matrices = {f"{name}.weight" for name, module in encoder.named_modules() if isinstance(module, layers)}
    assert {name for name, group in groups.items() if group["weight_decay"]} == matrices


def test_layer_decay_of_another_family_rises_from_stem_to_head():
    scales = lr_scales(build_encoder(EncoderSpec("mobilenetv3_small_050", num_classes=3)), 0.9)
    assert scales["conv_stem.weight"] < scales["blocks.3.0.conv_pw.weight"] < scales["classifier.weight"] == 1


@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_the_layer_wise_optimisers_follow_the_recipes(name):
    torch.manual_seed(0)
    layer = torch.nn.Linear(6, 4)
    optimizer = build_optimizer(layer, OptimizerOptions(name, fine_tuning=True))
    set_lr_and_decay(optimizer, 0.5, 0.0)
    for parameter in layer.parameters():
        parameter.grad = 100 * torch.randn_like(parameter)  # far above any clipping of its own
    before = [(parameter.detach().clone(), parameter.grad.clone()) for parameter in layer.parameters()]
    optimizer.step()
    for parameter, (weight, gradient) in zip(layer.parameters(), before, strict=True):
        if name == "lamb":
            update = gradient.sign() * weight.norm() / gradient.sign().norm()
        else:
            update = gradient * (0.001 * weight.norm() / gradient.norm() if weight.ndim > 1 else 1)
        torch.testing.assert_close(parameter.detach(), weight - 0.5 * update)


class Regression(Objective):
    def forward(self, batch):
        return {"loss": (self.encoder(batch["x"]) - 3).square().mean()}


@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 0.5}, {"max_grad_value": 0.1}])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_step_is_a_plain_pytorch_loop(clipping, name):
    torch.manual_seed(0)
    plain = torch.nn.Linear(5, 2)
    average, schedule = copy.deepcopy(plain.weight.detach()), Schedule(0.1, 4, 1, 0.25, weight_decay=0.2)
    objective = Regression(copy.deepcopy(plain), Normalise([0], [1]))
    options = TrainerOptions(ema=0.75, **clipping)
    trainer = Trainer(objective, schedule, OptimizerOptions(name), options, World(), Compute(torch.device("cpu")))
    groups = [{"params": [plain.weight], "weight_decay": 0.2}, {"params": [plain.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups) if name == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    for step, inputs in enumerate(torch.randn(4, 6, 5)):
        result = trainer.step([{"x": part} for part in inputs.chunk(3)], step)
        optimizer.zero_grad()
        loss = (plain(inputs) - 3).square().mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clipping.get("max_grad_norm", 1e9))
        torch.nn.utils.clip_grad_value_(plain.parameters(), clipping.get("max_grad_value", 1e9))
        for group in optimizer.param_groups:
            group["lr"] = schedule.lr(step)
        optimizer.step()
        average = 0.75 * average + 0.25 * plain.weight.detach()
        assert (result.scalars["loss"], result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    torch.testing.assert_close(objective.encoder.state_dict(), plain.state_dict())
    torch.testing.assert_close(trainer.ema.encoder.weight, average)


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_the_losses_are_timms(loss):
    from timm.loss import BinaryCrossEntropy, SoftTargetCrossEntropy

    torch.manual_seed(0)
    logits, targets = torch.randn(3, 1, 1, 7), torch.rand(3, 7).softmax(1)
    ours = Classify("abcdefg", options=ClassifyOptions(loss=loss)).training_loss(logits[:, 0], {"targets": targets})
    theirs = BinaryCrossEntropy(smoothing=0) if loss == "bce" else SoftTargetCrossEntropy()
    torch.testing.assert_close(ours, theirs(logits.flatten(1), targets))


@pytest.mark.parametrize("model", ["caformer_s18", "swinv2_tiny_window8_256", "xcit_nano_12_p16_224", "mixer_s32_224"])
def test_weight_decay_spares_what_timm_spares_and_no_other_matrix(model):
    with torch.device("meta"):
        encoder = timm.create_model(model)
    parts = encoder.named_modules()  # XCiT's attention names its own temperature
    named = [f"{at}.{name}".lstrip(".") for at, part in parts for name in getattr(part, "no_weight_decay", set)()]
    spared = undecayed(torch.nn.ModuleDict({"encoder": encoder}))
    for name, parameter in encoder.named_parameters():
        is_listed = any(name == listed or name.startswith(f"{listed.rstrip('.*')}.") for listed in named)
        is_gain = name.endswith("logit_scale")
        assert (f"encoder.{name}" in spared) == (parameter.ndim <= 1 or is_listed or is_gain), name


def test_decay_all_spares_nothing():
    optimizer = build_optimizer(torch.nn.Linear(2, 2), OptimizerOptions(decay_all=True))
    assert [(group["decays"], len(group["params"])) for group in optimizer.param_groups] == [(True, 2)]


def test_milestones_are_torchs_multi_step_schedule():
    ours = Schedule(2.0, 10, 80, lr_scheduler="step", lr_milestones=[0.5, 0.875])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)
    theirs = torch.optim.lr_scheduler.MultiStepLR(optimizer, [400, 700])
    for step in range(800):
        assert ours.lr(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
