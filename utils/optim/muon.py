"""Muon (Jordan et al. 2024) for the blocks' weight matrices, and AdamW for all else.

The Newton-Schulz iteration is timm's. Its optimiser class and torch's always run that in bf16, which is very slow
on most CPUs and on older GPUs, one matrix at a time, and for all matrices on every rank.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn

from selfsight.utils.blocks import find_blocks
from selfsight.utils.errors import UserError

COEFFICIENTS, NEWTON_SCHULZ_STEPS = [(3.4445, -4.7750, 2.0315)], 5
ADAMW_RMS = 0.2  # of a typical AdamW update. Muon's are scaled to it, so learning rates and weight decays carry over.
MAX_VALUES_AT_ONCE = 2**25  # bounds the memory of a batch of matrices


def block_matrices(module: nn.Module) -> set[Tensor]:
    """Embeddings, stems and heads lie outside the blocks; a grouped convolution is not one matrix."""
    return {
        layer.weight
        for block in find_blocks(module)
        for layer in block.modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        if layer.weight.requires_grad
    }


class Muon(torch.optim.AdamW):
    def __init__(
        self, groups: list[dict[str, Any]], matrices: set[Tensor], *, momentum: float, betas: tuple[float, float]
    ) -> None:
        if not matrices:
            raise UserError("Muon is for the matrices of a network's blocks, and this run trains none. Use -opt adamw.")
        super().__init__(groups, betas=betas, fused=True)
        self.momentum = momentum
        members = [(weight, group) for group in self.param_groups for weight in group["params"] if weight in matrices]
        members.sort(key=lambda member: _as_matrix(member[0]).shape)  # equal shapes are orthogonalised together
        self._weights, self._groups = [weight for weight, _ in members], [group for _, group in members]
        device = self._weights[0].device
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = torch.bfloat16 if has_bf16 else torch.float32
        for weight in self._weights:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients: list[Any] = [torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights]
        buffers = [self.state[weight]["momentum_buffer"] for weight in self._weights]
        skip = getattr(self, "found_inf", None)  # 1 on the device for a step that must change nothing, else 0
        if skip is not None:
            is_skipped = skip.bool()
            for gradient, buffer in zip(gradients, buffers, strict=True):
                torch.where(is_skipped, buffer, gradient, out=gradient)  # which leaves the momentum as it is
        torch._foreach_lerp_(buffers, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, buffers, self.momentum)  # Nesterov
        updates = self._orthogonalise(gradients)

        changes = gradients  # their memory is free now, and has the weights' layout
        torch._foreach_copy_(changes, [update.view(w.shape) for update, w in zip(updates, self._weights, strict=True)])
        scales = [ADAMW_RMS * math.sqrt(max(update.shape)) for update in updates]
        torch._foreach_mul_(changes, [group["lr"] * scale for group, scale in zip(self._groups, scales, strict=True)])
        for change, weight, group in zip(changes, self._weights, self._groups, strict=True):
            change.add_(weight, alpha=group["lr"] * group["weight_decay"])
            weight.grad = None  # so that AdamW passes over it
        if skip is not None:
            torch._foreach_mul_(changes, 1 - skip)
        torch._foreach_sub_(self._weights, changes)
        super().step()

    def _orthogonalise(self, updates: Sequence[Tensor]) -> list[Tensor]:
        """Ranks hold the same updates, so each takes some of them, and one sum gives all results to all."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        sizes = [update.numel() for update in updates]
        flat = updates[0].new_zeros(sum(sizes), dtype=self._dtype)
        results = [part.view(len(update), -1) for part, update in zip(flat.split(sizes), updates, strict=True)]
        own = range(rank, len(updates), ranks)
        for shape, group in itertools.groupby(own, key=lambda number: results[number].shape):
            numbers, at_once = list(group), max(MAX_VALUES_AT_ONCE // shape.numel(), 1)
            for batch in (numbers[start : start + at_once] for start in range(0, len(numbers), at_once)):
                stack = torch.stack([_as_matrix(updates[number]) for number in batch])  # (n, outputs, inputs)
                stack = zeropower_via_newtonschulz(stack, NEWTON_SCHULZ_STEPS, COEFFICIENTS, dtype=self._dtype)
                torch._foreach_copy_([results[number] for number in batch], stack.unbind())
        if ranks > 1:
            dist.all_reduce(flat)
        return results


def _as_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1)  # a convolution as (outputs, inputs · height · width)
