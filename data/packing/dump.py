"""Writes what a model will get for each image, for tools.check_data --dump."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.sets.class_lists import write_class_list
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.table_targets import Numbers
from selfsight.utils.log import log
from selfsight.utils.spreadsheet import write_csv


def write_dump(folder: Path, sets: Mapping[str, ImageSet]) -> None:
    """`sets` are by their split, with the training set first."""
    rows = (
        (images.name(item), split, target)
        for split, images in sets.items()
        for item, target in _targets(images, folder, split)
    )
    write_csv(folder / "targets.csv", ("path", "split", "target"), rows)
    write_class_list(folder, next(iter(sets.values())).classes)


def _targets(images: ImageSet, folder: Path, split: str) -> Iterator[tuple[int, str | float]]:
    for item in range(len(images)):
        log.debug("dumping")
        with contextlib.suppress(UnreadableImage):  # It has been named, and no model gets it.
            yield item, _target(images, item, folder, split)


def _target(images: ImageSet, item: int, folder: Path, split: str) -> str | float:
    if images.pixel_targets:
        name = f"{split}_{item:06d}_{Path(images.name(item)).stem[:100]}.npy"
        np.save(folder / name, np.ascontiguousarray(images.pixel_targets.read(item)))
        return name
    if images.labels is not None:
        return images.classes[images.labels[item]]
    if images.targets is None or (batch := images.targets.of_batch([item])) is None:
        return ""
    if not isinstance(images.targets, Numbers):
        return "|".join(name for name, value in zip(images.classes, batch[0], strict=True) if value == 1)
    cells = ["" if np.isnan(value) else str(value) for value in batch[0]]
    return float(cells[0]) if len(cells) == 1 and cells[0] else "|".join(cells)
