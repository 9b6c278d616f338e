"""What a step reports, and its way from the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    scalars: dict[str, float]  # "loss" and whatever else the objective returned, averaged over the step
    grad_norm: float
    lr: float
    reduced_flags: list[bool]  # for each flag passed in: did any rank raise it?
    applied: bool
    overflowed: bool  # only fp16's loss scale was too large, which is routine


@dataclass(frozen=True)
class Report:
    """The layout of a step's one message: squared gradient norm, the objective's scalars, flags, loss scale."""

    names: list[str]
    terms: int  # that each scalar is the sum of: micro-batches × ranks
    learning_rate: float

    def unpack(self, message: list[float]) -> StepResult:
        squared_norm, *values, loss_scale = message
        scalars = {name: value / self.terms for name, value in zip(self.names, values, strict=False)}
        flags = [value > 0 for value in values[len(self.names) :]]
        loss_is_finite = math.isfinite(scalars["loss"])
        applied = loss_is_finite and math.isfinite(squared_norm)
        overflowed = not applied and loss_is_finite and loss_scale > 1
        return StepResult(scalars, math.sqrt(squared_norm), self.learning_rate, flags, applied, overflowed)


class QueuedResult(StepResult):
    """The result of a step that a GPU may still be working on. Reading any field waits for that step alone."""

    _read: Callable[[], StepResult]

    def __init__(self, report: Report, message: Tensor) -> None:
        copy, copied = message.to("cpu", non_blocking=True), torch.cuda.current_stream(message.device).record_event()

        def read() -> StepResult:
            copied.synchronize()
            return report.unpack(copy.tolist())

        object.__setattr__(self, "_read", read)

    @cached_property
    def _result(self) -> StepResult:
        return self._read()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)
