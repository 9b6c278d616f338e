"""The names of a run's training images, kept so that a resume can say which have come or gone."""

import gzip
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from selfsight.data.sets.image_set import ImageSet

CHUNK_IMAGES = 2**16


def _names(images: ImageSet) -> Iterator[list[bytes]]:
    """As the listing has them, relative to the root."""
    for start in range(0, len(images), CHUNK_IMAGES):
        rows = images.rows[start : start + CHUNK_IMAGES]
        names = images.source.identity(int(rows[0]), int(rows[-1])).tobytes().split(b"\0")
        yield [names[row].replace(b"\n", b" ") for row in (rows - rows[0]).tolist()]


def write_record(images: ImageSet, path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=1) as file:
        for names in _names(images):
            file.write(b"\n".join(names) + b"\n")


def describe_change(images: ImageSet, path: Path) -> str:
    """Empty if there is no record, or if the names are the same."""
    if not (images.has_files and path.is_file()):
        return ""

    def before() -> Iterator[bytes]:
        with gzip.open(path) as file:
            yield from (line[:-1] for line in file)

    def now() -> Iterator[bytes]:
        return (name for names in _names(images) for name in names)

    old, new = (np.fromiter(map(hash, names()), np.int64) for names in (before, now))
    gone, added = _some(before(), ~np.isin(old, new)), _some(now(), ~np.isin(new, old))
    return " ".join(f"{title}: {names}." for title, names in (("Gone", gone), ("New", added)) if names)


def _some(names: Iterable[bytes], chosen: np.ndarray) -> str:
    first = set(np.flatnonzero(chosen)[:3].tolist())
    shown = [os.fsdecode(name) for number, name in enumerate(names) if number in first]
    return ", ".join(shown) + (f" and {chosen.sum() - 3} more" if chosen.sum() > 3 else "")
