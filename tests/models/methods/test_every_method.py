"""What must hold for every method, whatever its weights."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from building import ALL, MASKED, NANO, build_method, gradient_norm, make_batch, shake
from running import ROOT, on_ranks
from timm.models import VisionTransformer
from torch._dynamo.testing import CompileCounter

from selfsight.benchmarks.references import DenseSparK
from selfsight.models.encoders.build import EncoderSpec, build_encoder, count_gflops, features
from selfsight.models.encoders.partial_block import PartialBlock
from selfsight.models.encoders.patches import patchify, take, unpatchify
from selfsight.models.encoders.vit import forward_vit
from selfsight.models.methods.mae import MAE
from selfsight.models.objective import Normalise
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.probes import LinearProbe
from selfsight.models.tasks.supervised import Classifier
from selfsight.utils.evaluation.features import feature_spread
from selfsight.utils.evaluation.neighbours import knn_predict

CASES = ALL | {"data2vec": ("data2vec", EncoderSpec("data2vec_vit_nano", (32, 48), 2, 8), {"decoder_depth": 2})}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", MASKED)
def test_hidden_pixels_change_no_prediction(case):
    name, spec, chosen = MASKED[case]
    method = shake(build_method(name, spec, chosen))
    batch = make_batch(method, spec)
    before, hidden = method.predict(batch["images"], batch["ids_shuffle"], every_patch=True)
    patches = patchify(batch["images"], method.patch)
    is_hidden = torch.zeros(*patches.shape[:2], dtype=torch.bool).scatter(1, hidden, True)[..., None]
    assert is_hidden.float().mean() == pytest.approx(1 - method.visible / method.mask_cells)

    def predict_with_noise(where):
        images = unpatchify(torch.where(where, torch.rand_like(patches), patches), method.patch, spec.img_size)
        return method.predict(images, batch["ids_shuffle"], every_patch=True)[0]

    assert torch.equal(predict_with_noise(is_hidden), before)
    assert not torch.allclose(predict_with_noise(~is_hidden), before, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_every_trainable_parameter_gets_the_same_gradient_with_and_without_checkpointing(case):
    name, spec, chosen = CASES[case]
    plain = shake(build_method(name, spec, chosen))
    recomputing, batch = copy.deepcopy(plain), make_batch(plain, spec)
    recomputing.use_grad_checkpointing()
    for method in (plain, recomputing):
        torch.manual_seed(0)
        method.before_step([batch], 0.0)
        method(batch)["loss"].backward()
    for (key, first), second in zip(plain.named_parameters(), recomputing.parameters(), strict=True):
        assert (first.grad is not None) == first.requires_grad, key
        torch.testing.assert_close(first.grad, second.grad)


def supervised(kind):
    normalise = Normalise([0.5, 0.5], [0.2, 0.2])
    batch = {
        "images": torch.zeros(4, 2, 32, 48, dtype=torch.uint8),
        "targets": torch.arange(4) if kind == "probe" else torch.eye(4),
    }
    if kind == "probe":
        return LinearProbe(build_encoder(NANO), normalise, Classify("abcd"), heads=2, batch_norm=True), batch
    return Classifier(
        build_encoder(EncoderSpec("vit_nano", (32, 48), 2, 8, "avg", 4), 0.1), normalise, Classify("abcd")
    ), batch


def objective_and_batch(case):
    if case not in CASES:
        return supervised(case)
    method = build_method(*CASES[case])
    return method, make_batch(method, CASES[case][1])


@pytest.mark.parametrize("case", [*CASES, "finetune", "probe"])
def test_a_step_runs_on_the_meta_device(case):
    """Which has no values: so nothing waits for a GPU to read one, and no shape depends on the data."""
    objective, batch = objective_and_batch(case)
    objective, batch = objective.to("meta"), {name: tensor.to("meta") for name, tensor in batch.items()}
    objective.before_step([batch], 0.5)
    objective(batch)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in objective.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    "case",
    [
        "mae",
        "cross",
        "simmim-vit",
        "simmim-resnet",
        "spark-resnet",
        "spark-convnext",
        "moco-vit",
        "fastmim-vit",
        "dinov2-sinkhorn",
        "distill",
        "lejepa-vit",
        "infonce-vit",
        "data2vec",
        "finetune",
        "probe",
    ],
)
def test_compiles_into_one_graph_once(case):
    torch.compiler.reset()
    objective, batch = objective_and_batch(case)
    counter = CompileCounter()
    objective.compile(backend=counter, fullgraph=True, dynamic=False)
    for progress in (0.0, 0.5):
        batch = {name: tensor.clone() for name, tensor in batch.items() if name not in ("keys", "positives")}
        objective.before_step([batch], progress)
        objective(batch)["loss"].backward()
    assert counter.frame_count == (2 if case == "moco-vit" else 1)  # MoCo's second is its key encoder


@pytest.mark.parametrize("case", CASES)
def test_bf16_stays_near_fp32(case):
    method, batch = objective_and_batch(case)
    found = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled), torch.no_grad():
            torch.manual_seed(0)
            twin = copy.deepcopy(method).eval()  # a step moves DINOv2's centres
            twin.before_step([batch], 1.0)
            found.append(twin(batch)["loss"])
    assert found[1].dtype == torch.float32
    assert found[1].item() == pytest.approx(found[0].item(), rel=0.02)


def test_moco_gradients_on_two_ranks_and_under_accumulation_are_those_of_one_batch():
    assert on_ranks(2, ROOT / "tests" / "support" / "moco_on_ranks.py").count("gradients agree") == 2


@pytest.mark.parametrize("progress", [0.0, 0.3, 1.0])
def test_moco_momentum_rises_on_a_cosine(progress):
    method, batch = objective_and_batch("moco-vit")
    old = method.momentum.projector[0].weight.clone()
    new = method.projector[0].weight.detach().normal_()
    method.before_step([batch], progress)
    momentum = 1 - 0.01 * (1 + math.cos(math.pi * progress)) / 2
    torch.testing.assert_close(method.momentum.projector[0].weight, momentum * old + (1 - momentum) * new)


def test_cross_decoder_predicts_each_patch_alone():
    method, batch = objective_and_batch("cross")
    some, hidden = method.predict(batch["images"], batch["ids_shuffle"])
    assert hidden.shape == (4, 6)
    assert MAE.options_for(NANO, {"decoder": "cross"}).lr_factor == pytest.approx(0.25 / 0.75)
    torch.testing.assert_close(some, method.predict(batch["images"], batch["ids_shuffle"], every_patch=True)[0][:, :6])


def test_the_short_cut_to_the_class_token_is_timms_forward():
    encoder, images = shake(build_encoder(NANO)), torch.randn(3, 2, 32, 48)
    torch.testing.assert_close(features(encoder, images), encoder(images))


@pytest.mark.parametrize(("model", "millions", "gflops"), [("vit_b", 85.8, 17.6), ("resnet50", 23.5, 4.1)])
def test_sizes_are_the_published_ones(model, millions, gflops):
    with torch.device("meta"):
        encoder = build_encoder(EncoderSpec(model))
        assert count_gflops(encoder, EncoderSpec(model)) == pytest.approx(gflops, abs=0.05)
    assert sum(parameter.numel() for parameter in encoder.parameters()) / 1e6 == pytest.approx(millions, abs=0.05)


def test_knn_in_chunks_is_the_plain_vote(monkeypatch):
    monkeypatch.setattr("selfsight.utils.evaluation.neighbours.BANK_ROWS", 17)
    monkeypatch.setattr("selfsight.utils.evaluation.neighbours.QUERY_ROWS", 7)
    queries, bank, labels = torch.randn(30, 8), torch.randn(100, 8), torch.randint(6, (100,))
    expected = []
    for query in queries:
        votes = [0.0] * 6
        for similarity, label in sorted(zip(F.cosine_similarity(bank, query).tolist(), labels.tolist(), strict=True))[
            -20:
        ]:
            votes[label] += math.exp(similarity / 0.07)
        expected.append(votes.index(max(votes)))
    assert knn_predict(queries, bank.numpy(), labels.numpy()).tolist() == expected


def test_spread_runs_from_collapsed_to_uniform():
    assert feature_spread(torch.ones(50, 16) * torch.rand(50, 1)) < 1e-5
    assert feature_spread(torch.randn(5000, 16)) == pytest.approx(1, abs=0.01)


def test_spark_on_tiles_is_spark_done_densely():
    """The dense form is the benchmark's reference, so this also shows that the two compute the same."""
    name, spec, chosen = MASKED["spark-convnext"]
    ours = shake(build_method(name, spec, chosen))
    dense, batch = DenseSparK(ours), make_batch(ours, spec)
    loss, dense_loss = ours(batch)["loss"], dense(batch["images"], batch["ids_shuffle"])
    (loss + dense_loss).backward()
    torch.testing.assert_close(loss, dense_loss)
    assert gradient_norm(ours) == pytest.approx(gradient_norm(dense), rel=1e-4)


def timm_vit(**options):
    return shake(VisionTransformer((32, 48), 8, 2, 0, embed_dim=32, depth=2, num_heads=2, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg_tokens": 4, "init_values": 0.5},
        {"reg_tokens": 2, "no_embed_class": True, "pre_norm": True},
        {"class_token": False, "global_pool": "avg", "qk_norm": True},
        {"block_fn": PartialBlock, "reg_tokens": 1},
    ],
    ids=str,
)
def test_the_one_vit_forward_is_timms_for_any_prefix_and_grid(options):
    vit = timm_vit(dynamic_img_size=True, **options)
    prefix = vit.num_prefix_tokens
    for size in ((32, 48), (48, 32), (16, 64)):
        images = torch.randn(3, 2, *size)
        expected = vit.forward_features(images)
        torch.testing.assert_close(vit.norm(forward_vit(vit, images)[-1]), expected)

        ids = torch.rand(3, expected.shape[1] - prefix).argsort(1)  # all patches are kept, in another order
        shuffled = vit.norm(forward_vit(vit, images, ids_keep=ids)[-1])
        torch.testing.assert_close(shuffled[:, prefix:], take(expected, prefix + ids))
        some = vit.norm(forward_vit(vit, images, wanted=ids[:, :5])[-1])
        torch.testing.assert_close(some, take(expected, ids[:, :5]))


@pytest.mark.parametrize("case", ["mae", "cross", "simmim-vit", "moco-vit", "fastmim-vit", "data2vec"])
def test_every_block_is_called_as_a_module(case):
    """FSDP gathers a block's weights in such hooks."""
    method, batch = objective_and_batch(case)
    method.before_step([batch], 0.0)
    called = set()
    for block in method.encoder.blocks:
        block.register_forward_pre_hook(lambda module, _: called.add(module))
    method(batch)
    assert called == set(method.encoder.blocks)


@pytest.mark.parametrize("name", ["mae", "simmim"])
@pytest.mark.parametrize("options", [{"reg_tokens": 3}, {"class_token": False, "global_pool": "avg"}], ids=str)
def test_masked_methods_train_every_parameter_of_a_vit_with_other_prefix_tokens(name, options):
    method = build_method(name, NANO, {"decoder_dim": 32} if name == "mae" else {}, timm_vit(**options))
    method(make_batch(method, NANO))["loss"].backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in method.parameters())
