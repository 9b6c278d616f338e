"""What a run checks and logs about its images and its model, before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from selfsight.data.readers.builtin import BUILT_IN
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.inspection import inspect_images
from selfsight.data.sets.pixel_targets import Masks
from selfsight.data.sets.record import describe_change
from selfsight.data.splits.pool import Pool
from selfsight.models.encoders.build import EncoderSpec, count_gflops
from selfsight.models.objective import Objective
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import SPLIT_EDITION, DataRecord
from selfsight.utils.runs.file_names import IMAGE_LIST
from selfsight.utils.setup import resume
from selfsight.utils.setup.inputs import pixel_format
from selfsight.utils.setup.run import Run


@dataclass(frozen=True)
class CheckedData:
    train: ImageSet
    val: ImageSet | None
    whole: ImageSet | None  # that `val` was held out of, if it was
    record: DataRecord
    has_changed: bool  # since the checkpoint that the run resumes
    is_8_bit: bool
    test: ImageSet | None = None
    folds: np.ndarray | None = None  # (N,) of `train`, if it is cross-validated; -1 for an image that is not scored
    left_out: Mapping[str, int] = field(default_factory=dict)  # of each score, by its key in scores.json
    pool: Pool | None = None


def check_data(run: Run, train: ImageSet, val: ImageSet | None, whole: ImageSet | None = None) -> CheckedData:
    """Refuses data that a resumed run did not have."""
    data, images, world = run.settings.data, run.settings.images, run.job.world
    labels = train.targets.describe() if train.targets else "no labels"
    log.info(
        f"Data: {data.dataset if data.dataset in BUILT_IN else data.root}, {len(train)} training and "
        f"{len(val or ())} validation images, {labels}, as {images.img_dim} × {images.size[0]} × {images.size[1]}, "
        f"mean {list(images.mean)}, std {list(images.std)}"
    )
    if isinstance(train.targets, Masks):
        log.info(train.targets.describe_rule())
    if data.num_classes and data.num_classes < len(train.classes):
        raise UserError(f"--num_classes {data.num_classes} is too small for {labels}. Leave it out.")
    sizes, contents = world.from_main(
        (train.sample_sizes(), train.sample_contents()) if world.is_main else (None, None)
    )
    held_out_of, edition = whole.fingerprint() if whole else None, 1 if run.opener.is_first_edition else SPLIT_EDITION
    record = DataRecord(train.fingerprint(), len(train), held_out_of, sizes, contents, split_edition=edition)
    has_changed = False
    if run.resumed and run.resumed_file:
        image_list = run.resumed_file.parent / IMAGE_LIST
        has_changed = resume.check_data(
            run.settings, record, train.classes, run.resumed, lambda: describe_change(train, image_list)
        )
    return CheckedData(train, val, whole, record, has_changed, check_pixels(run, train, val))


def check_pixels(run: Run, *image_sets: ImageSet | None) -> bool:
    """Looks at some images of each set, on rank 0. Returns whether all are 8-bit."""
    world, pixels = run.job.world, pixel_format(run.settings.images)
    is_trusted = run.resumed is not None or run.sources.is_given("value_range")
    found = [
        inspect_images(images, pixels, trusts_range=is_trusted) for images in image_sets if images and world.is_main
    ]
    return world.from_main(all(found))


def check_model(run: Run, objective: Objective, spec: EncoderSpec, purpose: str) -> None:
    """Runs one image through the encoder, which shows whether it takes this size, and what it costs."""
    if run.job.world.is_main:
        encoder = sum(parameter.numel() for parameter in objective.encoder.parameters())
        trained = sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad)
        log.info(
            f"Model: {spec.model}, {purpose}; encoder of {encoder / 1e6:.2f} M parameters and "
            f"{count_gflops(objective.encoder, spec):.3g} GFLOPs an image; {trained / 1e6:.3g} M parameters train"
        )
