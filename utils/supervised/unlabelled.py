"""Adds the unlabelled images to a run's data, and to its batches."""

import math
from dataclasses import replace

import numpy as np

from selfsight.data.loading.loader import TrainingBatches
from selfsight.data.loading.paired import PairedBatches
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.splits.pool import Pool
from selfsight.data.views.transforms import Transform
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.script_flags import FinetuneSettings
from selfsight.utils.setup.batches import training_batches
from selfsight.utils.setup.checks import CheckedData, check_pixels
from selfsight.utils.setup.run import Run
from selfsight.utils.training.loop import BatchSource


def with_pool(run: Run[FinetuneSettings], data: CheckedData) -> CheckedData:
    # Blank rows were left out before runs learnt from them, and a run that began so goes on so.
    began_without = run.resumed and not run.resumed.run.data.pool and not run.settings.unlabelled
    sets, held = ([], []) if began_without else run.opener.open_unlabelled(run.sources)
    if not sets:
        return data
    is_8_bit, splits = check_pixels(run, *sets), run.opener.open(run.sources)
    labelled = [_as_opened(images, splits) for images in (data.train, data.val, data.test) if images]
    pool = Pool.of(sets, data.train, run.opener.relate(run.sources, [*labelled, *held, *sets], run.workers))
    log.info(f"Unlabelled: {len(pool)} images. {pool.describe_left_out()}".strip())
    if held:
        log.info(f"  The {sum(map(len, held))} images of its own validation and test sets are not used either.")
    if pool and run.settings.closed_form:
        log.info("  The labels will spread to them from neighbour to neighbour, and the head will learn from all.")
    if not pool and run.settings.unlabelled:
        raise UserError(
            f"All images of --unlabelled {run.settings.unlabelled} were left out, for the reasons above. Give other "
            "images, or leave out --unlabelled."
        )
    if labelled[0].groups is not None and sets[-1].groups is None:
        raise UserError(
            f"The labelled images have groups, by {labelled[0].grouped_by}, but --unlabelled names no groups, so it "
            "may hold images of the groups that are scored. Give it as a table with the same group column. If it "
            "shares no group with the labelled images, write one new group name in all its rows."
        )
    record = replace(data.record, pool=pool.images.fingerprint() if pool else None)
    is_another_pool = bool(run.resumed and run.resumed.run.data.pool != record.pool)
    if is_another_pool and not run.settings.run.accept_changed_data:
        raise UserError(
            "The unlabelled images are not those that this run began with. Restore them, start a new run, or go on "
            "with --accept_changed_data."
        )
    has_changed = data.has_changed or is_another_pool
    return replace(data, pool=pool or None, record=record, has_changed=has_changed, is_8_bit=data.is_8_bit and is_8_bit)


def with_unlabelled(batches: BatchSource, run: Run, data: CheckedData, view: Transform) -> BatchSource:
    """Each batch gets as many unlabelled images. `data.train` may be a fold's."""
    assert data.pool and isinstance(batches, TrainingBatches)
    if not len(items := data.pool.items_for(data.train)):
        return batches
    items = items.repeat(math.ceil(run.settings.batch.effective / len(items)))  # if they would not fill a step
    return PairedBatches(batches, training_batches(run, replace(data, train=data.pool.images.select(items)), view))


def _as_opened(images: ImageSet, splits: Splits) -> ImageSet:
    """With the groups as they are named, which compare across sets. Joining copies has numbered them anew."""
    opened = (splits.train, splits.val, splits.test)
    whole = next(each for each in opened if each and each.source is images.source and images.rows[0] in each.rows)
    return whole.select(np.searchsorted(whole.rows, images.rows))
