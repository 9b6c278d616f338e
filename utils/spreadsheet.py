"""CSV output that a spreadsheet opens without running or rewriting any name in it."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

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
    text = io.StringIO(newline="")
    csv.writer(text).writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in itertools.chain([header], rows)
    )
    content = text.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which other programs take for part of the first heading.
    path.write_bytes(content.encode("ascii" if content.isascii() else "utf-8-sig", "backslashreplace"))
