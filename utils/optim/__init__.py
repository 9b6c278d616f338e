"""The table of optimisers. The parser reads it, so torch is imported only once an optimiser is built."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from selfsight.utils.optim.optimizer import OptimizerOptions

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class OptimizerKind:
    build: Callable[[nn.Module, Groups, OptimizerOptions], Optimizer]
    defaults: Mapping[str, Any]  # the flags that it takes, with their values where the recipe has none
    fsdp_obstacle: str = ""  # what it needs of a whole tensor, which --fsdp would split


def _adamw(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    from torch.optim import AdamW

    return AdamW(groups, betas=(options.betas[0], options.betas[1]), fused=True)


def _sgd(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    import torch

    from selfsight.utils.cluster.sharding import is_sharded

    has_fused_kernel = not any(map(is_sharded, module.parameters()))  # torch has one for AdamW's shards, not for SGD's
    optimizer = torch.optim.SGD(groups, momentum=options.momentum, fused=has_fused_kernel)
    if options.momentum:  # if the first step were skipped, the fused kernel would leave these uninitialised
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _lamb(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    from timm.optim import Lamb

    tuning = options.fine_tuning
    return Lamb(groups, betas=tuple(options.betas), max_grad_norm=None, always_adapt=tuning, bias_correction=not tuning)


def _lars(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    from timm.optim import Lars

    # Without always_adapt, timm's LARS turns into plain SGD at a weight decay of 0.
    return Lars([group | {"always_adapt": group["decays"]} for group in groups], momentum=options.momentum)


def _muon(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    from selfsight.utils.optim.muon import Muon, block_matrices

    return Muon(groups, block_matrices(module), momentum=options.momentum, betas=(options.betas[0], options.betas[1]))


OPTIMIZERS = {
    "adamw": OptimizerKind(_adamw, {"betas": (0.9, 0.999)}),
    "sgd": OptimizerKind(_sgd, {"momentum": 0.9}),
    "lamb": OptimizerKind(_lamb, {"betas": (0.9, 0.999)}, "norms"),
    "lars": OptimizerKind(_lars, {"momentum": 0.9}, "norms"),
    "muon": OptimizerKind(_muon, {"momentum": 0.95, "betas": (0.9, 0.999)}, "singular vectors"),
}
OPTIMIZER_FLAGS = frozenset(flag for kind in OPTIMIZERS.values() for flag in kind.defaults)
