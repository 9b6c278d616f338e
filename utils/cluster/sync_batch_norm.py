"""BatchNorm over the batches of all ranks, for any backend.

torch's gathers each rank's count and drops the empty ones, which waits for the device and splits a compiled graph.
Here all ranks have equal batches, so one sum in each direction is enough.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@torch.library.custom_op("selfsight::mean_over_ranks", mutates_args=())
def _mean_over_ranks(values: Tensor) -> Tensor:
    """An operator of its own, so that torch.compile keeps it in the graph."""
    total = values.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


_mean_over_ranks.register_fake(torch.empty_like)


def _mean_and_variance(x: Tensor) -> tuple[Tensor, Tensor]:
    """(C,) each, in fp32 at least, and without a copy of x in that type."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if torch.compiler.is_compiling() or x.is_meta:  # neither knows the kernel below, and the compiler fuses the cast
        var, mean = torch.var_mean(x.to(dtype), [0, *range(2, x.ndim)], correction=0)
        return mean, var
    running_mean, running_var = x.new_zeros(2, x.shape[1], dtype=dtype)  # they only set the type of the result
    return torch.batch_norm_update_stats(x, running_mean, running_var, 0.0)


class _Normalise(torch.autograd.Function):
    """Given the statistics of all ranks, both directions can run on the fused kernels of BatchNorm's eval mode."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var)
        ctx.eps = eps
        return F.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        # With z for the normalised x, these are weight / std · dy, this rank's Σ dy·z, and its Σ dy.
        dx, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, mean, var, mean, inverse_std, False, ctx.eps, [True, True, True]
        )
        # Through the statistics, x loses weight / std · (z · mean(dy·z) + mean(dy)), the means being over all ranks.
        means = _mean_over_ranks(torch.stack([d_weight, d_bias])) * (len(mean) / x.numel())
        slope, offset = -weight * inverse_std * means
        dx += F.batch_norm(x, mean, var, slope, offset, training=False, eps=ctx.eps)
        return dx, d_weight, d_bias, None, None, None


class SyncBatchNorm(_BatchNorm):
    """Takes over a BatchNorm's tensors under the same names, and the activation that timm fuses into some."""

    def __init__(self, norm: _BatchNorm, ranks: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        self.drop, self.act = (getattr(norm, name, nn.Identity()) for name in ("drop", "act"))
        self.ranks = ranks
        self.train(norm.training)

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of axes may follow the channels."""

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(self._synchronised(x) if self.training else super().forward(x)))

    def _synchronised(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            mean, var = _mean_and_variance(x)
            # In float64, since a mean that is large beside the std would cancel the variance's digits.
            first, second = _mean_over_ranks(torch.stack([mean.double(), var + mean.double().square()]))
            mean, var = first.to(mean.dtype), (second - first.square()).clamp(min=0).to(var.dtype)
            self._track(mean, var, count=x.numel() // self.num_features * self.ranks)
        weight, bias = (self.weight, self.bias) if self.affine else (torch.ones_like(mean), torch.zeros_like(mean))
        return _Normalise.apply(x, weight, bias, mean, var, self.eps)

    def _track(self, mean: Tensor, var: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked.add_(1)
        momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(var * (count / (count - 1)), momentum)


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, _BatchNorm) for part in module.modules())


def synchronise_batch_norms(module: nn.Module, ranks: int) -> None:
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, SyncBatchNorm(child, ranks))
        else:
            synchronise_batch_norms(child, ranks)
