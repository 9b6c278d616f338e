"""Warnings about labels and splits that would flatter a score."""

import csv
import shlex
from pathlib import Path

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.table_targets import MultiLabels
from selfsight.utils.log import log
from selfsight.utils.text import read_lines

COMPARED_UP_TO = 1_000_000  # images; their names take a second or two
MAY_MEAN_UNKNOWN = ("na", "n/a", "#n/a", "<na>", "nan", "null", "#ref!", "#value!", "?", "-")


def warn_about_shared_groups(train: ImageSet, val: ImageSet) -> None:
    if (
        train.groups is not None
        and val.groups is not None
        and (shared := len(np.intersect1d(train.groups, val.groups)))
    ):
        log.warning(
            f"{shared} groups have images in both the training and the validation set, which flatters the scores."
        )
    elif (hint := _group_hint(train)) and _group_hint(val):
        log.warning(
            f"Images with one {hint} may lie in both the training and the validation set, and flatter. "
            f"--group_column {shlex.quote(hint)} checks that."
        )


def warn_about_unnamed_groups(images: ImageSet) -> None:
    """For data of which a tenth is held out."""
    if hint := _group_hint(images):
        log.warning(
            f"Images with one {hint} may lie on both sides of a held-out split, and flatter. "
            f"Give --group_column {shlex.quote(hint)}."
        )


def warn_about_shared_files(train: ImageSet, val: ImageSet) -> None:
    """Only a table can name a file twice."""
    if _is_table(train) and len(train) <= COMPARED_UP_TO and (shared := _names(val) & _names(train)):
        log.warning(
            f"{len(shared)} validation images, such as {min(shared)}, are in the training set too, which flatters the "
            "scores. Give each image one line."
        )


def warn_about_training_images(val: ImageSet, split_file: Path) -> None:
    """For weights that held out a tenth of some other data, or of this data before it was edited."""
    if split_file.is_file():
        rows = csv.reader(read_lines(split_file))
        trained = _names(val).intersection(row[0] for row in rows if row[1:] == ["train"])
        if trained:
            log.warning(
                f"These weights were trained on {len(trained)} of the {len(val)} images, which flatters the scores. "
                f"{split_file} lists those that were held out."
            )


def warn_about_one_sided_labels(images: ImageSet, title: str) -> None:
    if not isinstance(images.targets, MultiLabels):
        return
    targets = images.targets.sample()  # (N, labels)
    if names := [name for name, lacks in zip(images.classes, (targets != 0).all(0), strict=True) if lacks]:
        log.warning(
            f"No {title} image has a 0 for {', '.join(names[:5])}, so any model gets an AP of 100 there. A blank is "
            "unknown; write 0 where a label does not apply."
        )


def warn_about_classes_for_unknown(images: ImageSet) -> None:
    """Only a warning, since NA may be North America."""
    if _is_table(images) and (names := [name for name in images.classes if name.lower() in MAY_MEAN_UNKNOWN]):
        log.warning(
            f"These labels are taken for classes: {', '.join(names)}. Where a label is unknown, write -1, which leaves "
            "the image out."
        )


def _is_table(images: ImageSet) -> bool:
    return images.has_files and not images.index.tables.folders


def _group_hint(images: ImageSet) -> str:
    return images.index.tables.group_hint if images.has_files else ""


def _names(images: ImageSet) -> set[str]:
    return set(map(images.name, range(len(images))))
