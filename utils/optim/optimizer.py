"""An optimiser's parameter groups, and its state by parameter name."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from selfsight.utils.cluster.sharding import laid_out_like, whole
from selfsight.utils.optim import OPTIMIZERS, OptimizerOptions

# Matched against a parameter's own name, never its modules': a token_mixer has ordinary weights.
NEVER_DECAYED = re.compile(r"(^|\.)(\w*(token|pos_embed|position_bias|rel_pos|gamma|logit_scale)\w*)(\.\d+)?$")


def undecayed(module: nn.Module) -> set[str]:
    """Biases, norms, tokens and positions, and what each timm model within `module` names in no_weight_decay()."""
    patterns = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in module.named_modules()
        for name in getattr(part, "no_weight_decay", tuple)()
    ]
    return {
        name
        for name, parameter in module.named_parameters()
        if parameter.ndim <= 1
        or NEVER_DECAYED.search(name)
        or any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)
    }


def parameter_groups(module: nn.Module, options: OptimizerOptions) -> list[dict[str, Any]]:
    spared = () if options.decay_all else undecayed(module) if options.undecayed is None else options.undecayed
    groups: dict[tuple[float, bool, float], dict[str, Any]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            scale, start = options.lr_scales.get(name, 1.0), options.frozen_until.get(name, 0.0)
            decays = name not in spared
            group = groups.setdefault(
                (scale, decays, start), {"params": [], "lr_scale": scale, "decays": decays, "frozen_until": start}
            )
            group["params"].append((name, parameter))
    return list(groups.values())


def build_optimizer(module: nn.Module, options: OptimizerOptions) -> Optimizer:
    """Learning rate and weight decay are placeholders here: `set_lr_and_decay` sets them before every step."""
    return OPTIMIZERS[options.optimizer].build(module, parameter_groups(module, options), options)


def set_lr_and_decay(optimizer: Optimizer, lr: float, weight_decay: float, progress: float = 1.0) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"] if progress > group.get("frozen_until", 0) else 0.0
        group["weight_decay"] = weight_decay if group["decays"] else 0.0


def optimizer_state(optimizer: Optimizer, *, gathers: bool = False) -> dict[str, dict[str, Any]]:
    """Whole tensors by parameter name, so that neither groups nor sharding shape the checkpoint."""
    named = {}
    for group in optimizer.param_groups:
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            own = optimizer.state.get(parameter, {})
            state = {key: whole(value) if gathers and torch.is_tensor(value) else value for key, value in own.items()}
            if "step" in group:  # LAMB counts per group
                state["group_step"] = torch.as_tensor(group["step"]).clone()
            named[name] = state
    return named


def load_optimizer_state(optimizer: Optimizer, named: Mapping[str, Mapping[str, Any]]) -> None:
    for group in optimizer.param_groups:
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            for key, value in named[name].items():
                if key == "group_step":
                    group["step"] = value.clone()
                elif not isinstance(value, Tensor):
                    optimizer.state[parameter][key] = value
                elif value.ndim < parameter.ndim or key == "step":
                    optimizer.state[parameter][key] = value.to(parameter.device, copy=True)
                else:
                    optimizer.state[parameter][key] = laid_out_like(parameter, value)
