"""CSV output that a spreadsheet opens without running or rewriting any name in it."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from selfsight.utils.atomic import atomic_file

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r']")
NUMBER_OR_DATE = re.compile(
    r"[\d\s.,:/%$-]*\d[\d\s.,:/%-]*(e[+-]?\d+)?|true|false"
    r"|(\d+[ -]?)?(jan|feb|mar|march|apr|may|jun|jul|aug|sep|sept|oct|nov|dec)(?(2)([ -]?\d+)?|[ -]?\d+)",
    re.IGNORECASE,
)
PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")  # shown as it is written


def as_text(name: str) -> str:
    """Put an apostrophe before a name that would be taken for a formula, a number or a date."""
    is_risky = FORMULA.match(name) or (NUMBER_OR_DATE.fullmatch(name) and not PLAIN_INTEGER.fullmatch(name))
    return f"'{name}" if is_risky else name


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    with atomic_file(path) as partial:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            cells = itertools.chain([header], rows)
            csv.writer(file).writerows(
                [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in cells
            )
        with partial.open("rb") as file:
            is_ascii = all(block.isascii() for block in iter(lambda: file.read(2**20), b""))
        if not is_ascii:  # Excel reads UTF-8 only after a byte-order mark, which ASCII can do without
            partial.write_bytes(codecs.BOM_UTF8 + partial.read_bytes())
