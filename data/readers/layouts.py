"""Finds the reader for a path, and returns its images as training and validation sets."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from selfsight.data.readers import READERS
from selfsight.data.readers.left_out import NEEDS_PACKING
from selfsight.data.readers.reader import Listing, Reader
from selfsight.data.readers.shards import refuse_compressed
from selfsight.data.readers.splits import all_images, in_same_classes, make_sets
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.readers.tables import TABLE_SUFFIXES
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.target_kinds import with_targets
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError
from selfsight.utils.log import log


def open_splits(
    root: str,
    val_root: str | None = None,
    known_classes: Collection[str] = (),
    table: TableOptions | None = None,
    target_options: TargetOptions | None = None,
) -> Splits:
    """`known_classes` lets a folder that holds just one of them count as labelled."""
    table = table or TableOptions()
    train, val = _open_sets(root, val_root, known_classes, table)
    if table.holds == "class":
        return in_same_classes(train, val)
    options = target_options or TargetOptions()
    train = with_targets(train, table.holds, options)
    return Splits(train, val and with_targets(val, table.holds, options, like=train))


def open_for_packing(root: str, val_root: str | None, table: TableOptions) -> Splits:
    """Also reads the formats that are too slow to train from."""
    return in_same_classes(*_open_sets(root, val_root, (), table, is_packing=True))


def open_everything(root: str, table: TableOptions | None = None) -> ImageSet:
    """All images under `root`, whatever their split, without labels, masks or depth."""
    table = replace(table or TableOptions(), holds="none")
    first, *others = _read(_find_reader(root, "--root", table, is_packing=False), root, table)
    if others:
        raise UserError(f"{root} keeps each split in files of its own. Give --root one of them.")
    return all_images(first.index)


def _open_sets(
    root: str, val_root: str | None, known_classes: Collection[str], table: TableOptions, *, is_packing: bool = False
) -> tuple[ImageSet, ImageSet | None]:
    def sets_of(path: str, flag: str, classes: Collection[str]) -> tuple[ImageSet, ImageSet | None]:
        reader = _find_reader(path, flag, table, is_packing=is_packing)
        # Training sees such a format only through its pack, so that must not lose all labels because a few are missing.
        options = replace(table, forgives=None) if reader.needs_packing else table
        has_val_root = flag == "--root" and val_root is not None
        return make_sets(_read(reader, path, options), path, options, classes, has_val_root)

    train, val = sets_of(root, "--root", known_classes)
    if val_root is not None:
        whole, part = sets_of(val_root, "--val_root", train.classes)
        val = whole if part is None else part
    return train, val


def _find_reader(root: str, flag: str, table: TableOptions, *, is_packing: bool) -> Reader:
    if not (path := Path(root)).exists():
        raise UserError(f"{flag} {root} does not exist. Give a folder of images, a list file or tar shards.")
    usable = [name for name in reversed(READERS) if is_packing or not READERS[name].needs_packing]
    reader = next((READERS[name] for name in usable if READERS[name].recognises(path, table)), None)
    given = [name for name, value in vars(table).items() if value and name.endswith(("column", "root"))]
    if given and flag == "--root" and not (reader and reader.has_columns):
        raise UserError(f"--{given[0]} is for a table, which {root} is not. Give --root the table, or leave it out.")
    if reader:
        return reader
    for name, other in READERS.items():
        if other.needs_packing and other.recognises(path, table):
            raise UserError(NEEDS_PACKING.format(root=root, format=name))
    if path.suffix.lower() not in (".xlsx", ".ods"):  # These are zip files, and unpacking them would not help.
        refuse_compressed(path.absolute())
    raise UserError(
        f"{flag} {root} is not a folder, a .tar or a list ({' '.join(TABLE_SUFFIXES)}). "
        "Convert it, or give the --plugin that reads it."
    )


def _read(reader: Reader, root: str, table: TableOptions) -> list[Listing]:
    listings = reader.read(Path(root), table)
    for listing in listings:
        for note in listing.index.tables.notes:
            log.warning(note)
    return listings
