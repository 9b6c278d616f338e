"""Against what the authors' code computes, and against transformers on the same weights."""

import cases
import numpy as np
import pytest
import timm
import torch
import transformers
from building import build_method, gradient_norm, make_batch, shake
from reference import REFERENCE, assert_matches
from running import refused, run

from selfsight.models.conv_stem import ConvStem
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.methods.hog import hog
from selfsight.models.weights.loading import load_encoder, load_method
from selfsight.models.weights.transformers_format import to_transformers
from selfsight.utils.setup.inputs import read_weights

CASES = [
    REFERENCE / f"{name}.json"
    for name in (
        "encoder_convnext_small", "mae_vit_b", "moco_resnet50", "moco_vit_conv_small", "moco_vit_small",
        "spark_convnext_small", "spark_resnet50",
    )
]  # fmt: skip


def load_whole(source, model, chosen, size=(224, 224)):
    weights = read_weights(str(source))
    spec = EncoderSpec(model, size)
    encoder = build_encoder(spec)
    report = load_encoder(encoder, spec, weights)
    method = build_method(weights.method, spec, chosen, encoder)
    load_method(method, spec, weights, report)
    return method, report


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_reference_case(path, tmp_path, unset_weights):
    case, file = cases.load_case(path), tmp_path / "authors.pth"
    cases.write_checkpoint(case, file)
    expected, images = case["expect"], cases.make_images(case)
    if "loss" in expected:
        check_training_pass(case, file, images)

    # Through the tools, from image files: float arrays that --value_range and --mean map back onto themselves.
    (tmp_path / "images").mkdir()
    for number, image in enumerate(images):
        np.save(tmp_path / "images" / f"{number}.npy", image.numpy())
    source = f"--pretrained {file}" + f" -m {case['model']}" * (case["container"] == "bare")
    view = "--value_range -16 16 --mean 0.5 --std 0.03125 --crop_pct 1 --num_workers 0"
    run("predict", f"{source} {view} --root {tmp_path}/images --output {tmp_path}/features.npz")
    assert_matches(torch.from_numpy(np.load(tmp_path / "features.npz")["features"]), expected["features"])

    printed = run("export", f"{source} --output {tmp_path}/export")
    stem = {"embed_layer": ConvStem} if "vit_conv" in case["model"] else {}
    assert ("timm cannot build" in printed) == bool(stem)
    exported = timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True, **stem).eval()
    with torch.no_grad():
        last = exported.forward_features(images)
    assert_matches(last[:, 0] if last.ndim == 3 else last.mean((2, 3)), expected["features"])
    if stem:
        with pytest.raises(RuntimeError):  # never a model with a random stem
            timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True)
    if case["model"] == "moco_vit_small":
        message = refused("export", f"{source} -m vit_s --output {tmp_path}/wrong")
        assert "12 attention heads" in message and "--model moco_vit_small" in message
    for large in (file, tmp_path / "export" / "model.safetensors"):
        large.unlink()


def check_training_pass(case, file, images):
    expected, is_moco = case["expect"], case["container"] == "moco"
    chosen = {"moco_t": case["temperature"], "moco_m": 1.0} if is_moco else {"norm_pix_loss": True}
    method, report = load_whole(file, case["model"], chosen, images.shape[2:])
    assert set(report.fresh) <= {"head.norm.weight", "head.norm.bias"}
    assert set(report.dropped) <= {"imn_m", "imn_s", "norm_black"}
    if is_moco:
        batch = {"images": images, "second_images": cases.make_images(case, 1)}
    else:
        order = [sorted(set(range(method.mask_cells)) - set(hidden)) + hidden for hidden in case["hidden"]]
        assert method.mask_cells - method.visible == len(case["hidden"][0])
        batch = {"images": images, "ids_shuffle": torch.tensor(order)}
        with torch.no_grad():
            assert_matches(method.predict(images, batch["ids_shuffle"])[0], expected["prediction"])
    method.to(memory_format=torch.channels_last).before_step([batch], 0.0)
    loss = method(batch)["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], rel=1e-4)
    assert gradient_norm(method) == pytest.approx(expected["grad_norm"], rel=5e-3)


def test_fastmim_reference_case(tmp_path):
    case = cases.load_case(REFERENCE / "fastmim_vit_t.json")
    cases.write_checkpoint(case, tmp_path / "authors.pth")
    images = cases.make_images(case, size=case["size"])
    assert_matches(hog(images, 8)[..., 1:-1, 1:-1], case["expect"]["hog_inner"])
    check_training_pass(case, tmp_path / "authors.pth", images)


@pytest.mark.hub
def test_published_mae_has_the_loss_of_transformers(hub, sample, unset_weights):
    method, report = load_whole(hub("facebook/vit-mae-base"), "vit_b", {})
    assert not report.fresh and not report.dropped
    # The weights were trained with an epsilon of 1e-6; the 1e-12 in the hub's config is transformers' default.
    peer = transformers.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base", layer_norm_eps=1e-6).eval()
    small = torch.from_numpy(sample.train.source.pixels[:2]).permute(0, 3, 1, 2) / 64 - 2
    images = torch.nn.functional.interpolate(small, 224, mode="bicubic").expand(-1, 3, -1, -1)
    noise = torch.rand(2, 196, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        loss = method.eval()({"images": images, "ids_shuffle": noise.argsort(1)})["loss"]
        assert loss.item() == pytest.approx(peer(images, noise=noise).loss.item(), rel=1e-5)
    torch.testing.assert_close(build_encoder(EncoderSpec("vit_b")).pos_embed, method.encoder.pos_embed)


def test_simmim_matches_transformers(tmp_path):
    import safetensors.torch

    torch.manual_seed(0)
    spec = EncoderSpec("vit_nano", (112, 112), 3, 8)
    ours = shake(build_method("simmim", spec, {}))
    assert (ours.square, ours.mask_cells - ours.visible) == (16, 30)
    state = to_transformers(ours.encoder.state_dict(), "vit.") | {"vit.embeddings.mask_token": ours.mask_token}
    for name, tensor in ours.pred.state_dict().items():  # their pixels go by channel, row, column
        reordered = tensor.unflatten(0, (64, 3)).transpose(0, 1).flatten(0, 1)
        state[f"decoder.0.{name}"] = reordered[..., None, None] if name == "weight" else reordered
    sizes = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 384}
    config = transformers.ViTConfig(image_size=112, patch_size=8, encoder_stride=8, layer_norm_eps=1e-6, **sizes)
    config.save_pretrained(tmp_path)
    safetensors.torch.save_file({k: v.detach().clone() for k, v in state.items()}, tmp_path / "model.safetensors")
    peer = transformers.ViTForMaskedImageModeling.from_pretrained(tmp_path)

    batch = make_batch(ours, spec)
    squares = torch.zeros(4, 49, dtype=torch.bool).scatter(1, batch["ids_shuffle"][:, 19:], True).view(4, 7, 7)
    hidden = squares.repeat_interleave(2, 1).repeat_interleave(2, 2).flatten(1)
    loss, peer_loss = ours(batch)["loss"], peer(batch["images"], bool_masked_pos=hidden).loss
    (loss + peer_loss).backward()
    assert loss.item() == pytest.approx(peer_loss.item(), rel=1e-5)
    assert gradient_norm(ours) == pytest.approx(gradient_norm(peer), rel=1e-4)
