"""The learning rate and the weight decay, as pure functions of the optimiser step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from selfsight.utils.errors import UserError


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def peak_lr(base_lr: float, effective_batch: int, *, by_root: bool = False) -> float:
    """By the linear rule of MAE and MoCo, or by DINOv2's square root."""
    return base_lr * math.sqrt(effective_batch / 1024) if by_root else base_lr * effective_batch / 256


@dataclass(frozen=True)
class Schedule:
    peak_lr: float
    steps_per_epoch: int
    max_epoch: int
    wp_epoch: float = 0.0
    min_lr: float = 0.0
    lr_scheduler: str = "cosine"
    lr_update: str = "step"
    weight_decay: float = 0.0
    weight_decay_end: float | None = None
    lr_milestones: Sequence[float] = ()  # fractions of the run; without any, its thirds
    warm_up_reaches_peak: bool = False  # in its last step, not in the one after

    def __post_init__(self) -> None:
        if self.wp_epoch > self.max_epoch:
            raise UserError(f"--wp_epoch {self.wp_epoch:g} is longer than --max_epoch {self.max_epoch}. Shorten it.")
        if self.min_lr > self.peak_lr:
            raise UserError(f"--min_lr {self.min_lr:g} is above the peak learning rate {self.peak_lr:g}. Lower it.")

    @property
    def total_steps(self) -> int:
        return self.max_epoch * self.steps_per_epoch

    def lr(self, step: int) -> float:
        total, warm_up = self.total_steps, self.wp_epoch * self.steps_per_epoch
        if self.lr_scheduler == "onecycle":
            warm_up = warm_up or 0.3 * total
            if step < warm_up:
                return cosine(self.peak_lr / 25, self.peak_lr, step / warm_up)
        elif step < warm_up:
            steps = max(warm_up - 1, 1) if self.warm_up_reaches_peak else warm_up
            return min(self.peak_lr * step / steps, self.peak_lr)
        if self.lr_update == "epoch":
            step -= step % self.steps_per_epoch
        if self.lr_scheduler == "constant":
            return self.peak_lr
        if self.lr_scheduler == "step":
            drops = sum(step >= at * total for at in self.lr_milestones) if self.lr_milestones else 3 * step // total
            return max(self.peak_lr * 0.1**drops, self.min_lr)
        return cosine(self.peak_lr, self.min_lr, max(step - warm_up, 0) / (total - warm_up))

    def decay(self, step: int) -> float:
        end = self.weight_decay if self.weight_decay_end is None else self.weight_decay_end
        return cosine(self.weight_decay, end, step / self.total_steps)
