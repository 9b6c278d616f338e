"""Other code's weights compute here what they compute there, or they are refused."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from building import shake
from PIL import Image
from running import ROOT, checkpoint, finish, metrics, refused, run
from timm.models import VisionTransformer, register_model
from timm.models._hub import save_for_hf

from selfsight.tools.export import ExportSettings, build_parser
from selfsight.utils.errors import UserError
from selfsight.utils.setup.inputs import read_weights
from selfsight.utils.setup.trained import load_for_tool

NANO_SHAPE = {"embed_dim": 96, "depth": 4, "num_heads": 4, "img_size": 32}
HF_NANO = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 384}
CLOTHES = ["trouser", "bag", "sandal", "boot", "dress"]


def load(flags):
    return load_for_tool(build_parser().parse(flags.split()), ExportSettings)[0]


def assert_computes(trained, source, size=32):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(trained.encoder(images), source.eval()(images), atol=1e-4, rtol=1e-3)


def test_a_guess_never_overrules_the_model_flag(tmp_path):
    source = timm.create_model("vit_small_patch16_224", num_heads=12, num_classes=0, img_size=32)
    for block in source.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.08)  # attention as sharp as a trained model's
    torch.save({"model": source.state_dict()}, tmp_path / "converted.pth")
    run("export", f"--pretrained {tmp_path}/converted.pth -m moco_vit_small --output {tmp_path}/told")
    assert_computes(load(f"--pretrained {tmp_path}/told"), source)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {"act_layer": "silu"}),
        ("test_resnet", {"global_pool": "max"}),
        ("test_vit", {"global_pool": "max", "img_size": 32, "patch_size": 8}),
        ("test_vit", {"fc_norm": True, "img_size": 32, "act_layer": "relu"}),
    ],
)
def test_a_timm_folder_gives_what_timm_builds_from_it_through_training_and_export(name, arguments, tiny, tmp_path):
    model = shake(timm.create_model(name, num_classes=5, **arguments))
    save_for_hf(model, tmp_path / "timm", {"label_names": CLOTHES}, arguments, safe_serialization=True)
    source = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True)
    trained = load(f"--pretrained {tmp_path}/timm")
    assert_computes(trained, source)
    assert trained.classes == CLOTHES

    flags = f"{tiny} --img_dim 3 --base_lr 0 --ema 0 --drop_path 0 --max_epoch 1 --output_dir {tmp_path}/run"
    run("finetune", f"{flags} --pretrained {tmp_path}/timm", stop=2)
    run("finetune", f"--output_dir {tmp_path}/run --resume auto --num_workers 0")
    run("export", f"--pretrained {tmp_path}/run/checkpoint_last.pth --output {tmp_path}/export")
    exported = timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True)
    images = torch.randn(4, 3, 32, 32)  # in train mode, since the run has moved BatchNorm's averages
    sorted_rows = np.argsort(CLOTHES).tolist()
    as_trained = exported(images) * checkpoint(tmp_path / "run")["calibration"]["temperature"]
    torch.testing.assert_close(as_trained, source.train()(images)[:, sorted_rows], atol=1e-4, rtol=1e-3)


def test_a_bare_file_takes_its_statistics_from_a_timm_tag(tmp_path):
    torch.save(timm.create_model("vit_tiny_patch16_224", img_size=32).state_dict(), tmp_path / "bare.pth")
    flags = f"--pretrained {tmp_path}/bare.pth -m vit_tiny_patch16_224"
    tagged, expected = load(f"{flags}.augreg_in21k").io, timm.get_pretrained_cfg("vit_tiny_patch16_224.augreg_in21k")
    assert (tuple(tagged.mean), tagged.crop_pct, tuple(tagged.img_size)) == (expected.mean, expected.crop_pct, (32, 32))
    assert "has no weights named" in refused("export", f"{flags}.nonsense --output {tmp_path}/c")


@pytest.mark.parametrize(
    "processor",
    [
        {"size": {"height": 32, "width": 32}},
        {
            "size": {"shortest_edge": 40},
            "do_center_crop": True,
            "crop_size": {"height": 32, "width": 32},
            "resample": 3,
        },
        {"size": {"height": 32, "width": 32}, "do_normalize": False, "rescale_factor": 1 / 127.5},
    ],
)
def test_a_transformers_classifier_sees_its_processors_pixels_and_keeps_its_names(processor, sample, tmp_path):
    names = dict(enumerate(CLOTHES))
    config = transformers.ViTConfig(image_size=32, patch_size=8, layer_norm_eps=1e-6, id2label=names, **HF_NANO)
    model = shake(transformers.ViTForImageClassification(config)).eval()
    torch.nn.init.normal_(model.classifier.weight, std=0.2)
    model.save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(**processor).save_pretrained(tmp_path / "model")
    wide = Image.fromarray(np.hstack([sample.train.decode(item).pixels[..., 0] for item in range(3)])).convert("RGB")
    wide.save(tmp_path / "wide.png")
    run("predict", f"--pretrained {tmp_path}/model --root {tmp_path}/wide.png --output {tmp_path}/top.csv")
    (row,) = csv.DictReader((tmp_path / "top.csv").read_text("utf-8-sig").splitlines())
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")(wide, return_tensors="pt")
    expected = dict(zip(CLOTHES, model(**inputs).logits.softmax(1)[0].tolist(), strict=True))
    assert {row[f"class_{n}"]: float(row[f"probability_{n}"]) for n in range(1, 6)} == pytest.approx(expected, abs=2e-3)


def test_numbered_folders_are_the_indices_of_an_unnamed_head(tmp_path):
    colours = np.array([(r, g, b) for r in (20, 128, 235) for g in (20, 235) for b in (20, 235)], np.uint8)
    for number, colour in enumerate(colours):
        (tmp_path / "val" / str(number)).mkdir(parents=True)
        Image.new("RGB", (32, 32), tuple(map(int, colour))).save(tmp_path / "val" / str(number) / "a.png")
    model = timm.create_model("vit_tiny_patch16_224", num_classes=12, **NANO_SHAPE).eval()
    pixels = (torch.tensor(colours) / 255 - 0.5) / 0.25
    with torch.no_grad():  # the nearest of the twelve colours' features
        found = model.forward_head(
            model.forward_features(pixels[..., None, None].expand(-1, -1, 32, 32)), pre_logits=True
        )
        model.head.weight.copy_(found)
        model.head.bias.copy_(-found.square().sum(1) / 2)
    torch.save(model.state_dict(), tmp_path / "classifier.pth")
    flags = f"--eval -m vit_nano --mean 0.5 --std 0.25 --pretrained {tmp_path}/classifier.pth --root {tmp_path}/val"
    run("finetune", f"{flags} --output_dir {tmp_path}/run")
    assert metrics(tmp_path / "run")[-1]["acc1"] == 100


def test_a_head_without_names_starts_fresh_and_its_order_is_not_guessed(tiny, clothes, tmp_path):
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, **NANO_SHAPE)
    torch.nn.init.ones_(model.head.weight)
    torch.save({"model": model.state_dict()}, tmp_path / "classifier.pth")
    flags = f"{tiny} --pretrained {tmp_path}/classifier.pth --mean 0.5 --std 0.5 --output_dir {tmp_path}"
    assert "does not name its outputs" in run("finetune", f"{flags}/run --base_lr 0 --max_epoch 1")
    assert checkpoint(tmp_path / "run")["model"]["encoder.head.weight"].abs().max() < 0.01
    assert "cannot be matched" in refused("finetune", f"{flags}/eval --eval")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda under, other: {"student": other("module.backbone."), "teacher": under("backbone."), "epoch": 1},
        lambda under, other: {"teacher": under("backbone.") | {"dino_head.mlp.0.weight": torch.ones(2, 2)}},
        lambda under, other: {"state_dict": under("backbone."), "epoch": 1},
        lambda under, other: {"state_dict": other("student.backbone.") | under("teacher.backbone.")},
        lambda under, other: {"state_dict": under("model.encoder.") | {"model.head.weight": torch.ones(2, 2)}},
    ],
)
def test_the_encoder_inside_a_training_checkpoint(wrap, tmp_path):
    source = shake(timm.create_model("vit_tiny_patch16_224", num_classes=0, **NANO_SHAPE))

    def under(prefix, factor=1):
        return {prefix + name: factor * tensor for name, tensor in source.state_dict().items()}

    torch.save(wrap(under, lambda prefix: under(prefix, 2)), tmp_path / "wrapped.ckpt")
    assert_computes(load(f"--pretrained {tmp_path}/wrapped.ckpt --mean 0.5 --std 0.5"), source)


def test_only_an_absent_processor_falls_back_on_the_default_one(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **HF_NANO)).save_pretrained(tmp_path)
    with mock.patch.object(huggingface_hub, "snapshot_download", return_value=tmp_path):
        assert read_weights("hf-hub:someone/vit").io.mean == [0.5]
    with (
        mock.patch.object(huggingface_hub, "snapshot_download", side_effect=OSError("timed out")),
        pytest.raises(UserError, match="could not be fetched: timed out"),
    ):
        read_weights("hf-hub:someone/vit")


@pytest.mark.hub
def test_a_download_that_was_cut_short_is_not_taken_for_whole_offline(hub, tmp_path):
    source, env = hub("facebook/dinov2-small"), os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    name = "models--facebook--dinov2-small"
    shutil.copytree(Path(huggingface_hub.constants.HF_HUB_CACHE, name), tmp_path / name)
    next(tmp_path.rglob("preprocessor_config.json")).unlink()
    code = f"from selfsight.models.weights.sources import read_source; read_source({source!r})"
    assert "could not be fetched" in finish([sys.executable, "-c", code], cwd=ROOT, env=env, succeeds=False)


@register_model
def users_own_vit(pretrained=False, in_chans=3, num_classes=0, **_):
    return VisionTransformer(32, 8, in_chans, num_classes, embed_dim=32, depth=1, num_heads=2)


def test_a_registered_model_goes_through_every_stage(tiny, tmp_path):
    run("pretrain", f"{tiny} -m users_own_vit --method simmim --max_epoch 1 --output_dir {tmp_path}/a")
    run("finetune", f"{tiny} --pretrained {tmp_path}/a/encoder --max_epoch 1 --output_dir {tmp_path}/b")
    assert "checkpoint_path" in run("export", f"--pretrained {tmp_path}/b/checkpoint_last.pth --output {tmp_path}/c")
    assert len(json.loads((tmp_path / "c" / "config.json").read_text())["label_names"]) == 5
    exported = timm.create_model(f"local-dir:{tmp_path}/c", checkpoint_path=f"{tmp_path}/c/model.safetensors")
    saved = checkpoint(tmp_path / "b")
    assert torch.equal(
        exported.head.weight, saved["model"]["encoder.head.weight"] / saved["calibration"]["temperature"]
    )


def test_a_transformers_vit_of_any_shape_needs_no_model(tmp_path):
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 100}
    config = transformers.ViTConfig(image_size=32, patch_size=8, layer_norm_eps=1e-6, **shape)
    model = shake(transformers.ViTForImageClassification(config)).eval()
    model.save_pretrained(tmp_path / "odd")
    run("export", f"--pretrained {tmp_path}/odd --output {tmp_path}/timm")
    exported, images = (
        timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval(),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(exported(images), model(images).logits)


@pytest.mark.parametrize(("name", "value"), [("layer_norm_eps", 0.01), ("hidden_act", "relu")])
def test_a_transformers_vit_that_computes_otherwise_is_refused(name, value, tmp_path):
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **HF_NANO, **{name: value})).save_pretrained(tmp_path)
    assert str(value) in refused("export", f"--pretrained {tmp_path} --output {tmp_path}/timm")
