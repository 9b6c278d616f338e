"""From the flags for partial training to a frozen trunk, and to its cache."""

from dataclasses import dataclass, replace

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.transforms import Transform
from selfsight.models.objective import Objective
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.trunk_cache import TrunkCache
from selfsight.utils.log import log
from selfsight.utils.settings.script_flags import FinetuneSettings, PretrainSettings
from selfsight.utils.settings.sources import Source
from selfsight.utils.setup.batches import build_sampler, evaluation_loader, training_batches
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.run import Run
from selfsight.utils.training.dry_run import format_bytes
from selfsight.utils.training.loop import BatchSource

CPU_CACHE_GB = 20  # A GPU is expected to run the trunk sooner than a disk gives its outputs; that is unmeasured.
PartialRun = Run[PretrainSettings] | Run[FinetuneSettings]


def freeze_trunk(run: PartialRun, objective: Objective) -> None:
    """Call it once the objective has its starting weights."""
    flags = run.settings.partial
    if not isinstance(flags.train_blocks, int):
        if flags.lora_rank:
            raise UserError("--lora_rank adapts the frozen blocks, and there are none. Add --train_blocks 1, or more.")
    elif run.settings.encoder.is_pretrained:
        objective.train_partly(flags.train_blocks, flags.lora_rank or 0)
    elif run.sources.source("train_blocks") == Source.COMMAND_LINE:  # a recipe's is meant for weights, if any come
        raise UserError("--train_blocks would leave the other blocks random. Give --pretrained, or leave it out.")


@dataclass(frozen=True)
class TrainingViews:
    """A run's training batches, and its folds': of images, or of the trunk's cached outputs for the same views."""

    view: Transform
    rep_aug: int = 1
    fixed: range = range(0)
    cache: TrunkCache | None = None

    def batches(self, run: Run, data: CheckedData) -> BatchSource:
        if self.cache:
            return self.cache.training_batches(data.train, build_sampler(run, data.train))
        return training_batches(run, data, self.view, self.rep_aug, self.fixed)

    def clear_cache(self) -> None:
        if self.cache:
            self.cache.files.clear()


def plan_views(
    run: PartialRun,
    objective: Objective,
    train: ImageSet,
    view: Transform,
    *,
    rep_aug: int = 1,
    of_folds: EvaluationLoader | None = None,
) -> TrainingViews:
    """The views do not depend on the disk or the device. Only whether they are cached does."""
    settings, flags, epochs = run.settings, run.settings.partial, run.settings.schedule.max_epoch
    if not (flags.fixed_views and objective.split.depth and objective.cacheable_views and rep_aug == 1):
        if flags.fixed_views and run.sources.source("fixed_views") == Source.COMMAND_LINE:
            log.info(
                "--fixed_views has no effect, as this run cannot cache the outputs of frozen blocks. That needs "
                "--train_blocks, a method or task that supports the cache, and neither mixup, CutMix nor repeated "
                "augmentation."
            )
        return TrainingViews(view, rep_aug)
    fixed = range(min(flags.fixed_views, epochs))
    loader = replace(evaluation_loader(run, view), seed=settings.run.seed, fixed_views=fixed)
    cache = TrunkCache(objective, train, loader, of_folds, is_dry_run=settings.run.dry_run)
    gigabytes = CPU_CACHE_GB * (run.job.compute.device.type == "cpu") if flags.cache_gb is None else flags.cache_gb
    pays = epochs > len(fixed) or bool(of_folds) or (epochs > 1 and bool(view.constant_views))
    if not (gigabytes and pays) or settings.hardware.fsdp:
        return TrainingViews(view, fixed=fixed)
    if not cache.fits(gigabytes * 2**30):
        log.info(
            f"The frozen blocks are computed in every step, which is slower: their cache of {format_bytes(cache.size)} "
            f"would exceed --cache_gb {gigabytes:g}, or half of the free disk."
        )
        return TrainingViews(view, fixed=fixed)
    log.info(
        f"Cache: the frozen blocks' outputs for {len(fixed)} random views of each image and any unaugmented view, "
        f"{format_bytes(cache.size)} in the run folder until the run ends"
    )
    return TrainingViews(view, fixed=fixed, cache=cache)
