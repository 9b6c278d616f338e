"""Finds the reader for a path, and returns its images as training and validation sets."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfsight.data.errors import NoTargets
from selfsight.data.readers import ANNOTATION_FORMATS, READERS
from selfsight.data.readers.annotations.beside_masks import require_polygons_or_masks
from selfsight.data.readers.annotations.unread import describe_unread
from selfsight.data.readers.groups import with_groups
from selfsight.data.readers.left_out import NEEDS_PACKING, without_predictions
from selfsight.data.readers.packed_rows import as_table
from selfsight.data.readers.reader import Listing, Reader
from selfsight.data.readers.shards import refuse_compressed
from selfsight.data.readers.splits import all_images, held_out_rows, in_same_classes, make_sets, with_unlabelled_rows
from selfsight.data.readers.table_options import TEST, TRAIN, VAL, TableOptions
from selfsight.data.readers.tables import TABLE_SUFFIXES
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.pixel_pairing import FOLDERS, dense_kinds
from selfsight.data.sets.target_kinds import with_targets
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

OF_NO_SPLIT = 7  # Groups that are numbered anew in each split stay apart from those of all three.


def open_splits(
    root: str,
    val_root: str | None = None,
    known_classes: Collection[str] = (),
    table: TableOptions | None = None,
    target_options: TargetOptions | None = None,
    *,
    test_root: str | None = None,
    first_edition: bool = False,
) -> Splits:
    """`known_classes` lets a folder that holds just one of them count as labelled.

    `first_edition` gives the splits of a run that began before there were test sets, and groups without a flag.
    """
    table, target_options = table or TableOptions(), target_options or TargetOptions()
    splits = _open_sets(root, val_root, test_root, known_classes, table)
    if target_options.missing_is_background:
        splits = _each(splits, with_unlabelled_rows)
    if first_edition:
        is_usable = splits.test and (splits.test.labels is not None or not splits.test.index.tables.folders)
        splits = Splits(splits.train, splits.val or (splits.test if is_usable else None))
    splits = _grouped(splits, table, only_named=first_edition)
    if table.holds == "class":
        splits = in_same_classes(splits)
        if table.needs_targets and not splits.train.targets and (why := _describe_other_targets(splits.train, root)):
            splits = _each(splits, lambda images: replace(images, why_unlabelled=why))
    else:
        try:
            splits = _with_targets(splits, table.holds, target_options)
        except NoTargets as error:
            raise UserError(describe_unread(Path(root)) or str(error)) from None
    if splits.test and not splits.test.targets and splits.train.targets:
        if test_root:
            raise UserError(f"--test_root needs the targets that the training data has. {splits.test.why_unlabelled}")
        log.info(f"The test split of {root} is not scored. {splits.test.why_unlabelled}")
    return splits if splits.test and splits.test.targets else replace(splits, test=None)


def _describe_other_targets(images: ImageSet, root: str) -> str:
    """For images without classes. Empty if no other task would find targets for them either."""
    for_masks = TableOptions(holds="mask", needs_targets=True)
    if found := next((name for name in ANNOTATION_FORMATS if READERS[name].recognises(Path(root), for_masks)), None):
        return f"{root} holds {found} annotations. To read them, give --task segment or --task multilabel."
    cures = {
        "mask": "masks. To read them, give --task segment.",
        "depth": "depth maps. To read them, give --task depth.",
    }
    return " ".join(f"The images have {cures[kind]}" for kind in dense_kinds(images))


def open_for_packing(root: str, val_root: str | None, table: TableOptions) -> Splits:
    """With the unlabelled images too. It also reads the formats that are too slow to train from."""
    splits = in_same_classes(_open_sets(root, val_root, None, (), table, is_packing=True))
    if splits.test and splits.test.labels is None and splits.train.labels is not None:
        log.info(f"The test split of {root} has no labels, and is not used.")
        splits = replace(splits, test=None)
    return _grouped(_each(splits, with_unlabelled_rows), table)


def _each(splits: Splits, change: Callable[[ImageSet], ImageSet]) -> Splits:
    return Splits(change(splits.train), splits.val and change(splits.val), splits.test and change(splits.test))


def open_everything(root: str, table: TableOptions | None = None, flag: str = "--root") -> ImageSet:
    """All images under `root`, whatever their split, without labels, masks or depth."""
    table = replace(table or TableOptions(), holds="none")
    first, *others = _read(_find_readers({flag: root}, table, is_packing=False)[flag], root, table)
    if others:
        raise UserError(f"{root} keeps each split in files of its own. Give {flag} one of them.")
    return all_images(first.index)


def open_unlabelled(root: str, table: TableOptions, flag: str) -> Splits:
    """`open_everything`, with the groups, and with any validation and test images set apart from all the others.

    The flags for columns may be meant for another table of the command.
    """
    table = for_reader_of(root, replace(table, label_column=(), split_column=None, holds="none"), flag)
    images = open_everything(root, table, flag)
    val, test = held_out_rows(images.index)
    parts = (np.setdiff1d(images.rows, np.concatenate([val, test])), val, test)
    rest, *held = (ImageSet(images.source, rows) if len(rows) else None for rows in parts)
    assert rest
    splits = Splits(rest, *held)
    return splits if table.is_ungrouped else _each(splits, lambda own: with_groups(own, OF_NO_SPLIT))


def for_reader_of(root: str, table: TableOptions, flag: str) -> TableOptions:
    """Without the flags for columns, if `root` has none."""
    if _find_reader(root, flag, table, is_packing=False).has_columns:
        return table
    return TableOptions(holds=table.holds, group_column=table.group_column if table.is_ungrouped else None)


def open_blank_rows(train: ImageSet, table: TableOptions) -> ImageSet | None:
    if train.unlabelled_rows is None:
        return None
    images = ImageSet(train.source, train.unlabelled_rows)
    return images if table.is_ungrouped else with_groups(images, TRAIN)


def _open_sets(
    root: str,
    val_root: str | None,
    test_root: str | None,
    known_classes: Collection[str],
    table: TableOptions,
    *,
    is_packing: bool = False,
) -> Splits:
    given = {"--root": root, "--val_root": val_root, "--test_root": test_root}
    paths = {flag: path for flag, path in given.items() if path}
    readers = _find_readers(paths, table, is_packing=is_packing)

    def sets_of(flag: str, classes: Collection[str]) -> Splits:
        # Training sees such a format only through its pack, so that must not lose all labels because a few are missing.
        options = replace(table, forgives=None) if readers[flag].needs_packing else table
        has_val_root = flag == "--root" and val_root is not None
        return make_sets(_read(readers[flag], paths[flag], options), paths[flag], options, classes, has_val_root)

    splits = sets_of("--root", known_classes)
    if val_root:
        found = sets_of("--val_root", splits.train.classes)
        splits = replace(splits, val=found.val or (found.test if found.test and found.test.targets else found.train))
    if test_root:
        found = sets_of("--test_root", splits.train.classes)
        splits = replace(splits, test=found.test or found.val or found.train)
    return _each(splits, without_predictions) if table.holds in FOLDERS else splits


def _grouped(splits: Splits, table: TableOptions, *, only_named: bool = False) -> Splits:
    if table.is_ungrouped:
        return splits
    val, test = (
        part and with_groups(part, at, only_named=only_named) for at, part in ((VAL, splits.val), (TEST, splits.test))
    )
    return Splits(with_groups(splits.train, TRAIN, only_named=only_named), val, test)


def _with_targets(splits: Splits, kind: str, options: TargetOptions) -> Splits:
    def read(*roles: str) -> dict[str, ImageSet]:
        sets = {role: images for role in roles if (images := getattr(splits, role))}
        return dict(zip(sets, with_targets(list(sets.values()), kind, options), strict=True))

    try:
        return Splits(**read("train", "val", "test"))
    except UserError as error:
        if not splits.test:
            raise
        # A competition's test images come without theirs.
        return Splits(**read("train", "val"), test=replace(splits.test, targets=None, why_unlabelled=str(error)))


def _find_readers(paths: Mapping[str, str], table: TableOptions, *, is_packing: bool) -> dict[str, Reader]:
    readers = {flag: _find_reader(path, flag, table, is_packing=is_packing) for flag, path in paths.items()}
    named = replace(table, group_column=None) if table.is_ungrouped else table
    given = [name for name, value in vars(named).items() if value and name.endswith(("column", "root"))]
    if given and not any(reader.has_columns for reader in readers.values()):
        flag, path = next(iter(paths.items()))
        raise UserError(
            f"--{given[0]} applies only to a table, and {path} is not one. Give a table as {flag}, or leave out "
            f"--{given[0]}."
        )
    return readers


def _find_reader(root: str, flag: str, table: TableOptions, *, is_packing: bool) -> Reader:
    if not (path := Path(root)).exists():
        raise UserError(f"{flag} {root} does not exist. Give a folder of images, a list file or tar shards.")
    usable = [name for name in reversed(READERS) if is_packing or not READERS[name].needs_packing]
    reader = next((READERS[name] for name in usable if READERS[name].recognises(path, table)), None)
    if reader:
        return reader
    if unread := describe_unread(path):
        raise UserError(unread)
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
    listings = [replace(each, index=as_table(each.index, table)) for each in reader.read(Path(root), table)]
    for listing in listings:
        for note in listing.index.tables.notes:
            log.warning(note)
        for remark in filter(None, (listing.remark, *listing.index.tables.remarks)):
            log.info(remark)
        if table.holds == "mask":
            require_polygons_or_masks(listing.index, Path(root))
    return listings
