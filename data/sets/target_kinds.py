"""The table of the kinds of targets that are read after the images have been listed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.pixel_pairing import read_depths, read_masks
from selfsight.data.sets.pixel_targets import Depths, Masks
from selfsight.data.sets.table_targets import MultiLabels, Numbers, read_multi_labels, read_numbers
from selfsight.data.sets.targets import TargetOptions, Targets

TARGET_READERS: dict[str, Callable[[Sequence[ImageSet], TargetOptions], Sequence[Targets]]] = {
    MultiLabels.kind: read_multi_labels,
    Numbers.kind: read_numbers,
    Masks.kind: read_masks,
    Depths.kind: read_depths,
}


def with_targets(sets: Sequence[ImageSet], kind: str, options: TargetOptions) -> list[ImageSet]:
    """The first is the training set, whose names the others take."""
    found = TARGET_READERS[kind](sets, options)
    return [replace(images, targets=targets) for images, targets in zip(sets, found, strict=True)]
