"""DINOv2 against its authors' code, and its published weights against transformers."""

import json
import math

import cases
import numpy as np
import pytest
import timm
import torch
import transformers
from building import build_method, gradient_norm, shake
from reference import REFERENCE, assert_matches
from running import METHODS, NANO, checkpoint, metrics, refused, run

from selfsight import main_pretrain
from selfsight.data.loading.sampler import sample_rng
from selfsight.data.views.multi_crop import MultiCrop, block_mask
from selfsight.engine_pretrain import Monitor
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.partial_block import drop_whole_samples
from selfsight.models.methods.dinov2 import MASK_BANDS, DINOv2
from selfsight.models.weights.loading import load_encoder, load_method
from selfsight.tools.export import ExportSettings, build_parser
from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.optimizer import build_optimizer, set_lr_and_decay
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.setup.inputs import read_weights
from selfsight.utils.setup.trained import load_for_tool
from selfsight.utils.training.trainer import Trainer, TrainerOptions, as_declared_by

RECIPE = json.loads((REFERENCE / "dinov2_recipe.json").read_text())
LOSSES = ("loss", "global", "local", "patch", "koleo")


def load(flags):
    return load_for_tool(build_parser().parse(flags.split()), ExportSettings)[0]


def case_and_file(name, folder):
    case = cases.load_case(REFERENCE / f"{name}.json")
    cases.write_checkpoint(case, folder / "authors.pth")
    return case, folder / "authors.pth"


def method_of(case, file, **chosen):
    """With the position embedding at the size that the file has it, as the authors train."""
    weights, settings = read_weights(str(file)), case["settings"]
    io, side = weights.io, settings["global_size"]
    stored = EncoderSpec(io.model, (weights.trained_size[0],) * 2, 3, io.patch_size, model_args=io.model_args)
    encoder = build_encoder(stored)
    report = load_encoder(encoder, stored, weights)
    chosen |= {flag: settings[flag] for flag in ("local_size", "local_crops", "targets")} | {"drop_path": 0}
    method = build_method("dinov2", EncoderSpec(io.model, (side, side)), weights.method_settings | chosen, encoder)
    load_method(method, stored, weights, report)
    assert not report.fresh and not report.dropped
    return method


def batch_of(case, step=0):
    whole, local, masks = cases.make_crops(case, step)
    first, second = whole.chunk(2)
    stacked = torch.cat(local.chunk(case["settings"]["local_crops"]), dim=2)
    return {"images": first, "second_images": second, "local_images": stacked, "masks": torch.stack(masks.chunk(2), 1)}


@pytest.mark.parametrize("name", ["dinov2_centring", "dinov2_sinkhorn"])
def test_one_training_pass(name, tmp_path, unset_weights):
    case, file = case_and_file(name, tmp_path)
    expected, batch = case["expect"], batch_of(case)
    method = method_of(case, file, teacher_temperature=case["settings"]["teacher_temperature"]).train()
    method.before_step([batch], 0.0)
    losses = method(batch)
    losses["loss"].backward()
    assert {key: losses[key].item() for key in LOSSES} == pytest.approx(
        {key: expected[key] for key in LOSSES}, rel=1e-4
    )
    assert gradient_norm(method) == pytest.approx(expected["grad_norm_folded"], rel=5e-3)
    for theirs, head in (("dino_head", method.class_head), ("ibot_head", method.patch_head)):
        assert (gradient_norm(head) if head else 0) == pytest.approx(expected["grad_norms"].get(theirs, 0), rel=5e-3)
    for theirs, gradient in expected["grads"].items():
        assert_matches(method.get_parameter(our_name(f"student.{theirs}")).grad, gradient)
    if name == "dinov2_centring":
        assert_matches(method.class_centre, expected["class_centre"])
        assert_matches(method.patch_centre, expected["patch_centre"])
    file.unlink()


def our_name(theirs):
    names = {"student.": "", "backbone.mask_token": "mask_token", "backbone.": "encoder.", "last_layer.": ""}
    for old, new in (names | {"dino_": "class_", "ibot_": "patch_", "register_tokens": "reg_token"}).items():
        theirs = theirs.replace(old, new)
    return theirs


@pytest.mark.parametrize("name", ["dinov2_steps_centring", "dinov2_steps_sinkhorn"])
def test_a_whole_run_through_the_trainer(name, tmp_path):
    case, file = case_and_file(name, tmp_path)
    plan = case["settings"]["schedule"]
    steps = plan["steps"]
    method = method_of(
        case,
        file,
        teacher_momentum=plan["momentum"],
        layer_decay=plan["layer_decay"],
        freeze_prototypes=plan["frozen_prototype_steps"] / steps,
        temperature_warm_up=plan["temperature_steps"] / steps,
    )
    before = {key: tensor.clone() for key, tensor in method.state_dict().items()}
    decay = {"weight_decay": 0.04, "weight_decay_end": plan["final_weight_decay"]}
    peak = plan["base_rate"] * math.sqrt(case["batch"] / 1024)
    schedule = Schedule(peak, 1, steps, plan["warmup_steps"], 1e-6, warm_up_reaches_peak=True, **decay)
    options = TrainerOptions(max_grad_norm=3)
    trainer = Trainer(method, schedule, OptimizerOptions(), options, World(), Compute(torch.device("cpu")))
    for step, expected in enumerate(case["expect"]["steps"]):
        result = trainer.step([batch_of(case, step)], step)
        assert result.scalars == pytest.approx({key: expected[key] for key in LOSSES}, rel=1e-4)
        assert result.grad_norm == pytest.approx(expected["grad_norm"], rel=5e-3)
        assert result.lr == pytest.approx(expected["rate"], rel=1e-6)
        for centre in expected.keys() & {"class_centre", "patch_centre"}:
            assert_matches(getattr(method, centre), expected[centre])
    moved = {key: (tensor - before[key]).norm().item() for key, tensor in method.state_dict().items()}
    expected = {our_name(key): value for key, value in case["expect"]["moved"].items()}
    del expected["teacher.mask_token"]  # our teacher has none, since it never sees a mask
    assert {key: moved[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["short", "long"])
def test_the_published_schedules(name):
    if name == "short":  # from the recipe's file, on ImageNet-1k
        chosen = main_pretrain.build_parser().parse(["--config", "pretrain_dinov2_vit_l_200ep"]).values()
        chosen["batch_size"] *= chosen["grad_accumulate"]
        per_epoch = 1281167 // chosen["batch_size"]
    else:
        chosen = {"batch_size": 3072, "max_epoch": 500, "wp_epoch": 80, "base_lr": 2e-4, "weight_decay_end": 0.2}
        chosen |= {"teacher_momentum": 0.994, "temperature_warm_up": 30 / 500, "freeze_prototypes": 1 / 500}
        per_epoch = 1250
    method = build_method("dinov2", EncoderSpec("vit_nano"), chosen | {"prototypes": 8, "head_dim": 8})
    peak = chosen["base_lr"] * math.sqrt(chosen["batch_size"] / 1024)
    decay = {"weight_decay": 0.04, "weight_decay_end": chosen["weight_decay_end"]}
    schedule = Schedule(
        peak, per_epoch, chosen["max_epoch"], chosen["wp_epoch"], 1e-6, warm_up_reaches_peak=True, **decay
    )
    method.total_steps = total = schedule.total_steps
    optimizer, expected = build_optimizer(method, as_declared_by(method, OptimizerOptions())), RECIPE["schedules"][name]
    prototypes = next(group for group in optimizer.param_groups if "class_head.weight_v" in group["param_names"])
    for row, step in enumerate(expected["step"]):
        set_lr_and_decay(optimizer, schedule.lr(step), 0, (step + 0.5) / total)
        found = {"rate": schedule.lr(step), "prototype_rate": prototypes["lr"], "weight_decay": schedule.decay(step)}
        found |= {"momentum": method.momentum(step / total), "teacher_temperature": method.temperature(step / total)}
        assert found == pytest.approx({key: expected[key][row] for key in found}, rel=1e-6)


@pytest.mark.parametrize("expected", RECIPE["masks"], ids=lambda case: f"{case['aim']}-of-{case['grid']}")
def test_masks_have_the_authors_statistics(expected):
    rng, draws = np.random.default_rng(0), expected["draws"]
    masks = np.stack([block_mask((expected["grid"],) * 2, expected["aim"], rng) for _ in range(draws)])
    found = {
        "hidden": masks.sum(),
        "edges": np.diff(masks, axis=1).sum() + np.diff(masks, axis=2).sum(),
        "hidden_on_border": masks.sum() - masks[:, 1:-1, 1:-1].sum(),
    }
    for key, total in found.items():
        assert total / draws == pytest.approx(
            expected[key]["mean"], abs=4 * expected[key]["std"] * math.sqrt(2 / draws)
        )


@pytest.mark.parametrize("size", [1, 3, 8, 21])
def test_the_fixed_list_holds_every_masked_patch_of_any_run_of_samples(size):
    method = build_method("dinov2", EncoderSpec("vit_nano", (56, 56), 1, 4), {"prototypes": 8, "head_dim": 8})
    view, image = (
        MultiCrop(size=(56, 56), local_crops=0, local_size=8, grid=(14, 14), bands=MASK_BANDS),
        np.zeros((9, 9, 1), np.uint8),
    )
    masks = torch.from_numpy(np.stack([view.at(n, image, sample_rng(0, 0, n))["masks"] for n in range(60)]))
    assert (masks.any(2).sum(1) == 1).all() and 0.28 < masks.sum() / 60 / 196 < 0.32
    for first in range(60 - size):
        assert method._masked_patches(masks[first : first + size])[1].sum().item() == pytest.approx(size)


def test_dropped_samples_keep_a_branchs_mean():
    block = shake(build_encoder(EncoderSpec("vit_nano", (16, 16), 1, 8))).blocks[0]
    torch.nn.init.zeros_(block.mlp.fc2.weight), torch.nn.init.zeros_(block.mlp.fc2.bias)
    tokens = torch.randn(1, 5, 96).expand(10, -1, -1)
    whole = block(tokens)
    drop_whole_samples([block], 0.3)
    dropped = block(tokens)
    assert (dropped == tokens).all((1, 2)).sum() == 3
    torch.testing.assert_close(dropped.mean(0), whole[0])
    torch.testing.assert_close(block.eval()(tokens), whole)


@pytest.mark.parametrize("name", ["encoder_dinov2_hub", "encoder_dinov2_hub_registers", "encoder_dinov2_teacher"])
@torch.no_grad()
def test_the_authors_encoders_at_any_size_and_through_the_timm_export(name, tmp_path, unset_weights):
    case, file = case_and_file(name, tmp_path)
    assert tuple(load(f"--pretrained {file}").spec.img_size) == (224, 224)
    for size, expected in zip(case["sizes"], case["expect"], strict=True):
        run("export", f"--pretrained {file} --img_size {size[0]} {size[1]} --output {tmp_path}/export --overwrite")
        model = timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True).eval()
        tokens = model.forward_features(cases.make_images(case, 0, size))
        assert_matches(tokens[:, 0], expected["features"])
        assert_matches(tokens[:, model.num_prefix_tokens :], expected["patches"])
    for large in (file, tmp_path / "export" / "model.safetensors"):
        large.unlink()


@pytest.mark.hub
@pytest.mark.parametrize("side", [224, 98])
@torch.no_grad()
def test_the_published_model_gives_transformers_features(side, hub, tmp_path, unset_weights):
    flags, images = f"--pretrained {hub('facebook/dinov2-small')}", torch.randn(2, 3, side, side)
    flags += f" --img_size {side}" if side != 224 else ""
    expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(images).last_hidden_state
    run("export", f"{flags} --output {tmp_path}/export")
    for model in (load(flags).encoder, timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True).eval()):
        assert (model.forward_features(images) - expected).norm() < 1e-4 * expected.norm()
        torch.testing.assert_close(model(images), expected[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("registers", "swiglu"), [(0, False), (3, False), (3, True)])
@torch.no_grad()
def test_transformers_models_in_and_out(registers, swiglu, tmp_path):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 84, "patch_size": 14}
    config = transformers.Dinov2Config(use_swiglu_ffn=swiglu, **sizes)
    if registers:
        config = transformers.Dinov2WithRegistersConfig(num_register_tokens=registers, use_swiglu_ffn=swiglu, **sizes)
    source, images = shake(transformers.AutoModel.from_config(config)).eval(), torch.randn(2, 3, 56, 56)
    source.save_pretrained(tmp_path / "theirs")
    flags, expected = f"--pretrained {tmp_path}/theirs --img_size 56", source(images).pooler_output
    torch.testing.assert_close(load(flags).encoder(images), expected)
    if swiglu:
        assert "no class for this" in refused("export", f"{flags} --format transformers --output {tmp_path}/ours")
        return
    run("export", f"{flags} --format transformers --output {tmp_path}/ours")
    torch.testing.assert_close(
        transformers.AutoModel.from_pretrained(tmp_path / "ours")(images).pooler_output, expected
    )
    torch.testing.assert_close(load(f"--pretrained {tmp_path}/ours").encoder(images), expected)


@torch.no_grad()
def test_a_dinov3_file_is_probed_and_teaches(tiny, tmp_path):
    source, state = shake(timm.create_model("vit_small_patch16_dinov3", global_pool="token")).eval(), {}
    for name, tensor in source.state_dict().items():
        state[
            name.replace("reg_token", "storage_tokens").replace("gamma_1", "ls1.gamma").replace("gamma_2", "ls2.gamma")
        ] = tensor
    torch.save(state | {"mask_token": torch.zeros(1, 384), "rope_embed.periods": torch.ones(16)}, tmp_path / "v3.pth")
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(load(f"--pretrained {tmp_path}/v3.pth --img_size 32").encoder(images), source(images))
    with torch.enable_grad():
        flags = f"{tiny} --max_epoch 1 --batch_size 64 --output_dir {tmp_path}"
        run("lincls", f"{flags}/probe --pretrained {tmp_path}/v3.pth")
        run("pretrain", f"{flags}/student {NANO} --teacher {tmp_path}/v3.pth --teacher_size 32 --knn_images 0")


def test_one_ranks_shards_are_refused(tmp_path):
    torch.save(
        {"model": {"teacher.backbone._fsdp_wrapped_module._flat_param": torch.zeros(9)}}, tmp_path / "rank_0.pth"
    )
    assert "teacher_checkpoint.pth" in refused(
        "export", f"--pretrained {tmp_path}/rank_0.pth --output {tmp_path}/export"
    )


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A small one in the format of the authors' hub."""
    state = timm.create_model("vit_small_patch14_dinov2", embed_dim=64, depth=2, num_heads=1, img_size=70).state_dict()
    torch.save(state | {"mask_token": torch.zeros(1, 64)}, file := tmp_path_factory.mktemp("backbone") / "hub.pth")
    return file


def test_dinov2_weights_go_on_gently_and_keep_their_best(backbone, tiny, tmp_path, monkeypatch):
    scores, measure = iter([50, 60, 40]), Monitor.measure
    monkeypatch.setattr(Monitor, "measure", lambda *args, **kw: measure(*args, **kw) | {"knn_acc1": next(scores)})
    flags = f"{tiny} --img_size 56 --pretrained {backbone} --head_dim 32 --local_crops 2 --output_dir {tmp_path}/run"
    printed = run("pretrain", flags)
    settings = checkpoint(tmp_path / "run")["settings"]
    assert (settings["method"], settings["base_lr"], settings["targets"]) == ("dinov2", 2e-4, "sinkhorn")
    assert printed.count("fallen below its start, from 50.0% to 40.0%") == 1 and len(metrics(tmp_path / "run")) == 3
    for export, epoch in (("encoder_best", "0001"), ("encoder", "0002")):
        saved = checkpoint(tmp_path / "run", epoch)["model"]
        for source in (export, f"checkpoint_{epoch}.pth"):
            weight = load(f"--pretrained {tmp_path}/run/{source}").encoder.norm.weight
            assert torch.equal(weight, saved["teacher.encoder.norm.weight"]) and not torch.equal(
                weight, saved["encoder.norm.weight"]
            )


def test_the_best_encoder_survives_going_back_moving_and_other_images(pretrained, tiny, clothes, tmp_path, monkeypatch):
    scores, measure = iter([50, 30, 40, 35, 20, 90, 10, 60, 45]), Monitor.measure
    monkeypatch.setattr(Monitor, "measure", lambda *args, **kw: measure(*args, **kw) | {"knn_acc1": next(scores)})
    first, moved = tmp_path / "first", tmp_path / "moved"

    def best(folder):
        return (folder / "encoder_best" / "model.safetensors").read_bytes()

    run("pretrain", f"{tiny} --pretrained {pretrained}/checkpoint_last.pth --eval_epoch 1 --output_dir {first}")
    at_start = best(first)
    assert "50.0% with the starting weights" in run("pretrain", f"--resume {first}/checkpoint_0001.pth")
    printed = run("pretrain", f"--resume {first}/checkpoint_last.pth --max_epoch 3 --output_dir {moved}")
    assert "from 50.0% to 20.0%" in printed and best(first) == best(moved) == at_start

    other = f"--resume {moved}/checkpoint_last.pth --val_root {clothes}/train"
    printed = run("pretrain", f"{other} --max_epoch 4")
    assert "not compared" in printed and best(moved) == at_start
    printed = run("pretrain", f"{other} --max_epoch 5 --accept_changed_data")
    assert "The best encoder scored 10.0% after epoch 5" in printed and "fallen" not in printed
    assert best(moved / "set_aside" / "1") == at_start

    run("pretrain", f"--resume {first}/checkpoint_last.pth --max_epoch 3")
    printed = run("pretrain", f"--resume {first}/checkpoint_0002.pth --max_epoch 3")
    assert "higher: 50.0% with the starting weights" in printed and "from 50.0% to 45.0%" in printed
    assert (
        "best encoder so far" not in printed
        and "worse than the starting weights" in printed.partition("The best encoder scored")[2]
    )


@pytest.mark.parametrize("model", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_the_class_token_enters_at_the_scale_of_a_position(model):
    torch.manual_seed(0)
    encoder = timm.create_model(model, depth=1, img_size=28)
    DINOv2.initialise(encoder, {})
    assert encoder._pos_embed(torch.zeros(1, 4, 384))[0, 0].std().item() == pytest.approx(0.02, rel=0.15)


def test_one_image_on_a_rank_turns_koleo_off_with_a_warning(tiny, tmp_path):
    flags = f"{tiny} {METHODS['dinov2']} --knn_images 0 --output_dir {tmp_path} --overwrite"
    for batch in (1, 2):
        assert ("KoLeo" in run("pretrain", f"{flags} --batch_size {batch}", stop=1)) == (batch == 1)


def test_an_export_of_dinov2_from_scratch_goes_on_with_dinov2(tiny, tmp_path):
    flags = f"{tiny} --max_epoch 1 --knn_images 0 --head_dim 32 --prototypes 16 --local_crops 0 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/a -m vit_nano --patch_size 8 --method dinov2")
    run("pretrain", f"{flags}/b --pretrained {tmp_path}/a/encoder")
    assert checkpoint(tmp_path / "b")["settings"]["method"] == "dinov2"


def test_a_flag_of_another_method_selects_that_unless_one_of_dinov2s_is_given(backbone, tiny, tmp_path):
    flags = f"{tiny} --img_size 56 --pretrained {backbone} --max_epoch 1 --knn_images 0 --output_dir {tmp_path}"
    assert "--decoder_dim does not apply to --method dinov2" in refused(
        "pretrain", f"{flags} --config small_dinov2 --decoder_dim 32"
    )
    run("pretrain", f"{flags} --decoder_dim 32 --decoder_depth 1")
    assert checkpoint(tmp_path)["settings"]["method"] == "mae"


def test_many_bands_without_local_crops(tmp_path):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.random.default_rng(number).random((40, 40, 5), np.float32))
    flags = f"--root {tmp_path} --img_dim 5 --img_size 32 48 --batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"
    run("pretrain", f"{flags} {METHODS['dinov2']} --local_crops 0 --output_dir {tmp_path}/run")
    assert metrics(tmp_path / "run")[-1]["local"] == 0 < metrics(tmp_path / "run")[-1]["patch"]
