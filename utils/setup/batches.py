"""From settings to a run's batches, for training and for evaluation."""

import math
from collections.abc import Sequence

from selfsight.data.loading.loader import BatchMaker, TrainingBatches
from selfsight.data.loading.sampler import Sampler
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.colour import without_meaning
from selfsight.data.views.transforms import Transform
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.log import log
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.inputs import pixel_format
from selfsight.utils.setup.run import Run


def build_sampler(run: Run, train: ImageSet, rep_aug: int = 1) -> Sampler:
    batch, world = run.settings.batch, run.job.world
    if batch.max_batch_per_gpu and world.size <= len(train) < batch.effective:  # the split is not what the user typed
        fitting = world.size * 2 ** int(math.log2(len(train) // world.size))
        raise UserError(
            f"The effective batch of {batch.effective} is more than the {len(train)} training images. Use --batch_size "
            f"{fitting} --grad_accumulate 1 --max_batch_per_gpu {batch.max_batch_per_gpu}, or a smaller batch."
        )
    seed = run.settings.run.seed
    return Sampler(len(train), batch.batch_size, batch.grad_accumulate, seed, rep_aug, world.rank, world.size)


def training_batches(
    run: Run, data: CheckedData, view: Transform, rep_aug: int = 1, fixed_views: Sequence[int] = ()
) -> TrainingBatches:
    """Lowers the run's workers to what shared memory has room for, unless the user has counted them."""
    settings, ranks_on_node = run.settings, run.job.world.local_size
    maker = BatchMaker(
        data.train,
        pixel_format(settings.images),
        view,
        settings.run.seed,
        replaces_unreadable=True,
        fixed_views=fixed_views,
    )
    sampler = build_sampler(run, data.train, rep_aug)
    batches = TrainingBatches(maker, sampler, workers=run.workers, device=run.job.compute.device)
    if settings.hardware.num_workers is None:
        batches.fit_shared_memory(is_8_bit=data.is_8_bit, ranks_on_node=ranks_on_node)
        if batches.workers < run.workers:
            log.warning(
                f"Shared memory has room for {batches.workers} loader workers for each process, though there are cores "
                f"for {run.workers}. If the run waits for data, enlarge /dev/shm (docker run --shm-size)."
            )
            run.workers = batches.workers
    batches.require_shared_memory(is_8_bit=data.is_8_bit, ranks_on_node=ranks_on_node)
    if left_out := without_meaning(settings.images.img_dim, data.is_8_bit).intersection(view.colour_operations):
        kind = f"{settings.images.img_dim}-channel images{'' if data.is_8_bit else ' of high bit depth'}"
        log.info(f"Augmentations left out, as they have no meaning for {kind}: {', '.join(sorted(left_out))}")
    return batches


def evaluation_loader(run: Run, view: Transform) -> EvaluationLoader:
    on_rank = 1 if view.keeps_shape else max(run.settings.batch.batch_size // run.job.world.size, 1)
    return EvaluationLoader(run.job, pixel_format(run.settings.images), view, on_rank, run.workers)
