"""Tells from a path how its images are laid out, and returns them as training and validation sets."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfsight.data.images.extra_formats import missing_libraries
from selfsight.data.readers.folders import list_folder
from selfsight.data.readers.left_out import PARQUET_NEEDS_PACKING
from selfsight.data.readers.shards import list_tar, refuse_compressed
from selfsight.data.readers.table_options import LABEL_HEADINGS, TEST, TRAIN, UNLABELLED, VAL, TableOptions
from selfsight.data.readers.tables import TABLE_SUFFIXES, base_of, read_table
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.index import IMAGE_SUFFIXES, NO_LABEL, Index, IndexBuilder, cached_index
from selfsight.data.sets.labels import are_indices, as_index, find_ambiguous
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.target_kinds import with_targets
from selfsight.data.sets.targets import ClassLabels, TargetOptions
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.text import read_lines

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # in order of preference
LABELLED_LAYOUTS = (
    "Labels come from class folders (train/CLASS/ and val/CLASS/, or CLASS/ alone), from a list file of "
    "'path,label' lines, or from tar shards with .cls files."
)

Folders = dict[int, list[str]]  # the index's folder number: what is left of that folder's path


def open_splits(
    root: str,
    val_root: str | None = None,
    known_classes: Collection[str] = (),
    table: TableOptions | None = None,
    target_options: TargetOptions | None = None,
) -> Splits:
    """`known_classes` lets a folder that holds just one of them count as labelled."""
    table = table or TableOptions()
    train, val = _open(root, "--root", known_classes, table, has_val_root=val_root is not None)
    if val_root is not None:
        whole, part = _open(val_root, "--val_root", train.classes, table)
        val = whole if part is None else part
    if table.holds != "class":
        options = target_options or TargetOptions()
        train = with_targets(train, table.holds, options)
        return Splits(train, val and with_targets(val, table.holds, options, like=train))
    if val is None or train.labels is None or val.labels is None:
        return Splits(train, val)
    if train.numbered and val.numbered:
        train = train.with_classes(max(train.classes, val.classes, key=len))
    try:
        return Splits(train, val.in_classes(train.classes, "the training data"))
    except UserError as error:  # pre-training can do without these labels
        return Splits(train, ImageSet(val.source, val.rows, why_unlabelled=str(error)))


def open_everything(root: str, table: TableOptions | None = None) -> ImageSet:
    """All images under `root`, whatever their split, without labels, masks or depth."""
    index = _index_of(root, "--root", replace(table or TableOptions(), holds="none"))
    if not index.tables.folders:
        return ImageSet(index, np.arange(index.image_count))
    return ImageSet(index, np.flatnonzero(np.isin(index.columns["folder"], list(_image_folders(index)))))


def _open(
    root: str, flag: str, known_classes: Collection[str], table: TableOptions, *, has_val_root: bool = False
) -> tuple[ImageSet, ImageSet | None]:
    """A folder with Hugging Face's metadata file is read as that table, and so is each of its splits."""
    if file := _metadata_file(Path(root), table):
        root = str(file)
    elif train_file := next(filter(None, (_metadata_file(Path(root, name), table) for name in TRAIN_NAMES)), None):
        val_file = next(filter(None, (_metadata_file(Path(root, name), table) for name in VAL_NAMES)), None)
        train = _open(str(train_file), flag, (), table)[0]
        val = _open(str(val_file), flag, (), table)[0] if val_file else None
        return train, val
    return _split(_index_of(root, flag, table), root, known_classes, has_val_root, table)


def _metadata_file(folder: Path, table: TableOptions) -> Path | None:
    for file in filter(Path.is_file, (folder / "metadata.csv", folder / "metadata.jsonl")):
        # Byte by byte, since what follows the header matters only if this is a table of labels.
        words = set(re.findall(r"\w+", next(read_lines(file, block_bytes=1), "").lower()))
        if "file_name" in words and (
            words & LABEL_HEADINGS or table.label_column or table.holds in ("labels", "numbers")
        ):
            return file
    return None


def _index_of(root: str, flag: str, table: TableOptions) -> Index:
    path = Path(root).absolute()
    if not path.exists():
        raise UserError(f"{flag} {root} does not exist. Give a folder of images, a list file or tar shards.")
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES and not path.is_dir():
        index = cached_index(path, lambda _: read_table(path, table), repr(table), base_of(path, table))
    elif flag == "--root" and (
        given := [name for name, value in vars(table).items() if value and name.endswith(("column", "root"))]
    ):
        raise UserError(f"--{given[0]} is for a table, which {root} is not. Give --root the table, or leave it out.")
    elif path.is_dir() or suffix == ".tar":
        index = cached_index(path, list_folder if path.is_dir() else list_tar, "".join(missing_libraries()))
    elif suffix == ".parquet":
        raise UserError(PARQUET_NEEDS_PACKING.format(root=root))
    elif suffix in IMAGE_SUFFIXES:
        single = IndexBuilder(path.parent)
        single.add([path.name])
        index = single.finish()
    else:
        if suffix not in (".xlsx", ".ods"):
            refuse_compressed(path)
        raise UserError(f"{flag} {root} is not a folder, a .tar or a list ({' '.join(TABLE_SUFFIXES)}). Convert it.")
    for note in index.tables.notes:
        log.warning(note)
    return index


def _split(
    index: Index, root: str, known_classes: Collection[str], has_val_root: bool, table: TableOptions
) -> tuple[ImageSet, ImageSet | None]:
    if not index.tables.folders:
        return _split_table(index, root, has_val_root, table)
    folders = _image_folders(index)
    while len(tops := _top_names(folders)) == 1 and not tops & {"", *known_classes}:
        folders = _inside(folders, tops.pop())  # a wrapper, as archives unpack to

    def first_of(names: tuple[str, ...]) -> str | None:
        return next((top for name in names for top in sorted(tops) if top.lower() == name), None)

    train_name, val_name = first_of(TRAIN_NAMES), first_of(VAL_NAMES)
    if train_name is None and len(tops) > 1 and all(top.lower() in VAL_NAMES for top in tops):
        train_name, val_name = val_name, None
    is_flat = all(len(parts) == 1 for parts in folders.values())
    if (
        train_name
        and is_flat
        and val_name is None
        and not {top.lower() for top in tops} & {"unlabelled", "unlabeled", "extra"}
    ):
        train_name = None  # a class, beside bus and car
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


def _split_table(index: Index, root: str, has_val_root: bool, table: TableOptions) -> tuple[ImageSet, ImageSet | None]:
    def part(rows: np.ndarray) -> ImageSet:
        if table.holds != "class":
            return ImageSet(index, rows)
        unlabelled = [number for number, text in enumerate(index.tables.labels) if text in UNLABELLED]
        if unlabelled and (is_unlabelled := np.isin(index.columns["label"][rows], unlabelled)).any():
            note = f"{is_unlabelled.sum()} of the {len(rows)} images in {root} have no label"
            if table.forgives or is_unlabelled.all():
                return ImageSet(index, rows, why_unlabelled=f"{note}.")
            log.info(f"{note}, and are left out.")
            rows = rows[~is_unlabelled]
        return _from_labels(index, rows, root)

    if not len(splits := index.columns["split"]):
        return part(np.arange(index.image_count)), None
    train, val, test = (np.flatnonzero(splits == number) for number in (TRAIN, VAL, TEST))
    if not len(train):
        return part(val if len(val) else test), None
    if len(test) and not has_val_root:
        log.info(f"The {len(test)} test images of {root} are " + ("not used." if len(val) else "the validation set."))
    val = val if len(val) else test
    return part(train), part(val) if len(val) and not has_val_root else None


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
    """Labels that are written down, in a list or in .cls files."""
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
