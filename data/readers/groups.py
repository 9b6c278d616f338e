"""Which images belong together, such as those of one patient: by a table's column, by folders or by DICOM headers."""

import contextlib
import posixpath
from dataclasses import replace

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.extra_formats import dicom_patient
from selfsight.data.readers.entries import NO_GROUP, group_numbers
from selfsight.data.readers.table_options import GROUP_FOLDER
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.cache import cached_array
from selfsight.utils.log import log

SAMPLED_IMAGES = 64  # that show whether it is worth looking at all


def with_groups(images: ImageSet, split: int, *, only_named: bool = False) -> ImageSet:
    """`only_named` takes no others than those of --group_column and of shards."""
    index = images.index
    if len(index.columns["group"]):
        groups = index.columns["group"][images.rows]
        is_local = index.tables.has_local_groups | (np.abs(groups) < 2**32)  # the small ones are row numbers
        named_by = index.tables.group_heading or "the shards' .group files"
        return replace(images, groups=np.where(is_local, groups ^ (split << 48), groups), grouped_by=named_by)
    if only_named:
        return images
    if len(index.columns["likely_group"]):
        return replace(images, groups=index.columns["likely_group"][images.rows], grouped_by=index.tables.group_heading)
    sampled = images.spread(SAMPLED_IMAGES).tolist()
    if example := next(filter(None, (_group_folder(images, item) for item in sampled)), ""):
        names = [_group_folder(images, item) or images.name(item) for item in range(len(images))]
        return replace(images, groups=np.array(group_numbers(names)), grouped_by=f"folders such as {example}")
    # An anonymiser may have given all files one id.
    if len({_patient(images, item) for item in sampled} - {""}) > 1:
        groups = cached_array("patients", images.files_key(), lambda: _patients(images))
        return replace(images, groups=groups, grouped_by="DICOM's PatientID")
    return images


def _group_folder(images: ImageSet, item: int) -> str:
    """The folders above --root say nothing about an image."""
    found = GROUP_FOLDER.search(posixpath.relpath(images.name(item), images.index.base))
    return found[1] if found else ""


def _patient(images: ImageSet, item: int) -> str:
    log.debug("reading headers")
    with contextlib.suppress(OSError, UnreadableImage), images.index.open(int(images.rows[item])) as file:
        patient = dicom_patient(file)
        return "" if patient.lower() in NO_GROUP else patient
    return ""


def _patients(images: ImageSet) -> np.ndarray:
    return np.array(group_numbers([_patient(images, item) or images.name(item) for item in range(len(images))]))
