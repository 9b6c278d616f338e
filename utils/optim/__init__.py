"""The table of optimisers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from timm.optim import Lamb, Lars
from torch import nn
from torch.optim import AdamW, Optimizer

from selfsight.utils.cluster.sharding import is_sharded
from selfsight.utils.optim.muon import Muon, block_matrices

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class OptimizerOptions:
    optimizer: str = "adamw"
    momentum: float = 0.9
    betas: Sequence[float] = (0.9, 0.999)
    lr_scales: Mapping[str, float] = field(default_factory=dict)  # by parameter name; 1 if absent
    fine_tuning: bool = False  # that recipe's LAMB always adapts, and has no bias correction
    decay_all: bool = False
    undecayed: Collection[str] | None = None  # the parameters that weight decay spares; None for the usual ones
    frozen_until: Mapping[str, float] = field(default_factory=dict)  # by name, a fraction of the run


@dataclass(frozen=True)
class OptimizerKind:
    build: Callable[[nn.Module, Groups, OptimizerOptions], Optimizer]
    defaults: Mapping[str, Any]  # the flags that it takes, with their values where the recipe has none
    fsdp_obstacle: str = ""  # what it needs of a whole tensor, which --fsdp would split


def _adamw(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    return AdamW(groups, betas=(options.betas[0], options.betas[1]), fused=True)


def _sgd(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    has_fused_kernel = not any(map(is_sharded, module.parameters()))  # torch has one for AdamW's shards, not for SGD's
    optimizer = torch.optim.SGD(groups, momentum=options.momentum, fused=has_fused_kernel)
    if options.momentum:  # if the first step were skipped, the fused kernel would leave these uninitialised
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _lamb(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    tuning = options.fine_tuning
    return Lamb(groups, betas=tuple(options.betas), max_grad_norm=None, always_adapt=tuning, bias_correction=not tuning)


def _lars(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    # Without always_adapt, timm's LARS turns into plain SGD at a weight decay of 0.
    return Lars([group | {"always_adapt": group["decays"]} for group in groups], momentum=options.momentum)


def _muon(module: nn.Module, groups: Groups, options: OptimizerOptions) -> Optimizer:
    return Muon(groups, block_matrices(module), momentum=options.momentum, betas=(options.betas[0], options.betas[1]))


OPTIMIZERS = {
    "adamw": OptimizerKind(_adamw, {"betas": (0.9, 0.999)}),
    "sgd": OptimizerKind(_sgd, {"momentum": 0.9}),
    "lamb": OptimizerKind(_lamb, {"betas": (0.9, 0.999)}, "norms"),
    "lars": OptimizerKind(_lars, {"momentum": 0.9}, "norms"),
    "muon": OptimizerKind(_muon, {"momentum": 0.95, "betas": (0.9, 0.999)}, "singular vectors"),
}
