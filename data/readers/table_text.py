"""The lines and cells of a list file, as editors and spreadsheets save it."""

import codecs
import contextlib
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from selfsight.data.readers.table_cells import is_image
from selfsight.data.sets.index import IMAGE_SUFFIXES
from selfsight.utils.errors import UserError

MAX_LINE = 2**16  # characters
SPACE, NO_DELIMITER = " ", "\x1f"

_SUFFIX = rf"\S\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
PATH_THEN_DELIMITER = re.compile(rf'{_SUFFIX}[ \xa0]*"?[ \xa0]*([,;\t|])', re.IGNORECASE)
PATH_AT_END = re.compile(rf'{_SUFFIX}\s*"?\s*$', re.IGNORECASE)
PATH_THEN_LABEL = re.compile(rf'\s*"?(.*{_SUFFIX})"?(?:\s+"?(.*?)"?)?\s*$', re.IGNORECASE)


def line_error(path: Path, line: int, problem: str, kind: type[UserError] = UserError) -> UserError:
    return kind(f"{path}, line {line}: {problem}")


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    """JSON Lines arrive as CSV."""
    try:
        with path.open(encoding=_encoding(path), newline="") as file:
            lines = itertools.chain.from_iterable(_lines(path, file))
            yield _as_csv(path, lines) if path.suffix.lower() == ".jsonl" else lines
    except UnicodeError:
        raise UserError(f"{path}{_undecodable_line(path)} is not UTF-8 text. Save the list as CSV UTF-8.") from None
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}. Look for a quotation mark that is never closed.") from None


def _lines(path: Path, file: TextIO) -> Iterator[list[str]]:
    """In chunks, and without ever reading more of a line than it may have."""
    lines, number = iter(functools.partial(file.readline, MAX_LINE + 1), ""), 1
    while chunk := list(itertools.islice(lines, 256)):
        if len(longest := max(chunk, key=len)) > MAX_LINE:
            raise UserError(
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
            raise UserError(f"{path}, line {number} is no JSON object. Write one on each line.") from None
        rows = [] if keys else [keys := list(entry)]
        cells = [entry.get(key) for key in keys]
        for row in (*rows, [_joined(cell) if isinstance(cell, list) else cell for cell in cells]):
            csv.writer(text := io.StringIO()).writerow(row)
            yield text.getvalue()


def _joined(labels: list[object]) -> str:
    """An empty list says that no label applies, where a blank would say that they are unknown."""
    return "|".join(map(str, labels)) or "[]"


def split_rows(lines: Iterable[str], delimiter: str, has_many_columns: bool = False) -> Iterator[list[str]]:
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
