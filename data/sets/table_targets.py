"""Targets that a table's columns hold: several labels, or numbers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from selfsight.data.errors import NoTargets
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import Index
from selfsight.data.sets.labels import MEANS_UNKNOWN, as_index, find_ambiguous, listed_names
from selfsight.data.sets.pixel_pairing import dense_kinds, read_masks
from selfsight.data.sets.pixel_targets import Masks
from selfsight.data.sets.targets import UNKNOWN, TargetOptions, Targets
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

NAMELESS = re.compile(r"label|(column )?\d+")  # what a column without a heading is called
COLUMN_MARK = "\x1e"  # between the cells of several label columns
PRESENCE = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
PRESENCE |= dict.fromkeys(("", "-1", "na", *MEANS_UNKNOWN), UNKNOWN)
CELLS_AT_ONCE = 2**22


@dataclass(frozen=True)
class TableTargets(Targets):
    columns: tuple[str, ...]
    rows: np.ndarray  # (N,) of the table; images with equal labels share one

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns

    def values(self, rows: np.ndarray) -> np.ndarray:
        """(rows, columns) of the table."""
        raise NotImplementedError

    def select(self, items: np.ndarray) -> Self:
        return replace(self, rows=self.rows[items])

    def identity(self) -> bytes:
        return self.sample().tobytes()

    def identity_in_parts(self) -> Iterator[bytes]:
        step = max(CELLS_AT_ONCE // len(self.names), 1)
        for start in range(0, len(self.rows), step):
            log.debug("reading labels")
            yield self.values(self.rows[start : start + step]).tobytes()

    def of_batch(self, items: Sequence[int]) -> np.ndarray:
        return self.values(self.rows[items]).astype(np.float32)

    def sample(self) -> np.ndarray:
        return self.values(self.rows)

    def _places_of(self, names: Sequence[str], owner: str, *, may_lack: bool = False) -> list[int]:
        """The column of each of `names`. One that the table `may_lack` gets a column after the last."""
        if len(names) == len(self.names) == 1 and not may_lack:
            if names[0] == self.names[0] or any(map(NAMELESS.fullmatch, (*names, *self.names))):
                return [0]
            raise UserError(
                f"This data's column is {self.names[0]!r}, and that of {owner} is {names[0]!r}. If they mean the same, "
                "give them one heading."
            )
        if odd := set(self.names) - set(names) if may_lack else set(names) - set(self.names):
            raise UserError(f"The label {min(odd)!r} is not in both this data and {owner}. Rename or remove it.")
        places = {name: place for place, name in reversed(list(enumerate(self.names)))}
        return [places.get(name, len(self.names)) for name in names]


@dataclass(frozen=True)
class MultiLabels(TableTargets):
    """1 where a label applies, 0 where it does not, or UNKNOWN. Only a batch is ever dense."""

    kind = "labels"

    table: sparse.csr_array  # (rows, columns) of int8
    is_blank: np.ndarray  # (rows,) every label is unknown, and the table has nothing
    is_by_name: bool = False  # the cells name the labels that apply, so any other does not

    def values(self, rows: np.ndarray) -> np.ndarray:
        values = self.table[rows].toarray()
        values[self.is_blank[rows]] = UNKNOWN
        return values

    def counts(self) -> np.ndarray:
        """(2, labels): for each, the images without it, and those with it."""
        images = np.bincount(self.rows, minlength=len(self.is_blank)) * ~self.is_blank  # of each row
        positive, unknown = (images @ (self.table == value) for value in (1, UNKNOWN))
        return np.stack([images.sum() - positive - unknown, positive])

    def to_study(self) -> np.ndarray:
        return self.counts()

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        return np.dtype(("i1", (len(self.names),)))

    def in_order(self, names: Sequence[str], owner: str) -> Self:
        table = self.table.copy()
        table.resize(table.shape[0], table.shape[1] + 1)
        places = self._places_of(names, owner, may_lack=self.is_by_name)
        return replace(self, columns=tuple(names), table=table[:, places])


@dataclass(frozen=True)
class Numbers(TableTargets):
    """NaN is unknown."""

    kind = "numbers"

    table: np.ndarray  # (rows, columns)

    def values(self, rows: np.ndarray) -> np.ndarray:
        return self.table[rows]

    def in_order(self, names: Sequence[str], owner: str) -> Self:
        return replace(self, columns=tuple(names), table=self.table[:, self._places_of(names, owner)])


def read_numbers(sets: Sequence[ImageSet], options: TargetOptions) -> list[TableTargets]:
    def read(images: ImageSet) -> Numbers:
        source = _table_of(images, Numbers.kind)
        names = tuple(source.tables.label_columns)
        return Numbers(names, images.rows, source.columns["numbers"].reshape(-1, len(names)))

    return _in_one_order(list(map(read, sets)))


def read_multi_labels(sets: Sequence[ImageSet], options: TargetOptions) -> list[TableTargets]:
    def read(images: ImageSet) -> MultiLabels:
        source = _table_of(images, MultiLabels.kind)
        return _several_labels(source, source.columns["label"][images.rows], options.label_separator)

    if not sets[0].index.tables.label_columns and Masks.kind in dense_kinds(sets[0]):
        return [_classes_shown(masks) for masks in read_masks(sets, options)]
    return _in_one_order(list(map(read, sets)))


def _in_one_order(found: Sequence[TableTargets]) -> list[TableTargets]:
    return [found[0], *(own.in_order(found[0].names, "the training data") for own in found[1:])]


def _classes_shown(masks: Masks) -> MultiLabels:
    """An image's labels are the classes in its mask, but for the background."""
    kept = [number for number in range(len(masks.names)) if number != masks.rule.background]
    order, classes = np.argsort(masks.rows), masks.found[:, 1]
    items = order[np.searchsorted(masks.rows, masks.found[:, 0], sorter=order)]
    table = _ones_at(items[classes >= 0], classes[classes >= 0], (len(masks.rows), len(masks.names)))
    names, rows = tuple(masks.names[number] for number in kept), np.arange(len(masks.rows))
    return MultiLabels(names, rows, table[:, kept], np.zeros(len(rows), bool), is_by_name=True)


def _ones_at(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape).astype(np.int8)


def _table_of(images: ImageSet, kind: str) -> Index:
    source = images.index
    if not source.tables.label_columns:
        raise NoTargets(
            f"This --task needs a table with a column of {kind}, and {source.base} has none. Give such a table as "
            "--root."
        )
    return source


def presence(cell: str) -> int | None:
    """1, 0 or UNKNOWN; None for a cell that says none of those."""
    return PRESENCE.get(_plain_number(cell.lower()))


def _plain_number(cell: str) -> str:
    """1 for 1.0 and 1e+00."""
    number = as_index(cell := re.sub(r"[.,]0+$", "", cell.replace("\u2212", "-")))
    return cell if number is None else str(number)


def _several_labels(source: Index, rows: np.ndarray, separator: str | None) -> MultiLabels:
    texts, headings = source.tables.labels, source.tables.label_columns
    cells = [[_plain_number(cell.lower()) for cell in text.split(COLUMN_MARK)] for text in texts]
    if len(headings) > 1 or (separator is None and all(row[0] in PRESENCE for row in cells) and any(texts)):
        for row in cells:
            for heading, cell in zip(headings, row, strict=True):
                if cell not in PRESENCE:
                    raise UserError(
                        f"The column {heading} holds {cell!r}, not 1, 0 or -1. Name the columns that hold labels with "
                        "--label_column."
                    )
        table = np.array([[PRESENCE[cell] for cell in row] for row in cells], np.int8)
        if (table == UNKNOWN).any() and not (table == 0).any():
            raise UserError(
                f"The columns {', '.join(headings[:5])} hold no 0, and a blank or -1 means unknown. Write 0 where a "
                "label does not apply."
            )
        return MultiLabels(tuple(headings), rows, sparse.csr_array(table), np.zeros(len(table), bool))
    sets = _label_sets(texts, headings[0], separator)
    names = sorted(set().union(*(found for found in sets if found)))
    if not names:
        raise UserError(f"The column {headings[0]} has no labels. Name another with --label_column.")
    if ambiguous := find_ambiguous(names):
        raise UserError(f"In {headings[0]}, {ambiguous[1]}")
    position = {name: column for column, name in enumerate(names)}
    ones = np.array([(row, position[name]) for row, found in enumerate(sets) for name in found or ()])
    table, is_blank = _ones_at(ones[:, 0], ones[:, 1], (len(texts), len(names))), [found is None for found in sets]
    return MultiLabels(tuple(names), rows, table, np.array(is_blank), is_by_name=True)


def _label_sets(texts: Sequence[str], heading: str, separator: str | None) -> list[set[str] | None]:
    """The labels that each cell names. None if they are unknown."""
    if separator is None:
        plain = [text for text in texts if listed_names(text) is None]
        marks = [mark for mark in "|;," if any(mark in text for text in plain)]
        spaced = next((text for text in plain if " " in text), None)
        if (len(marks) > 1 and "|" not in marks) or (spaced and not marks):
            raise UserError(
                f"In {heading}, {spaced or plain[0]!r} may be one label or several. "
                "Give --label_separator, such as ' ' or '|'."
            )
        separator = marks[0] if marks else "|"
        written = {part.strip() for text in plain for part in text.split(separator)}
        for name in sorted(written):  # one such as "Mass, benign" is no two labels, unless its parts stand alone too
            if len(parts := re.split(r"\s*[;,]\s*", name)) > 1 and written.issuperset(parts):
                raise UserError(
                    f"In {heading}, {name!r} may be several labels, but other cells separate their labels with "
                    f"{separator!r}. Use one separator throughout, or give --label_separator {separator!r} if this is "
                    "a single label."
                )
    sets: list[set[str] | None] = []
    for text in texts:
        listed = listed_names(text)
        if listed is None and re.fullmatch(r"[\[({].*[,':].*[\])}]", text):
            raise UserError(f"In {heading}, {text!r} is not a list of quoted names. Write it as a|b.")
        if text == "-":
            raise UserError(
                f"In {heading}, '-' may mean no label or unknown. Write [] for none, and a blank for unknown."
            )
        parts = text.split(separator) if listed is None else listed
        names = [name for name in map(str.strip, parts) if PRESENCE.get(name.lower()) != UNKNOWN]
        if len(set(names)) < len(names) and all(_plain_number(name.lower()) in PRESENCE for name in names):
            raise UserError(f"In {heading}, {text!r} is a row of 0 and 1. Give each label a column, or write names.")
        sets.append(set(names) if names or listed is not None else None)
    return sets
