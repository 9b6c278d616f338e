"""The table of the kinds of targets that are read after the images have been listed."""

from collections.abc import Callable
from dataclasses import replace

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.pixel_pairing import read_depths, read_masks
from selfsight.data.sets.pixel_targets import Depths, Masks
from selfsight.data.sets.table_targets import MultiLabels, Numbers, read_multi_labels, read_numbers
from selfsight.data.sets.targets import TargetOptions, Targets

TARGET_READERS: dict[str, Callable[[ImageSet, TargetOptions, Targets | None], Targets]] = {
    MultiLabels.kind: read_multi_labels,
    Numbers.kind: read_numbers,
    Masks.kind: read_masks,
    Depths.kind: read_depths,
}


def with_targets(images: ImageSet, kind: str, options: TargetOptions, like: ImageSet | None = None) -> ImageSet:
    """`like` is the training set, whose names and conventions a validation set takes."""
    return replace(images, targets=TARGET_READERS[kind](images, options, like.targets if like else None))
