"""Makes the splits and the classes from what a reader has listed, by the same rules for every reader."""

import unicodedata
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import (
    TEST,
    TEST_NAMES,
    TRAIN,
    TRAIN_NAMES,
    TRAIN_ONLY,
    UNLABELLED,
    VAL,
    VAL_NAMES,
    TableOptions,
)
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.index import NO_LABEL, Index
from selfsight.data.sets.labels import are_indices, as_index, find_ambiguous
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.targets import ClassLabels
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

LABELLED_LAYOUTS = (
    "Labels come from class folders (train/CLASS/ and val/CLASS/, or CLASS/ alone), from a list file of "
    "'path,label' lines, or from tar shards with .cls files."
)

Folders = dict[int, list[str]]  # the index's folder number: what is left of that folder's path


def make_sets(
    listings: list[Listing], root: str, options: TableOptions, known_classes: Collection[str], has_val_root: bool
) -> Splits:
    first = listings[0]
    if first.split is None:
        return _split(first.index, first.place or root, known_classes, has_val_root, options)
    parts = {part.split: _split(part.index, part.place or root, (), False, options).train for part in listings}
    return Splits(parts[TRAIN], parts.get(VAL), parts.get(TEST))


def in_same_classes(splits: Splits) -> Splits:
    train = splits.train
    others = [images for images in (splits.val, splits.test) if images and images.numbered]
    if train.numbered and others:
        train = train.with_classes(max((images.classes for images in (train, *others)), key=len))

    def matched(images: ImageSet | None) -> ImageSet | None:
        if images is None or train.labels is None or images.labels is None:
            return images
        try:
            return images.in_classes(train.classes, "the training data")
        except UserError as error:  # Pre-training can do without these labels.
            return replace(images, targets=None, why_unlabelled=str(error))

    return Splits(train, matched(splits.val), matched(splits.test))


def all_images(index: Index) -> ImageSet:
    if not index.tables.folders:
        return ImageSet(index, np.arange(index.image_count))
    return ImageSet(index, np.flatnonzero(np.isin(index.columns["folder"], list(_image_folders(index)))))


def _split(index: Index, root: str, known_classes: Collection[str], has_val_root: bool, table: TableOptions) -> Splits:
    if not index.tables.folders:
        return _split_table(index, root, has_val_root, table)
    folders = _image_folders(index)
    while len(tops := _top_names(folders)) == 1 and not tops & {"", *known_classes}:
        folders = _inside(folders, tops.pop())  # a wrapper, as archives unpack to

    def first_of(names: tuple[str, ...]) -> str | None:
        return next((top for name in names for top in sorted(tops) if top.lower() == name), None)

    train_name, val_name, test_name = first_of(TRAIN_NAMES), first_of(VAL_NAMES), first_of(TEST_NAMES)
    if train_name is None and len(tops) > 1 and all(top.lower() in VAL_NAMES + TEST_NAMES for top in tops):
        train_name, val_name, test_name = val_name or test_name, None, None
    is_flat = all(len(parts) == 1 for parts in folders.values())
    if (
        train_name
        and is_flat
        and not (val_name or test_name)
        and not {top.lower() for top in tops} & {"unlabelled", "unlabeled", "extra"}
    ):
        train_name = None  # a class, beside bus and car
    if train_name is None:
        return Splits(_from_folders(index, folders, root))
    used = (train_name, None if has_val_root else val_name, test_name)
    train, val, test = (
        _from_folders(index, _inside(folders, name), f"{root}/{name}") if name else None for name in used
    )
    assert train
    if unused := sorted(tops.difference(used)):
        log.info(f"Not used in {root}: {', '.join(name + '/' if name else 'the images at the top' for name in unused)}")
    return Splits(train, val, test)


def unlabelled_rows(train: ImageSet) -> ImageSet:
    """The rows that a table has for training, and that were left out of `train` since their label is blank."""
    index = train.index
    is_blank, splits = _lacks_label(index), index.columns["split"]
    return ImageSet(index, np.flatnonzero(is_blank & np.isin(splits, (TRAIN, TRAIN_ONLY)) if len(splits) else is_blank))


def is_train_only(images: ImageSet) -> np.ndarray:
    if not (images.has_files and len(splits := images.index.columns["split"])):
        return np.zeros(len(images), bool)
    return splits[images.rows] == TRAIN_ONLY


def _lacks_label(index: Index) -> np.ndarray:
    """For each image of a table."""
    if index.tables.folders:
        return np.zeros(index.image_count, bool)
    if index.tables.target_kind:
        return index.is_nameless()[index.image_count :]
    blank = [number for number, text in enumerate(index.tables.labels) if text in UNLABELLED]
    return np.isin(index.columns["label"], blank) if blank else np.zeros(index.image_count, bool)


def _split_table(index: Index, root: str, has_val_root: bool, table: TableOptions) -> Splits:
    def part(rows: np.ndarray) -> ImageSet:
        if table.holds in ("class", *FOLDERS) and (is_unlabelled := _lacks_label(index)[rows]).any():
            note = f"{is_unlabelled.sum()} of the {len(rows)} images in {root} have no label"
            if table.forgives or is_unlabelled.all():
                return ImageSet(index, rows, why_unlabelled=f"{note}. Fill in the table, and save it as CSV.")
            log.info(f"{note}, and count as unlabelled.")
            rows = rows[~is_unlabelled]
        return _from_labels(index, rows, root) if table.holds == "class" else ImageSet(index, rows)

    if not len(splits := index.columns["split"]):
        return Splits(part(np.arange(index.image_count)))
    train, val, test = (np.flatnonzero(np.isin(splits, own)) for own in ((TRAIN, TRAIN_ONLY), VAL, TEST))
    if not len(train):
        return Splits(part(val if len(val) else test))
    return Splits(part(train), part(val) if len(val) and not has_val_root else None, part(test) if len(test) else None)


def _image_folders(index: Index) -> Folders:
    """Beside an images/, a masks/ or a depth/ holds targets. Neither name then says anything of a split or a class."""
    folders = {number: path.split("/") if path else [] for number, path in enumerate(index.tables.folders)}

    def parent_of(parts: list[str], names: Collection[str]) -> tuple[str, ...] | None:
        return next((tuple(parts[:at]) for at, part in enumerate(parts) if part.lower() in names), None)

    target_names = [name for names in FOLDERS.values() for name in names]
    of_images, of_targets = (
        {parent_of(parts, names) for parts in folders.values()} for names in (["images"], target_names)
    )
    paired = (of_images & of_targets) - {None}
    kept = {number: parts for number, parts in folders.items() if parent_of(parts, target_names) not in paired}
    for parts in kept.values():
        if (parent := parent_of(parts, ["images"])) in paired:
            del parts[len(parent or ())]
    return kept


def _top_names(folders: Folders) -> set[str]:
    """The empty name stands for images that lie in no subfolder."""
    return {parts[0] if parts else "" for parts in folders.values()}


def _inside(folders: Folders, name: str) -> Folders:
    return {number: parts[1:] for number, parts in folders.items() if parts[:1] == [name]}


def _from_folders(index: Index, folders: Folders, place: str) -> ImageSet:
    rows = np.flatnonzero(np.isin(index.columns["folder"], list(folders)))
    if index.tables.labels and (index.columns["label"][rows] != NO_LABEL).any():
        return _from_labels(index, rows, place)
    if "" in (tops := _top_names(folders)):
        problem = "has images both in and outside its subfolders" if len(tops) > 1 else "has no class folders"
        return ImageSet(
            index, rows, why_unlabelled=index.tables.why_unlabelled or f"{place} {problem}. {LABELLED_LAYOUTS}"
        )
    names = {number: unicodedata.normalize("NFC", parts[0]) for number, parts in folders.items()}
    classes = sorted(set(names.values()))
    position = {name: number for number, name in enumerate(classes)}
    class_of_folder = np.zeros(len(index.tables.folders), np.int32)
    class_of_folder[list(names)] = [position[name] for name in names.values()]
    return ImageSet(index, rows, ClassLabels(class_of_folder[index.columns["folder"][rows]], tuple(classes)))


def _from_labels(index: Index, rows: np.ndarray, place: str) -> ImageSet:
    """Labels that are written down, in a table or in .cls files."""
    texts = index.tables.labels
    if not texts:
        return ImageSet(
            index, rows, why_unlabelled=index.tables.why_unlabelled or f"{place} has no labels. {LABELLED_LAYOUTS}"
        )
    written = index.columns["label"][rows]
    if written.min() == NO_LABEL:
        name = index.name(int(rows[written.argmin()]))
        return ImageSet(index, rows, why_unlabelled=f"{name} has no .cls file, though other images do. Add it.")
    known = [text for text in texts if text not in UNLABELLED or index.tables.shards]
    if ambiguous := find_ambiguous(known):
        return ImageSet(index, rows, why_unlabelled=f"In {place}, {ambiguous[1]}")
    if not are_indices(known):
        classes = sorted({texts[number] for number in np.flatnonzero(np.bincount(written))})
        position = {name: number for number, name in enumerate(classes)}
        labels = np.array([position.get(text, 0) for text in texts], np.int32)[written]
        return ImageSet(index, rows, ClassLabels(labels, tuple(classes)))
    labels = np.array([as_index(text) or 0 for text in texts], np.int32)[written]
    if index.tables.classes:
        return ImageSet(index, rows, ClassLabels(labels, tuple(index.tables.classes)))
    return ImageSet(index, rows, ClassLabels(labels, tuple(map(str, range(labels.max() + 1))), numbered=True))
