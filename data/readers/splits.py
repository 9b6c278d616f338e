"""Makes the splits and the classes from what a reader has listed, by the same rules for every reader."""

import unicodedata
from collections.abc import Collection
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import numpy as np

from selfsight.data.readers.pairing import is_image_folder
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import (
    SPLITS,
    TEST,
    TEST_NAMES,
    TRAIN,
    TRAIN_NAMES,
    TRAIN_ONLY,
    VAL,
    VAL_NAMES,
    LabelError,
    TableOptions,
    split_named_in,
)
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.index import NO_LABEL, Index
from selfsight.data.sets.labels import are_indices, as_index, find_ambiguous, find_unlabelled
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.targets import ClassLabels
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.text import read_lines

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


def held_out_rows(index: Index) -> tuple[np.ndarray, np.ndarray]:
    """Those of its validation set and of its test set, if it has a training set too."""
    if index.tables.folders:
        folders, (train, val, test) = _split_folders(_image_folders(index), ())
        parts = (list(_inside(folders, name)) if train and name else [] for name in (val, test))
        val_rows, test_rows = (np.flatnonzero(np.isin(index.columns["folder"], own)) for own in parts)
        return val_rows, test_rows
    splits = index.columns["split"] if TRAIN in index.columns["split"] else np.empty(0)
    return np.flatnonzero(splits == VAL), np.flatnonzero(splits == TEST)


def _split_folders(folders: Folders, known_classes: Collection[str]) -> tuple[Folders, tuple[str | None, ...]]:
    """The folders without any wrapper, and which of their tops are for training, validation and the test."""
    while len(tops := _top_names(folders)) == 1 and not tops & {"", *known_classes}:
        folders = _inside(folders, tops.pop())  # a wrapper, as archives unpack to

    # train2017/ and val2017/ are splits. train_station/ beside harbour/ is a class.
    words = {top: split_named_in(top) for top in tops}
    named = [word for word in words.values() if word]
    are_nested = all(len(parts) > 1 for parts in folders.values() if parts and words[parts[0]])
    if not (len(set(named)) == len(named) > 1 and (len(named) == len(tops) or are_nested)):
        words = {top: top.lower() for top in tops}

    def first_of(names: tuple[str, ...]) -> str | None:
        return next((top for name in names for top in sorted(tops) if words[top] == name), None)

    train_name, val_name, test_name = first_of(TRAIN_NAMES), first_of(VAL_NAMES), first_of(TEST_NAMES)
    if train_name is None and len(tops) > 1 and all(words[top] in VAL_NAMES + TEST_NAMES for top in tops):
        train_name, val_name, test_name = val_name or test_name, None, None
    is_flat = all(len(parts) == 1 for parts in folders.values())
    if (
        train_name
        and is_flat
        and not (val_name or test_name)
        and not {top.lower() for top in tops} & {"unlabelled", "unlabeled", "extra"}
    ):
        train_name = None  # a class, beside bus and car
    return folders, (train_name, val_name, test_name)


def _split(index: Index, root: str, known_classes: Collection[str], has_val_root: bool, table: TableOptions) -> Splits:
    if not index.tables.folders:
        return _split_table(index, root, has_val_root, table)
    folders, (train_name, val_name, test_name) = _split_folders(_image_folders(index), known_classes)
    if train_name is None:
        images = _from_folders(index, folders, root, table)
        return _by_lists(images, has_val_root) if table.holds in FOLDERS else Splits(images)
    used = (train_name, None if has_val_root else val_name, test_name)
    train, val, test = (
        _from_folders(index, _inside(folders, name), f"{root}/{name}", table) if name else None for name in used
    )
    assert train
    if unused := sorted(_top_names(folders).difference(used)):
        log.info(f"Not used in {root}: {', '.join(name + '/' if name else 'the images at the top' for name in unused)}")
    return Splits(train, val, test)


def is_train_only(images: ImageSet) -> np.ndarray:
    if not (images.has_files and len(splits := images.index.columns["split"])):
        return np.zeros(len(images), bool)
    return splits[images.rows] == TRAIN_ONLY


def _by_lists(images: ImageSet, has_val_root: bool) -> Splits:
    """By train.txt, and val.txt or test.txt, in --root. A line begins with an image's name or stem."""
    files = {SPLITS[name]: file for name in SPLITS if (file := Path(images.index.base, f"{name}.txt")).is_file()}
    if TRAIN not in files or len(files) < 2:
        return Splits(images)
    stems, parts = [Path(images.name(item)).stem for item in range(len(images))], {}
    for split, file in files.items():
        names = (Path(word) for line in read_lines(file) for word in (line.strip(), *line.split()[:1]))
        listed = {own for name in names for own in (name.name, name.stem)}
        parts[split] = images.select(np.array([stem in listed for stem in stems]))
        if not parts[split]:
            raise UserError(
                f"{file} names none of the images beside it. Write an image's file name on each line, or remove the "
                "file."
            )
    log.info(f"The splits are those of {', '.join(file.name for file in files.values())}.")
    return Splits(parts[TRAIN], None if has_val_root else parts.get(VAL), parts.get(TEST))


def _split_table(index: Index, root: str, has_val_root: bool, table: TableOptions) -> Splits:
    def part(rows: np.ndarray) -> ImageSet:
        if table.holds == "class":
            return _from_labels(index, rows, root, table)
        if not index.tables.target_kind:
            return ImageSet(index, rows)
        return _without_unlabelled(ImageSet(index, rows), index.is_nameless()[rows + index.image_count], root)

    if not len(splits := index.columns["split"]):
        return Splits(part(np.arange(index.image_count)))
    train, val, test = (np.flatnonzero(np.isin(splits, own)) for own in ((TRAIN, TRAIN_ONLY), VAL, TEST))
    if not len(train):
        return Splits(part(val if len(val) else test))
    return Splits(part(train), part(val) if len(val) and not has_val_root else None, part(test) if len(test) else None)


def _without_unlabelled(images: ImageSet, is_unlabelled: np.ndarray, place: str) -> ImageSet:
    if not is_unlabelled.any() or is_unlabelled.all():
        return images
    log.info(f"{is_unlabelled.sum()} of the {len(images)} images in {place} have no label.")
    return replace(images.select(~is_unlabelled), unlabelled_rows=images.rows[is_unlabelled])


def with_unlabelled_rows(images: ImageSet) -> ImageSet:
    """The whole split again. Classes have -1 for those."""
    if images.unlabelled_rows is None:
        return images
    rows, targets = np.union1d(images.rows, images.unlabelled_rows), images.targets
    if isinstance(targets, ClassLabels):
        indices = np.full(len(rows), NO_LABEL, np.int32)
        indices[np.searchsorted(rows, images.rows)] = targets.indices
        targets = replace(targets, indices=indices)
    return ImageSet(images.source, rows, targets)


def _image_folders(index: Index) -> Folders:
    """Beside targets, a folder such as images/ says nothing of a split or a class."""
    folders = {number: path.split("/") if path else [] for number, path in enumerate(index.tables.folders)}
    if not len(index.columns["image_row"]):
        return folders
    used = np.unique(index.columns["folder"]).tolist()
    return {number: list(filterfalse(is_image_folder, folders[number])) for number in used if number >= 0}


def _top_names(folders: Folders) -> set[str]:
    """The empty name stands for images that lie in no subfolder."""
    return {parts[0] if parts else "" for parts in folders.values()}


def _inside(folders: Folders, name: str) -> Folders:
    """An archive may have unpacked to NAME/NAME/."""
    inside = {number: parts[1:] for number, parts in folders.items() if parts[:1] == [name]}
    return _inside(inside, name) if _top_names(inside) == {name} and max(map(len, inside.values())) > 1 else inside


def _from_folders(index: Index, folders: Folders, place: str, table: TableOptions) -> ImageSet:
    rows = np.flatnonzero(np.isin(index.columns["folder"], list(folders)))
    if table.holds != "class":
        return ImageSet(index, rows)
    if index.tables.labels and (index.columns["label"][rows] != NO_LABEL).any():
        return _from_labels(index, rows, place, table)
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


def _from_labels(index: Index, rows: np.ndarray, place: str, table: TableOptions) -> ImageSet:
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
    unknown = find_unlabelled(texts)
    known, is_unlabelled = np.delete(np.array(texts, object), unknown).tolist(), np.isin(written, unknown)
    if is_unlabelled.all() or (is_unlabelled.any() and table.forgives is LabelError):  # Pre-training takes all images.
        note = f"{is_unlabelled.sum()} of the {len(rows)} images in {place} have no label."
        return ImageSet(index, rows, why_unlabelled=f"{note} Fill in the table, and save it as CSV.")
    if ambiguous := find_ambiguous(known):
        return ImageSet(index, rows, why_unlabelled=f"In {place}, {ambiguous[1]}")
    if is_unlabelled.any() and set(map(as_index, texts)) == {1, -1}:
        note = f"{place} has the labels 1 and -1, but -1 marks an image without a label."
        return ImageSet(index, rows, why_unlabelled=f"{note} If it is a class, write 0 instead.")
    images = _without_unlabelled(ImageSet(index, rows), is_unlabelled, place)
    return replace(images, targets=_classes(index, written[~is_unlabelled], known))


def _classes(index: Index, written: np.ndarray, known: list[str]) -> ClassLabels:
    texts = index.tables.labels
    if not are_indices(known):
        classes = sorted({texts[number] for number in np.flatnonzero(np.bincount(written))})
        position = {name: number for number, name in enumerate(classes)}
        labels = np.array([position.get(text, 0) for text in texts], np.int32)[written]
        return ClassLabels(labels, tuple(classes))
    labels = np.array([as_index(text) or 0 for text in texts], np.int32)[written]
    if index.tables.classes:
        return ClassLabels(labels, tuple(index.tables.classes))
    return ClassLabels(labels, tuple(map(str, range(labels.max() + 1))), numbered=True)
