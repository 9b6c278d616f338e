"""Tells from the top of a list file how it is delimited, and what each column holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from selfsight.data.readers.table_cells import is_image
from selfsight.data.readers.table_options import (
    COUNTER_HEADINGS,
    GROUP_HEADING,
    IMAGE_HEADINGS,
    LABEL_HEADINGS,
    SPLIT_HEADINGS,
    SeveralColumns,
    TableOptions,
    find_column,
    plain_heading,
)
from selfsight.data.readers.table_text import (
    NO_DELIMITER,
    PATH_AT_END,
    PATH_THEN_DELIMITER,
    PATH_THEN_LABEL,
    SPACE,
    is_blank,
    line_error,
    split_rows,
)
from selfsight.data.sets.index import IMAGE_SUFFIXES
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.utils.errors import UserError

MAX_HEADING_LINES = 100
GROUP_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|sub|case)[_-]?\d+)/", re.IGNORECASE)


@dataclass(frozen=True)
class Form:
    delimiter: str
    path: int  # column numbers
    label: int | None
    ignored: frozenset[int]  # named in the header, and of no use here
    more_labels: tuple[int, ...] = ()  # the label columns after the first
    split: int | None = None
    group: int | None = None
    has_ids: bool = False  # in place of paths

    @property
    def labels(self) -> tuple[int, ...]:
        return () if self.label is None else (self.label, *self.more_labels)

    @property
    def used(self) -> list[int]:
        columns = dict.fromkeys((self.path, *self.labels, self.split, self.group))
        return [column for column in columns if column is not None]


class FormFinder:
    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self.options = path, options
        self.headings: list[str] = []
        self.group_hint = ""  # a column that looks as if it held groups

    def find(self, start: list[str]) -> tuple[Form, int]:
        """From the file's first lines. Also returns how many of them stand above the first entry."""
        heading, first = self._find_first_entry(start)
        return self._recognise(heading, first, len(heading) + 1), len(heading)

    def _find_first_entry(self, start: list[str]) -> tuple[list[str], str]:
        for number, line in enumerate(start):
            names_image = PATH_THEN_DELIMITER.search(line) or PATH_AT_END.search(line) or PATH_THEN_LABEL.match(line)
            if names_image and not line.startswith("# "):
                return start[:number], line
        wanted = {plain_heading(self.options.image_column)} if self.options.image_column else set(IMAGE_HEADINGS)
        for number, line in enumerate(start):  # ids without a suffix are told by their header
            if wanted.intersection(plain_heading(cell.strip('"')) for cell in re.split(r"[,;\t|]", line.strip())):
                entry = next((n for n in range(number + 1, len(start)) if start[n].strip(" ,;\t\r\n")), None)
                if entry is not None:
                    return start[:entry], start[entry]
        raise UserError(
            f"{self.path} names no image in its first {MAX_HEADING_LINES} lines. Write a path on each line, "
            f"ending in one of {' '.join(IMAGE_SUFFIXES)}, and then perhaps a label. For bare ids, give --image_column."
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
        options = self.options
        has_ids = not (PATH_THEN_DELIMITER.search(first) or PATH_AT_END.search(first) or PATH_THEN_LABEL.match(first))
        if has_ids:
            header = next(text for text in reversed(heading) if text.strip(" ,;\t\r\n"))
            delimiter = max("\t;,|", key=header.count)
        else:
            delimiter = self._find_delimiter(first)
        cells = [cell.strip() for cell in next(split_rows([first], delimiter))]
        path = next((column for column, cell in enumerate(cells) if is_image(cell)), None)
        above = []
        for number, text in enumerate(heading, 1):
            row = text.split() if delimiter == SPACE else next(split_rows([text], delimiter), [])
            if not is_blank(row):
                above.append([cell.strip() for cell in row])
                is_file = path is not None and len(row) > path and re.search(r"\.\w+$", row[path])
                if is_file and (self.path.parent / row[path or 0]).is_file():
                    raise line_error(
                        self.path, number, f"{row[path or 0]} is not a kind of image that selfsight reads. Remove it."
                    )
        self.headings = _choose_header(above, path)
        if not has_ids and (sum(map(bool, self.headings)) < 2 or delimiter == NO_DELIMITER):
            self.headings = []  # a title, or nothing that tells columns apart
        if delimiter == SPACE and len(self.headings) > 2:
            cells = first.split()
        names, width = list(map(plain_heading, self.headings)), max(len(cells), len(self.headings))

        def column_of(flag: str, wanted: str | None, usual: Iterable[str] = ()) -> int | None:
            found = (names.index(name) for name in usual if name in names)
            return find_column(wanted, flag, self.headings, width) if wanted else next(found, None)

        is_second_image = options.holds in FOLDERS and any(name in names for name in IMAGE_HEADINGS[:-1])
        if options.image_column or has_ids or is_second_image:
            path = column_of("image_column", options.image_column, IMAGE_HEADINGS)
        if path is None or path >= len(cells):
            raise line_error(
                self.path, line, "the path of an image cannot be told from the rest. Put it in quotation marks."
            )
        split = column_of("split_column", options.split_column, sorted(SPLIT_HEADINGS))
        group = column_of("group_column", options.group_column)
        likely_groups = [column for column, name in enumerate(names) if GROUP_HEADING.fullmatch(name)]
        self.group_hint = next((self.headings[column] for column in likely_groups if group is None), "")
        if group is None and not likely_groups and GROUP_FOLDER.search(cells[path]):
            self.group_hint = self.headings[path] if self.headings else str(path + 1)
        counters = {column for column, name in enumerate(names) if name in COUNTER_HEADINGS or not (name or column)}
        filled = {column for column, cell in enumerate(cells) if cell}
        others = (
            (filled | {c for c, name in enumerate(names) if name and options.holds == "labels"})
            - {path, split, group}
            - counters
        )
        others = {column for column in others if column < len(names)} or others
        others = sorted(others - set(likely_groups) or others)  # type: ignore[assignment]
        labels = self._label_columns(list(others), cells, path, width, line)
        is_chosen = options.label_column or options.holds == "none"
        # A cell past the headings may be the rest of a number or a label that holds the delimiter.
        headed = len(names) if names and max(labels, default=width) < len(names) else width
        ignored = range(headed) if is_chosen else counters | {column for column, name in enumerate(names) if name}
        has_ids = not is_image(cells[path])
        return Form(
            delimiter, path, labels[0] if labels else None, frozenset(ignored), tuple(labels[1:]), split, group, has_ids
        )

    def _label_columns(self, others: list[int], cells: list[str], path: int, width: int, line: int) -> list[int]:
        kind, names = self.options.holds, list(map(plain_heading, self.headings))
        if kind == "none":
            return []
        labels = [find_column(name, "label_column", self.headings, width) for name in self.options.label_column]
        usual = {*FOLDERS[kind], f"{kind}_path"} if kind in FOLDERS else LABEL_HEADINGS
        if kind in FOLDERS:
            others = [column for column in others if column < len(cells) and is_image(cells[column])]
        labels = labels or [column for column, name in enumerate(names) if name in usual and column != path] or others
        may_be_several = kind == "labels" or (kind == "numbers" and self.options.label_column)
        if len(labels) > 1 and not may_be_several:
            blank = {column for column, name in enumerate(names) if name and not "".join(cells[column : column + 1])}
            offered = sorted(blank.union(labels)) if labels is others else labels
            which = ", ".join(self.headings[column] for column in offered if column < len(names)) or "by its number"
            raise line_error(
                self.path,
                line,
                f"several columns could be the label. Name one with --label_column ({which}), or see --task.",
                SeveralColumns,
            )
        if labels and kind not in FOLDERS and labels[0] < len(cells) and is_image(cells[labels[0]]):
            problem = "two images on one line. For masks or depth, give --task; else write one image on each line."
            raise line_error(self.path, line, problem, SeveralColumns)
        return labels


def _choose_header(rows: list[list[str]], path: int | None) -> list[str]:
    """Of the rows above the first image, the last, unless that only gives the units of the one before."""
    if len(rows) > 1 and path is not None and path < len(rows[-2]) == len(rows[-1]) and all(rows[-2][path:]):
        is_named = [plain_heading(row[path]) in IMAGE_HEADINGS for row in rows[-2:]]
        if is_named == [True, False] or not re.search(r"\w", rows[-1][path]):
            return rows[-2]
    return rows[-1] if rows else []
