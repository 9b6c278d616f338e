"""Reads a table into an index: a path on each line, and perhaps its targets, split and group."""

import csv
import gc
import hashlib
import itertools
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from selfsight.data.readers.table_cells import Locator, NumberColumn, is_image
from selfsight.data.readers.table_columns import GROUP_FOLDER, Columns, choose_columns
from selfsight.data.readers.table_options import (
    IS_VALID,
    SPLITS,
    UNLABELLED,
    LabelError,
    TableOptions,
    plain_heading,
)
from selfsight.data.readers.table_text import NO_DELIMITER, is_blank, line_error, read_rows
from selfsight.data.sets.index import IMAGE_SUFFIXES, IndexBuilder
from selfsight.data.sets.labels import MAX_CLASSES, find_ambiguous
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.table_targets import COLUMN_MARK
from selfsight.utils.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
CHUNK_ROWS = 2**10  # few enough to stay in the processor's cache


def read_table(path: Path, options: TableOptions | None = None) -> IndexBuilder:
    options = options or TableOptions()
    try:
        return _read_table(path, options)
    except LabelError as error:
        if not (options.forgives and isinstance(error, options.forgives)):
            raise
        index = _read_table(path, replace(options, holds="none"))
        index.tables.why_unlabelled = str(error)
        return index


def base_of(path: Path, options: TableOptions) -> Path:
    """The folder that a table's paths start from."""
    return Path(options.image_root).absolute() if options.image_root else path.parent


def _read_table(path: Path, options: TableOptions) -> IndexBuilder:
    index = IndexBuilder(base_of(path, options))
    index.watch(str(path) if options.image_root else path.name)
    collecting = gc.isenabled()
    gc.disable()  # millions of short-lived rows would set it off without end
    try:
        _TableReader(path, index, options).read()
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}. Look for a quotation mark that is never closed.") from None
    finally:
        if collecting:
            gc.enable()
    return index


class _TableReader:
    def __init__(self, path: Path, index: IndexBuilder, options: TableOptions) -> None:
        self.path, self.index, self.options = path, index, options
        self.label_rows: dict[str, int] = {}
        self.label_lines: list[int] = []  # where each label first stands
        self.headings: list[str] = []
        self.hashes = array("q")  # of the paths
        self.numbers: list[NumberColumn] = []
        self.target_files = IndexBuilder(index.base)  # a column's masks or depth

    def read(self) -> None:
        top, rows = read_rows(self.path, self.options.image_column)
        form = choose_columns(self.path, top, self.options)
        self.headings, self.index.tables.group_hint = top.headings, form.group_hint
        line, self.delimiter = top.line, top.delimiter
        self.numbers = [NumberColumn(str(self.path), expects_commas=top.delimiter == ";") for _ in form.labels]
        locator = None
        while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
            numbers: Sequence[int] = range(line, line + len(chunk))
            line += len(chunk)
            if (columns := _regular_columns(chunk, form)) is None:
                kept = [
                    (number, self._entry(row, form, number))
                    for number, row in zip(numbers, chunk, strict=True)
                    if not is_blank(row)
                ]
                numbers = [number for number, _ in kept]
                columns = {column: [cells[column] for _, cells in kept] for column in form.used}
            if paths := _as_paths(columns[form.path]):
                locator = locator or Locator(self.index, self.path, paths[:20])
                if self.options.holds == "labels":
                    self.hashes.extend(map(hash, paths))
                self.index.add(locator.locate(paths), **self._values(columns, form, numbers))
        self._finish(form)

    def _values(self, columns: dict[int, list[str]], form: Columns, lines: Sequence[int]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        cells = [columns[column] for column in form.labels]
        if cells and self.options.holds == "numbers":
            read = [reader.read(column, lines) for reader, column in zip(self.numbers, cells, strict=True)]
            self.index.columns["numbers"].frombytes(np.stack(read, axis=1).tobytes())
        elif cells and self.options.holds in FOLDERS:
            self.target_files.add(_as_paths(cells[0]))
        elif cells:
            texts = cells[0] if len(cells) == 1 else list(map(COLUMN_MARK.join, zip(*cells, strict=True)))
            values["label"] = self._label_rows(texts, lines)
        if form.split is not None:
            names = IS_VALID if self.headings and plain_heading(self.headings[form.split]) == "is_valid" else SPLITS
            values["split"] = [names.get(cell.lower(), -1) for cell in columns[form.split]]
            if -1 in values["split"]:
                row = values["split"].index(-1)
                raise line_error(
                    self.path, lines[row], f"{columns[form.split][row]!r} is no split. Write {', '.join(names)}."
                )
        if form.group is not None:
            if "" in columns[form.group]:
                raise line_error(
                    self.path, lines[columns[form.group].index("")], "its group is empty. Give each line one."
                )
            groups = columns[form.group]
            if form.group == form.path:
                groups = list(map(_group_in_path, _as_paths(groups)))
            digests = {name: _group_digest(name) for name in set(groups)}
            values["group"] = list(map(digests.__getitem__, groups))
        return values

    def _finish(self, form: Columns) -> None:
        tables = self.index.tables
        tables.label_columns = [self.headings[c] if c < len(self.headings) else f"column {c + 1}" for c in form.labels]
        tables.labels = [unicodedata.normalize("NFC", label) for label in self.label_rows]
        if len(np.unique(hashes := np.frombuffer(self.hashes, np.int64))) < len(hashes):
            order = np.argsort(hashes)
            name = self.index.finish().name(int(order[np.argmin(np.diff(hashes[order]) != 0)]))
            raise UserError(f"{self.path} has {name} on several lines. Put all labels of an image on one, as in a|b.")
        for reader in self.numbers:
            reader.finish()
        if len(self.target_files):
            tables.target_count = len(self.target_files)
            self.index.add(os.fsdecode(self.target_files.columns["names"].tobytes()).split("\0")[:-1])
        known = [number for number, label in enumerate(tables.labels) if label not in UNLABELLED]
        if self.options.holds == "class" and (ambiguous := find_ambiguous([tables.labels[number] for number in known])):
            raise line_error(self.path, self.label_lines[known[ambiguous[0]]], ambiguous[1], LabelError)

    def _label_rows(self, labels: list[str], lines: Iterable[int]) -> np.ndarray:
        if not self.label_rows.keys() >= set(labels):
            for label, line in zip(labels, lines, strict=True):
                if label not in self.label_rows:
                    self.label_rows[label] = len(self.label_rows)
                    self.label_lines.append(line)
            if len(self.label_rows) > MAX_CLASSES:
                raise line_error(
                    self.path, line, f"more than {MAX_CLASSES:,} different labels. Is it --task regress?", LabelError
                )
        return np.fromiter(map(self.label_rows.__getitem__, labels), np.int32, len(labels))

    def _entry(self, row: list[str], form: Columns, line: int) -> dict[int, str]:
        """The cells of the columns that are used."""
        cells = dict(enumerate(cell.strip() for cell in row))
        used = {column: cells.pop(column, "") for column in form.used}
        path = used[form.path]
        if not (path if form.has_ids else is_image(path)) or any("\n" in cell for cell in used.values()):
            shown = self.delimiter.replace(NO_DELIMITER, " ").join(row)[:80]
            raise line_error(
                self.path, line, f"{shown!r} has no image path where the other lines do. Mend or remove the line."
            )
        may_be_blank = self.options.holds in ("labels", "numbers") or (
            form.split is not None and self.options.holds == "class"
        )
        if form.labels and not (used[form.labels[0]] or may_be_blank):
            raise line_error(
                self.path, line, f"{path} has no label. Label every line, or write -1 for none.", LabelError
            )
        if self.options.holds != "none" and (
            extra := [cell for column, cell in cells.items() if cell and column not in form.ignored]
        ):
            if self.headings and any(cell for column, cell in cells.items() if column >= len(self.headings)):
                problem = f"more cells than headings. Put a cell that holds {self.delimiter!r} in quotation marks."
                raise line_error(self.path, line, problem, LabelError)
            raise line_error(
                self.path,
                line,
                f"{extra[0]!r} is in a column that earlier lines lack. Give each line the same ones.",
                LabelError,
            )
        return used


def _as_paths(cells: list[str]) -> list[str]:
    return "\n".join(cells).replace("\\", "/").split("\n") if cells else []


def _group_in_path(path: str) -> str:
    found = GROUP_FOLDER.search(path)
    return found[1] if found else path.rpartition("/")[0]


def _group_digest(name: str) -> int:
    """Spellings that a spreadsheet or a typist makes of one id stay one group."""
    plain = re.sub(r"^0+(?=\d)|[.,]0+$", "", unicodedata.normalize("NFKC", name).casefold())
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def _regular_columns(chunk: list[list[str]], form: Columns) -> dict[int, list[str]] | None:
    """The used columns, if they show as wholes that no row needs a closer look. This is what makes long lists quick."""
    widths = set(map(len, chunk))
    if len(widths) > 1 or widths.pop() <= max(form.used):
        return None
    columns = dict(enumerate(zip(*chunk, strict=True)))
    used = {column: list(map(str.strip, columns.pop(column))) for column in form.used}
    joined = "\0".join(itertools.chain(*used.values()))
    is_regular = (
        (form.has_ids or all(map(str.endswith, map(str.lower, used[form.path]), itertools.repeat(IMAGE_SUFFIXES))))
        and all(map(all, used.values()))
        and not ("\n" in joined or "# " in joined)
        and not any(any(cells) for column, cells in columns.items() if column not in form.ignored)
    )
    return used if is_regular else None
