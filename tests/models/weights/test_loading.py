"""Weights on their way in and out."""

import argparse
import csv
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from building import shake
from packaging.requirements import Requirement
from running import ROOT, checkpoint, metrics, refused, run

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.tools.export import ExportSettings, build_parser
from selfsight.utils.runs.manifest import MANIFEST
from selfsight.utils.setup.trained import load_for_tool
from selfsight.utils.spreadsheet import as_text, write_csv

SPEC = EncoderSpec("vit_nano", (32, 32), 3, 8)


def load(flags):
    return load_for_tool(build_parser().parse(flags.split()), ExportSettings)[0].encoder


@pytest.fixture
def nano():
    torch.manual_seed(0)
    return shake(build_encoder(SPEC)).eval()


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed(state, "module._orig_mod."),
        lambda state: {
            "model": state,
            "args": argparse.Namespace(out=Path("x"), lr=np.float64(1)),
            "v": torch.__version__,
        },
        lambda state: {"state_dict": prefixed(state, "_orig_mod.")},
        lambda state: {"module": state, "ema": prefixed(state, "x"), "is_pretrain": False},
    ],
)
def test_containers_and_prefixes(wrap, nano, tmp_path):
    torch.save(wrap(nano.state_dict()), tmp_path / "weights.pth")
    loaded = load(f"--pretrained {tmp_path}/weights.pth -m vit_nano --mean 0.5 --std 0.5")
    torch.testing.assert_close(loaded.state_dict(), nano.state_dict())


def test_a_fine_tuned_mae_keeps_its_pooling_and_head(tmp_path):
    source = shake(build_encoder(EncoderSpec("vit_nano", (32, 32), 3, 8, "avg", 7))).eval()
    torch.save({"model": source.state_dict()}, tmp_path / "weights.pth")
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(load(f"--pretrained {tmp_path}/weights.pth")(images), source(images))


@pytest.mark.parametrize("model", ["resnet18", "convnext_tiny", "vit_t"])
def test_torchvision_files(model, tmp_path):
    if model == "vit_t":
        source = torchvision.models.VisionTransformer(64, 16, 12, 3, 192, 768)
        torch.nn.init.normal_(source.heads.head.weight)
    else:
        source = getattr(torchvision.models, model)()
    safetensors.torch.save_file(shake(source).eval().state_dict(), tmp_path / "weights.safetensors")
    assert "Name it with --model" in refused(
        "export", f"--pretrained {tmp_path}/weights.safetensors --output {tmp_path}/x"
    )
    images = torch.randn(2, 3, 64, 64)
    loaded = load(f"--pretrained {tmp_path}/weights.safetensors -m {model}")
    torch.testing.assert_close(loaded(images), source(images), atol=1e-4, rtol=1e-3)


def test_a_model_saved_by_transformers(tmp_path):
    sizes = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 384}
    config = transformers.ViTConfig(image_size=32, patch_size=8, layer_norm_eps=1e-6, **sizes)
    source, images = shake(transformers.ViTForImageClassification(config)).eval(), torch.randn(2, 3, 32, 32)
    source.save_pretrained(tmp_path)
    torch.testing.assert_close(load(f"--pretrained {tmp_path}")(images), source(images).logits)


def test_positions_are_resized_and_channels_adapted(nano, tmp_path):
    torch.save({"model": nano.state_dict()}, tmp_path / "weights.pth")
    flags = f"--pretrained {tmp_path}/weights.pth --img_size 48 64 --img_dim 1"
    printed = run("export", f"{flags} --output {tmp_path}/export")
    assert "pos_embed (4×4 to 6×8)" in printed and "(3 to 1 channels)" in printed
    adapted, grey = load(flags), torch.randn(1, 1, 32, 32)
    table = F.interpolate(nano.pos_embed[:, 1:].mT.unflatten(2, (4, 4)), (6, 8), mode="bicubic").flatten(2).mT
    torch.testing.assert_close(adapted.pos_embed, torch.cat([nano.pos_embed[:, :1], table], 1))
    torch.testing.assert_close(adapted.patch_embed.proj(grey), nano.patch_embed.proj(grey.expand(-1, 3, -1, -1)))
    # As many patches, turned: the shapes agree, and the table must be resized all the same.
    assert "6×8 to 8×6" in run("export", f"--pretrained {tmp_path}/export --img_size 64 48 --output {tmp_path}/turned")


def test_pretraining_goes_on_from_whole_weights(pretrained, tiny, tmp_path):
    printed = run(
        "pretrain", f"{tiny} --pretrained {pretrained}/checkpoint_last.pth --base_lr 0 --output_dir {tmp_path}/a"
    )
    assert "fresh" not in printed and "dropped" not in printed
    torch.testing.assert_close(checkpoint(tmp_path / "a")["model"], checkpoint(pretrained)["model"])
    assert "with their decoder" in refused(
        "pretrain", f"{tiny} --eval --pretrained {pretrained}/encoder --output_dir {tmp_path}/c"
    )


def test_fine_tuning_says_what_it_dropped_and_started_fresh(finetuned):
    text = (finetuned / "log.txt").read_text()
    assert (
        "dropped: norm.bias, norm.weight" in text and "started fresh: fc_norm.weight, fc_norm.bias, head.weight" in text
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("blocks.2.mlp.fc1.bias"), "lacks blocks.2.mlp.fc1.bias"),
        (lambda state: state.update({"blocks.4.norm1.bias": torch.zeros(96)}), "has no blocks.4.norm1.bias"),
        (lambda state: state.update({"norm.bias": torch.zeros(5)}), "(5,), not (96,)"),
        (lambda state: state["norm.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(change, words, nano, tmp_path):
    state = nano.state_dict()
    change(state)
    torch.save({"model": state}, tmp_path / "weights.pth")
    assert words in refused("export", f"--pretrained {tmp_path}/weights.pth -m vit_nano --output {tmp_path}/export")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_files_are_named_for_what_they_are(pretrained, tmp_path):
    torch.save({"model": {"w": torch.zeros(1)}, "extra": MakesAFolder(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save(checkpoint(pretrained) | {"format_version": 99}, tmp_path / "future.pth")
    for content, words in [
        (b"\n<!DOCTYPE html><html>Quota exceeded</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (pickle.dumps({"w": np.zeros(3), "StructuredToParameterName@@": {}}, 2), "PaddlePaddle"),
        ((pretrained / "checkpoint_last.pth").read_bytes()[:100_000], "truncated"),
        ((pretrained / "encoder" / "model.safetensors").read_bytes()[:100_000], "truncated"),
        (b"", "is empty"),
        ((tmp_path / "code.pth").read_bytes(), "pickled Python object"),
        ((tmp_path / "future.pth").read_bytes(), "Upgrade selfsight"),
    ]:
        (tmp_path / "weights.pth").write_bytes(content)
        assert words in refused("export", f"--pretrained {tmp_path}/weights.pth --output {tmp_path}/export")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "export").exists()


@pytest.mark.hub
def test_a_timm_model_from_the_hub(hub):
    loaded, images = load(f"--pretrained {hub('timm/resnet18.a1_in1k')}"), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(loaded(images), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(images))


@pytest.mark.parametrize("source", ["encoder", "averaging", "token"])
def test_the_transformers_export_computes_the_same_and_loads_back(source, pretrained, finetuned, tmp_path):
    path = {"encoder": pretrained / "encoder", "averaging": finetuned / "checkpoint_last.pth"}.get(
        source, tmp_path / "w.pth"
    )
    torch.save(
        {"model": shake(build_encoder(EncoderSpec("vit_nano", (32, 32), 1, 8, "token", 3))).state_dict()},
        tmp_path / "w.pth",
    )
    run("export", f"--pretrained {path} --format transformers --output {tmp_path}/export")
    images = torch.randn(2, 1, 32, 32)
    if source == "encoder":
        found = transformers.ViTModel.from_pretrained(tmp_path / "export")(images).last_hidden_state[:, 0]
    else:
        found = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "export")(images).logits
    torch.testing.assert_close(found, load(f"--pretrained {path}")(images), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found, load(f"--pretrained {tmp_path}/export")(images), atol=1e-5, rtol=1e-4)


def test_onnx_takes_any_batch(finetuned, tmp_path):
    flags = f"--pretrained {finetuned}/checkpoint_last.pth"
    run("export", f"{flags} --format onnx --output {tmp_path}/model.onnx")
    assert set(os.listdir(tmp_path)) == {"model.onnx", MANIFEST}
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), load(flags)
    for images in (torch.randn(1, 1, 32, 32), torch.randn(5, 1, 32, 32)):
        found = torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])
        torch.testing.assert_close(found, model(images), atol=1e-4, rtol=1e-3)
    assert "--overwrite" in refused("export", f"{flags} --format onnx --output {tmp_path}/model.onnx")


def test_an_export_that_reads_back_differently_is_not_kept(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.models.weights.export.timm_arguments", lambda _: ("vit_tiny_patch16_224", {
        "img_size": 32, "patch_size": 8, "in_chans": 1, "embed_dim": 96, "depth": 4, "num_heads": 1, "num_classes": 0
    }))  # fmt: skip
    assert "not kept" in refused("export", f"--pretrained {pretrained}/encoder --output {tmp_path}/export")
    assert not list(tmp_path.iterdir())


def test_predictions_agree_with_evaluation(finetuned, clothes, tmp_path):
    root = shutil.copytree(clothes / "val", tmp_path / "images")
    (root / "bag" / "broken.png").write_bytes(b"\x89PNG")
    printed = run("predict", f"--pretrained {finetuned}/checkpoint_last.pth --root {root} --output {tmp_path}/top.csv")
    assert "broken.png" in printed and "25 images" in printed
    rows = list(csv.DictReader((tmp_path / "top.csv").read_text().splitlines()))
    assert 4 * sum(Path(row["path"]).parent.name == row["class_1"] for row in rows) == metrics(finetuned)[-1]["acc1"]
    assert all(sum(float(row[f"probability_{n}"]) for n in range(1, 6)) == pytest.approx(1, abs=1e-4) for row in rows)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    for name in (
        "=1+1",
        "+x",
        "-x",
        "@SUM(A1)",
        " =x",
        "\tx",
        "007",
        "1e5",
        "3-4",
        "1.10",
        "TRUE",
        "MARCH1",
        "2-Sep",
        "1" * 16,
    ):
        assert as_text(name) == f"'{name}"
    for name in ("cat", "7", "n01440764", "/data/1.png", "T-shirt/top", "may", "a=b"):
        assert as_text(name) == name
    write_csv(tmp_path / "a.csv", ["name", "value"], [["=é", -1.5]])
    assert (tmp_path / "a.csv").read_bytes() == "name,value\r\n'=é,-1.5\r\n".encode("utf-8-sig")


def test_no_torch_is_installed_that_a_crafted_file_can_corrupt():
    lines = (line.partition("#")[0] for line in (ROOT / "requirements.txt").read_text().splitlines())
    (required,) = (each for each in map(Requirement, lines) if each.name == "torch")
    assert "2.9.1" not in required.specifier and "2.10.0" in required.specifier
