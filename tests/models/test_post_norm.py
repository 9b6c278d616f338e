"""The post-norm ViT serves wherever another encoder does."""

import pytest
import timm
import torch
from building import shake
from running import checkpoint, refused, run

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.lr_decay import lr_scales
from selfsight.models.encoders.vit import sincos_table
from selfsight.models.weights.export import Preparation, Trained, export_checked, write_timm
from selfsight.utils.errors import UserError

MODEL = "data2vec_vit_nano"


def trained(pool=None, classes=0):
    spec = EncoderSpec(MODEL, (32, 32), 1, 8, pool, classes)
    return Trained(shake(build_encoder(spec)).eval(), spec, Preparation([0.5], [0.25]))


def test_it_starts_as_its_authors_model_does():
    torch.manual_seed(0)
    vit = build_encoder(EncoderSpec(MODEL, pool="avg", num_classes=50))
    xavier = (2 / (96 + 3 * 16 * 16)) ** 0.5
    found = [vit.blocks[3].mlp.fc1.weight, vit.head.weight, vit.patch_embed.proj.weight]
    assert [weight.std().item() for weight in found] == pytest.approx([0.02, 0.02, xavier], rel=0.05)
    assert vit.cls_token.std().item() == pytest.approx(1, rel=0.25) and not vit.blocks[0].attn.qkv.bias.any()
    assert {layer.eps for layer in vit.modules() if isinstance(layer, torch.nn.LayerNorm)} == {1e-6}


def test_layer_decay_slows_down_only_the_blocks():
    scales = lr_scales(trained("avg", 3).encoder, 0.5)
    assert [scales[f"blocks.{block}.mlp.fc1.weight"] for block in range(4)] == [1 / 16, 1 / 8, 1 / 4, 1 / 2]
    assert {scale for name, scale in scales.items() if not name.startswith("blocks")} == {1}


@pytest.mark.parametrize(("pool", "classes"), [(None, 0), ("avg", 3), ("norm_avg", 3)])
def test_timm_reads_its_export_and_transformers_is_refused(pool, classes, tmp_path):
    assert export_checked(trained(pool, classes), "timm", tmp_path) == 0
    with pytest.raises(UserError, match=r"transformers has no class .* Use --format timm or onnx"):
        export_checked(trained(pool, classes), "transformers", tmp_path)


def test_a_timm_that_lacks_the_architecture_builds_no_other_in_its_place(tmp_path, monkeypatch):
    write_timm(trained(), tmp_path)
    monkeypatch.delitem(timm.models._registry._model_entrypoints, "post_norm_vit")
    with pytest.raises(RuntimeError, match="Unknown model"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)


def test_fine_tuning_adds_a_norm_and_keeps_the_positions_and_a_plain_vit_refuses_the_weights(tiny, tmp_path):
    write_timm(trained(), tmp_path)
    flags = f"{tiny} --max_epoch 1 --pretrained {tmp_path} --output_dir {tmp_path}_runs"
    assert "started fresh: fc_norm.weight, fc_norm.bias, head.weight" in run("finetune", f"{flags}/own")
    positions = checkpoint(f"{tmp_path}_runs/own")["model"]["encoder.pos_embed"]
    assert torch.equal(positions, sincos_table((4, 4), 96)[:, 1:])
    assert f"the file is a {MODEL}" in refused("finetune", f"{flags}/plain -m vit_nano")


def test_the_export_tool_names_the_import_that_timm_needs(tmp_path):
    write_timm(trained(), tmp_path)
    printed = run("export", f"--pretrained {tmp_path} --output {tmp_path}_again")
    assert "import selfsight.models.encoders.post_norm" in printed
