"""What a step of DINOv2 holds in memory and how often it calls a block, counted on the CPU."""

import itertools

import pytest
import torch
from building import DINO, build_method, make_batch, shake

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.encoders.packed_crops import allow_packing, run_packed
from selfsight.models.encoders.partial_block import drop_whole_samples
from selfsight.models.methods.dino_losses import cross_entropy

SPEC = EncoderSpec("vit_nano", (32, 32), 1, 8)


def peak_bytes(work):
    """The most that torch's allocator had handed out during `work`, beyond what it had before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("targets", ["centring", "sinkhorn"])
def test_logits_and_targets_never_coexist(targets):
    method = build_method("dinov2", SPEC, DINO | {"prototypes": 16384, "bottleneck_dim": 4, "targets": targets})
    batches = [make_batch(method, SPEC, 8) for _ in range(3)]
    peak = peak_bytes(lambda: method.before_step(batches, 0.0))
    held = sum(batch[name].nbytes for batch in batches for name in ("class_targets", "patch_targets"))
    assert held <= peak < 1.1 * held


def test_the_loss_is_torchs_cross_entropy_in_one_copy_of_the_logits():
    logits, targets = torch.randn(3, 16, 4096, requires_grad=True), torch.rand(16, 4096) / 1000
    weights = torch.rand(3, 16)
    found = cross_entropy(logits, targets)
    expected = torch.nn.functional.cross_entropy((logits / 0.1).mT, targets.T.expand(3, -1, -1), reduction="none")
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, logits, weights) for loss in (found, expected)), rtol=1e-4, atol=1e-6
    )
    assert peak_bytes(lambda: cross_entropy(logits, targets)) < 1.1 * logits.nbytes


@pytest.mark.parametrize("drop_path", [0, 0.3])
def test_all_crops_take_each_block_in_one_call(drop_path):
    method, calls = build_method("dinov2", SPEC, DINO | {"drop_path": drop_path}).train(), []
    for block in method.encoder.blocks:
        block.register_forward_hook(lambda block, *_: calls.append(block))
    method.before_step([batch := make_batch(method, SPEC)], 0.0)
    method(batch)
    assert calls == list(method.encoder.blocks)


@pytest.mark.parametrize("drop_path", [None, 0, 0.3])  # None leaves timm's blocks, which cannot be packed
def test_packed_crops_give_what_each_size_gives_alone(drop_path):
    vit = shake(build_encoder(EncoderSpec("test_vit", (32, 32), model_args='{"qk_norm": true}')))
    crops, wanted = [torch.randn(10, 5, 64), torch.randn(4, 2, 64)], torch.arange(57, 0, -2)
    if drop_path is not None:
        drop_whole_samples(vit.blocks, drop_path)
    torch.manual_seed(0)
    expected = torch.cat([vit.blocks(size).flatten(0, 1) for size in crops])[wanted]
    allow_packing(vit.blocks)
    torch.manual_seed(0)
    torch.testing.assert_close(run_packed(vit, crops, wanted), expected)
