"""Counts the files of a data set that are not read, so that none is dropped without a word."""

import os
from collections.abc import Mapping

from selfsight.data.images.extra_formats import missing_libraries
from selfsight.data.sets.index import IMAGE_SUFFIXES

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
