"""--dry_run: a few real steps, and from them what the whole run will take."""

import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch

from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.memory import memory_advice, naming_shortage
from selfsight.utils.training.job import Job
from selfsight.utils.training.loop import BatchSource, LoopOptions
from selfsight.utils.training.meter import STARVING_CURE, peak_memory
from selfsight.utils.training.trainer import Trainer

WARM_UP_STEPS, TIMED_STEPS = 2, 4


@dataclass(frozen=True)
class EvaluationCost:
    """What a script does besides its steps."""

    seconds_per_evaluation: float = 0.0
    seconds_once: float = 0.0
    bytes_on_disk: int = 0  # exports, cached features
    bytes_of_results: int = 0  # of one model, for all of the images that are scored
    bytes_of_copy: int = 0  # of the weights beside the trainer's: a fold's, or those that the run's end loads
    bytes_of_head_fit: int = 0  # on the host
    keeps_best: bool = False
    steps_of_folds: int = 0

    def plus(self, seconds_once: float, bytes_on_disk: int) -> "EvaluationCost":
        return replace(
            self, seconds_once=self.seconds_once + seconds_once, bytes_on_disk=self.bytes_on_disk + bytes_on_disk
        )


@dataclass
class DryRun:
    job: Job
    trainer: Trainer
    batches: BatchSource
    options: LoopOptions
    first_step: int

    def measure(self) -> tuple[float, float]:
        """The seconds of a step on the slowest rank: for the model, and for the loader."""
        advice = memory_advice(self.options.batch_size, self.options.grad_accumulate, self.job.world.size)
        with (
            naming_shortage(f"Out of memory in the dry run. {advice}"),
            self.batches.open(range(self.first_step, sys.maxsize)) as stream,  # the run may be shorter than this trial
        ):
            self._time_steps(stream, WARM_UP_STEPS)
            seconds = self._time_steps(stream, TIMED_STEPS), self._time_loader(stream)
        model, loader = zip(*self.job.world.gather(seconds), strict=True)
        return max(model), max(loader)

    def _time_steps(self, stream: Iterator[Batch], count: int) -> float:
        """Without workers, this process loads the data too, which is part of the step. Else waiting is left out."""
        step = min(self.first_step, self.trainer.schedule.total_steps - 1)
        began, waited, results = time.perf_counter(), 0.0, []
        for _ in range(count):
            asked = time.perf_counter()
            micro_batches = list(itertools.islice(stream, self.options.grad_accumulate))
            waited += time.perf_counter() - asked
            results.append(self.trainer.step(micro_batches, step))
            self.job.stop_if_asked()
        if not any(result.applied or result.overflowed for result in results):
            raise UserError(
                "The loss or its gradient is not finite in the first steps. Look for bad images with "
                "tools.check_data, or use --precision bf16 or fp32."
            )
        if self.job.compute.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began - (waited if self.batches.in_flight else 0)) / count

    def _time_loader(self, stream: Iterator[Batch]) -> float:
        """A few steps live off what the workers made ahead, so those batches go first, and as many again are timed."""
        if not self.batches.in_flight:
            return 0.0
        times = []
        for _ in range(2):
            for _ in itertools.islice(stream, self.batches.in_flight):
                self.job.stop_if_asked()
            times.append(time.perf_counter())
        return (times[1] - times[0]) / self.batches.in_flight * self.options.grad_accumulate

    def report(self, model_seconds: float, loader_seconds: float, cost: EvaluationCost) -> None:
        options, schedule, world, device = self.options, self.trainer.schedule, self.job.world, self.job.compute.device
        effective, step_seconds = options.batch_size * options.grad_accumulate, max(model_seconds, loader_seconds)
        steps = max(schedule.total_steps - self.first_step, 0)
        steps += 0 if self.first_step else cost.steps_of_folds
        epochs = range(self.first_step // schedule.steps_per_epoch + 1, schedule.max_epoch + 1)
        evaluations = sum(epoch % options.eval_epoch == 0 or epoch == schedule.max_epoch for epoch in epochs)
        seconds = steps * step_seconds + evaluations * cost.seconds_per_evaluation + cost.seconds_once
        memory, size = max(world.gather(peak_memory(device))) + cost.bytes_of_copy, bytes_in(vars(self.trainer.state()))
        if device.type == "cuda":
            memory += cost.bytes_of_results // world.size
        else:  # a checkpoint that is being saved or read, and the results before and after calibration
            memory += size + 2 * cost.bytes_of_results + cost.bytes_of_head_fit
        files = 1 + cost.keeps_best + evaluations * options.keeps_numbered

        log.info("Dry run: every check has passed, and nothing was written.")
        log.info(
            f"  Effective batch: {effective} = {world.size} processes × {options.grad_accumulate} micro-batches × "
            f"{options.batch_size // world.size} images"
        )
        log.info(f"  Peak memory: {format_bytes(memory)} {'on a GPU' if device.type == 'cuda' else 'per process'}")
        log.info(f"  Speed: {effective / step_seconds:.0f} images/s, measured over {TIMED_STEPS} steps")
        unit = "GPU-hours" if device.type == "cuda" else f"process-hours on the {device.type.upper()}"
        log.info(
            f"  Whole run: about {timedelta(seconds=math.ceil(seconds))} for {steps} steps and {evaluations} "
            f"evaluations, or {seconds * world.size / 3600:.3g} {unit}"
        )
        log.info(
            f"  Disk: {format_bytes((files + 1) * size + cost.bytes_on_disk)}, with {files} checkpoints of "
            f"{format_bytes(size)} and room to write one more"
        )
        if not epochs:
            log.info(f"  This run has finished its {schedule.max_epoch} epochs. A larger --max_epoch continues it.")
        if loader_seconds > 1.2 * model_seconds:
            possible = effective / model_seconds
            log.warning(f"Data loading limits the speed; the model could take {possible:.0f} images/s. {STARVING_CURE}")


def bytes_in(state: Any) -> int:
    if isinstance(state, Mapping):
        return sum(map(bytes_in, state.values()))
    return state.nbytes if isinstance(state, torch.Tensor) else 0


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.1f} MB"
