"""What a step of DINOv2 holds in memory, counted on the CPU."""

import itertools

import pytest
import torch
from building import DINO, build_method, make_batch

from selfsight.models.encoders.build import EncoderSpec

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
