"""Reads one image file as a set of one."""

from pathlib import Path

from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.index import IMAGE_SUFFIXES, IndexBuilder


def recognises(path: Path, options: TableOptions) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def read(path: Path, options: TableOptions) -> list[Listing]:
    index = IndexBuilder(path.absolute().parent)
    index.add([path.name])
    return [Listing(index.finish())]
