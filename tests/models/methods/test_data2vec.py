"""data2vec 2.0 against what its authors' code computed."""

import copy
import json
import math
import re

import numpy as np
import pytest
import torch
from building import NANO, build_method, gradient_norm, make_batch, shake
from cases import make_images, make_state, noise
from reference import REFERENCE, assert_matches
from running import METHODS, checkpoint, run

from selfsight import main_finetune, main_pretrain
from selfsight.data.views.block_masks import BlockMasks, inverse_block_masks
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.vit import forward_vit
from selfsight.models.methods import data2vec
from selfsight.models.methods.data2vec import ConvDecoder, Data2vec, contextualised_targets
from selfsight.utils.errors import UserError
from selfsight.utils.optim.schedule import peak_lr

KNOWN = json.loads((REFERENCE / "data2vec_parts.json").read_text())
IDS_MASKED = torch.tensor(KNOWN["hidden"]).view(2, 2, 12)  # images, masks, hidden patches
POST_NORM = EncoderSpec("data2vec_vit_nano", (32, 48), 2, 8)


def with_our_names(state):
    """The authors keep the decoder within the student, and the fixed positions out of their state."""
    rules = {
        r"^(student\.)?decoder\.convs\.(\d)": r"decoder.blocks.\2.conv",
        r"^student\.decoder": "decoder",
        r"^student": "encoder",
        r"^teacher": "teacher.encoder",
    }
    for old, new in rules.items():
        state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
    return state


def known_targets():
    outputs = [(i + 1) * noise(f"layer{i}", [2, 17, 16]) + noise(f"offset{i}", [2, 1, 16]) for i in range(4)]
    return contextualised_targets([output[:, 1:] for output in outputs[-KNOWN["targets"]["top_k"] :]])


def known_model():
    shape = json.dumps({"embed_dim": 16, "depth": 4, "num_heads": 2})
    options = {"mask_ratio": 0.75, "target_blocks": 2, "decoder_groups": 4, "decoder_depth": 2}
    options["cls_weight"] = 0.01 * 4  # the authors' weight is for a sum, here over four rows
    method = build_method("data2vec", EncoderSpec("post_norm_vit", (16, 16), 3, 4, model_args=shape), options)
    left = method.load_state_dict(with_our_names(make_state(KNOWN["model"])), strict=False)
    assert left == (["encoder.pos_embed", "teacher.encoder.pos_embed"], [])
    return method


@pytest.mark.parametrize("known", KNOWN["masks"], ids=lambda known: f"{known['grid']}-{known['ratio']}")
def test_masks_have_the_authors_statistics(known):
    side, draws = known["grid"], known["draws"]
    options = {"mask_ratio": known["ratio"], "mask_adjust": known["adjust"], "mask_block": 3}
    view = BlockMasks(size=(4, 4), masks=draws, grid=(side, side), **options)
    order = view(np.zeros((4, 4, 1), np.uint8), np.random.default_rng(0))["ids_shuffle"]
    assert (np.sort(order) == np.arange(side**2)).all()
    hidden = (order.argsort(1) >= known["visible"]).reshape(draws, side, side)
    found = {
        "edges": np.diff(hidden, axis=1).sum() + np.diff(hidden, axis=2).sum(),
        "hidden_on_border": hidden.sum() - hidden[:, 1:-1, 1:-1].sum(),
    }
    for key, total in found.items():
        assert total / draws == pytest.approx(known[key]["mean"], abs=4 * known[key]["std"] * math.sqrt(2 / draws))


def test_a_block_is_a_square_on_a_grid_that_is_not():
    order = inverse_block_masks(200, (4, 9), 4, 1, 3, np.random.default_rng(0))  # even a corner's block has four
    rows, columns = np.divmod(order[:, :4], 9)
    assert np.ptp(rows, axis=1).max() == np.ptp(columns, axis=1).max() == 2 and len(np.unique(order[:, :4])) == 36


def test_the_targets_are_the_authors():
    assert_matches(known_targets(), KNOWN["targets"]["expect"])
    assert_matches(known_targets().mean(1), KNOWN["targets"]["class_target"])


@pytest.mark.parametrize("known", KNOWN["decoders"], ids=["residual", "narrower"])
def test_the_decoder_is_the_authors(known):
    sizes = {"depth": known["layers"], "kernel": known["kernel"], "groups": known["groups"]}
    decoder = ConvDecoder((4, 4), 16, known["decoder_width"], 16, **sizes)
    state = with_our_names(make_state(known | {"salt": KNOWN["salt"]}))
    torch.nn.ModuleDict({"decoder": decoder}).load_state_dict(state)
    every = torch.arange(16).expand(2, -1)
    assert_matches(decoder(noise("decoder_input", [2, 16, 16]), every, every, False), known["expect"])


def test_hidden_places_get_fresh_noise():
    decoder, seen = ConvDecoder((4, 4), 64, 64, 1, depth=1, kernel=3, groups=1), []
    decoder.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1, 2)[:, 1:]))
    for _ in range(2):
        decoder(torch.ones(8, 1, 64), torch.zeros(8, 1, dtype=int), torch.ones(8, 1, dtype=int), False)
    assert seen[0].std().item() == pytest.approx(0.01, rel=0.05) and not torch.equal(*seen)


def test_the_loss_and_its_gradients_are_the_authors():
    known = KNOWN["loss"]
    prediction, class_tokens = (
        noise("prediction", [4, 16, 16]).requires_grad_(),
        noise("class", [4, 16]).requires_grad_(),
    )
    hidden = prediction[torch.arange(4)[:, None], IDS_MASKED.flatten(0, 1)]
    losses = known_model().forward_loss(class_tokens, hidden, known_targets(), IDS_MASKED)
    losses["loss"].backward()
    assert {key: loss.item() for key, loss in losses.items()} == pytest.approx({k: known[k] for k in losses}, rel=1e-4)
    assert_matches(prediction.grad, known["prediction_grad"])
    assert_matches(class_tokens.grad, known["class_tokens_grad"])


def test_a_whole_pass_is_the_authors_and_runs_the_teacher_once(monkeypatch):
    monkeypatch.setattr(data2vec, "NOISE_STD", 0)
    known, method, taught = KNOWN["model"], known_model(), []
    images = make_images(known, 0, (16, 16))
    assert_matches(method.encoder.pos_embed, known["positions"])
    assert_matches(method.encoder.forward_features(images), known["tokens"])
    assert_matches(forward_vit(method.encoder, images)[-1], known["tokens"])

    method.teacher_encoder.blocks[0].register_forward_pre_hook(lambda _, inputs: taught.append(inputs[0].shape))
    order = torch.tensor([sorted(set(range(16)) - set(hidden)) + hidden for hidden in KNOWN["hidden"]])
    losses = method({"images": images, "ids_shuffle": order.view(2, 2, 16)})
    losses["loss"].backward()
    assert {key: loss.item() for key, loss in losses.items()} == pytest.approx({k: known[k] for k in losses}, rel=1e-4)
    assert gradient_norm(method) == pytest.approx(known["grad_norm"], rel=5e-3)
    assert taught == [(2, 17, 16)]


def test_the_teacher_follows_at_the_authors_momentum_unless_a_step_is_skipped():
    method = known_model().double()
    method.total_steps = 375_300
    own, students = method.teacher_encoder.cls_token, method.encoder.cls_token
    for step, momentum in KNOWN["momentum"].items():
        assert method.momentum(int(step)) == pytest.approx(momentum, abs=1e-12)
        before = own.clone()
        method.after_step((int(step) - 1) / method.total_steps, torch.tensor(True))
        assert torch.equal(own, before)
        method.after_step((int(step) - 1) / method.total_steps, torch.tensor(False))
        torch.testing.assert_close(own - before, (1 - momentum) * (students - before), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("chosen", "first"), [({}, 0.99), ({"teacher_momentum": 0.9998}, 0.9998)])
def test_by_default_a_short_runs_teacher_averages_a_tenth_of_it(chosen, first):
    method = build_method("data2vec", POST_NORM, chosen)
    method.total_steps = 1000
    assert method.momentum(0) == pytest.approx(first, abs=1e-12)


@pytest.mark.parametrize("model_args", [None, '{"reg_tokens": 2, "init_values": 0.5}'])
@pytest.mark.parametrize("model", ["vit_nano", "test_vit"])
def test_on_a_plain_vit_the_targets_come_from_timms_own_mlps(model, model_args):
    spec = EncoderSpec(model, (32, 48), 2, 8, "token", model_args=model_args)
    encoder, images, outputs = shake(build_encoder(spec)), torch.randn(3, 2, 32, 48), []
    method = build_method("data2vec", spec, {"target_blocks": 2}, copy.deepcopy(encoder))
    for block in encoder.blocks[-2:]:
        block.mlp.register_forward_hook(lambda _, __, output: outputs.append(output[:, encoder.num_prefix_tokens :]))
    encoder(images)
    torch.testing.assert_close(method.teach(images), contextualised_targets(outputs))
    method(make_batch(method, spec))["loss"].backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in method.parameters())


def test_the_loss_does_not_depend_on_how_images_and_masks_are_split(monkeypatch):
    monkeypatch.setattr(data2vec, "NOISE_STD", 0)
    method = shake(build_method("data2vec", NANO, {}))
    images, order = torch.rand(2, 2, 32, 48), torch.rand(2, 3, 24).argsort(2)
    apart = [
        method({"images": images[[image]], "ids_shuffle": order[[image], mask]})["loss"]
        for image in range(2)
        for mask in range(3)
    ]
    torch.testing.assert_close(method({"images": images, "ids_shuffle": order})["loss"], torch.stack(apart).mean())


@pytest.mark.parametrize(
    ("spec", "chosen", "words"),
    [
        (EncoderSpec("test_resnet"), {}, "data2vec needs a ViT"),
        (POST_NORM, {"target_blocks": 5}, "has 4 blocks"),
        (POST_NORM, {"decoder_dim": 40}, "--decoder_groups 16 must divide"),
        (POST_NORM, {"decoder_kernel": 4}, "odd number"),
        (POST_NORM, {"mask_ratio": 0.99}, "masks all of the 24 patches"),
    ],
)
def test_what_cannot_train_is_refused(spec, chosen, words):
    with pytest.raises(UserError, match=words):
        build_method("data2vec", spec, chosen)


@pytest.mark.parametrize(
    ("name", "batch", "rate", "warm_up", "steps"),
    [
        ("pretrain_data2vec_vit_b_75ep", 256, 1e-3, 50_040, 375_300),
        ("pretrain_data2vec_vit_l_38ep", 128, 4e-4, 50_040, 375_300),
        ("finetune_data2vec_vit_b_100ep", 512, 1e-3, 16_000, 250_200),
        ("finetune_data2vec_vit_l_50ep", 512, 5e-4, 16_000, 125_100),
    ],
)
def test_the_recipes_have_the_authors_schedules_on_imagenet(name, batch, rate, warm_up, steps):
    script = main_pretrain if name.startswith("pretrain") else main_finetune
    sources, epoch = script.build_parser().parse(["--config", name]), 1_281_167 // batch
    assert sources["batch_size"] * sources["grad_accumulate"] == batch
    assert peak_lr(sources["base_lr"], batch) == pytest.approx(rate)
    assert sources["wp_epoch"] * epoch == pytest.approx(warm_up, rel=1e-3)
    assert sources["max_epoch"] == math.ceil(steps / epoch)
    if script is main_pretrain:  # without the file, the model alone brings the same
        with torch.device("meta"):
            spec = EncoderSpec(sources["model"])
            method = build_method("data2vec", spec, {})
        own = vars(method.options) | Data2vec.recipe(spec, {}) | {"target_blocks": method.target_blocks}
        own |= {"decoder_dim": method.decoder.proj.in_features}
        shared = [flag for flag in own if own[flag] and sources[flag] and sources.is_given(flag)]
        shared = set(shared) - {"batch_size", "grad_accumulate"}
        assert len(shared) >= 13 and {flag: own[flag] for flag in shared} == {flag: sources[flag] for flag in shared}


def test_a_run_goes_on_from_its_checkpoint_with_the_teacher_and_the_decoder(tiny, tmp_path):
    flags = f"{tiny} --max_epoch 1 --knn_images 0 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/first {METHODS['data2vec']} --teacher_momentum 0.9")
    still = "--base_lr 0 --teacher_momentum 1 --teacher_momentum_end 1"
    run("pretrain", f"{flags}/next --pretrained {tmp_path}/first/checkpoint_last.pth {still}")
    first, following = checkpoint(tmp_path / "first"), checkpoint(tmp_path / "next")
    assert following["settings"]["method"] == "data2vec" and following["settings"]["masks_per_image"] == 2
    torch.testing.assert_close(following["model"], first["model"], rtol=0, atol=0)
    assert not torch.equal(first["model"]["encoder.cls_token"], first["model"]["teacher.encoder.cls_token"])
