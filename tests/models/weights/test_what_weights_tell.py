"""Statistics, sizes and tasks come from the weights' source."""

import numpy as np
import pytest
import timm
import torch
import transformers
from building import build_method, shake
from foreign_weights import HF_SIZES, convnext_by_its_authors, create, dinov2, dinov3, prefixed, renamed
from PIL import Image
from running import metrics, run
from timm.models._hub import save_for_hf

import selfsight
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.methods.dinov2 import Head
from selfsight.models.weights.formats import interpret
from selfsight.models.weights.loading import Report, load_method


@pytest.mark.parametrize("tag", ["sat493m", "lvd1689m"])
def test_dinov3_has_the_statistics_that_timm_records_for_its_training_set(tag, tmp_path, capsys):
    file = tmp_path / f"dinov3_vits16_pretrain_{tag}-0123abcd.pth"
    torch.save(dinov3().state | {"local_cls_norm.weight": torch.ones(384)}, file)
    io, known = selfsight.load(file).trained.io, timm.get_pretrained_cfg(f"vit_large_patch16_dinov3.{tag}")
    assert (tuple(io.mean), tuple(io.std)) == (known.mean, known.std)
    assert "has no attribute" not in capsys.readouterr().out  # timm's remark on each block's unused bias


@pytest.mark.parametrize("size", ["tiny", "small", "base", "large"])
def test_a_dinov3_convnext_is_known_by_its_shapes(size):
    with torch.device("meta"):
        state = convnext_by_its_authors(f"convnext_{size}")[1]
    assert interpret("file", state | {"norms.3.weight": state["norm.weight"]}, {}).io.model == f"convnext_{size}"


def test_fastmims_vit_b_has_the_six_heads_of_its_authors_code():
    with torch.device("meta"):
        state = timm.create_model("vit_base_patch16_224", img_size=128).state_dict()
        state |= {"mask_token": torch.zeros(1, 3, 1, 1), "pos_embed": torch.zeros(1, 65, 768, device="cpu")}
        io = interpret("file", {"model": state}, {}).io
        encoder = build_encoder(EncoderSpec(io.model, (128, 128), model_args=io.model_args))
    assert (encoder.embed_dim, encoder.blocks[0].attn.num_heads) == (768, 6)


def test_each_head_of_dinov2_has_its_own_sizes():
    heads = {"dino_head": Head(64, 24, 8, 16), "ibot_head": Head(64, 40, 12, 20)}
    state = prefixed(dinov2().state, "backbone.")
    for name, head in heads.items():
        state |= prefixed(renamed(head.state_dict(), ("^weight_", "last_layer.weight_")), f"{name}.")
    weights, report = interpret("file", {"teacher": state}, {}), Report()
    spec = EncoderSpec(weights.io.model, (32, 32), 3, 16, model_args=weights.io.model_args)
    method = build_method("dinov2", spec, weights.method_settings)
    load_method(method, spec, weights, report)
    for ours, theirs in zip((method.class_head, method.patch_head), heads.values(), strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_timms_dinov2_resizes_its_positions_as_the_authors_do(tmp_path):
    arguments = {"embed_dim": 64, "depth": 1, "num_heads": 1, "img_size": 70}
    source = create("vit_small_patch14_dinov2", **arguments)
    save_for_hf(source, tmp_path, model_args=arguments)
    torch.save({"model": prefixed(source.state_dict(), "net.")}, tmp_path / "bare.pth")
    table = source.pos_embed[:, 1:].mT.unflatten(2, (5, 5))
    expected = torch.nn.functional.interpolate(table, scale_factor=3.1 / 5, mode="bicubic").flatten(2).mT
    named = {"model": "vit_small_patch14_dinov2", "model_args": arguments}
    for model in (selfsight.load(tmp_path, img_size=42), selfsight.load(tmp_path / "bare.pth", img_size=42, **named)):
        torch.testing.assert_close(model.model.pos_embed[:, 1:], expected)


@pytest.mark.parametrize(
    ("problem_type", "names", "activation"),
    [
        ("multi_label_classification", ["rust", "mould"], torch.sigmoid),
        ("single_label_classification", ["rust", "mould"], lambda logits: logits.softmax(1)),
        ("regression", ["age", "weight"], lambda logits: logits),
        (None, ["LABEL_0"], lambda logits: logits),
    ],
)
def test_a_transformers_classifier_predicts_for_its_problem_type(problem_type, names, activation, tmp_path):
    config = transformers.ViTConfig(
        problem_type=problem_type, id2label=dict(enumerate(names)), layer_norm_eps=1e-6, **HF_SIZES
    )
    source = shake(transformers.ViTForImageClassification(config)).eval()
    source.save_pretrained(tmp_path / "model")
    images = [
        Image.fromarray(pixels)
        for pixels in np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    ]
    inputs = transformers.ViTImageProcessor(size={"height": 32, "width": 32})(images, return_tensors="pt")
    expected = activation(source(**inputs).logits).detach().numpy()
    assert selfsight.load(tmp_path / "model").predict(images) == pytest.approx(expected, abs=1e-5)
    if problem_type == "regression":
        rows = ["image,age,weight"]
        for number, image in enumerate(images):
            image.save(tmp_path / f"{number}.png")
            rows.append(f"{number}.png,{expected[number, 0] + 2},{expected[number, 1] - 2}")
        (tmp_path / "table.csv").write_text("\n".join(rows))
        flags = f"--eval --pretrained {tmp_path}/model --root {tmp_path}/table.csv --label_column age weight"
        run("finetune", f"{flags} --num_workers 0 --output_dir {tmp_path}/run")
        assert metrics(tmp_path / "run")[-1]["rmse"] == pytest.approx(2, abs=1e-3)
