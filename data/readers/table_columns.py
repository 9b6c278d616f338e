"""Decides from a table's header, and if need be from all its rows, what each column holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from selfsight.data.readers.table_cells import NUMBER, is_image
from selfsight.data.readers.table_options import (
    COUNTER_HEADINGS,
    GROUP_HEADING,
    GROUP_WORDS,
    IMAGE_HEADINGS,
    LABEL_HEADINGS,
    SPLIT_HEADINGS,
    SeveralColumns,
    TableOptions,
    find_column,
    plain_heading,
)
from selfsight.data.readers.table_text import TableTop, is_blank, line_error
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.table_targets import presence
from selfsight.utils.errors import UserError

RUN_LENGTHS = re.compile(r"encoded_?pixels|(\w+_)?rle(_\w+)?|segmentation")
MOST_EXAMPLES = 1000


class Profile:
    """The first different cells of each column, over all rows."""

    def __init__(self, rows: Iterable[list[str]]) -> None:
        self._counts: dict[int, Counter[str]] = defaultdict(Counter)
        for row in filterfalse(is_blank, rows):
            for column, cell in enumerate(map(str.strip, row)):
                if cell and len(counts := self._counts[column]) < MOST_EXAMPLES:
                    counts[cell] += 1

    def examples(self, column: int) -> Collection[str]:
        return self._counts[column]

    def repeats(self, column: int) -> bool:
        return self._counts[column].total() > len(self._counts[column])

    def has_only_presence(self, column: int) -> bool:
        return all(presence(cell) is not None for cell in self._counts[column])


@dataclass(frozen=True)
class Columns:
    """By their numbers, from 0."""

    path: int
    labels: tuple[int, ...]
    split: int | None
    group: int | None
    ignored: frozenset[int]  # named in the header, and of no use here
    has_ids: bool  # in place of paths
    likely_group: int | None  # No flag has named it.
    unused: tuple[int, ...]  # that a user may have meant as targets

    @property
    def used(self) -> list[int]:
        columns = dict.fromkeys((self.path, *self.labels, self.split, self.group, self.likely_group))
        return [column for column in columns if column is not None]


def choose_columns(table: Path, top: TableTop, options: TableOptions, profile: Callable[[], Profile]) -> Columns:
    """`profile` reads the whole table, so it is asked only where the header leaves a choice."""
    headings, cells = top.headings, top.cells
    names, width = list(map(plain_heading, headings)), max(len(cells), len(headings))
    path = top.image_column
    usual_cells = (cell for name, cell in zip(names, cells, strict=False) if name in IMAGE_HEADINGS)
    is_second_image = options.holds in FOLDERS and any(map(is_image, usual_cells))
    if options.image_column or top.has_ids or is_second_image:
        path = _column(options.image_column, "image_column", headings, width, IMAGE_HEADINGS)
    if path is None or path >= len(cells):
        raise line_error(
            table,
            top.line,
            "the path of an image cannot be told apart from the rest of the line. Put it in quotation marks.",
        )
    split, group = split_and_group_columns(headings, width, options)
    likely_groups = likely_group_columns(headings)
    named = {column for column, name in enumerate(names) if name}
    counters = {column for column, name in enumerate(names) if name in COUNTER_HEADINGS or not (name or column)}
    others = (named or set(range(len(cells)))) - {path, split, group}
    if (
        options.holds != "none" and not options.label_column and not others - counters
    ):  # Without a header there may be more columns; and in `Image,Id` the id is the label.
        others = set(range(len(cells))) - {path, split, group} - {at for at in counters if not profile().repeats(at)}
    else:
        others -= counters
    labels = _label_columns(table, top, options, sorted(others - set(likely_groups) or others), path, profile)
    # A cell past the headings may be the rest of a number or a label that holds the delimiter.
    headed = len(names) if names and max(labels, default=width) < len(names) else width
    ignored = range(headed) if options.label_column or options.holds == "none" else counters | named
    likely_group = next((at for at in likely_groups if group is None and at not in (path, *labels)), None)
    unused = sorted(named - counters - {path, split, group, likely_group, *labels})
    has_ids = not is_image(cells[path])
    return Columns(path, tuple(labels), split, group, frozenset(ignored), has_ids, likely_group, tuple(unused))


def split_and_group_columns(headings: list[str], width: int, options: TableOptions) -> tuple[int | None, int | None]:
    return (
        _column(options.split_column, "split_column", headings, width, sorted(SPLIT_HEADINGS)),
        None if options.is_ungrouped else _column(options.group_column, "group_column", headings, width),
    )


def likely_group_columns(headings: list[str]) -> list[int]:
    """The widest kind of group first."""
    found = {column: GROUP_HEADING.fullmatch(plain_heading(heading)) for column, heading in enumerate(headings)}
    breadth = {column: GROUP_WORDS.index(match[1]) for column, match in found.items() if match}
    return sorted(breadth, key=breadth.__getitem__)


def _column(wanted: str | None, flag: str, headings: list[str], width: int, usual: Iterable[str] = ()) -> int | None:
    """The one that the flag names, or else the first of the usual headings."""
    if wanted:
        return find_column(wanted, flag, headings, width)
    names = list(map(plain_heading, headings))
    return next((names.index(name) for name in usual if name in names), None)


def _label_columns(
    table: Path, top: TableTop, options: TableOptions, others: list[int], path: int, profile: Callable[[], Profile]
) -> list[int]:
    kind, names, cells = options.holds, list(map(plain_heading, top.headings)), top.cells
    if kind == "none":
        return []
    width = max(len(cells), len(names))
    labels = [find_column(name, "label_column", top.headings, width) for name in options.label_column]
    if not labels:
        usual = (
            {*FOLDERS[kind], f"{kind}_path"} if kind in FOLDERS else LABEL_HEADINGS - ({"y"} if "x" in names else set())
        )
        labels = [column for column, name in enumerate(names) if name in usual and column != path]
        if kind == "labels" and labels and len(others) > 1 and all(map(profile().has_only_presence, labels)):
            labels = list(filter(profile().has_only_presence, others))  # `target` is one label among several
    if not labels and kind in FOLDERS:
        if run_lengths := next(filter(RUN_LENGTHS.fullmatch, names), None):
            raise UserError(
                f"The column {run_lengths} of {table} holds run-length masks, but the table does not give their size "
                "or the order of their pixels. Convert them to PNG masks or to COCO."
            )
        labels = [column for column in others if any(map(is_image, profile().examples(column)))]
    elif not labels:
        labels = [
            column
            for column in others
            if (len(others) == 1 and "".join(cells[column : column + 1])) or profile().examples(column)
        ]
        if kind == "numbers" and len(labels) > 1:
            labels = [column for column in labels if any(map(NUMBER.fullmatch, profile().examples(column)))] or labels
    if len(labels) > 1 and not (kind == "labels" or (kind == "numbers" and options.label_column)):
        which = ", ".join(top.headings[column] for column in labels if column < len(names)) or "by its number"
        problem = (
            f"several columns could be the label. Name one with --label_column ({which}), or give a --task that takes "
            "several."
        )
        raise line_error(table, top.line, problem, SeveralColumns)
    if labels and kind not in FOLDERS and labels[0] < len(cells) and is_image(cells[labels[0]]):
        problem = (
            "this line names two images. If the second is a mask or a depth map, give --task segment or --task depth. "
            "Otherwise write one image on each line."
        )
        raise line_error(table, top.line, problem, SeveralColumns)
    return labels
