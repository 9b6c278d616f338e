"""Reads a list file: a path and perhaps a label on each line, as editors and spreadsheets save it."""

import codecs
import csv
import functools
import gc
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from .errors import DataError
from .index import IMAGE_SUFFIXES, IndexBuilder
from .labels import MAX_CLASSES, find_ambiguous

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
CHUNK_ROWS = 2**10  # few enough to stay in the processor's cache
MAX_HEADING_LINES = 100
MAX_LINE = 2**16  # characters
SPACE, NO_DELIMITER = " ", "\x1f"
LABEL_HEADINGS = {"label", "labels", "class", "category", "target", "y", "class_id", "class_name", "classname"}
COUNTER_HEADINGS = {"id", "index", "idx", "no", "nr", "#", "row", "unnamed:_0"}
SPLIT_HEADINGS = {"split", "subset", "set", "partition", "is_valid"}

_SUFFIX = rf"\S\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
PATH_THEN_DELIMITER = re.compile(rf'{_SUFFIX}[ \xa0]*"?[ \xa0]*([,;\t|])', re.IGNORECASE)
PATH_AT_END = re.compile(rf'{_SUFFIX}\s*"?\s*$', re.IGNORECASE)
PATH_THEN_LABEL = re.compile(rf'\s*"?(.*{_SUFFIX})"?(?:\s+"?(.*?)"?)?\s*$', re.IGNORECASE)


@dataclass(frozen=True)
class Form:
    delimiter: str
    path: int  # column numbers
    label: int | None
    ignored: frozenset[int]  # named in the header, and of no use here


def read_list(path: Path) -> IndexBuilder:
    index = IndexBuilder(path.parent)
    index.watch(path.name)
    collecting = gc.isenabled()
    gc.disable()  # millions of short-lived rows would set it off without end
    try:
        with path.open(encoding=_encoding(path), newline="") as file:
            _ListReader(path, index).read(itertools.chain.from_iterable(_lines(path, file)))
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


def _is_image(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == SPACE:
        return (_split_at_space(line) for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _split_at_space(line: str) -> list[str]:
    """Both the path and the label may hold spaces; the image's suffix says where one ends."""
    cells = line.rsplit(None, 1)
    if len(cells) == 2 and '"' not in line and _is_image(cells[0]):
        return cells
    found = PATH_THEN_LABEL.match(line)
    return [found[1], found[2] or ""] if found else [line.strip()]


class _ListReader:
    def __init__(self, path: Path, index: IndexBuilder) -> None:
        self.path, self.index = path, index
        self.label_rows: dict[str, int] = {}
        self.label_lines: list[int] = []  # where each label first stands

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}")

    def read(self, lines: Iterator[str]) -> None:
        heading, first = self._find_first_entry(lines)
        line = len(heading) + 1
        form = self._recognise(heading, first, line)
        rows = _split(itertools.chain([first], lines), form.delimiter)
        while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
            numbers: Iterable[int] = range(line, line + len(chunk))
            line += len(chunk)
            if (columns := _regular_columns(chunk, form)) is None:
                kept = [(number, row) for number, row in zip(numbers, chunk, strict=True) if not _is_blank(row)]
                numbers = [number for number, _ in kept]
                entries = [self._entry(row, form, number) for number, row in kept]
                columns = [path for path, _ in entries], [label for _, label in entries]
            paths, labels = columns
            paths = "\n".join(paths).replace("\\", "/").split("\n") if paths else []
            self.index.add(paths, **({} if form.label is None else {"label": self._label_rows(labels, numbers)}))
        labels = self.index.tables.labels = [unicodedata.normalize("NFC", label) for label in self.label_rows]
        if ambiguous := find_ambiguous(labels):
            raise self.error(self.label_lines[ambiguous[0]], ambiguous[1])

    def _label_rows(self, labels: list[str], lines: Iterable[int]) -> np.ndarray:
        if not self.label_rows.keys() >= set(labels):
            for label, line in zip(labels, lines, strict=True):
                if label not in self.label_rows:
                    self.label_rows[label] = len(self.label_rows)
                    self.label_lines.append(line)
            if len(self.label_rows) > MAX_CLASSES:
                raise self.error(line, f"more than {MAX_CLASSES:,} different labels. Remove the column of labels.")
        return np.fromiter(map(self.label_rows.__getitem__, labels), np.int32, len(labels))

    def _find_first_entry(self, lines: Iterator[str]) -> tuple[list[str], str]:
        heading: list[str] = []
        for line in itertools.islice(lines, MAX_HEADING_LINES):
            names_image = PATH_THEN_DELIMITER.search(line) or PATH_AT_END.search(line) or PATH_THEN_LABEL.match(line)
            if names_image and not line.startswith("# "):
                return heading, line
            heading.append(line)
        raise DataError(
            f"{self.path} names no image in its first {MAX_HEADING_LINES} lines. Write a path on each line, "
            f"ending in one of {' '.join(IMAGE_SUFFIXES)}, and then perhaps a label."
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
        delimiter = self._find_delimiter(first)
        cells = [cell.strip() for cell in next(_split([first], delimiter))]
        path = next((column for column, cell in enumerate(cells) if _is_image(cell)), None)
        if path is None:
            raise self.error(line, "the path of an image cannot be told from the rest. Put it in quotation marks.")
        names: list[str] = []
        for number, text in enumerate(heading, 1):
            row = text.split() if delimiter == SPACE else next(_split([text], delimiter), [])
            if not _is_blank(row):
                names = [cell.strip().lower().replace(" ", "_") for cell in row]
                if len(row) > path and re.search(r"\.\w+$", row[path]) and (self.path.parent / row[path]).is_file():
                    raise self.error(number, f"{row[path]} is not a kind of image that selfsight reads. Remove it.")
        if sum(map(bool, names)) < 2 or delimiter == NO_DELIMITER:
            names = []  # a title, or nothing that tells columns apart
        if SPLIT_HEADINGS.intersection(names):
            raise self.error(line - 1, "a column tells splits apart. Make one list for --root and one for --val_root.")

        others = {column for column, cell in enumerate(cells) if cell and column != path}
        counters = {column for column, name in enumerate(names) if name in COUNTER_HEADINGS or not (name or column)}
        labels = [column for column, name in enumerate(names) if name in LABEL_HEADINGS and column != path]
        labels = labels or sorted(others - counters)
        if len(labels) > 1:
            raise self.error(line, "several columns could be the label. Add a header that names one of them 'label'.")
        if labels and labels[0] < len(cells) and _is_image(cells[labels[0]]):
            raise self.error(line, "two images on one line. Write one image on each line, and then perhaps a label.")
        label = labels[0] if labels else None
        return Form(delimiter, path, label, frozenset(counters | {c for c, name in enumerate(names) if name}))

    def _entry(self, row: list[str], form: Form, line: int) -> tuple[str, str]:
        cells = dict(enumerate(cell.strip() for cell in row))
        path, label = cells.pop(form.path, ""), "" if form.label is None else cells.pop(form.label, "")
        if not _is_image(path) or "\n" in path or "\n" in label:
            shown = form.delimiter.replace(NO_DELIMITER, " ").join(row)[:80]
            raise self.error(line, f"{shown!r} has no image path where the other lines do. Mend or remove the line.")
        if form.label is not None and not label:
            raise self.error(line, f"{path} has no label. Label every line, or remove the column of labels.")
        if extra := [cell for column, cell in cells.items() if cell and column not in form.ignored]:
            raise self.error(
                line, f"{extra[0]!r} is in a column that earlier lines lack. Give each line the same ones."
            )
        return path, label


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip(" \t\xa0\x1a") or row[0].startswith("# ")


def _regular_columns(chunk: list[list[str]], form: Form) -> tuple[list[str], list[str]] | None:
    """Paths and labels, if whole columns show that no row needs a closer look. This is what makes long lists quick."""
    widths = set(map(len, chunk))
    if len(widths) > 1 or widths.pop() <= max(form.path, form.label or 0):
        return None
    columns = dict(enumerate(zip(*chunk, strict=True)))
    paths = list(map(str.strip, columns.pop(form.path)))
    labels = [] if form.label is None else list(map(str.strip, columns.pop(form.label)))
    joined = "\0".join(paths + labels)
    is_regular = (
        all(map(str.endswith, map(str.lower, paths), itertools.repeat(IMAGE_SUFFIXES)))
        and all(labels)
        and not ("\n" in joined or "# " in joined)
        and not any(any(cells) for column, cells in columns.items() if column not in form.ignored)
    )
    return (paths, labels) if is_regular else None
