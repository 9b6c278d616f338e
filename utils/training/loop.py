"""The one training loop: steps, epochs, evaluation, saves and stops."""

import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import islice, takewhile
from typing import Any, Protocol

from selfsight.utils.activity import waiting_for
from selfsight.utils.batch import Batch
from selfsight.utils.errors import Stopped, UserError
from selfsight.utils.log import log, terminal_bar
from selfsight.utils.memory import is_out_of_memory, memory_advice
from selfsight.utils.runs.best import Verdict, judge
from selfsight.utils.runs.checkpoint import Checkpoint, RunRecord
from selfsight.utils.runs.checkpoint_writer import CheckpointWriter
from selfsight.utils.runs.file_names import BEST, LAST, numbered
from selfsight.utils.runs.occupancy import tidy_after_save
from selfsight.utils.runs.progress import Meter, Progress, Score
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.training.job import Job
from selfsight.utils.training.meter import DataWatch, Utilisation, describe_steps
from selfsight.utils.training.supply import StepSupply, until_stopped
from selfsight.utils.training.trainer import StepResult, Trainer

MAX_SKIPS_IN_A_ROW = 5
FOLD_PRINT_S = 30
MOST_UNSAVED_S = 60  # of training, when an evaluation begins
MAX_UNREADABLE_FRACTION = 0.01
DIVERGENCE_CURE = (
    "Resume from a checkpoint before those steps with a lower --base_lr, a longer --wp_epoch, --max_grad_norm 1, or "
    "--precision bf16 or fp32; tools.check_data finds bad images."
)


class BatchSource(Protocol):
    steps_per_epoch: int
    images: int
    unreadable: dict[str, str]  # file: reason, for those that this rank has met and the loop has not yet taken

    @property
    def in_flight(self) -> int:
        """The batches that workers may have made ahead."""

    def open(self, steps: range) -> AbstractContextManager[Iterator[Batch]]:
        """This rank's micro-batches for these steps."""


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    score: Score | None = None  # None in pre-training, which has no best checkpoint
    report: Callable[[], None] = lambda: None  # called if it is the best so far


@dataclass(frozen=True)
class LoopOptions:
    batch_size: int
    grad_accumulate: int
    eval_epoch: int
    print_freq: int
    save_steps: int = 0
    save_minutes: float = 0.0
    keeps_numbered: bool = True
    num_workers: int = 0
    keep_checkpoints: int | None = None
    accept_changed_data: bool = False
    saves_every_epoch: bool = True  # or only those that are evaluated, where an epoch is quicker than a save
    fold: str = ""  # names one of a cross-validation, which prints little, and saves only by the clock or at a stop


@dataclass
class _Due:
    """What the ranks have agreed to do once no step is under way. In this order they ride on a step as its flags."""

    stop: bool = False
    save: bool = False
    count_unreadable: bool = False
    warn_of_starving: bool = False

    def add(self, flags: Sequence[bool]) -> None:
        for name, is_raised in zip(vars(self), flags, strict=True):
            setattr(self, name, getattr(self, name) or is_raised)


@dataclass
class Loop:
    job: Job
    trainer: Trainer
    batches: BatchSource
    options: LoopOptions
    progress: Progress
    record: RunRecord
    evaluate: Callable[[Trainer, Progress], Evaluation]
    baseline: Callable[[Trainer, Progress], Evaluation]  # measured before the first step
    utilisation: Utilisation | None = None

    def __post_init__(self) -> None:
        self._images_per_step = self.options.batch_size * self.options.grad_accumulate
        self._recent = Meter()
        self._saved_at = time.monotonic()
        self._saved = (self.progress.step, self.progress.epoch) if self.progress.has_baseline else None
        self._skips_in_a_row = 0
        self._unreadable: set[str] = set()
        # Not a method: that would make a cycle, which keeps a finished fold's model until Python searches for garbage.
        after_save = partial(_after_save, self.job.folder, self.record.run_id, self.options.keep_checkpoints)
        self._writer = CheckpointWriter(self.job.folder.path, after_save)
        self._data_watch = DataWatch()
        self._clock = 0.0  # when the step before was recorded
        # A step's result is read once the next is queued, so that a GPU always has work.
        self._steps_ahead = 1 if self.job.compute.device.type == "cuda" else 0

    def fit(self) -> None:
        """Train to the last epoch, or save and raise Stopped."""
        progress = self.progress
        self.job.folder.keep_metrics(lambda line: progress.has_baseline and line["epoch"] <= progress.epoch)
        if progress.epoch >= self.trainer.schedule.max_epoch:
            log.info(f"This run has finished its {progress.epoch} epochs. A larger --max_epoch continues it.")
            return
        if progress.needs_no_training:
            log.info("This run has finished: its closed-form head needed no training.")
            return
        start = (progress.step, progress.epoch, progress.has_baseline)
        try:
            self.job.stop_if_asked()
            if not progress.has_baseline:
                self._measure_baseline()
            if not progress.needs_no_training:
                self._train()
            self._require_finite_end()
            self.job.stop.has_advanced = True
        except Stopped:
            self._save_if_unsaved()
            self.job.stop.has_advanced |= start != (progress.step, progress.epoch, progress.has_baseline)
            log.info(f"Saved step {progress.step} in {self.job.folder.path / LAST}")
            raise
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                advice = memory_advice(self.options.batch_size, self.options.grad_accumulate, self.job.world.size)
                raise UserError(f"Out of memory at step {progress.step}. {advice}") from None
            raise
        finally:
            self._writer.wait()

    def _measure_baseline(self) -> None:
        progress = self.progress
        self._calibrate()
        with self.trainer.uncompiled():
            evaluation = self.baseline(self.trainer, progress)
        if evaluation.metrics:
            self._add_metrics({"epoch": progress.epoch, "step": progress.step, **evaluation.metrics})
        progress.has_baseline = True
        if evaluation.score:
            self._save(*self._judge(evaluation, progress.epoch))

    def _train(self) -> None:
        with self.batches.open(self._steps_left) as stream:
            supply = self._start_supply(stream)
            while self.progress.epoch < self.trainer.schedule.max_epoch:
                self._train_epoch(supply)
                self._close_epoch()

    @property
    def _steps_left(self) -> range:
        return range(self.progress.step, self.trainer.schedule.total_steps)

    def _calibrate(self) -> None:
        """A method may measure something on the first batches: of an epoch at most, and of a tenth of the run."""
        most = min(self.batches.steps_per_epoch, math.ceil(self.trainer.schedule.total_steps / 10))
        if steps := min(self.trainer.objective.calibration_steps, most):
            log.info(f"Measuring the teacher's statistics on {steps * self._images_per_step} images")
            with self.batches.open(self._steps_left) as stream:
                batches = islice(
                    until_stopped(stream, self.job.stop, "training data"), steps * self.options.grad_accumulate
                )
                self.trainer.calibrate(takewhile(lambda _: not self.job.stop.requested(), batches))
            self.job.stop_if_asked()

    def _start_supply(self, stream: Iterator[Batch]) -> StepSupply:
        per_step, reserve = self.options.grad_accumulate, 1 + self._steps_ahead
        supply = StepSupply(stream, self.job.stop, per_step=per_step, steps=len(self._steps_left), reserve=reserve)
        supply.fill()
        self.job.stop_if_asked()
        return supply

    def _require_finite_end(self) -> None:
        if self._skips_in_a_row:
            self._finish_writing()
            raise UserError(
                f"The run ended in {self._skips_in_a_row} steps whose loss or gradient was not finite. They were "
                f"skipped, so its weights are those from before them, and may be diverging. {DIVERGENCE_CURE}"
            )

    def _finish_writing(self) -> None:
        self._writer.wait()
        self.job.world.barrier()  # no rank may end the job while rank 0 is saving

    def _train_epoch(self, supply: StepSupply) -> None:
        progress, options, per_epoch = self.progress, self.options, self.batches.steps_per_epoch
        end = (progress.epoch + 1) * per_epoch
        label = f"{options.fold}epoch {progress.epoch + 1}/{self.trainer.schedule.max_epoch}"
        with terminal_bar(per_epoch, label, shown=self.job.world.is_main, done=progress.step % per_epoch) as bar:
            under_way: deque[tuple[StepResult, float]] = deque()
            self._clock = time.perf_counter()
            for step in range(progress.step, end):
                under_way.append(self._queue_step(supply, step))
                due = _Due(save=options.save_steps > 0 and (step + 1) % options.save_steps == 0)
                while len(under_way) > (0 if any(astuple(due)) or step + 1 == end else self._steps_ahead):
                    result, waited = under_way.popleft()
                    with waiting_for(self._name_of(self.progress.step)):
                        self._record(result, waited, label)
                    due.add(result.reduced_flags)
                    bar.update()
                self._writer.check()
                if any(astuple(due)):
                    self._do(due, is_epoch_end=progress.step == end)
                    self._clock = time.perf_counter()

    def _name_of(self, step: int) -> str:
        return f"step {step + 1}" + (", with the other ranks" if self.job.world.size > 1 else "")

    def _queue_step(self, supply: StepSupply, step: int) -> tuple[StepResult, float]:
        """Also returns the seconds waited for data."""
        began = time.perf_counter()
        micro_batches = supply.take()
        waited = time.perf_counter() - began
        if self.utilisation:
            self.utilisation.see(micro_batches[0])
        wanted = _Due(
            stop=self.job.stop.requested(),
            save=0 < self.options.save_minutes * 60 < time.monotonic() - self._saved_at,
            count_unreadable=bool(self.batches.unreadable),
            warn_of_starving=self._data_watch.is_starved,
        )
        with waiting_for(self._name_of(step)):
            return self.trainer.step(micro_batches, step, astuple(wanted)), waited

    def _record(self, result: StepResult, waited: float, label: str) -> None:
        scalars = result.scalars | {"grad_norm": result.grad_norm} if result.applied else None
        began, self._clock = self._clock, time.perf_counter()
        for meter in (self.progress.meter, self._recent):
            meter.add(scalars, self._clock - began, waited)
        self._data_watch.add(self._clock - began, waited)
        self.progress.step += 1
        self._count_skips(result)
        if self.progress.step % self.batches.steps_per_epoch % self.options.print_freq == 0:  # and at an epoch's end
            self._print(label, result.lr)

    def _do(self, due: _Due, *, is_epoch_end: bool) -> None:
        if due.warn_of_starving:
            self._data_watch.warn(self.job.world, self.options.num_workers)
        if due.count_unreadable:
            self._count_unreadable()
        if due.stop:
            raise Stopped
        if due.save and (not is_epoch_end or self._evaluation_is_due()):
            self._save()

    def _evaluation_is_due(self) -> bool:
        epoch = self.progress.epoch + 1
        return epoch % self.options.eval_epoch == 0 or epoch == self.trainer.schedule.max_epoch

    def _close_epoch(self) -> None:
        """Until its save, an epoch stays open: a run stopped before that evaluates it when it resumes."""
        progress, epoch = self.progress, self.progress.epoch + 1
        line: dict[str, Any] = {"epoch": epoch, "step": progress.step}
        line |= progress.meter.averages(self._images_per_step) | {"lr": self.trainer.schedule.lr(progress.step - 1)}
        if skipped := progress.meter.steps - progress.meter.applied_steps:
            line["skipped_steps"] = skipped
        if self._unreadable:
            line["unreadable"] = len(self._unreadable)
        self._writer.wait()  # evaluation may fork loader workers, which is safest while no other thread runs
        evaluation = self._evaluate() if self._evaluation_is_due() else None
        if evaluation:
            line |= evaluation.metrics
        if not self.options.fold:
            self._add_metrics(line)
        copies = self._judge(evaluation, epoch) if evaluation else []
        progress.epoch, progress.meter = epoch, Meter()
        if not self.options.fold and (evaluation or self.options.saves_every_epoch):
            self._save(*copies)

    def _evaluate(self) -> Evaluation:
        """An error saves the training. A process that is killed for its memory cannot, so a long epoch saves first."""
        if self.job.world.from_main(time.monotonic() - self._saved_at > MOST_UNSAVED_S):
            self._save_if_unsaved()
        try:
            with self.trainer.uncompiled():
                return self.evaluate(self.trainer, self.progress)
        except Stopped:
            raise
        except Exception as error:
            if not self.trainer.options.fsdp:  # where a save needs the other ranks, which may not have failed
                traceback.clear_frames(error.__traceback__)  # they hold the evaluation's tensors
                self._save_if_unsaved()
            if self._is_saved:
                log.info(f"The evaluation has failed, but step {self.progress.step} is saved for --resume auto.")
            raise

    def _add_metrics(self, line: dict[str, Any]) -> None:
        """If this or an export has failed, the epoch stays open, and the run saves what it can."""
        try:
            self.job.folder.add_metrics(line)
        except OSError as error:
            self.job.stop.fail(f"metrics.jsonl could not be written: {error.strerror}. Free some disk space.")
        self.job.stop_if_failed()

    def _judge(self, evaluation: Evaluation, epoch: int) -> list[str]:
        """Returns the names that this epoch's checkpoint gets, besides the last."""
        progress, folder = self.progress, self.job.folder
        names = [numbered(epoch)] if self.options.keeps_numbered and epoch else []
        if evaluation.score is None:
            return names
        progress.latest = replace(evaluation.score, epoch=epoch)
        verdict = judge(progress.latest, progress.best, accepts_change=self.options.accept_changed_data)
        if verdict is Verdict.WORSE:
            return names
        if verdict is Verdict.NOT_COMPARABLE and folder.writes and (folder.path / BEST).exists():
            log.info(f"The earlier best checkpoint is backed up in {folder.back_up([folder.path / BEST])}")
        evaluation.report()
        progress.best = progress.latest
        return [*names, BEST]

    @property
    def _is_saved(self) -> bool:
        return self._saved == (self.progress.step, self.progress.epoch)

    def _save_if_unsaved(self) -> None:
        """Waits until it is written."""
        if not self._is_saved:
            self._save()
        self._writer.wait()

    def _save(self, *copies: str) -> None:
        if self.job.world.is_main or self.trainer.options.fsdp:
            checkpoint = Checkpoint(self.record, self.progress, self.trainer.state())
            if self.job.world.is_main:
                self._writer.start(checkpoint.content(), copies)
        self._saved, self._saved_at = (self.progress.step, self.progress.epoch), time.monotonic()

    def _print(self, label: str, lr: float) -> None:
        if self.options.fold and self._recent.seconds < FOLD_PRINT_S:
            return
        step, total = self.progress.step, self.trainer.schedule.total_steps
        averages = self._recent.averages(self._images_per_step)
        seconds_left = (total - step) * self._recent.seconds / self._recent.steps
        mfu = self.utilisation.at(averages["images_per_s"]) if self.utilisation and self.job.world.is_main else None
        line = describe_steps(averages, lr, seconds_left, self.job.compute.device, mfu)
        log.info(f"{label}  step {step}/{total}  {line}")
        self.job.folder.plot("train", averages | {"lr": lr}, step)
        self._recent = Meter()

    def _count_skips(self, result: StepResult) -> None:
        step = self.progress.step
        if result.applied:
            self._skips_in_a_row = 0
        elif result.overflowed:
            log.info(f"Step {step} skipped: its fp16 gradients overflowed, so the loss scale is halved.")
        else:
            self._skips_in_a_row += 1
            log.warning(
                f"Step {step} skipped in every process: the loss ({result.scalars['loss']:.4g}) or the gradient norm "
                f"({result.grad_norm:.4g}) is not finite."
            )
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} steps in a row, up to step {step}. "
                + DIVERGENCE_CURE
            )

    def _count_unreadable(self) -> None:
        for found in self.job.world.gather(dict(self.batches.unreadable)):
            for name in sorted(found.keys() - self._unreadable):
                self._unreadable.add(name)
                log.warning(f"Unreadable image {len(self._unreadable)}, replaced by another: {name}: {found[name]}")
        self.batches.unreadable.clear()
        if len(self._unreadable) > MAX_UNREADABLE_FRACTION * self.batches.images:
            self._save()
            self._finish_writing()
            raise UserError(
                f"{len(self._unreadable)} of {self.batches.images} training images are unreadable, which is more than "
                f"{MAX_UNREADABLE_FRACTION:.0%}. Step {self.progress.step} is saved. List them all with "
                "tools.check_data, restore them under the same names, and continue with --resume auto "
                "--accept_changed_data."
            )


def _after_save(folder: RunFolder, run_id: str, keep_checkpoints: int | None, names: Sequence[str]) -> None:
    folder.add_checkpoints(names, run_id)
    tidy_after_save(folder, keep_checkpoints)
