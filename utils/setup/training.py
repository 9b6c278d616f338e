"""From settings to a trainer, and `fit`, which hands it to the loop."""

import copy
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch

from selfsight.data.loading.feature_file import FeatureBatches
from selfsight.data.loading.trunk_file import TrunkBatches
from selfsight.data.sets.record import write_record
from selfsight.models.objective import Objective
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.trunk_cache import TrunkCache
from selfsight.utils.log import log
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.schedule import Schedule, peak_lr
from selfsight.utils.runs.checkpoint import RunRecord, TaskRecord
from selfsight.utils.runs.file_names import IMAGE_LIST
from selfsight.utils.runs.history import go_back_to
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.progress import Progress
from selfsight.utils.settings.sources import Source
from selfsight.utils.setup import resume
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.run import Run
from selfsight.utils.spreadsheet import write_csv
from selfsight.utils.training.dry_run import DryRun, EvaluationCost
from selfsight.utils.training.flops import flop_counter, peak_flops
from selfsight.utils.training.loop import BatchSource, Evaluation, Loop, LoopOptions
from selfsight.utils.training.meter import Utilisation
from selfsight.utils.training.trainer import Trainer, TrainerOptions


class Evaluator(Protocol):
    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        """Before the first step."""

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation: ...

    def cost(self, trainer: Trainer) -> EvaluationCost:
        """For --dry_run."""


@dataclass(frozen=True)
class Training:
    trainer: Trainer
    batches: BatchSource
    utilisation: Utilisation | None  # on rank 0, for a GPU whose peak is known


@dataclass(frozen=True)
class Description:
    """What a script tells its checkpoints about the model."""

    classes: Sequence[str]
    pool: str | None = None
    task: TaskRecord | None = None
    teacher: str | None = None  # a digest of its weights
    inferred: Mapping[str, Any] = field(default_factory=dict)  # values of flags that only the data or a teacher told


def build_training(
    run: Run,
    objective: Objective,
    batches: BatchSource,
    base_lr: float,
    *,
    lr_scales: Mapping[str, float] | None = None,
    is_fine_tuning: bool = False,
) -> Training:
    """A resumed run's state is loaded into `objective` here."""
    settings, job = run.settings, run.job
    update, hardware = settings.update, settings.hardware
    schedule = _build_schedule(run, objective, base_lr, batches.steps_per_epoch)
    # Before gradient checkpointing, whose second forward pass is no progress.
    peak = peak_flops(job.compute) if job.world.is_main else None
    utilisation = Utilisation(flop_counter(objective), peak * job.world.size) if peak else None
    if hardware.grad_checkpoint:
        objective.use_grad_checkpointing()
    _require_batch_for_norm(run, objective)
    optimizer = OptimizerOptions(
        update.optimizer,
        momentum=OptimizerOptions.momentum if update.momentum is None else update.momentum,
        betas=update.betas or OptimizerOptions.betas,
        lr_scales=lr_scales or {},
        fine_tuning=is_fine_tuning,
        decay_all=update.decay_all,
    )
    options = TrainerOptions(
        seed=settings.run.seed,
        max_grad_norm=update.max_grad_norm,
        max_grad_value=update.max_grad_value,
        ema=update.ema,
        sbn=update.sbn,
        compile=hardware.compile,
        fsdp=hardware.fsdp,
    )
    state = run.resumed.state if run.resumed else None
    trainer = Trainer(objective, schedule, optimizer, options, job.world, job.compute, resumed=state)
    return Training(trainer, batches, utilisation)


def fit(
    run: Run,
    training: Training,
    data: CheckedData,
    evaluator: Evaluator,
    description: Description,
    cache: TrunkCache | None = None,
) -> Progress:
    """Trains to the last epoch, or with --dry_run only tries it out."""
    job, trainer, batches = run.job, training.trainer, training.batches
    _log_schedule(run, trainer.schedule)
    progress, options = _starting_progress(run, training, data), loop_options(run)
    options = replace(options, saves_every_epoch=not isinstance(batches, FeatureBatches | TrunkBatches))
    if run.settings.run.dry_run:
        run.log_setup()
        dry_run = DryRun(job, trainer, batches, options, progress.step)
        seconds = dry_run.measure()
        with trainer.uncompiled():
            cost = evaluator.cost(trainer)
            dry_run.report(*seconds, cost.plus(cache.seconds_to_fill(), cache.size) if cache else cost)
        return Progress()

    run.claim_folder()
    if run.resumed and run.resumed_file:
        best = go_back_to(job.folder, run.resumed, run.resumed_file) if job.world.is_main else None
        progress.best = job.world.from_main(best)
    record = run_record(run, data, description)
    _write_image_lists(run, data)
    if progress.epoch < trainer.schedule.max_epoch:
        job.folder.remove_scores()
    job.folder.write_config(record.settings)
    if run.settings.run.wandb:
        job.folder.open_wandb(record.run_id, record.settings)
    run.resumed = run.weights = None  # gigabytes that the model now holds itself
    Loop(
        job, trainer, batches, options, progress, record, evaluator.evaluate, evaluator.baseline, training.utilisation
    ).fit()
    return progress


def _build_schedule(run: Run, objective: Objective, base_lr: float, steps_per_epoch: int) -> Schedule:
    own = {name: value for name, value in vars(run.settings.schedule).items() if name != "start_epoch"}
    peak = peak_lr(base_lr, run.settings.batch.effective, by_root=objective.scales_lr_by_root)
    return Schedule(peak, steps_per_epoch, warm_up_reaches_peak=objective.warm_up_reaches_peak, **own)


def _log_schedule(run: Run, schedule: Schedule) -> None:
    batch, update = run.settings.batch, run.settings.update
    log.info(
        f"Optimiser: {update.optimizer}, effective batch {batch.effective} ({batch.batch_size} × "
        f"{batch.grad_accumulate} micro-batches), peak learning rate {schedule.peak_lr:.3g}, "
        f"{schedule.max_epoch} epochs of {schedule.steps_per_epoch} steps, {schedule.wp_epoch:g} of warm-up"
    )
    if update.ema and (kept := update.ema**schedule.total_steps) > 0.5:
        log.warning(
            f"After all {schedule.total_steps} steps, --ema {update.ema:g} still keeps {kept:.0%} of the "
            "starting weights, so the EMA weights will score poorly. Lower it, or use --ema 0."
        )


def _require_batch_for_norm(run: Run, objective: Objective) -> None:
    batch, ranks = run.settings.batch, run.job.world.size
    is_alone = batch.batch_size == ranks and not (run.settings.update.sbn and ranks > 1)
    if is_alone and any(isinstance(module, torch.nn.BatchNorm1d) for module in objective.modules()):
        cure = f"Use --batch_size {2 * ranks} or more."
        if batch.max_batch_per_gpu:
            cure = (
                f"--max_batch_per_gpu splits the batch of {batch.effective} into single images. Raise it, or choose "
                "another batch size."
            )
        raise UserError(f"BatchNorm needs at least two images in each process's batch. {cure}")


def _starting_progress(run: Run, training: Training, data: CheckedData) -> Progress:
    schedule, per_epoch = run.settings.schedule, training.batches.steps_per_epoch
    if not run.resumed:
        if schedule.start_epoch >= schedule.max_epoch:
            raise UserError(
                f"--start_epoch {schedule.start_epoch} leaves no epoch to train with --max_epoch {schedule.max_epoch}. "
                "Lower --start_epoch."
            )
        return Progress(step=schedule.start_epoch * per_epoch, epoch=schedule.start_epoch)
    progress = copy.deepcopy(run.resumed.progress)
    if data.has_changed and (progress.needs_no_training or progress.epoch >= schedule.max_epoch):
        raise UserError(
            "This run has finished, so it would learn nothing of the changed data. Start a new run, with another "
            "--output_dir, or with --overwrite in place of --resume."
        )
    if data.has_changed:  # an epoch may have another number of steps now
        progress.step = progress.epoch * per_epoch + min(progress.meter.steps, per_epoch)
    if progress.step > training.trainer.schedule.total_steps:
        raise UserError(
            f"The checkpoint is past --max_epoch {schedule.max_epoch}, at epoch {progress.epoch}. Raise --max_epoch."
        )
    log.info(f"Resuming {run.resumed_file} at step {progress.step}")
    resume.log_changes(run.sources, run.resumed)
    return progress


def loop_options(run: Run) -> LoopOptions:
    flags, batch = run.settings.run, run.settings.batch
    return LoopOptions(
        batch_size=batch.batch_size,
        grad_accumulate=batch.grad_accumulate,
        eval_epoch=flags.eval_epoch,
        print_freq=flags.print_freq,
        save_steps=flags.save_steps,
        save_minutes=flags.save_minutes,
        keeps_numbered=run.script.keeps_numbered and flags.keep_checkpoints != 0,
        num_workers=run.workers,
        keep_checkpoints=flags.keep_checkpoints,
        accept_changed_data=flags.accept_changed_data,
    )


def run_record(run: Run, data: CheckedData, description: Description) -> RunRecord:
    before = run.resumed.run if run.resumed else None
    return RunRecord(
        script=run.script.name,
        run_id=before.run_id if before else uuid.uuid4().hex,
        settings=resume.storable(run.sources.add(Source.DATA, **description.inferred)),
        data=data.record,
        classes=list(description.classes),
        pool=description.pool,
        task=description.task,
        teacher=description.teacher,
        recipe_edition=before.recipe_edition if before else resume.RECIPE_EDITION,
        chosen=resume.chosen_flags(run.sources) or (before.chosen if before else None),
    )


def _write_image_lists(run: Run, data: CheckedData) -> None:
    """split.csv for the user, and the list by which a resume can say which images have changed."""
    folder, whole = run.job.folder, data.whole
    if not folder.writes:
        return
    if whole and data.val and (not run.resumed or run.settings.run.accept_changed_data):
        is_held = np.isin(whole.rows, data.val.rows)
        rows = ((whole.name(item), "val" if is_held[item] else "train") for item in range(len(whole)))
        if path := folder.write_optional(
            "split.csv", Role.SPLIT, lambda file: write_csv(file, ("path", "split"), rows)
        ):
            log.info(f"Split: {path}")
    is_current = run.resumed and (folder.path / IMAGE_LIST).exists() and not data.has_changed
    if data.train.has_files and not is_current:
        folder.write_optional(IMAGE_LIST, Role.IMAGE_LIST, lambda file: write_record(data.train, file))
