"""What a reader is, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.index import Index


@dataclass(frozen=True)
class Listing:
    """Images with their targets, splits and groups as they are written. `splits.py` makes sets and classes of them."""

    index: Index
    split: int | None = None  # TRAIN, VAL or TEST, for a format that keeps each split in files of its own
    place: str = ""  # what messages call it, if not the path that the user gave
    remark: str = ""  # for the log


@dataclass(frozen=True)
class Reader:
    recognises: Callable[[Path, TableOptions], bool]  # The path exists. This is asked at every start, so be quick.
    read: Callable[[Path, TableOptions], list[Listing]]  # one listing, or one for each split with TRAIN's first
    has_columns: bool = False  # It obeys --label_column and the other flags of a table, which are refused otherwise.
    needs_packing: bool = False  # It is quick only from start to end, so only tools.pack reads it.
