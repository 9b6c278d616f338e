"""The header and the rows of a table: JSON Lines, or delimited text as editors and spreadsheets save it."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from selfsight.data.readers.table_cells import as_cell, is_image
from selfsight.data.readers.table_options import IMAGE_HEADINGS, plain_heading
from selfsight.data.sets.index import IMAGE_SUFFIXES
from selfsight.utils.errors import UserError
from selfsight.utils.text import read_lines

MAX_HEADING_LINES = 100
BLANK = " ,;\t\r\n"
SPACE, NO_DELIMITER = " ", "\x1f"
LABEL_FIRST = "  "  # a label, a space and a path

_SUFFIX = rf"\S\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
PATH_THEN_DELIMITER = re.compile(rf'{_SUFFIX}[ \xa0]*"?[ \xa0]*([,;\t|])', re.IGNORECASE)
PATH_AT_END = re.compile(rf'{_SUFFIX}\s*"?\s*$', re.IGNORECASE)
PATH_THEN_LABEL = re.compile(rf'\s*"?(.*{_SUFFIX})"?(?:\s+"?(.*?)"?)?\s*$', re.IGNORECASE)


def line_error(path: Path, line: int, problem: str, kind: type[UserError] = UserError) -> UserError:
    return kind(f"{path}, line {line}: {problem}")


@dataclass(frozen=True)
class TableTop:
    """The header and the first entry, from which the columns are chosen."""

    headings: list[str]  # empty if there is no header
    cells: list[str]
    line: int  # of the first entry
    delimiter: str = ","
    image_column: int | None = None  # the first with an image's suffix
    has_ids: bool = False  # the first entry names no image file

    def heading(self, column: int) -> str:
        return self.headings[column] if column < len(self.headings) else f"column {column + 1}"


def read_rows(path: Path, image_column: str | None) -> tuple[TableTop, Iterator[list[str]]]:
    """The rows begin with the first entry."""
    id_headings = {plain_heading(image_column)} if image_column else set(IMAGE_HEADINGS)
    return (_json_rows if path.suffix.lower() == ".jsonl" else _delimited_rows)(path, id_headings)


def _json_rows(path: Path, id_headings: set[str]) -> tuple[TableTop, Iterator[list[str]]]:
    """The first object's keys are the header."""
    entries = (_json_object(path, number, text) for number, text in enumerate(read_lines(path), 1))
    line, first = next(((number, entry) for number, entry in enumerate(entries, 1) if entry), (0, {}))
    keys = list(first)
    cells = [as_cell(first[key]).strip() for key in keys]
    image = _image_column(cells)
    if image is None and id_headings.isdisjoint(map(plain_heading, keys)):
        raise _no_image_error(path)
    rows = ([as_cell(entry.get(key)) for key in keys] for entry in itertools.chain([first], entries))
    return TableTop([str(key).strip() for key in keys], cells, line, image_column=image, has_ids=image is None), rows


def _json_object(path: Path, line: int, text: str) -> dict[str, object]:
    try:
        return dict(json.loads(text)) if text.strip() else {}
    except (ValueError, TypeError):
        raise UserError(f"{path}, line {line} is not a JSON object. Write one object on each line.") from None


def _delimited_rows(path: Path, id_headings: set[str]) -> tuple[TableTop, Iterator[list[str]]]:
    lines = read_lines(path)
    start = list(itertools.islice(lines, MAX_HEADING_LINES))
    above = _find_first_entry(path, start, id_headings)
    first = start[above]
    if has_ids := not _names_image(first):
        header = next(text for text in reversed(start[:above]) if text.strip(BLANK))
        delimiter = max("\t;,|", key=header.count)
    else:
        delimiter = _find_delimiter(path, first)
    cells = [cell.strip() for cell in next(_split_rows([first], delimiter))]
    image = _image_column(cells)
    titles = []
    for number, text in enumerate(start[:above], 1):
        row = text.split() if delimiter in (SPACE, LABEL_FIRST) else next(_split_rows([text], delimiter), [])
        if not is_blank(row):
            titles.append([cell.strip() for cell in row])
            name = row[image] if image is not None and image < len(row) else ""
            if re.search(r"\.\w+$", name) and (path.parent / name).is_file():
                raise line_error(path, number, f"{name} is not a kind of image that selfsight reads. Remove it.")
    headings = _choose_header(titles, image)
    if not has_ids and (sum(map(bool, headings)) < 2 or delimiter == NO_DELIMITER):
        headings = []  # It is a title, or nothing that tells columns apart.
    # A label may hold a space, but no run of them, and does not begin with a decimal number.
    has_many = len(headings) > 2 or bool(re.search(r"\s\s|^-?\d+\.\d+\s", cells[-1]))
    if delimiter == SPACE and has_many:
        cells = first.split()
    rows = _split_rows(itertools.chain(start[above:], lines), delimiter, has_many)
    return TableTop(headings, cells, above + 1, delimiter, image, has_ids), rows


def _names_image(line: str) -> bool:
    return bool(PATH_THEN_DELIMITER.search(line) or PATH_AT_END.search(line) or PATH_THEN_LABEL.match(line))


def _image_column(cells: list[str]) -> int | None:
    return next((column for column, cell in enumerate(cells) if is_image(cell)), None)


def _find_first_entry(path: Path, start: list[str], id_headings: set[str]) -> int:
    for number, line in enumerate(start):
        if _names_image(line) and not line.startswith("# "):
            return number
    for number, line in enumerate(start):  # Ids without a suffix are recognised by their header.
        if id_headings.intersection(plain_heading(cell.strip('"')) for cell in re.split(r"[,;\t|]", line.strip())):
            for entry in range(number + 1, len(start)):
                if start[entry].strip(BLANK):
                    return entry
    raise _no_image_error(path)


def _no_image_error(path: Path) -> UserError:
    return UserError(
        f"{path} names no image in its first {MAX_HEADING_LINES} lines. Write a path on each line, ending in one of "
        f"{' '.join(IMAGE_SUFFIXES)}, and then perhaps a label. If the table has ids without a file extension, name "
        "their column with --image_column."
    )


def _find_delimiter(path: Path, line: str) -> str:
    if found := PATH_THEN_DELIMITER.search(line):
        return found[1]
    if not PATH_AT_END.search(line):
        return SPACE
    unquoted = re.sub(r'"[^"]*"', "", line)
    delimiter = next((mark for mark in "\t;,|" if mark in unquoted.strip()), NO_DELIMITER)
    name = line.strip().replace("\\", "/")
    if os.path.exists(path.parent / name):
        return NO_DELIMITER
    return (
        LABEL_FIRST
        if delimiter == NO_DELIMITER and os.path.isfile(path.parent / name.split(None, 1)[-1])
        else delimiter
    )


def _choose_header(rows: list[list[str]], path: int | None) -> list[str]:
    """Of the rows above the first image, the last, unless that only gives the units of the one before."""
    if len(rows) > 1 and path is not None and path < len(rows[-2]) == len(rows[-1]) and all(rows[-2][path:]):
        is_named = [plain_heading(row[path]) in IMAGE_HEADINGS for row in rows[-2:]]
        if is_named == [True, False] or not re.search(r"\w", rows[-1][path]):
            return rows[-2]
    return rows[-1] if rows else []


def _split_rows(lines: Iterable[str], delimiter: str, has_many_columns: bool = False) -> Iterator[list[str]]:
    if delimiter == LABEL_FIRST:
        return (line.split(None, 1) for line in lines)
    if delimiter == SPACE:
        return map(str.split if has_many_columns else _split_at_space, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _split_at_space(line: str) -> list[str]:
    """Both the path and the label may hold spaces; the image's suffix says where one ends."""
    cells = line.rsplit(None, 1)
    if len(cells) == 2 and '"' not in line and is_image(cells[0]):
        return cells
    found = PATH_THEN_LABEL.match(line)
    return [found[1], found[2] or ""] if found else [line.strip()]


def is_blank(row: list[str]) -> bool:
    return not "".join(row).strip(" \t\xa0\x1a") or row[0].startswith("# ")
