"""Moving averages of weights, at a rate that lies on the device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

AT_ONCE = 64  # tensors, which is what one of CUDA's fused kernels takes; it bounds the memory of their differences


def move_towards(averages: Sequence[Tensor], targets: Sequence[Tensor], weight: Tensor) -> None:
    """average ← average + weight × (target - average), for a 0-d `weight`.

    `_foreach_lerp_` fuses only for a Python number, and reading `weight` would wait for the device.
    """
    by_type = defaultdict(list)  # a list of mixed types is not fused either
    for average, target in zip(averages, targets, strict=True):
        by_type[average.dtype].append((average, target))
    for dtype, pairs in by_type.items():
        for start in range(0, len(pairs), AT_ONCE):
            own, theirs = zip(*pairs[start : start + AT_ONCE], strict=True)
            changes = torch._foreach_sub(theirs, own)
            torch._foreach_mul_(changes, weight.to(dtype))
            torch._foreach_add_(own, changes)
