"""Reads every text file alike: as UTF-8, or as UTF-16 if a byte-order mark says so. Nothing is guessed."""

import functools
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from selfsight.utils.errors import UserError

MAX_LINE = 2**16  # characters
BLOCK_BYTES = 2**16


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path))


def decode_text(content: bytes, name: str) -> str:
    return "".join(_decode(io.BytesIO(content), name))


def read_lines(path: Path, block_bytes: int = BLOCK_BYTES) -> Iterator[str]:
    """With their line ends, as the csv module needs them. Only one block is in memory at a time."""
    return itertools.chain.from_iterable(_lines_by_block(path, block_bytes))


def _lines_by_block(path: Path, block_bytes: int) -> Iterator[list[str]]:
    number, unfinished = 1, ""
    with path.open("rb") as file:
        for text in _decode(file, str(path), block_bytes):
            lines = io.StringIO(unfinished + text, newline="").readlines()
            if len(longest := max(lines, key=len)) > MAX_LINE:
                raise UserError(
                    f"{path}, line {number + lines.index(longest)} is longer than the limit of {MAX_LINE:,} "
                    "characters. Write one entry on each line."
                )
            unfinished = "" if lines[-1].endswith("\n") else lines.pop()
            number += len(lines)
            yield lines
    if unfinished:
        yield [unfinished]


def _decode(stream: BinaryIO, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[str]:
    line, blocks = 1, iter(functools.partial(stream.read, block_bytes), b"")
    cure = "Save it as UTF-8, which a spreadsheet calls CSV UTF-8."
    try:
        for text in webencodings.iter_decode(blocks, "utf-8", errors="strict")[0]:
            if "\0" in text:
                raise UserError(f"{name} holds NUL characters, as UTF-16 without a byte-order mark does. {cure}")
            line += text.count("\n") or text.count("\r")
            yield text
    except UnicodeDecodeError as error:
        line += len(error.object[: error.start + 1].splitlines()) - 1
        raise UserError(f"{name}, line {line}, is not UTF-8 text. {cure}") from None
