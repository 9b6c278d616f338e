"""Reads a list file: a path and perhaps a label on each line, as editors and spreadsheets save it."""

import codecs
import csv
import functools
import gc
import hashlib
import io
import itertools
import json
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from .errors import DataError
from .index import IMAGE_SUFFIXES, IndexBuilder
from .labels import MAX_CLASSES, find_ambiguous
from .table_cells import Locator, NumberColumn
from .table_cells import is_image as _is_image
from .table_options import (
    COUNTER_HEADINGS,
    GROUP_HEADING,
    IMAGE_HEADINGS,
    IS_VALID,
    LABEL_HEADINGS,
    SPLIT_HEADINGS,
    SPLITS,
    UNLABELLED,
    LabelError,
    SeveralColumns,
    TableOptions,
    find_column,
    plain_heading,
)
from .targets import COLUMN_MARK, FOLDERS

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
CHUNK_ROWS = 2**10  # few enough to stay in the processor's cache
MAX_HEADING_LINES = 100
MAX_LINE = 2**16  # characters
SPACE, NO_DELIMITER = " ", "\x1f"

_SUFFIX = rf"\S\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
PATH_THEN_DELIMITER = re.compile(rf'{_SUFFIX}[ \xa0]*"?[ \xa0]*([,;\t|])', re.IGNORECASE)
GROUP_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|sub|case)[_-]?\d+)/", re.IGNORECASE)
PATH_AT_END = re.compile(rf'{_SUFFIX}\s*"?\s*$', re.IGNORECASE)
PATH_THEN_LABEL = re.compile(rf'\s*"?(.*{_SUFFIX})"?(?:\s+"?(.*?)"?)?\s*$', re.IGNORECASE)


@dataclass(frozen=True)
class Form:
    delimiter: str
    path: int  # column numbers
    label: int | None
    ignored: frozenset[int]  # named in the header, and of no use here
    more_labels: tuple[int, ...] = ()  # the label columns after the first
    split: int | None = None
    group: int | None = None
    has_ids: bool = False  # in place of paths

    @property
    def labels(self) -> tuple[int, ...]:
        return () if self.label is None else (self.label, *self.more_labels)


def read_list(path: Path, options: TableOptions | None = None) -> IndexBuilder:
    options = options or TableOptions()
    try:
        return _read_list(path, options)
    except LabelError as error:
        if not (options.forgives and isinstance(error, options.forgives)):
            raise
        index = _read_list(path, replace(options, holds="none"))
        index.tables.why_unlabelled = str(error)
        return index


def base_of(path: Path, options: TableOptions) -> Path:
    """The folder that a table's paths start from."""
    return Path(options.image_root).absolute() if options.image_root else path.parent


def _read_list(path: Path, options: TableOptions) -> IndexBuilder:
    index = IndexBuilder(base_of(path, options))
    index.watch(str(path) if options.image_root else path.name)
    collecting = gc.isenabled()
    gc.disable()  # millions of short-lived rows would set it off without end
    try:
        with path.open(encoding=_encoding(path), newline="") as file:
            lines = itertools.chain.from_iterable(_lines(path, file))
            _ListReader(path, index, options).read(_as_csv(path, lines) if path.suffix.lower() == ".jsonl" else lines)
    except UnicodeError:
        raise DataError(f"{path}{_undecodable_line(path)} is not UTF-8 text. Save the list as CSV UTF-8.") from None
    except csv.Error as error:
        raise DataError(f"{path} is not valid CSV: {error}. Look for a quotation mark that is never closed.") from None
    finally:
        if collecting:
            gc.enable()
    return index


def _lines(path: Path, file: TextIO) -> Iterator[list[str]]:
    """In chunks, and without ever reading more of a line than it may have."""
    lines, number = iter(functools.partial(file.readline, MAX_LINE + 1), ""), 1
    while chunk := list(itertools.islice(lines, 256)):
        if len(longest := max(chunk, key=len)) > MAX_LINE:
            raise DataError(
                f"{path}, line {number + chunk.index(longest)} is longer than the limit of {MAX_LINE:,} characters. "
                "Write one image on each line."
            )
        number += len(chunk)
        yield chunk


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if start[1::2] == b"\0\0" else "utf-8-sig"


def _undecodable_line(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return next((f", line {number}," for number, line in enumerate(file, 1) if "\ufffd" in line), "")


def _as_csv(path: Path, lines: Iterator[str]) -> Iterator[str]:
    """JSON Lines, with the first object's keys as the header."""
    keys: list[str] = []
    for number, line in enumerate(filter(str.strip, lines), 1):
        try:
            entry = dict(json.loads(line))
        except (ValueError, TypeError):
            raise DataError(f"{path}, line {number} is no JSON object. Write one on each line.") from None
        rows = [] if keys else [keys := list(entry)]
        cells = [entry.get(key) for key in keys]
        for row in (*rows, [_joined(cell) if isinstance(cell, list) else cell for cell in cells]):
            csv.writer(text := io.StringIO()).writerow(row)
            yield text.getvalue()


def _joined(labels: list[object]) -> str:
    """An empty list says that no label applies, where a blank would say that they are unknown."""
    return "|".join(map(str, labels)) or "[]"


def _split(lines: Iterable[str], delimiter: str, has_many_columns: bool = False) -> Iterator[list[str]]:
    if delimiter == SPACE:
        return map(str.split if has_many_columns else _split_at_space, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _split_at_space(line: str) -> list[str]:
    """Both the path and the label may hold spaces; the image's suffix says where one ends."""
    cells = line.rsplit(None, 1)
    if len(cells) == 2 and '"' not in line and _is_image(cells[0]):
        return cells
    found = PATH_THEN_LABEL.match(line)
    return [found[1], found[2] or ""] if found else [line.strip()]


class _ListReader:
    def __init__(self, path: Path, index: IndexBuilder, options: TableOptions) -> None:
        self.path, self.index, self.options = path, index, options
        self.label_rows: dict[str, int] = {}
        self.label_lines: list[int] = []  # where each label first stands
        self.headings: list[str] = []
        self.hashes = array("q")  # of the paths
        self.numbers: list[NumberColumn] = []
        self.companions = IndexBuilder(index.base)  # a column's masks or depth

    def error(self, line: int, problem: str, kind: type[DataError] = DataError) -> DataError:
        return kind(f"{self.path}, line {line}: {problem}")

    def read(self, lines: Iterator[str]) -> None:
        start = list(itertools.islice(lines, MAX_HEADING_LINES))
        heading, first = self._find_first_entry(start)
        line = len(heading) + 1
        form = self._recognise(heading, first, line)
        self.numbers = [NumberColumn(str(self.path), expects_commas=form.delimiter == ";") for _ in form.labels]
        rows = _split(itertools.chain(start[len(heading) :], lines), form.delimiter, len(self.headings) > 2)
        locator = None
        while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
            numbers: Sequence[int] = range(line, line + len(chunk))
            line += len(chunk)
            if (columns := _regular_columns(chunk, form)) is None:
                kept = [
                    (number, self._entry(row, form, number))
                    for number, row in zip(numbers, chunk, strict=True)
                    if not _is_blank(row)
                ]
                numbers = [number for number, _ in kept]
                columns = {column: [cells[column] for _, cells in kept] for column in _used(form)}
            if paths := _as_paths(columns[form.path]):
                locator = locator or Locator(self.index, self.path, paths[:20])
                if self.options.holds == "labels":
                    self.hashes.extend(map(hash, paths))
                self.index.add(locator.locate(paths), **self._values(columns, form, numbers))
        self._finish(form)

    def _values(self, columns: dict[int, list[str]], form: Form, lines: Sequence[int]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        cells = [columns[column] for column in form.labels]
        if cells and self.options.holds == "numbers":
            read = [reader.read(column, lines) for reader, column in zip(self.numbers, cells, strict=True)]
            self.index.columns["numbers"].frombytes(np.stack(read, axis=1).tobytes())
        elif cells and self.options.holds in FOLDERS:
            self.companions.add(_as_paths(cells[0]))
        elif cells:
            texts = cells[0] if len(cells) == 1 else list(map(COLUMN_MARK.join, zip(*cells, strict=True)))
            values["label"] = self._label_rows(texts, lines)
        if form.split is not None:
            names = IS_VALID if self.headings and plain_heading(self.headings[form.split]) == "is_valid" else SPLITS
            values["split"] = [names.get(cell.lower(), -1) for cell in columns[form.split]]
            if -1 in values["split"]:
                row = values["split"].index(-1)
                raise self.error(lines[row], f"{columns[form.split][row]!r} is no split. Write {', '.join(names)}.")
        if form.group is not None:
            if "" in columns[form.group]:
                raise self.error(lines[columns[form.group].index("")], "its group is empty. Give each line one.")
            groups = columns[form.group]
            if form.group == form.path:
                groups = list(map(_group_in_path, _as_paths(groups)))
            digests = {name: _group_digest(name) for name in set(groups)}
            values["group"] = list(map(digests.__getitem__, groups))
        return values

    def _finish(self, form: Form) -> None:
        tables = self.index.tables
        tables.label_columns = [self.headings[c] if c < len(self.headings) else f"column {c + 1}" for c in form.labels]
        tables.labels = [unicodedata.normalize("NFC", label) for label in self.label_rows]
        if len(np.unique(hashes := np.frombuffer(self.hashes, np.int64))) < len(hashes):
            order = np.argsort(hashes)
            name = self.index.finish().name(int(order[np.argmin(np.diff(hashes[order]) != 0)]))
            raise DataError(f"{self.path} has {name} on several lines. Put all labels of an image on one, as in a|b.")
        for reader in self.numbers:
            reader.finish()
        if len(self.companions):
            tables.companions = len(self.companions)
            self.index.add(os.fsdecode(self.companions.columns["names"].tobytes()).split("\0")[:-1])
        known = [number for number, label in enumerate(tables.labels) if label not in UNLABELLED]
        if self.options.holds == "class" and (ambiguous := find_ambiguous([tables.labels[number] for number in known])):
            raise self.error(self.label_lines[known[ambiguous[0]]], ambiguous[1], LabelError)

    def _label_rows(self, labels: list[str], lines: Iterable[int]) -> np.ndarray:
        if not self.label_rows.keys() >= set(labels):
            for label, line in zip(labels, lines, strict=True):
                if label not in self.label_rows:
                    self.label_rows[label] = len(self.label_rows)
                    self.label_lines.append(line)
            if len(self.label_rows) > MAX_CLASSES:
                raise self.error(line, f"more than {MAX_CLASSES:,} different labels. Is it --task regress?", LabelError)
        return np.fromiter(map(self.label_rows.__getitem__, labels), np.int32, len(labels))

    def _find_first_entry(self, start: list[str]) -> tuple[list[str], str]:
        for number, line in enumerate(start):
            names_image = PATH_THEN_DELIMITER.search(line) or PATH_AT_END.search(line) or PATH_THEN_LABEL.match(line)
            if names_image and not line.startswith("# "):
                return start[:number], line
        wanted = {plain_heading(self.options.image_column)} if self.options.image_column else set(IMAGE_HEADINGS)
        for number, line in enumerate(start):  # ids without a suffix are told by their header
            if wanted.intersection(plain_heading(cell.strip('"')) for cell in re.split(r"[,;\t|]", line.strip())):
                entry = next((n for n in range(number + 1, len(start)) if start[n].strip(" ,;\t\r\n")), None)
                if entry is not None:
                    return start[:entry], start[entry]
        raise DataError(
            f"{self.path} names no image in its first {MAX_HEADING_LINES} lines. Write a path on each line, "
            f"ending in one of {' '.join(IMAGE_SUFFIXES)}, and then perhaps a label. For bare ids, give --image_column."
        )

    def _find_delimiter(self, line: str) -> str:
        if found := PATH_THEN_DELIMITER.search(line):
            return found[1]
        if not PATH_AT_END.search(line):
            return SPACE
        unquoted = re.sub(r'"[^"]*"', "", line)
        delimiter = next((mark for mark in "\t;,|" if mark in unquoted.strip()), NO_DELIMITER)
        is_one_name = delimiter != NO_DELIMITER and (self.path.parent / line.strip().replace("\\", "/")).exists()
        return NO_DELIMITER if is_one_name else delimiter

    def _recognise(self, heading: list[str], first: str, line: int) -> Form:
        options = self.options
        has_ids = not (PATH_THEN_DELIMITER.search(first) or PATH_AT_END.search(first) or PATH_THEN_LABEL.match(first))
        if has_ids:
            header = next(text for text in reversed(heading) if text.strip(" ,;\t\r\n"))
            delimiter = max("\t;,|", key=header.count)
        else:
            delimiter = self._find_delimiter(first)
        cells = [cell.strip() for cell in next(_split([first], delimiter))]
        path = next((column for column, cell in enumerate(cells) if _is_image(cell)), None)
        above = []
        for number, text in enumerate(heading, 1):
            row = text.split() if delimiter == SPACE else next(_split([text], delimiter), [])
            if not _is_blank(row):
                above.append([cell.strip() for cell in row])
                is_file = path is not None and len(row) > path and re.search(r"\.\w+$", row[path])
                if is_file and (self.path.parent / row[path or 0]).is_file():
                    raise self.error(
                        number, f"{row[path or 0]} is not a kind of image that selfsight reads. Remove it."
                    )
        self.headings = _choose_header(above, path)
        if not has_ids and (sum(map(bool, self.headings)) < 2 or delimiter == NO_DELIMITER):
            self.headings = []  # a title, or nothing that tells columns apart
        if delimiter == SPACE and len(self.headings) > 2:
            cells = first.split()
        names, width = list(map(plain_heading, self.headings)), max(len(cells), len(self.headings))

        def column_of(flag: str, wanted: str | None, usual: Iterable[str] = ()) -> int | None:
            found = (names.index(name) for name in usual if name in names)
            return find_column(wanted, flag, self.headings, width) if wanted else next(found, None)

        is_second_image = options.holds in FOLDERS and any(name in names for name in IMAGE_HEADINGS[:-1])
        if options.image_column or has_ids or is_second_image:
            path = column_of("image_column", options.image_column, IMAGE_HEADINGS)
        if path is None or path >= len(cells):
            raise self.error(line, "the path of an image cannot be told from the rest. Put it in quotation marks.")
        split = column_of("split_column", options.split_column, sorted(SPLIT_HEADINGS))
        group = column_of("group_column", options.group_column)
        likely_groups = [column for column, name in enumerate(names) if GROUP_HEADING.fullmatch(name)]
        self.index.tables.group_hint = next((self.headings[column] for column in likely_groups if group is None), "")
        if group is None and not likely_groups and GROUP_FOLDER.search(cells[path]):
            self.index.tables.group_hint = self.headings[path] if self.headings else str(path + 1)
        counters = {column for column, name in enumerate(names) if name in COUNTER_HEADINGS or not (name or column)}
        filled = {column for column, cell in enumerate(cells) if cell}
        others = (
            (filled | {c for c, name in enumerate(names) if name and options.holds == "labels"})
            - {path, split, group}
            - counters
        )
        others = {column for column in others if column < len(names)} or others
        others = sorted(others - set(likely_groups) or others)  # type: ignore[assignment]
        labels = self._label_columns(list(others), cells, path, width, line)
        is_chosen = options.label_column or options.holds == "none"
        # A cell past the headings may be the rest of a number or a label that holds the delimiter.
        headed = len(names) if names and max(labels, default=width) < len(names) else width
        ignored = range(headed) if is_chosen else counters | {column for column, name in enumerate(names) if name}
        has_ids = not _is_image(cells[path])
        return Form(
            delimiter, path, labels[0] if labels else None, frozenset(ignored), tuple(labels[1:]), split, group, has_ids
        )

    def _label_columns(self, others: list[int], cells: list[str], path: int, width: int, line: int) -> list[int]:
        kind, names = self.options.holds, list(map(plain_heading, self.headings))
        if kind == "none":
            return []
        labels = [find_column(name, "label_column", self.headings, width) for name in self.options.label_column]
        usual = {*FOLDERS[kind], f"{kind}_path"} if kind in FOLDERS else LABEL_HEADINGS
        if kind in FOLDERS:
            others = [column for column in others if column < len(cells) and _is_image(cells[column])]
        labels = labels or [column for column, name in enumerate(names) if name in usual and column != path] or others
        may_be_several = kind == "labels" or (kind == "numbers" and self.options.label_column)
        if len(labels) > 1 and not may_be_several:
            which = ", ".join(self.headings[column] for column in labels if column < len(names)) or "by its number"
            raise self.error(
                line,
                f"several columns could be the label. Name one with --label_column ({which}), or see --task.",
                SeveralColumns,
            )
        if labels and kind not in FOLDERS and labels[0] < len(cells) and _is_image(cells[labels[0]]):
            problem = "two images on one line. For masks or depth, give --task; else write one image on each line."
            raise self.error(line, problem, SeveralColumns)
        return labels

    def _entry(self, row: list[str], form: Form, line: int) -> dict[int, str]:
        """The cells of the columns that are used."""
        cells = dict(enumerate(cell.strip() for cell in row))
        used = {column: cells.pop(column, "") for column in _used(form)}
        path = used[form.path]
        if not (path if form.has_ids else _is_image(path)) or any("\n" in cell for cell in used.values()):
            shown = form.delimiter.replace(NO_DELIMITER, " ").join(row)[:80]
            raise self.error(line, f"{shown!r} has no image path where the other lines do. Mend or remove the line.")
        may_be_blank = self.options.holds in ("labels", "numbers") or (
            form.split is not None and self.options.holds == "class"
        )
        if form.label is not None and not (used[form.label] or may_be_blank):
            raise self.error(line, f"{path} has no label. Label every line, or write -1 for none.", LabelError)
        if self.options.holds != "none" and (
            extra := [cell for column, cell in cells.items() if cell and column not in form.ignored]
        ):
            if self.headings and any(cell for column, cell in cells.items() if column >= len(self.headings)):
                problem = f"more cells than headings. Put a cell that holds {form.delimiter!r} in quotation marks."
                raise self.error(line, problem, LabelError)
            raise self.error(
                line, f"{extra[0]!r} is in a column that earlier lines lack. Give each line the same ones.", LabelError
            )
        return used


def _choose_header(rows: list[list[str]], path: int | None) -> list[str]:
    """Of the rows above the first image, the last, unless that only gives the units of the one before."""
    if len(rows) > 1 and path is not None and path < len(rows[-2]) == len(rows[-1]) and all(rows[-2][path:]):
        is_named = [plain_heading(row[path]) in IMAGE_HEADINGS for row in rows[-2:]]
        if is_named == [True, False] or not re.search(r"\w", rows[-1][path]):
            return rows[-2]
    return rows[-1] if rows else []


def _used(form: Form) -> list[int]:
    return [column for column in dict.fromkeys((form.path, *form.labels, form.split, form.group)) if column is not None]


def _as_paths(cells: list[str]) -> list[str]:
    return "\n".join(cells).replace("\\", "/").split("\n") if cells else []


def _group_in_path(path: str) -> str:
    found = GROUP_FOLDER.search(path)
    return found[1] if found else path.rpartition("/")[0]


def _group_digest(name: str) -> int:
    """Spellings that a spreadsheet or a typist makes of one id stay one group."""
    plain = re.sub(r"^0+(?=\d)|[.,]0+$", "", unicodedata.normalize("NFKC", name).casefold())
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).digest(), signed=True)


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip(" \t\xa0\x1a") or row[0].startswith("# ")


def _regular_columns(chunk: list[list[str]], form: Form) -> dict[int, list[str]] | None:
    """The used columns, if they show as wholes that no row needs a closer look. This is what makes long lists quick."""
    widths = set(map(len, chunk))
    if len(widths) > 1 or widths.pop() <= max(_used(form)):
        return None
    columns = dict(enumerate(zip(*chunk, strict=True)))
    used = {column: list(map(str.strip, columns.pop(column))) for column in _used(form)}
    joined = "\0".join(itertools.chain(*used.values()))
    is_regular = (
        (form.has_ids or all(map(str.endswith, map(str.lower, used[form.path]), itertools.repeat(IMAGE_SUFFIXES))))
        and all(map(all, used.values()))
        and not ("\n" in joined or "# " in joined)
        and not any(any(cells) for column, cells in columns.items() if column not in form.ignored)
    )
    return used if is_regular else None
