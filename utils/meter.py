"""Averages over steps, and the line that is printed while training."""

import math
import resource
import sys
from dataclasses import dataclass, field
from datetime import timedelta

import torch


@dataclass
class Meter:
    """Plain numbers, so that a checkpoint can hold the unfinished epoch's."""

    steps: int = 0
    applied_steps: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)

    def add(self, scalars: dict[str, float] | None, seconds: float, waiting_seconds: float) -> None:
        """`scalars` is None for a skipped step."""
        self.steps += 1
        self.seconds += seconds
        self.waiting_seconds += waiting_seconds
        if scalars is not None:
            self.applied_steps += 1
            for name, value in scalars.items():
                self.sums[name] = self.sums.get(name, 0.0) + value

    def averages(self, images_per_step: int) -> dict[str, float]:
        return {
            "loss": math.nan,
            "grad_norm": math.nan,
            **{name: total / self.applied_steps for name, total in self.sums.items()},
            "images_per_s": self.steps * images_per_step / self.seconds,
            "data_wait": self.waiting_seconds / self.seconds,
        }


def describe_steps(averages: dict[str, float], rate: float, seconds_left: float, device: torch.device) -> str:
    fixed = ("loss", "grad_norm", "images_per_s", "data_wait")
    extras = "".join(f"  {name} {value:.5g}" for name, value in averages.items() if name not in fixed)
    return (
        f"loss {averages['loss']:.4f}{extras}  lr {rate:.2e}  grad {averages['grad_norm']:.3g}  "
        f"{averages['images_per_s']:.0f} images/s  data wait {averages['data_wait']:.0%}  "
        f"memory {peak_memory(device) / 2**30:.1f} GB  eta {timedelta(seconds=round(seconds_left))}"
    )


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
