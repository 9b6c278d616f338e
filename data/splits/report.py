"""What tools.check_data says about copies and groups."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.leaks import Relations, conflicts, unseen
from selfsight.utils.log import log
from selfsight.utils.spreadsheet import write_csv

NAMED_PAIRS = 3


def has_copies(relations: Mapping[str, Relations]) -> bool:
    return bool(np.bincount(np.concatenate([own.copies for own in relations.values()])).max() > 1)


def report_relations(sets: Mapping[str, ImageSet], relations: Mapping[str, Relations]) -> None:
    """The first set is for training."""
    (first, train), *others = sets.items()
    known = relations[first]
    if train.groups is not None:
        log.info(f"Groups in {first}: {len(np.unique(train.groups))}, by {train.grouped_by}")
    log.info(f"Images in {first} that are copies of another: {len(train) - len(np.unique(known.copies))}")
    if len(items := conflicts(train, known)):
        names = ", ".join(map(train.shown_name, items[:NAMED_PAIRS]))
        log.warning(f"{len(items)} images have a copy in another class, such as {names}. Correct their labels.")
    for title, images in others:
        own, left_out = relations[title], unseen(relations[title], [known])[1]
        log.info(
            f"Images in {title} with a copy in {first}: {left_out.copies}"
            + " (these are left out of every score)" * bool(left_out.copies)
        )
        for item in np.flatnonzero(own.has_copy_in(known))[:NAMED_PAIRS]:
            log.info(
                f"  {train.shown_name(int(np.argmax(known.copies == own.copies[item])))} = {images.shown_name(item)}"
            )
        if left_out.of_groups:
            log.warning(
                f"{left_out.of_groups} further images in {title} share a group with images in {first}. They are left "
                "out of every score."
            )


def write_copies(path: Path, sets: Mapping[str, ImageSet], relations: Mapping[str, Relations]) -> None:
    """A line for each image that has a copy. Copies of one image stand together, under one number."""
    sizes = np.bincount(np.concatenate([own.copies for own in relations.values()]))
    found: dict[int, list[tuple[str, str, str]]] = {}
    for title, images in sets.items():
        for item in np.flatnonzero(sizes[relations[title].copies] > 1).tolist():
            label = "" if images.labels is None else images.classes[images.labels[item]]
            found.setdefault(int(relations[title].copies[item]), []).append((images.name(item), title, label))

    def rows() -> Iterator[tuple[int | str, ...]]:
        for number, copies in enumerate(found.values(), 1):
            is_conflict = len({label for _, _, label in copies} - {""}) > 1
            yield from ((number, *copy, int(is_conflict)) for copy in copies)

    write_csv(path, ("image", "path", "split", "label", "labels_conflict"), rows())
