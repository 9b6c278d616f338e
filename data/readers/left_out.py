"""Counts the files of a data set that are not read, so that none is dropped without a word."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from selfsight.data.images.extra_formats import missing_libraries
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import IMAGE_SUFFIXES, Index
from selfsight.data.sets.pixel_pairing import target_owners
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import MAP_LIST
from selfsight.utils.runs.manifest import MANIFEST, Manifest, Role
from selfsight.utils.text import read_lines

UNSUPPORTED_IMAGES = {".nii", ".nii.gz", ".jxl", ".exr", ".dng", ".cr2", ".nef", ".fits", ".svg", ".npz"}
SIDE_FILES = {"", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".md", ".xml", ".yaml", ".yml", ".db", ".ini", ".tfw"}
NEEDS_PACKING = (
    "{root} holds {format} data, which must be converted to shards first. "
    "Run: python -m tools.pack --root {root} --output SHARDS"
)


def readable_suffixes() -> tuple[str, ...]:
    missing = missing_libraries()
    return tuple(suffix for suffix in IMAGE_SUFFIXES if suffix not in missing)


def suffix_of(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] + suffix if suffix == ".gz" else suffix


def describe_left_out(counts: Mapping[str, int]) -> list[str]:
    """`counts` is by suffix. Notes, labels and the like need no word."""
    cures = dict.fromkeys(UNSUPPORTED_IMAGES, "Convert them to PNG or TIFF.")
    cures |= {suffix: f"To read them, run: {cure}" for suffix, cure in missing_libraries().items()}
    notes = [
        f"{counts[suffix]} {suffix} files are left out. {cures[suffix]}" for suffix in sorted(cures.keys() & counts)
    ]
    others = sorted(counts.keys() - cures.keys() - SIDE_FILES, key=lambda suffix: (-counts[suffix], suffix))
    if others:
        kinds = ", ".join(f"{counts[suffix]} {suffix}" for suffix in others[:5])
        notes.append(f"{sum(counts[suffix] for suffix in others)} files of no known image format are left out: {kinds}")
    return notes


def without_predictions(images: ImageSet) -> ImageSet:
    """Without the images whose mask or depth map is still as tools.predict wrote it. A model's guess is no truth."""
    source = images.index
    if source.is_drawn or source.tables.shards:
        return images
    owners = target_owners(source)
    targets = np.flatnonzero(np.isin(owners, images.rows))
    if not (predicted := _unchanged_predictions(source, targets)):
        return images
    has_other = np.isin(images.rows, owners[np.setdiff1d(targets, predicted)])
    kept = images.select(has_other | ~np.isin(images.rows, owners[predicted]))
    folder = os.path.dirname(source.name(predicted[0]))
    cure = "To accept a prediction as it is, copy it into a folder of your own masks or depth maps."
    if not kept:
        raise UserError(f"The files in {folder} are predictions that nobody has changed, so they are no truth. {cure}")
    if len(kept) < len(images):
        log.info(
            f"Left out: {len(images) - len(kept)} images whose predictions in {folder} nobody has changed. "
            f"{len(kept)} remain. {cure}"
        )
    return kept


def _unchanged_predictions(source: Index, rows: np.ndarray) -> list[int]:
    by_folder: dict[str, list[int]] = defaultdict(list)
    for row in rows.tolist():
        by_folder[os.path.dirname(source.name(row))].append(row)
    found = []
    for folder, own in by_folder.items():
        manifest = Manifest(Path(folder))
        if any(entry[:2] == (MAP_LIST, Role.TOOL_MAPS) for entry in manifest.entries()):  # and not those of --dump
            files = {Path(source.name(row)): row for row in own}
            found += [files[file] for file in manifest.unchanged(files)]
        elif _lists_predictions(table := Path(folder, MAP_LIST)):
            raise UserError(
                f"{folder} holds predictions, but not the hidden file {MANIFEST}, which tells which of them were "
                "corrected. Copy that file too. If you have checked them all, rename the column file_predicted of "
                f"{table} to mask or depth."
            )
    return found


def _lists_predictions(table: Path) -> bool:
    return table.is_file() and "file_predicted" in next(read_lines(table), "")
