"""Skips a step that is not finite without reading anything back: `skip` is a boolean that stays on the device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from selfsight.utils.cluster.sharding import local


class Snapshot:
    """A copy of some tensors, to undo what is then done to them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Grouped by type, since only then is a foreach copy one kernel.
        tensors = list(tensors)
        self._groups = [[t for t in tensors if t.dtype == dtype] for dtype in {t.dtype for t in tensors}]
        self._copies = [[torch.empty_like(tensor) for tensor in group] for group in self._groups]
        self.take()

    def take(self) -> None:
        for copies, tensors in zip(self._copies, self._groups, strict=True):
            torch._foreach_copy_(copies, tensors)

    def restore(self) -> None:
        for copies, tensors in zip(self._copies, self._groups, strict=True):
            torch._foreach_copy_(tensors, copies)

    def restore_if(self, skip: Tensor) -> None:
        for copies, tensors in zip(self._copies, self._groups, strict=True):
            for copy, tensor in zip(copies, tensors, strict=True):
                torch.where(skip, copy, tensor, out=tensor)


@torch.no_grad()
def step_unless(optimizer: Optimizer, skip: Tensor) -> None:
    if optimizer.defaults.get("fused") and not skip.is_mps:
        fused: Any = optimizer
        fused.grad_scale, fused.found_inf = None, skip.float()  # how GradScaler tells a fused kernel to do nothing
        fused.step()
    elif skip.is_cuda:
        step_and_undo(optimizer, skip)
    elif not skip:  # the CPU has nothing to wait for
        optimizer.step()


@torch.no_grad()
def step_and_undo(optimizer: Optimizer, skip: Tensor) -> None:
    """For those without a fused kernel. LAMB counts on the host, so its bias correction counts skipped steps too."""

    def state() -> list[Tensor]:
        values = (value for own in optimizer.state.values() for value in own.values())
        return [local(value) for value in values if isinstance(value, Tensor) and value.device == skip.device]

    parameters = [local(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    before = state()
    snapshot = Snapshot([*parameters, *before])
    optimizer.step()
    snapshot.restore_if(skip)
    if not before:  # the first step has made the state
        for value in state():
            value.masked_fill_(skip, 0)
