"""How far a run has got, and its best score. Each checkpoint holds this."""

import math
from dataclasses import dataclass, field
from typing import Any, TypedDict

START = "start"  # the weights before the first step, whose head is a closed-form fit


@dataclass
class Meter:
    """Sums over some steps."""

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


@dataclass(frozen=True, kw_only=True)
class Score:
    """The deciding metric of an evaluation, which weights reached it, and on which images."""

    metric: str
    value: float
    direction: int = 1  # -1 where lower is better
    weights: str = "model"  # or "ema", or START
    head: int = 0  # a probe has one for each learning rate
    epoch: int = 0
    val_images: int | None = None
    val_fingerprint: str | None = None
    val_sizes: str | None = None
    val_contents: str | None = None
    is_cross_validated: bool = False  # It is no score of these very weights, so the latest count as the best.

    def beats(self, other: "Score") -> bool:
        return self.value * self.direction > other.value * other.direction


class CrossValidation(TypedDict):
    """What the folds have shown. A plain dict, as a checkpoint stores it."""

    scores: dict[str, Any]  # as in scores.json
    weights: str  # the best of model, ema and START
    head: int
    temperature: float | None


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0  # epochs that are closed: trained, evaluated and recorded
    has_baseline: bool = False  # what is measured before the first step has been measured
    latest: Score | None = None
    best: Score | None = None
    cross_validation: CrossValidation | None = None
    meter: Meter = field(default_factory=Meter)  # of the open epoch

    @property
    def needs_no_training(self) -> bool:
        """The folds have shown that it would do no good."""
        return bool(self.best and self.best.is_cross_validated and self.best.weights == START)
