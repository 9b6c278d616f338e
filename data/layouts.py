"""Tells from a path how its images are laid out, and returns them as training and validation sets."""

import logging
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from .errors import DataError
from .folders import list_folder
from .image_set import ImageSet, Splits
from .index import IMAGE_SUFFIXES, NO_LABEL, Index, IndexBuilder, cached_index
from .labels import as_index, find_ambiguous
from .lists import LIST_SUFFIXES, read_list
from .shards import list_tar, refuse_compressed

log = logging.getLogger("selfsight")

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # in order of preference
LABELLED_LAYOUTS = (
    "Labels come from class folders (train/CLASS/ and val/CLASS/, or CLASS/ alone), from a list file of "
    "'path,label' lines, or from tar shards with .cls files."
)

Folders = dict[int, list[str]]  # the index's folder number: what is left of that folder's path


def open_splits(root: str, val_root: str | None = None, known_classes: Collection[str] = ()) -> Splits:
    """`known_classes` lets a folder that holds just one of them count as labelled."""
    index = _index_of(root, "--root")
    train, val = _split(index, root, known_classes, has_val_root=val_root is not None)
    if val_root is not None:
        val_index = _index_of(val_root, "--val_root")
        whole, part = _split(val_index, val_root, train.classes)
        val = whole if part is None else part
    if val is None or train.labels is None or val.labels is None:
        return Splits(train, val)
    if train.numbered and val.numbered:
        train = replace(train, classes=max(train.classes, val.classes, key=len))
    try:
        return Splits(train, val.in_classes(train.classes, "the training data"))
    except DataError as error:  # pre-training can do without these labels
        return Splits(train, ImageSet(val.source, val.rows, why_unlabelled=str(error)))


def open_everything(root: str) -> ImageSet:
    """All images under `root`, whatever their split, without labels."""
    index = _index_of(root, "--root")
    return ImageSet(index, np.arange(len(index)))


def _index_of(root: str, flag: str) -> Index:
    path = Path(root).absolute()
    if not path.exists():
        raise DataError(f"{flag} {root} does not exist. Give a folder of images, a list file or tar shards.")
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".tar", *LIST_SUFFIXES):
        index = cached_index(path, list_folder if path.is_dir() else list_tar if suffix == ".tar" else read_list)
    elif suffix in IMAGE_SUFFIXES:
        single = IndexBuilder(path.parent)
        single.add([path.name])
        index = single.finish()
    else:
        if suffix not in (".xlsx", ".ods"):
            refuse_compressed(path)
        raise DataError(f"{flag} {root} is not a folder, a .tar or a list ({' '.join(LIST_SUFFIXES)}). Convert it.")
    for note in index.tables.notes:
        log.warning(note)
    return index


def _split(
    index: Index, root: str, known_classes: Collection[str], has_val_root: bool = False
) -> tuple[ImageSet, ImageSet | None]:
    if not index.tables.folders:
        return _from_labels(index, np.arange(len(index)), root), None
    folders = {number: path.split("/") if path else [] for number, path in enumerate(index.tables.folders)}
    while len(tops := _top_names(folders)) == 1 and not tops & {"", *known_classes}:
        folders = _inside(folders, tops.pop())  # a wrapper, as archives unpack to

    def first_of(names: tuple[str, ...]) -> str | None:
        return next((top for name in names for top in sorted(tops) if top.lower() == name), None)

    train_name, val_name = first_of(TRAIN_NAMES), first_of(VAL_NAMES)
    if train_name is None and len(tops) > 1 and all(top.lower() in VAL_NAMES for top in tops):
        train_name, val_name = val_name, None
    if train_name is None:
        return _from_folders(index, folders, root), None
    train = _from_folders(index, _inside(folders, train_name), f"{root}/{train_name}")
    val = None
    if val_name and not has_val_root:
        val = _from_folders(index, _inside(folders, val_name), f"{root}/{val_name}")
        if val_name.lower().startswith("test"):
            if val.labels is None:
                val = None
            else:
                log.info(f"{root} has no val/, so {val_name}/ is the validation set.")
    if unused := sorted(tops - {train_name, None if val is None else val_name}):
        log.info(f"Not used in {root}: {', '.join(name + '/' if name else 'the images at the top' for name in unused)}")
    return train, val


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
        return ImageSet(index, rows, why_unlabelled=f"{place} {problem}. {LABELLED_LAYOUTS}")
    names = {number: unicodedata.normalize("NFC", parts[0]) for number, parts in folders.items()}
    classes = sorted(set(names.values()))
    position = {name: number for number, name in enumerate(classes)}
    class_of_folder = np.zeros(len(index.tables.folders), np.int32)
    class_of_folder[list(names)] = [position[name] for name in names.values()]
    return ImageSet(index, rows, class_of_folder[index.columns["folder"][rows]], tuple(classes))


def _from_labels(index: Index, rows: np.ndarray, place: str) -> ImageSet:
    """Labels that are written down, in a list or in .cls files."""
    texts = index.tables.labels
    if not texts:
        return ImageSet(index, rows, why_unlabelled=f"{place} has no labels. {LABELLED_LAYOUTS}")
    written = index.columns["label"][rows]
    if written.min() == NO_LABEL:
        name = index.name(int(rows[written.argmin()]))
        return ImageSet(index, rows, why_unlabelled=f"{name} has no .cls file, though other images do. Add it.")
    if ambiguous := find_ambiguous(texts):
        return ImageSet(index, rows, why_unlabelled=f"In {place}, {ambiguous[1]}")
    if as_index(texts[0]) is None:
        classes = sorted({texts[number] for number in np.flatnonzero(np.bincount(written))})
        position = {name: number for number, name in enumerate(classes)}
        return ImageSet(
            index, rows, np.array([position.get(text, 0) for text in texts], np.int32)[written], (*classes,)
        )
    labels = np.array([as_index(text) for text in texts], np.int32)[written]
    if index.tables.classes:
        return ImageSet(index, rows, labels, tuple(index.tables.classes))
    return ImageSet(index, rows, labels, tuple(map(str, range(labels.max() + 1))), numbered=True)
