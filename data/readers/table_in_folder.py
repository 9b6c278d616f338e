"""Reads a folder by the table that lies in it, where the folder itself gives the task no targets."""

import os
import re
from pathlib import Path

from selfsight.data.readers.pairing import is_image_folder
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.shards import MANIFEST, is_clutter
from selfsight.data.readers.table_options import SPLITS, TRAIN, TableOptions, plain_heading, split_named_in
from selfsight.data.readers.table_text import TableTop, read_rows
from selfsight.data.readers.tables import TABLE_SUFFIXES, table_index
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.utils.errors import UserError


def recognises(path: Path, options: TableOptions) -> bool:
    if not (options.needs_targets and path.is_dir()) or (path / MANIFEST).exists():
        return False
    return bool(_tables_of(path, options)) and (options.holds != "class" or not _has_class_folders(path))


def read(path: Path, options: TableOptions) -> list[Listing]:
    files = _tables_of(path, options)
    if len(files) == 1:
        return [Listing(table_index(files[0], options), place=str(files[0]), remark=f"Reading the table {files[0]}")]
    by_split = {SPLITS.get(split_named_in(str(file.relative_to(path))) or ""): file for file in files}
    if len(by_split) < len(files) or None in by_split or TRAIN not in by_split:
        names = ", ".join(file.name for file in files[:5])
        raise UserError(f"{path} holds several tables: {names}. Give --root the one with the targets.")
    return [
        Listing(table_index(file, options), split, str(file), f"Reading the table {file}")
        for split, file in sorted(by_split.items())
    ]


def _tables_of(root: Path, options: TableOptions) -> list[Path]:
    """At its top, or else in the folders of its splits."""
    splits = (folder for folder in sorted(root.iterdir()) if folder.name.lower() in SPLITS and folder.is_dir())
    return _tables_in(root, options) or [file for folder in splits for file in _tables_in(folder, options)]


def _tables_in(folder: Path, options: TableOptions) -> list[Path]:
    """Those at its top that name images, and have another column."""
    files = sorted(folder / name for name in os.listdir(folder) if name.lower().endswith(TABLE_SUFFIXES))
    if sum(file.suffix == ".txt" for file in files) > 10:  # one for each image
        files = [file for file in files if file.suffix != ".txt"]
    files = [
        file for file in files if not (is_clutter(file.name) or "submission" in file.name or file.name == "log.txt")
    ]
    return [file for file in files if (top := _top_of(file, options)) and _has_targets(top, options.holds)]


def _top_of(file: Path, options: TableOptions) -> TableTop | None:
    try:
        return read_rows(file, options.image_column)[0]
    except (UserError, OSError):
        return None


def _has_targets(top: TableTop, holds: str) -> bool:
    if holds not in FOLDERS:
        return max(len(top.headings), len(list(filter(None, top.cells)))) > 1
    names = list(map(plain_heading, top.headings))
    return any(re.fullmatch(rf"{holds}s?(_path)?|file_predicted", name) for name in names)


def _has_class_folders(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not is_clutter(entry.name)]
    train = [name for name in names if SPLITS.get(split_named_in(name) or "") == TRAIN]
    if len(names) == 1 or (train and all(map(split_named_in, names))):
        return _has_class_folders(folder / (train or names)[0])
    return len(names) > 1 and not any(map(is_image_folder, names))
