"""Hugging Face's Parquet data sets, which tools.pack reads from start to end."""

import io
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.readers.entries import Entries
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.shards import SPLIT_IN_NAME, is_clutter
from selfsight.data.readers.table_cells import as_cell
from selfsight.data.readers.table_columns import likely_group_columns, split_and_group_columns
from selfsight.data.readers.table_options import (
    LABEL_HEADINGS,
    SPLITS,
    TEST,
    TRAIN,
    SeveralColumns,
    TableOptions,
    find_column,
)
from selfsight.data.sets.index import IMAGE_SUFFIXES, Index
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

TARGET_HEADINGS = {"mask": {"mask", "annotation", "label", "segmentation"}, "depth": {"depth", "depth_map"}}


class RowGroup(NamedTuple):
    file: Path
    number: int
    first_row: int  # in that file
    rows: int


class ParquetIndex(Index):
    """Its files are the cells of `headings`: the images, and in the rows after those their masks or depth."""

    def __init__(self, index: Index, row_groups: list[RowGroup], headings: list[str]) -> None:
        super().__init__(Path(index.base), index.tables, index.columns)
        self.row_groups, self.headings = row_groups, headings
        self.starts = np.cumsum([0, *(group.rows for group in row_groups)])
        self._held: tuple[int, Any] | None = None  # the row group that was read last

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetIndex, (Index(Path(self.base), self.tables, self.columns), self.row_groups, self.headings)

    def _locate(self, row: int) -> tuple[int, int]:
        group = int(np.searchsorted(self.starts, row % self.image_count, "right")) - 1
        return group, row % self.image_count - int(self.starts[group])

    def _cell(self, row: int) -> dict[str, Any]:
        group, place = self._locate(row)
        if self._held is None or self._held[0] != group:
            file, number, *_ = self.row_groups[group]
            self._held = (
                group,
                _read(file, lambda table: table.read_row_group(number, self.headings, use_threads=False)),
            )
        cell = self._held[1][self.headings[row // self.image_count]][place].as_py()
        return cell if isinstance(cell, dict) else {"bytes": cell}

    def name(self, row: int) -> str:
        group, place = self._locate(row)
        file, _, first, _ = self.row_groups[group]
        own = os.path.basename(self._cell(row).get("path") or "")
        return f"{file}/row {first + place}/{own if own.lower().endswith(IMAGE_SUFFIXES) else first + place}"

    def open(self, row: int) -> BinaryIO:
        if not (content := self._cell(row).get("bytes")):
            raise UnreadableImage("the row holds no image data")
        return io.BytesIO(content)


def recognises(path: Path, options: TableOptions) -> bool:
    return bool(_parquet_files(path))


def read(path: Path, options: TableOptions) -> list[Listing]:
    """The splits are told by the names of the files or their folders, or by a column."""
    if options.image_root:
        raise UserError("Parquet files contain the images themselves. Leave out --image_root.")
    parts = _by_split(path)
    used = sorted(parts)[: 3 if TRAIN in parts else 1]
    if len(used) < len(parts):
        log.info(f"Not used in {path}: the test split, such as {parts[TEST][0].name}")
    return [Listing(_read_files(parts[split], options), split if len(used) > 1 else None) for split in used]


def _parquet_files(root: Path) -> list[Path]:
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
        raise UserError(f"{file} is incomplete, or is only a Git LFS pointer ({error}). Download it again.") from None


def _image_columns(schema: Any) -> list[str]:
    return [column.name for column in schema if "binary" in str(column.type) and "list" not in str(column.type)]


def _column(files: list[Path], name: str) -> list[Any]:
    return [cell for file in files for cell in _read(file, lambda found: found.read([name])[name].to_pylist())]


def _by_split(root: Path) -> dict[int, list[Path]]:
    parts: dict[int, list[Path]] = {}
    for file in _parquet_files(root):
        words = SPLIT_IN_NAME.findall(str(file.relative_to(root if root.is_dir() else root.parent)).lower())
        parts.setdefault(SPLITS[words[-1]] if words else TRAIN, []).append(file)
    for files in parts.values():
        counted = re.search(r"-of-(\d+)", files[0].name)
        if counted and len(files) < int(counted[1]):
            raise UserError(
                f"{root} has only {len(files)} of the {int(counted[1])} files like {files[0].name}. Download the rest; "
                "to pack only these, rename them."
            )
        if len(folders := sorted({file.parent for file in files})) > 1:
            raise UserError(
                f"{root} holds several data sets, in {folders[0]} and {folders[1]}. Give one of these folders as "
                "--root."
            )
    return parts


def _read_files(files: list[Path], options: TableOptions) -> ParquetIndex:
    schema = _read(files[0], lambda file: file.schema_arrow)
    names, (image, label) = schema.names, _choose_columns(schema, options, files[0])
    row_groups = _row_groups(files, schema, label)
    rows = list(map(str, range(sum(group.rows for group in row_groups))))  # An index needs a name for each.
    if not rows:
        raise UserError(f"{files[0]} has no rows. Check --root.")
    has_maps = label in _image_columns(schema)
    kind = ("depth" if str(label).lower() in TARGET_HEADINGS["depth"] else "mask") if has_maps else "class"
    entries = Entries(files[0].with_name("*.parquet") if files[1:] else files[0], replace(options, holds=kind), "row")
    tables, targets = entries.index.tables, []
    if label is None:
        others = ", ".join(name for name in names if name != image) or "no other"
        tables.why_unlabelled = f"To take the labels from a column of {files[0].name} ({others}), give --label_column."
    elif has_maps:
        targets, tables.why_unlabelled = [rows], f"The column {label} is packed as each image's {kind}."
    else:
        cells, place = _column(files, label), f"The column {label} of {files[0].name}"
        indices = [cell for cell in cells if isinstance(cell, int) and cell != -1]
        tables.classes = _class_names(schema, label) if indices else []
        if tables.classes and max(indices) >= len(tables.classes):
            raise UserError(
                f"{place} runs from {min(indices)} to {max(indices)}, which goes beyond its list of class names. "
                "Choose another column with --label_column."
            )
        if options.holds == "labels":
            headings = [names[find_column(name, "label_column", names, len(names))] for name in options.label_column]
            entries.target_headings, entries.holds = headings or [label], "labels"
            targets = [
                _with_names(_column(files, name), _class_names(schema, name)) for name in entries.target_headings
            ]
        elif all(cell is None or isinstance(cell, int | str) for cell in cells):
            targets = [_as_text(cells)]
        else:
            raise SeveralColumns(
                f"{place} holds neither class indices nor names. Choose another column with --label_column, or give "
                "the --task that this one is for."
            )
    split, group = split_and_group_columns(names, len(names), options)
    entries.split_heading = "" if split is None else names[split]
    likely = next((at for at in likely_group_columns(names) if group is None and names[at] != label), None)
    tables.group_heading = next((names[at] for at in (group, likely) if at is not None), "")
    described = [None if at is None else _as_text(_column(files, names[at])) for at in (split, group, likely)]
    entries.add(rows, targets, splits=described[0], groups=described[1], likely_groups=described[2])
    return ParquetIndex(entries.finish(), row_groups, [image, label] if label and has_maps else [image])


def _row_groups(files: list[Path], schema: Any, label: str | None) -> list[RowGroup]:
    groups = []
    for file in files:
        own_schema, metadata = _read(file, lambda found: (found.schema_arrow, found.metadata))
        if own_schema.names != schema.names or _class_names(own_schema, label) != _class_names(schema, label):
            raise UserError(f"{file} and {files[0]} differ in their columns or classes. Pack them separately.")
        rows = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        groups += [RowGroup(file, number, sum(rows[:number]), count) for number, count in enumerate(rows)]
    return groups


def _with_names(cells: list[Any], classes: list[str]) -> list[str]:
    """Lists of class indices become lists of names."""
    return _as_text([[classes[n] for n in cell] if classes and isinstance(cell, list) else cell for cell in cells])


def _as_text(cells: list[object]) -> list[str]:
    return [as_cell(cell).strip() for cell in cells]


def _choose_columns(schema: Any, options: TableOptions, file: Path) -> tuple[str, str | None]:
    def named(flag: str, wanted: str) -> str:
        return schema.names[find_column(wanted, flag, schema.names, len(schema))]

    targets = set().union(*TARGET_HEADINGS.values())
    images = [name for name in _image_columns(schema) if name.lower() not in targets]
    if options.image_column:
        images = [name for name in _image_columns(schema) if name == named("image_column", options.image_column)]
    if len(images) != 1:
        found = ", ".join(_image_columns(schema)) or "none"
        raise UserError(f"The columns of {file} that hold images are: {found}. Name one with --image_column.")
    if options.label_column:
        return images[0], named("label_column", options.label_column[0])
    labels = [name for name in schema.names if name.lower() in LABEL_HEADINGS | targets]
    labels = labels or [name for name in schema.names if _class_names(schema, name)]
    return images[0], labels[0] if len(labels) == 1 else None


def _class_names(schema: Any, column: str | None) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    found = features.get(column)
    return found.get("feature", found).get("names", []) if isinstance(found, dict) else []
