"""Reads a folder that has Hugging Face's metadata file, or one in each of its splits, as those tables."""

import re
from collections.abc import Iterable
from pathlib import Path

from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import (
    LABEL_HEADINGS,
    TEST,
    TEST_NAMES,
    TRAIN,
    TRAIN_NAMES,
    VAL,
    VAL_NAMES,
    TableOptions,
)
from selfsight.data.readers.tables import table_index
from selfsight.utils.text import read_lines


def recognises(path: Path, options: TableOptions) -> bool:
    """Where no labels are wanted, the folder's own listing serves better: it has the images of every split."""
    return options.holds != "none" and _find(path, ("", *TRAIN_NAMES), options) is not None


def read(path: Path, options: TableOptions) -> list[Listing]:
    files: dict[int | None, Path | None] = {None: _find(path, [""], options)}
    if not files[None]:
        files = {TRAIN: _find(path, TRAIN_NAMES, options), VAL: _find(path, VAL_NAMES, options)}
        files[TEST] = _find(path, TEST_NAMES, options)
    return [Listing(table_index(file, options), split, str(file)) for split, file in files.items() if file]


def _find(root: Path, folders: Iterable[str], options: TableOptions) -> Path | None:
    """The first metadata file in these folders that has labels."""
    files = (root / folder / name for folder in folders for name in ("metadata.csv", "metadata.jsonl"))
    for file in filter(Path.is_file, files):
        # Byte by byte, since what follows the header matters only if this is a table of labels.
        words = set(re.findall(r"\w+", next(read_lines(file, block_bytes=1), "").lower()))
        if "file_name" in words and (
            words & LABEL_HEADINGS or options.label_column or options.holds in ("labels", "numbers")
        ):
            return file
    return None
