"""What all three scripts do before they train: join the ranks, claim a folder, and put the loop together."""

import contextlib
import copy
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch

from selfsight.data.loading.loader import BatchMaker, TrainingBatches
from selfsight.data.loading.sampler import Sampler, require_divisible
from selfsight.data.readers.builtin import BUILT_IN
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import Index
from selfsight.data.sets.inspection import inspect_images
from selfsight.data.sets.record import describe_change, write_record
from selfsight.data.views.colour import without_meaning
from selfsight.data.views.transforms import Transform
from selfsight.models.encoders.build import EncoderSpec, count_gflops
from selfsight.models.objective import Objective
from selfsight.models.weights.own_format import read_checkpoint
from selfsight.models.weights.weights import Weights
from selfsight.utils.cache import cache_folder
from selfsight.utils.cluster.cores import default_workers
from selfsight.utils.cluster.device import DeviceOptions, choose_compute
from selfsight.utils.cluster.distributed import World, join
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.cluster.ranks import find_rank
from selfsight.utils.errors import Stopped, UserError
from selfsight.utils.log import copy_log_to, log, optional_output
from selfsight.utils.optim.optimizer import OptimizerOptions
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.runs import occupancy
from selfsight.utils.runs.checkpoint import Checkpoint, DataRecord, RunRecord
from selfsight.utils.runs.checkpoint_files import find_newest, load_checkpoint
from selfsight.utils.runs.file_names import ENCODERS, IMAGE_LIST, list_checkpoints
from selfsight.utils.runs.history import go_back_to
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.progress import Progress
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.runs.tracking import require_wandb
from selfsight.utils.runs.write_checks import inputs_of, require_writable
from selfsight.utils.settings.recipe import apply_recipe, peak_lr
from selfsight.utils.settings.settings import Settings, SettingsError
from selfsight.utils.setup import resume
from selfsight.utils.setup.inputs import (
    chosen_dataset,
    pixel_format,
    read_weights,
    settle_dataset,
    settle_images,
    settle_model,
)
from selfsight.utils.training.compiling import keep_compiled_code_in
from selfsight.utils.training.dry_run import DryRun, EvaluationCost
from selfsight.utils.training.flops import flop_counter, peak_flops
from selfsight.utils.training.job import Job
from selfsight.utils.training.loop import BatchSource, Evaluation, Loop, LoopOptions
from selfsight.utils.training.meter import Utilisation
from selfsight.utils.training.trainer import Trainer, TrainerOptions

Evaluator = Callable[[Trainer, Progress], Evaluation]


@contextlib.contextmanager
def start_run(script: str, settings: Settings, stop: StopRequest) -> Iterator["Run"]:
    """Joins the ranks, reads the checkpoint or the weights, and settles the model and its input."""
    settings.guard()
    rank_info = find_rank(world_size=settings.world_size, rank=settings.rank, local_rank=settings.local_rank)
    compute = choose_compute(settings.section(DeviceOptions), rank_info)
    world = join(rank_info, compute.device, url=settings.dist_url, backend=settings.dist_backend)
    if settings.distributed and world.launcher is None:
        log.warning("-dist was given, but no launcher started this process, so it runs alone. Use torchrun or srun.")

    if settings.dry_run and settings.eval:
        raise UserError("--dry_run tries out training, and --eval trains nothing. Keep one of the two.")
    if "num_workers" not in settings.given:
        settings.replace(num_workers=default_workers(world))
    elif getattr(settings, "multiprocessing_distributed", False):  # MoCo's -j counts a node's workers
        settings.adjust(num_workers=math.ceil(settings.peek("num_workers") / world.local_size))
    if settings.compile and not settings.dry_run:
        keep_compiled_code_in(cache_folder() / "compiled")

    resumed = weights = None
    if is_resume_named := settings.resume not in (None, "auto"):
        resumed = load_checkpoint(Path(settings.resume), verify=world.is_main)
        resume.inherit(settings, resumed, script)
    elif not (settings.output_dir or settings.model):  # the folder is named after the weights' model
        weights = _starting_weights(settings, world)
        settle_model(settings, weights)
    folder = RunFolder(_folder_path(script, settings), writes=world.is_main and not settings.dry_run)
    with contextlib.closing(folder), contextlib.ExitStack() as resources:
        if folder.path.exists():  # a new folder is made only once the settings have passed every check
            folder.lock()
        if world.is_main:
            require_writable(folder.path, "--output_dir")
        if settings.resume == "auto" and (path := world.from_main(find_newest(folder.path) if world.is_main else None)):
            resumed = load_checkpoint(path, verify=False)
            settings.replace(resume=str(path))
            resume.inherit(settings, resumed, script)
        # A resumed run reads no --pretrained, and the checkpoint that it does read is there to be succeeded.
        folder.inputs = {
            path: flag for path, flag in inputs_of(settings).items() if not (resumed and flag == "--pretrained")
        }
        folder.resumed_file = Path(settings.resume).resolve() if is_resume_named else None
        if world.is_main:
            _require_free(script, folder, settings, resumed)

        if resumed and settings.eval:
            weights, resumed = read_checkpoint(settings.resume, resumed), None
        weights = None if resumed else weights or _starting_weights(settings, world)
        if getattr(settings, "wandb", None) and not settings.eval:
            require_wandb()
        settle_dataset(settings)
        settle_model(settings, weights)
        settle_images(settings, weights, settings.dataset)
        torch.manual_seed(settings.seed)
        run = Run(script, settings, Job(world, compute, folder, stop, resources), resumed, weights)
        del resumed, weights  # so that the run can let go of them
        try:
            yield run
        except Stopped:
            _raise_failure(world, stop, has_saved=run.has_claimed_folder and not settings.eval)
            raise


def _raise_failure(world: World, stop: StopRequest, *, has_saved: bool) -> None:
    """If a rank stopped for an error, that ends the job now. All ranks have raised Stopped, so all come here."""
    for failure, has_stalled in world.gather((stop.failure, stop.has_stalled)):
        if failure:
            stop.has_stalled = has_stalled
            raise UserError(
                failure + (" The run is saved, and goes on with --resume auto." if has_saved else "")
            ) from None


def _starting_weights(settings: Settings, world: World) -> Weights | None:
    if settings.pretrained in (None, "random"):
        return None
    if settings.pretrained.startswith("hf"):
        return world.in_turn(lambda: read_weights(settings.pretrained, verify=world.is_main))  # one download
    return read_weights(settings.pretrained, verify=world.is_main)


def _folder_path(script: str, settings: Settings) -> Path:
    if settings.output_dir:
        return Path(settings.output_dir)
    names_a_checkpoint = settings.resume not in (None, "auto") and "path_to_save" not in settings.given
    if names_a_checkpoint and (Path(settings.resume).parent / "config.yaml").exists():
        return Path(settings.resume).parent
    folder = Path(settings.path_to_save, chosen_dataset(settings), settings.model)
    folder = folder if script == "pretrain" else folder / script
    if settings.eval and settings.resume != "auto" and list_checkpoints(folder):
        source = Path(settings.resume or settings.pretrained or "").resolve()
        if not source.is_relative_to(folder.resolve()):  # that run has nothing to do with these weights
            return folder / "eval"
    return folder


def _require_free(script: str, folder: RunFolder, settings: Settings, resumed: Checkpoint | None) -> bool:
    if settings.eval:
        occupancy.require_own_metrics(folder)
        return False
    return occupancy.require_free(
        folder, resumed, ENCODERS if script == "pretrain" else (), overwrite=settings.overwrite
    )


class _Stage(IntEnum):
    STARTED = 0
    RECIPE_APPLIED = 1
    FOLDER_CLAIMED = 2


@dataclass
class Run:
    """First `apply_recipe`. Then the checks, the batches and the trainer, none of which writes anything. Last `fit`,
    or `claim_folder` and `record_evaluation`. Any other order is an error.
    """

    script: str
    settings: Settings
    job: Job
    resumed: Checkpoint | None
    weights: Weights | None  # to start from, or to evaluate

    def __post_init__(self) -> None:
        self._stage = _Stage.STARTED
        self._train: ImageSet | None = None
        self._has_data_changed = False
        self.by_products: list[Callable[[], None]] = []  # to write once the folder is the run's
        self._utilisation: Utilisation | None = None

    @property
    def has_claimed_folder(self) -> bool:
        return self._stage == _Stage.FOLDER_CLAIMED

    def _require(self, stage: _Stage) -> None:
        if self._stage != stage:
            raise SettingsError(f"This step belongs to the stage {stage.name}, and the run is at {self._stage.name}")

    def apply_recipe(self, recipe: Mapping[str, Any], *, batch_size: int = 256, accumulate_to: int = 256) -> None:
        """Settles the training flags."""
        self._require(_Stage.STARTED)
        apply_recipe(self.settings, {"batch_size": batch_size, **recipe}, self.job.world.size, accumulate_to)
        if not self.settings.eval:
            require_divisible(self.settings.batch_size, self.job.world.size)
        self._stage = _Stage.RECIPE_APPLIED

    def inspect(self, *image_sets: ImageSet | None) -> bool:
        """Looks at some images of each set, on rank 0. Returns whether all are 8-bit."""
        found = [
            inspect_images(images, pixel_format(self.settings))
            for images in image_sets
            if images and self.job.world.is_main
        ]
        return self.job.world.from_main(all(found))

    def sampler(self, train: ImageSet) -> Sampler:
        self._require(_Stage.RECIPE_APPLIED)
        settings, ranks = self.settings, self.job.world.size
        effective = settings.batch_size * settings.grad_accumulate
        if settings.max_batch_per_gpu and ranks <= len(train) < effective:  # the split is not what the user typed
            fitting = ranks * 2 ** int(math.log2(len(train) // ranks))
            raise UserError(
                f"The effective batch of {effective} is more than the {len(train)} training images. Use --batch_size "
                f"{fitting} --grad_accumulate 1 --max_batch_per_gpu {settings.max_batch_per_gpu}, or a smaller batch."
            )
        return self.settings.section(Sampler, images=len(train), rank=self.job.world.rank, ranks=self.job.world.size)

    def training_batches(self, train: ImageSet, transform: Transform, *, is_8_bit: bool) -> TrainingBatches:
        settings = self.settings
        maker = BatchMaker(train, pixel_format(settings), transform, settings.seed, replaces_unreadable=True)
        batches = TrainingBatches(
            maker,
            self.sampler(train),
            workers=settings.num_workers,
            device=self.job.compute.device,
        )
        ranks_on_node = self.job.world.local_size
        if "num_workers" not in settings.given:
            batches.fit_shared_memory(is_8_bit=is_8_bit, ranks_on_node=ranks_on_node)
            if batches.workers < settings.num_workers:
                log.warning(
                    f"Shared memory has room for {batches.workers} loader workers on each rank, and the cores for "
                    f"{settings.num_workers}. If the run waits for data, enlarge /dev/shm (docker run --shm-size)."
                )
                settings.replace(num_workers=batches.workers)
        batches.require_shared_memory(is_8_bit=is_8_bit, ranks_on_node=ranks_on_node)
        if left_out := without_meaning(settings.img_dim, is_8_bit).intersection(transform.colour_operations):
            kind = f"{settings.img_dim}-channel images{'' if is_8_bit else ' of high bit depth'}"
            log.info(f"Augmentations left out, as they have no meaning for {kind}: {', '.join(sorted(left_out))}")
        return batches

    def check_data(self, train: ImageSet, val: ImageSet | None, held_out_of: str | None = None) -> dict[str, Any]:
        """Refuses data that a resumed run did not have. Returns what a checkpoint records about it."""
        self._require(_Stage.RECIPE_APPLIED)
        settings = self.settings
        labels = train.targets.describe() if train.targets else "no labels"
        log.info(
            f"Data: {settings.dataset if settings.dataset in BUILT_IN else settings.root}, {len(train)} training and "
            f"{len(val or ())} validation images, {labels}, as {settings.img_dim} × {settings.img_size[0]} × "
            f"{settings.img_size[1]}, mean {settings.mean}, std {settings.std}"
        )
        if settings.num_classes and settings.num_classes < len(train.classes):
            raise UserError(f"--num_classes {settings.num_classes} is too small for {labels}. Leave it out.")
        sizes = self.job.world.from_main(train.sample_sizes() if self.job.world.is_main else None)
        facts = DataRecord(train.fingerprint(), len(train), held_out_of, sizes)
        if self.resumed:
            record = Path(settings.resume).parent / IMAGE_LIST
            self._has_data_changed = resume.check_data(
                settings, facts, train.classes, self.resumed, lambda: describe_change(train, record)
            )
        self._train = train
        return {"data": facts, "classes": list(train.classes)}

    def check_model(self, objective: Objective, spec: EncoderSpec, purpose: str) -> None:
        """Runs one image through the encoder, which shows whether it takes this size, and what it costs."""
        self._require(_Stage.RECIPE_APPLIED)
        if self.job.world.is_main:
            encoder = sum(parameter.numel() for parameter in objective.encoder.parameters())
            trained = sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad)
            log.info(
                f"Model: {spec.model}, {purpose}; encoder of {encoder / 1e6:.2f} M parameters and "
                f"{count_gflops(objective.encoder, spec):.3g} GFLOPs an image; {trained / 1e6:.3g} M parameters train"
            )

    def trainer(
        self,
        objective: Objective,
        batches: BatchSource,
        base_lr: float,
        *,
        lr_scales: Mapping[str, float] | None = None,
    ) -> Trainer:
        self._require(_Stage.RECIPE_APPLIED)
        settings, world = self.settings, self.job.world
        effective = settings.batch_size * settings.grad_accumulate
        schedule = settings.section(
            Schedule,
            peak_lr=peak_lr(settings, base_lr, by_root=objective.scales_lr_by_root),
            steps_per_epoch=batches.steps_per_epoch,
            warm_up_reaches_peak=objective.warm_up_reaches_peak,
        )
        # Before checkpointing, whose second forward pass is no progress.
        if world.is_main and (peak := peak_flops(self.job.compute)):
            count = flop_counter(objective)
            self._utilisation = Utilisation(count, peak * world.size)
        if settings.grad_checkpoint:
            objective.use_grad_checkpointing()
        is_alone = settings.batch_size == world.size and not (settings.sbn and world.size > 1)
        if is_alone and any(isinstance(module, torch.nn.BatchNorm1d) for module in objective.modules()):
            cure = f"Use --batch_size {2 * world.size} or more."
            if settings.max_batch_per_gpu:
                cure = f"--max_batch_per_gpu splits the batch of {effective} into single ones: change either."
            raise UserError(f"BatchNorm needs two images on each rank. {cure}")
        log.info(
            f"Optimiser: {settings.optimizer}, effective batch {effective} ({settings.batch_size} × "
            f"{settings.grad_accumulate} micro-batches), peak learning rate {schedule.peak_lr:.3g}, "
            f"{settings.max_epoch} epochs of {batches.steps_per_epoch} steps, {settings.wp_epoch:g} of warm-up"
        )
        if settings.ema and (kept := settings.ema**schedule.total_steps) > 0.5:
            log.warning(
                f"After all {schedule.total_steps} steps, --ema {settings.ema:g} still keeps {kept:.0%} of the "
                "starting weights, so the EMA weights will score poorly. Lower it, or use --ema 0."
            )
        optimizer = settings.section(OptimizerOptions, lr_scales=lr_scales or {}, fine_tuning=self.script == "finetune")
        options = settings.section(TrainerOptions)
        return Trainer(
            objective,
            schedule,
            optimizer,
            options,
            world,
            self.job.compute,
            resumed=self.resumed.state if self.resumed else None,
        )

    def claim_folder(self) -> None:
        """The first write to the run folder, and under --overwrite the end of the run that it held."""
        self._require(_Stage.RECIPE_APPLIED)
        self._stage = _Stage.FOLDER_CLAIMED
        settings, job = self.settings, self.job
        job.world.barrier()
        job.folder.lock()
        if job.world.is_main:
            if _require_free(self.script, job.folder, settings, self.resumed):  # a twin job may have been quicker
                occupancy.clear(job.folder)
            occupancy.remove_partial_checkpoints(job.folder)
        self._log_setup()
        log_file = job.world.from_main(job.folder.start_log(settings.command))
        if log_file and not job.world.is_main:
            with optional_output("The log file"):
                copy_log_to(log_file)
        if settings.tfboard:
            job.folder.open_tensorboard(
                None if settings.eval else self.resumed.progress.step + 1 if self.resumed else 0
            )
        job.stop.starting_up = False

    def fit(
        self,
        trainer: Trainer,
        batches: BatchSource,
        description: Mapping[str, Any],
        evaluate: Evaluator,
        baseline: Evaluator | None = None,
        *,
        extras: Callable[[], EvaluationCost] = EvaluationCost,
    ) -> Progress:
        """Train, or with --dry_run only try it out, for which `extras` measures what the script does besides."""
        settings, resumed = self.settings, self.resumed
        if resumed and self._train is None:
            raise SettingsError("A resumed run needs check_data before fit")
        if resumed:
            progress = copy.deepcopy(resumed.progress)
            if self._has_data_changed:  # an epoch may have another number of steps now
                progress.step = progress.epoch * batches.steps_per_epoch + min(
                    progress.meter.steps, batches.steps_per_epoch
                )
            if progress.step > trainer.schedule.total_steps:
                raise UserError(
                    f"The checkpoint is past --max_epoch {settings.max_epoch}, at epoch {progress.epoch}. Raise it."
                )
            log.info(f"Resuming {settings.resume} at step {progress.step}")
            resume.log_changes(settings, resumed)
        else:
            progress = Progress(step=settings.start_epoch * batches.steps_per_epoch, epoch=settings.start_epoch)
            if progress.epoch >= settings.max_epoch:
                raise UserError(
                    f"--start_epoch {progress.epoch} leaves nothing of --max_epoch {settings.max_epoch}. Lower it."
                )
        options = settings.section(LoopOptions, keeps_numbered=self.script != "lincls")
        if settings.dry_run:
            self._dry_run(trainer, batches, options, progress.step, extras)
            return Progress()
        self.claim_folder()
        if resumed:
            progress.best = self.job.world.from_main(
                go_back_to(self.job.folder, resumed, Path(settings.resume)) if self.job.world.is_main else None
            )
        self._record_images()
        saved = resume.storable(settings)
        # A repeat of this run on another machine should count its own cores.
        self.job.folder.write_config(saved if "num_workers" in settings.given else saved | {"num_workers": None})
        run_id = resumed.run.run_id if resumed else uuid.uuid4().hex
        if getattr(settings, "wandb", None):
            self.job.folder.open_wandb(run_id, saved)
        edition = resume.recipe_edition(resumed)
        record = RunRecord(script=self.script, run_id=run_id, settings=saved, recipe_edition=edition, **description)
        self.resumed = self.weights = resumed = None  # gigabytes that the model now holds itself
        Loop(self.job, trainer, batches, options, progress, record, evaluate, baseline, self._utilisation).fit()
        return progress

    def _record_images(self) -> None:
        if self.job.folder.writes:
            for write in self.by_products:
                write()
        path, train = self.job.folder.path / IMAGE_LIST, self._train
        is_current = self.resumed and path.exists() and not self._has_data_changed
        if self.job.folder.writes and train and isinstance(train.source, Index) and not is_current:
            self.job.folder.write_optional(IMAGE_LIST, Role.IMAGE_LIST, lambda file: write_record(train, file))

    def _dry_run(
        self,
        trainer: Trainer,
        batches: BatchSource,
        options: LoopOptions,
        step: int,
        extras: Callable[[], EvaluationCost],
    ) -> None:
        self._log_setup()
        dry_run = DryRun(self.job, trainer, batches, options, step)
        seconds = dry_run.measure()
        with trainer.uncompiled():
            dry_run.report(*seconds, extras())

    def _log_setup(self) -> None:
        job = self.job
        for line in self.settings.describe_sources():
            log.info(line)
        log.info(f"Device: {job.compute}; ranks: {job.world.size}; loader workers on each: {self.settings.num_workers}")
        log.info(f"Run folder: {job.folder.path}")

    def record_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """The line that --eval adds. Its mark keeps a later resume from dropping it."""
        self._require(_Stage.FOLDER_CLAIMED)
        epoch, step = self.weights.trained_for if self.weights else (0, 0)
        source = self.weights.source if self.weights else "random"
        self.job.folder.add_metrics({"epoch": epoch, "step": step, "eval": True, "weights": source, **metrics})
