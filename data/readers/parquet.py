"""Hugging Face's Parquet data sets, which tools.pack reads from start to end."""

import io
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.readers.shards import SPLIT_IN_NAME, group_number, is_clutter
from selfsight.data.readers.table_options import (
    GROUP_HEADING,
    IS_VALID,
    LABEL_HEADINGS,
    SPLIT_HEADINGS,
    SPLITS,
    TEST,
    TRAIN,
    VAL,
    TableOptions,
    find_column,
    plain_heading,
)
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.index import IMAGE_SUFFIXES
from selfsight.data.sets.labels import MAX_CLASSES
from selfsight.data.sets.targets import ClassLabels
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

TARGET_HEADINGS = {"mask": {"mask", "annotation", "label", "segmentation"}, "depth": {"depth", "depth_map"}}


@dataclass
class ParquetImages:
    """Rows past the last image are those of the next of `columns`: masks or depth."""

    row_groups: list[tuple[Path, int, int]]  # the file, the group's number in it, and its first row there
    starts: np.ndarray  # each group's first row among all, and then their total
    columns: list[str]
    target_kind: str | None = None
    groups: np.ndarray | None = None
    group_hint: str = ""  # the heading of a column that looks like groups
    _held: tuple[int, Any] | None = field(default=None, repr=False)  # the row group that was read last

    @property
    def image_count(self) -> int:
        return int(self.starts[-1])

    def _locate(self, row: int) -> tuple[int, int]:
        group = int(np.searchsorted(self.starts, row % self.image_count, "right")) - 1
        return group, row % self.image_count - int(self.starts[group])

    def _cell(self, row: int) -> dict[str, Any]:
        group, place = self._locate(row)
        if self._held is None or self._held[0] != group:
            file, number, _ = self.row_groups[group]
            self._held = group, _read(file, lambda table: table.read_row_group(number, self.columns, use_threads=False))
        cell = self._held[1][self.columns[row // self.image_count]][place].as_py()
        return cell if isinstance(cell, dict) else {"bytes": cell}

    def name(self, row: int) -> str:
        group, place = self._locate(row)
        file, _, first = self.row_groups[group]
        own = os.path.basename(self._cell(row).get("path") or "")
        return f"{file}/row {first + place}/{own if own.lower().endswith(IMAGE_SUFFIXES) else first + place}"

    def open(self, row: int) -> BinaryIO:
        if not (content := self._cell(row).get("bytes")):
            raise UnreadableImage("the row holds no bytes of an image")
        return io.BytesIO(content)


def parquet_files(root: Path) -> list[Path]:
    """Empty if a subfolder holds images: the Parquet files are then tables beside them."""
    if root.suffix.lower() == ".parquet" and root.is_file():
        return [root]
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not is_clutter(name)]
        if Path(folder) != root and any(name.lower().endswith((*IMAGE_SUFFIXES, ".tar")) for name in names):
            return []
        files += [Path(folder, name) for name in names if name.lower().endswith(".parquet") and not is_clutter(name)]
    return sorted(files) if files and _image_columns(_read(files[0], lambda table: table.schema_arrow)) else []


def _read(file: Path, reader: Any) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise UserError(f"{file} needs a library. Run: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            return reader(table)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is half-copied, or a git-lfs pointer ({error}). Download it again.") from None


def _image_columns(schema: Any) -> list[str]:
    return [column.name for column in schema if "binary" in str(column.type) and "list" not in str(column.type)]


def open_parquet(root: str, val_root: str | None, table: TableOptions) -> Splits:
    """The splits are told by the names of the files or their folders, or by a column."""
    if table.image_root:
        raise UserError("Parquet holds its images. Leave out --image_root.")
    parts = _by_split(Path(root))
    train = parts.pop(TRAIN, None) or parts.pop(min(parts))
    if val_root:
        others = _by_split(Path(val_root))
        parts = {VAL: others.get(VAL) or others.get(TEST) or others[TRAIN]}
    if len(parts) > 1:
        log.info(f"Not used in {root}: the test split, such as {parts[TEST][0].name}")
    images, val = _open_split(train, table), _open_split(parts[min(parts)], table) if parts else None
    images, in_column = _split_by_column(images, train, table)
    val = val or in_column
    if val and val.labels is None and images.labels is not None and min(parts, default=VAL) == TEST:
        log.info(f"The test split of {root} has no labels, and is not used.")
        val = None
    if val and val.labels is not None and images.labels is not None:
        if images.numbered and val.numbered:
            images = images.with_classes(max(images.classes, val.classes, key=len))
        val = val.in_classes(images.classes, "the training data")
    return Splits(images, val)


def _split_by_column(images: ImageSet, files: list[Path], table: TableOptions) -> tuple[ImageSet, ImageSet | None]:
    names = _read(files[0], lambda file: file.schema_arrow).names
    heading = next((name for name in names if plain_heading(name) in SPLIT_HEADINGS), None)
    if table.split_column:
        heading = names[find_column(table.split_column, "split_column", names, len(names))]
    if heading is None:
        return images, None
    known, cells = IS_VALID if plain_heading(heading) == "is_valid" else SPLITS, _column(files, heading)
    splits = np.array([known.get(str(cells[row]).lower(), -1) for row in images.rows])
    if (splits < 0).any():
        problem = f"In {heading} of {files[0].name}, {cells[images.rows[splits.argmin()]]!r} is no split"
        if table.split_column:
            raise UserError(f"{problem}. Write {', '.join(known)}.")
        log.warning(f"{problem}, so that column is not used.")
        return images, None
    parts = [images.select(splits == split) for split in np.unique(splits)]
    if len(parts) > 2:
        log.info(f"Not used in {files[0].name}: the {len(parts[TEST])} images of the test split")
    return parts[0], parts[1] if len(parts) > 1 else None


def _column(files: list[Path], name: str) -> list[Any]:
    return [cell for file in files for cell in _read(file, lambda found: found.read([name])[name].to_pylist())]


def _by_split(root: Path) -> dict[int, list[Path]]:
    parts: dict[int, list[Path]] = {}
    for file in parquet_files(root):
        words = SPLIT_IN_NAME.findall(str(file.relative_to(root if root.is_dir() else root.parent)).lower())
        parts.setdefault(SPLITS[words[-1]] if words else TRAIN, []).append(file)
    if not parts:
        raise UserError(f"{root} holds no Parquet file with images. Give both --root and --val_root as Parquet.")
    for files in parts.values():
        counted = re.search(r"-of-(\d+)", files[0].name)
        if counted and root.is_dir() and len(files) < int(counted[1]):
            log.warning(f"{root} has only {len(files)} of the {int(counted[1])} files like {files[0].name}.")
        if len(folders := sorted({file.parent for file in files})) > 1:
            raise UserError(f"{root} holds several data sets, in {folders[0]} and {folders[1]}. Give --root one.")
    return parts


def _open_split(files: list[Path], table: TableOptions) -> ImageSet:
    schema = _read(files[0], lambda file: file.schema_arrow)
    image, label = _choose_columns(schema, table, files[0])
    row_groups, sizes = [], []
    for file in files:
        own_schema, metadata = _read(file, lambda found: (found.schema_arrow, found.metadata))
        if own_schema.names != schema.names or _class_names(own_schema, label) != _class_names(schema, label):
            raise UserError(f"{file} and {files[0]} have other columns or classes. Pack each by itself.")
        rows = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        row_groups += [(file, number, sum(rows[:number])) for number in range(len(rows))]
        sizes += rows
    if not sum(sizes):
        raise UserError(f"{files[0]} has no rows. Check --root.")

    source = ParquetImages(row_groups, np.cumsum([0, *sizes]), [image])
    if table.group_column:
        heading = schema.names[find_column(table.group_column, "group_column", schema.names, len(schema))]
        source.groups = np.array([group_number(str(cell).encode()) for cell in _column(files, heading)])
    else:
        source.group_hint = next((name for name in schema.names if GROUP_HEADING.fullmatch(plain_heading(name))), "")
    images = ImageSet(source, np.arange(source.image_count))
    if label in _image_columns(schema):
        source.columns.append(label)
        source.target_kind = "depth" if label.lower() in TARGET_HEADINGS["depth"] else "mask"
        return replace(images, why_unlabelled=f"The column {label} is packed as each image's {source.target_kind}.")
    if label is None:
        others = ", ".join(name for name in schema.names if name != image) or "no other"
        return replace(images, why_unlabelled=f"To take a column of {files[0].name} ({others}), give --label_column.")
    return _with_labels(
        images, _column(files, label), _class_names(schema, label), f"The column {label} of {files[0].name}"
    )


def _choose_columns(schema: Any, table: TableOptions, file: Path) -> tuple[str, str | None]:
    def named(flag: str, wanted: str) -> str:
        return schema.names[find_column(wanted, flag, schema.names, len(schema))]

    targets = set().union(*TARGET_HEADINGS.values())
    images = [name for name in _image_columns(schema) if name.lower() not in targets]
    if table.image_column:
        images = [name for name in _image_columns(schema) if name == named("image_column", table.image_column)]
    if len(images) != 1:
        found = ", ".join(_image_columns(schema)) or "none"
        raise UserError(f"The columns of {file} that hold images are: {found}. Name one with --image_column.")
    if len(table.label_column) > 1:
        raise UserError("A pack holds one label for each image. Give --label_column one column.")
    if table.label_column:
        return images[0], named("label_column", table.label_column[0])
    labels = [name for name in schema.names if name.lower() in LABEL_HEADINGS | targets]
    labels = labels or [name for name in schema.names if _class_names(schema, name)]
    return images[0], labels[0] if len(labels) == 1 else None


def _class_names(schema: Any, column: str | None) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return features[column].get("names", []) if isinstance(features.get(column), dict) else []


def _with_labels(images: ImageSet, cells: list[Any], names: list[str], place: str) -> ImageSet:
    if not all(cell is None or isinstance(cell, int | str) for cell in cells):
        return replace(images, why_unlabelled=f"{place} holds neither class indices nor names.")
    known = np.array([row for row, cell in enumerate(cells) if cell not in (None, -1, "")], int)
    if not len(known):
        return replace(images, why_unlabelled=f"{place} has no labels.")
    if len(known) < len(cells):
        log.info(f"{place} has no label for {len(cells) - len(known)} images, which are left out.")
    values, images = np.array([cells[row] for row in known]), images.select(known)
    if values.dtype.kind == "U":
        classes, labels = np.unique(values, return_inverse=True)
        return replace(images, targets=ClassLabels(labels, tuple(classes.tolist())))
    if values.min() < 0 or values.max() >= (len(names) or MAX_CLASSES):
        raise UserError(f"{place} runs from {values.min()} to {values.max()}, past its classes. See --label_column.")
    digits = tuple(map(str, range(int(values.max()) + 1)))
    return replace(images, targets=ClassLabels(values.astype(np.int32), tuple(names) or digits, numbered=not names))
