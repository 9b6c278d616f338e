"""Makes an index from the text that a format holds for each image: its path, targets, split and group."""

import hashlib
import re
import unicodedata
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from selfsight.data.readers.table_cells import NumberColumn
from selfsight.data.readers.table_options import SPLITS, SPLITS_BY_HEADING, LabelError, TableOptions, plain_heading
from selfsight.data.sets.index import Index, IndexBuilder
from selfsight.data.sets.labels import MAX_CLASSES, find_ambiguous, find_unlabelled, listed_names
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.table_targets import COLUMN_MARK
from selfsight.utils.errors import UserError

NO_GROUP = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "unknown", "?", "-", "-1")


class Entries:
    """Tables, Parquet and plugins all fill one of these, so that the same text means the same in each."""

    def __init__(self, file: Path, options: TableOptions, unit: str = "line") -> None:
        """Paths start from the folder of `file`. Messages name that file, and count its entries in `unit`s."""
        self.file, self.holds, self.unit = file, options.holds, unit
        self.index = IndexBuilder(base_of(file, options))
        # A reader that knows better changes these three before it adds entries.
        self.target_headings = ["label"]
        self.split_heading = ""
        self.expects_commas = False  # as the decimal mark
        self._label_numbers: dict[str, int] = {}
        self._label_lines: list[int] = []  # where each label first stands
        self._path_hashes = array("q")
        self._number_columns: dict[int, NumberColumn] = {}
        self._target_paths: list[str] = []  # joined, a chunk in each

    def add(
        self,
        paths: Sequence[str],
        targets: Sequence[Sequence[str]] = (),
        *,
        splits: Sequence[str] | None = None,
        groups: Sequence[str] | None = None,
        likely_groups: Sequence[str] | None = None,
        lines: Sequence[int] = (),
    ) -> None:
        """`targets` has a column for each of `target_headings`. Each column has a cell for each path."""
        if not paths:
            return
        lines = lines or range(len(self.index) + 1, len(self.index) + len(paths) + 1)
        values: dict[str, np.ndarray | list[int]] = {}
        if not targets or self.holds == "none":
            self.target_headings = []
        elif self.holds == "numbers":
            self._add_numbers(targets, lines)
        elif self.holds in FOLDERS:
            self._target_paths.append("\n".join(targets[0]))
        else:
            texts = targets[0] if len(targets) == 1 else list(map(COLUMN_MARK.join, zip(*targets, strict=True)))
            values["label"] = self._number_labels(texts, lines)
        if self.holds in ("labels", "mask"):
            self._path_hashes.extend(map(hash, paths))
        if splits is not None:
            names = SPLITS_BY_HEADING.get(plain_heading(self.split_heading), SPLITS)
            values["split"] = numbers = [names.get(cell.lower(), -1) for cell in splits]
            if -1 in numbers:
                row = numbers.index(-1)
                raise self._error(
                    lines[row], f"{splits[row]!r} is not the name of a split. Write one of {', '.join(names)}."
                )
        if groups is not None:
            if "" in groups:
                raise self._error(lines[groups.index("")], f"its group is empty. Give each {self.unit} one.")
            values["group"] = group_numbers(groups)
        if likely_groups is not None:  # An image without one is a group by itself.
            cells = zip(likely_groups, paths, strict=True)
            values["likely_group"] = group_numbers([path if cell.lower() in NO_GROUP else cell for cell, path in cells])
        self.index.add(paths, **values)

    def finish(self) -> Index:
        if not len(self.index):
            raise UserError(f"{self.file} names no image. Check --root.")
        tables = self.index.tables
        tables.label_columns = self.target_headings
        tables.labels = [unicodedata.normalize("NFC", label) for label in self._label_numbers]
        if self.holds == "class":  # ['rust'] is the class rust
            tables.labels = [
                label if (own := listed_names(label)) is None else "|".join(own) for label in tables.labels
            ]
        if len(np.unique(hashes := np.frombuffer(self._path_hashes, np.int64))) < len(hashes):
            order = np.argsort(hashes)
            name = self.index.finish().name(int(order[np.argmin(np.diff(hashes[order]) != 0)]))
            cure = "Put all labels of an image on one line, as in a|b."
            if self.holds == "mask":
                cure = "Give each image one mask with all its classes, or export the annotations as COCO."
            raise UserError(f"{self.file} has {name} on several lines. {cure}")
        for column in self._number_columns.values():
            column.finish()
        if self._target_paths:
            tables.target_kind, tables.target_count = self.holds, len(self.index)
            for chunk in self._target_paths:
                self.index.add(as_paths([chunk]))
        known = sorted(set(range(len(tables.labels))).difference(find_unlabelled(tables.labels)))
        if self.holds == "class" and (ambiguous := find_ambiguous([tables.labels[number] for number in known])):
            raise self._error(self._label_lines[known[ambiguous[0]]], ambiguous[1], LabelError)
        return self.index.finish()

    def _add_numbers(self, targets: Sequence[Sequence[str]], lines: Sequence[int]) -> None:
        values = []
        for number, cells in enumerate(targets):
            new = NumberColumn(f"{self.file}, {self.unit}", expects_commas=self.expects_commas)
            values.append(self._number_columns.setdefault(number, new).read(cells, lines))
        self.index.columns["numbers"].frombytes(np.stack(values, axis=1).tobytes())

    def _number_labels(self, labels: Sequence[str], lines: Sequence[int]) -> np.ndarray:
        """Each different text is stored once, and numbered in the order of its first appearance."""
        numbers = self._label_numbers
        if not numbers.keys() >= set(labels):
            for label, line in zip(labels, lines, strict=True):
                if label not in numbers:
                    numbers[label] = len(numbers)
                    self._label_lines.append(line)
            if len(numbers) > MAX_CLASSES:
                raise self._error(
                    line,
                    f"more than {MAX_CLASSES:,} different labels. If they are amounts and not classes, give --task "
                    "regress.",
                    LabelError,
                )
        return np.fromiter(map(numbers.__getitem__, labels), np.int32, len(labels))

    def _error(self, line: int, problem: str, kind: type[UserError] = UserError) -> UserError:
        return kind(f"{self.file}, {self.unit} {line}: {problem}")


def base_of(file: Path, options: TableOptions) -> Path:
    """The folder that the file's paths start from."""
    return Path(options.image_root or file.parent).absolute()


def as_paths(cells: Sequence[str]) -> list[str]:
    return "\n".join(cells).replace("\\", "/").split("\n") if cells else []


def group_numbers(names: Sequence[str]) -> list[int]:
    digests = {name: _group_digest(name) for name in set(names)}
    return list(map(digests.__getitem__, names))


def group_name(number: int) -> str:
    """For a table that is read again. An index keeps only a digest of each group's own name."""
    return f"group_{number % 2**64:016x}"


def _group_digest(name: str) -> int:
    """Spellings that a spreadsheet or a typist makes of one id stay one group."""
    if re.fullmatch("group_[0-9a-f]{16}", name):  # as `group_name` writes it
        return int.from_bytes(bytes.fromhex(name[-16:]), signed=True)
    plain = re.sub(r"^0+(?=\d)|[.,]0+$", "", unicodedata.normalize("NFKC", name).casefold())
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)
