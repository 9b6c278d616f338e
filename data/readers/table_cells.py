"""The cells of a table that are not yet what is needed: numbers as people write them, and ids in place of paths."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from selfsight.data.readers.shards import is_clutter
from selfsight.data.readers.table_options import LabelError
from selfsight.data.sets.index import IMAGE_SUFFIXES, IndexBuilder
from selfsight.data.sets.labels import MEANS_UNKNOWN
from selfsight.utils.errors import UserError

UNKNOWN = ("", "na", "none", *MEANS_UNKNOWN)
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class NumberColumn:
    """Takes a decimal point or a decimal comma, but not both, and no comma that may only group thousands."""

    def __init__(self, place: str, *, expects_commas: bool) -> None:
        self.place, self.expects_commas = place, expects_commas
        self.first: dict[str, tuple[int, str]] = {}  # each mark's first line and cell
        self.is_decimal: set[str] = set()  # the marks that some cell has shown to be decimal ones

    def read(self, cells: Sequence[str], lines: Iterable[int]) -> np.ndarray:
        """NaN where a cell is unknown."""
        joined = "\n".join(cells)
        is_plain = "," not in joined and "_" not in joined and ("." not in joined or "." in self.is_decimal)
        try:
            if is_plain and np.isfinite(values := np.array(cells, np.float64)).all():
                return values
        except ValueError:
            pass
        return np.array([self._read_one(cell, line) for cell, line in zip(cells, lines, strict=True)])

    def _read_one(self, cell: str, line: int) -> float:
        text = cell.lower().replace("\u2212", "-")
        if text in UNKNOWN:
            return np.nan
        if not NUMBER.fullmatch(text) or not np.isfinite(np.float32(value := float(text.replace(",", ".")))):
            raise LabelError(
                f"{self.place} {line}: {cell!r} is not a plain number. Write it without a unit or thousands separators."
            )
        for mark in filter(text.__contains__, ".,"):
            self.first.setdefault(mark, (line, cell))
            if not MAY_BE_THOUSANDS.fullmatch(text):
                self.is_decimal.add(mark)
        return value

    def finish(self) -> None:
        ambiguous = self.first.keys() - self.is_decimal - (set() if self.expects_commas else {"."})
        if len(self.first) == 2:
            (line, cell), (_, other) = sorted(self.first.values(), reverse=True)
            raise LabelError(
                f"{self.place} {line}: {cell!r} and {other!r} differ in their decimal mark. Use the same mark in the "
                "whole column."
            )
        if ambiguous:
            line, cell = self.first[ambiguous.pop()]
            raise LabelError(
                f"{self.place} {line}: {cell!r} is ambiguous: its mark may be a decimal mark or a thousands separator. "
                "Remove any thousands separators. If it is a decimal, add a 0 at its end."
            )


def as_cell(value: object) -> str:
    """A value from JSON or Parquet, as a table would hold it. A blank is unknown, so an empty list stays `[]`."""
    if isinstance(value, list):
        return "|".join(map(str, value)) or "[]"
    return "" if value is None else str(value)


def is_image(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image(path) else path


def _by_ending(paths: Iterable[str], parts: int) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault("/".join(_without_suffix(path).split("/")[-parts:]), []).append(path)
    return found


class Locator:
    """Finds the files of a table that gives ids without a suffix, or names without their folder."""

    def __init__(self, index: IndexBuilder, table: Path, first: Sequence[str]) -> None:
        self.prefix, self.found = "", {}
        if any(os.path.lexists(index.base / name) and is_image(name) for name in first):
            return
        if any((index.base.parent / name).is_file() for name in first):  # the paths begin with the table's own folder
            self.prefix = "../"
            return
        found = []
        for folder, subfolders, names in os.walk(index.base, followlinks=False):
            subfolders[:] = [name for name in subfolders if not is_clutter(name)]
            index.watch(relative := os.path.relpath(folder, index.base))
            found += [os.path.normpath(f"{relative}/{name}") for name in names if not is_clutter(name)]
        files = _by_ending(found, first[0].count("/") + 1)
        # The paths may be those of a labelling server, or of another machine.
        self.is_by_base_name = not any(_without_suffix(name) in files for name in first)
        files = _by_ending(found, 1) if self.is_by_base_name else files
        if all(re.fullmatch(r"0|[1-9]\d*", name) for name in first):  # a spreadsheet drops an id's leading zeros
            padded: dict[str, list[str]] = {}
            for stem in filter(re.compile(r"0[0-9]+").fullmatch, files):
                padded.setdefault(stem.lstrip("0") or "0", []).extend(files[stem])
            files = padded | files
        self.found, self.table = files, table

    def locate(self, names: list[str]) -> list[str]:
        if self.found:
            return list(map(self._find, names))
        return [self.prefix + name for name in names] if self.prefix else names

    def _find(self, name: str) -> str:
        """Empty for a name that is nowhere."""
        name = name.rpartition("/")[2] if self.is_by_base_name else name
        paths = [
            path for path in self.found.get(_without_suffix(name), ()) if not is_image(name) or path.endswith(name)
        ]
        # A file without an image's suffix, as DICOM files often are, counts only where no other does.
        paths = list(filter(is_image, paths)) or ([] if name in paths else paths)
        if len(paths) > 1:
            chosen = [path for path in paths if path.startswith(self.table.stem)]  # train.csv means train_images/
            paths = chosen or [path for path in paths if "images" in path.split("/")] or paths
        if len(paths) > 1:
            raise UserError(
                f"The name {name} in {self.table} may mean {paths[0]} or {paths[1]}. Name their folder with "
                "--image_root."
            )
        return paths[0] if paths else name * (name in self.found.get(name, ()))
