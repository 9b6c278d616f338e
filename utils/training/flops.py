"""Counts a step's arithmetic, and relates it to what a GPU can do."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from selfsight.models.objective import Objective
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.device import Compute

# NVIDIA's dense half-precision TFLOP/s, with fp32 sums. The first name that the GPU's contains is taken.
PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100-": 312,
    "A100 ": 312,
    "L40S": 362,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "Tesla T4": 65,
}


def peak_flops(compute: Compute) -> float | None:
    """None for fp32, for a slice of a GPU, and for any device that is not in the table."""
    if compute.device.type != "cuda" or compute.precision == "fp32":
        return None
    name = torch.cuda.get_device_name(compute.device)
    return None if "MIG" in name else next((1e12 * peak for part, peak in PEAK_TFLOPS.items() if part in name), None)


def count_flops(work: Callable[[], Any]) -> int:
    """In matrix products and convolutions, counting a multiply-add as two."""

    def convolution_backward(gradient: Any, inputs: Any, weight: Any, *options: Any, **_: Any) -> int:
        """torch's own count of this leaves out the groups, which inflates a depth-wise layer a hundredfold."""
        is_transposed, wanted = options[4], options[7]
        positions = inputs if is_transposed else gradient
        return 2 * positions[0] * positions[2:].numel() * weight.numel() * sum(wanted[:2])

    formulas = {torch.ops.aten.convolution_backward: convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, sdpa_kernel(SDPBackend.MATH):
        work()
    return counter.get_total_flops()


def flop_counter(objective: Objective) -> Callable[[Batch], float]:
    """From a batch to the FLOPs of one of its images, forward and backward, as the objective is now.

    It counts on a twin without values, which costs no memory and leaves the real one as it is.
    """
    on_meta = {id(buffer): buffer.to("meta") for buffer in objective.buffers()}
    on_meta |= {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in objective.parameters()}
    twin = copy.deepcopy(objective, on_meta).train()

    def flops_per_image(batch: Batch) -> float:
        shapes = {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in batch.items()}
        images = len(next(iter(shapes.values())))

        def step() -> None:
            twin.before_step([shapes], 0.0)
            twin(twin.augment(shapes))["loss"].backward()

        return count_flops(step) / images

    return flops_per_image
