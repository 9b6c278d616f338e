"""Reads a table into an index: a path on each line, and perhaps its targets, split and group."""

import csv
import gc
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from selfsight.data.readers.entries import Entries, as_paths, base_of
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_cells import Locator, is_image
from selfsight.data.readers.table_columns import Columns, Profile, choose_columns
from selfsight.data.readers.table_options import (
    GROUP_FOLDER,
    LabelError,
    TableOptions,
)
from selfsight.data.readers.table_text import NO_DELIMITER, TableTop, is_blank, line_error, read_rows
from selfsight.data.sets.index import IMAGE_SUFFIXES, Index
from selfsight.data.sets.index_cache import cached_index
from selfsight.utils.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
CHUNK_ROWS = 2**10  # few enough to stay in the processor's cache


def recognises(path: Path, options: TableOptions) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def read(path: Path, options: TableOptions) -> list[Listing]:
    return [Listing(table_index(path, options))]


def table_index(path: Path, options: TableOptions) -> Index:
    path = path.absolute()
    return cached_index(path, lambda _: _read_table(path, options), repr(options), base_of(path, options))


def _read_table(path: Path, options: TableOptions) -> Index:
    collecting = gc.isenabled()
    gc.disable()  # Millions of short-lived rows would set it off without end.
    try:
        return _read_entries(path, options)
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}. Look for a quotation mark that is never closed.") from None
    except LabelError as error:
        if not (options.forgives and isinstance(error, options.forgives)):
            raise
        index = _read_table(path, replace(options, holds="none"))
        index.tables.why_unlabelled = str(error)
        return index
    finally:
        if collecting:
            gc.enable()


def _read_entries(path: Path, options: TableOptions) -> Index:
    entries = Entries(path, options)
    entries.index.watch(str(path) if options.image_root else path.name)
    top, rows = read_rows(path, options.image_column)
    columns = choose_columns(path, top, options, cache(lambda: Profile(read_rows(path, options.image_column)[1])))
    if columns.labels and columns.unused:
        used, unused = (", ".join(map(top.heading, own[:8])) for own in (columns.labels, columns.unused))
        entries.index.tables.remarks.append(f"The targets of {path.name} are {used}. Not used: {unused}.")
    entries.target_headings = [top.heading(column) for column in columns.labels]
    entries.split_heading = "" if columns.split is None else top.heading(columns.split)
    entries.expects_commas = top.delimiter == ";"
    if (grouping := columns.likely_group if columns.group is None else columns.group) is not None:
        entries.index.tables.group_heading = top.heading(grouping)
    line, locator = top.line, None
    strays: list[str] = []
    while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
        lines: Sequence[int] = range(line, line + len(chunk))
        line += len(chunk)
        if (cells := _regular_columns(chunk, columns)) is None:
            kept = {
                number: _checked_cells(row, path, number, top, columns, options)
                for number, row in zip(lines, chunk, strict=True)
                if not is_blank(row)
            }
            lines, cells = list(kept), {column: [row[column] for row in kept.values()] for column in columns.used}
        if not (paths := as_paths(cells[columns.path])):
            continue
        locator = locator or Locator(entries.index, path, paths[:20])
        located = locator.locate(paths)
        if columns.has_ids and "" in located:  # such as a last row of totals
            strays += [f"{name!r} in line {at}" for name, at, own in zip(paths, lines, located, strict=True) if not own]
            cells = {column: list(itertools.compress(own, located)) for column, own in cells.items()}
            lines = list(itertools.compress(lines, located))
            paths, located = (list(itertools.compress(own, located)) for own in (paths, located))
        groups = None if columns.group is None else cells[columns.group]
        entries.add(
            [own or name for own, name in zip(located, paths, strict=True)] if "" in located else located,
            [cells[column] for column in columns.labels],
            splits=None if columns.split is None else cells[columns.split],
            groups=list(map(_group_in_path, paths)) if columns.group == columns.path else groups,
            likely_groups=None if columns.likely_group is None else cells[columns.likely_group],
            lines=lines,
        )
    if strays and not len(entries.index):
        raise UserError(
            f"No image file matches the ids in {path}, such as {strays[0]}. Give the images' folder as --image_root."
        )
    if strays:
        entries.index.tables.notes.append(
            f"{len(strays)} rows of {path} name no file, and are left out: {', '.join(strays[:3])}"
        )
    return entries.finish()


def _checked_cells(
    row: list[str], table: Path, line: int, top: TableTop, columns: Columns, options: TableOptions
) -> dict[int, str]:
    """The cells of the columns that are used."""
    cells = dict(enumerate(cell.strip() for cell in row))
    kept = {column: cells.pop(column, "") for column in columns.used}
    path = kept[columns.path]
    if not (path if columns.has_ids else is_image(path)) or any("\n" in cell for cell in kept.values()):
        shown = top.delimiter.replace(NO_DELIMITER, " ").join(row)[:80]
        raise line_error(table, line, f"{shown!r} has no image path where the other lines do. Mend or remove the line.")
    if options.holds != "none" and (
        extra := [cell for column, cell in cells.items() if cell and column not in columns.ignored]
    ):
        if top.headings and any(cell for column, cell in cells.items() if column >= len(top.headings)):
            problem = f"more cells than headings. Put a cell that holds {top.delimiter!r} in quotation marks."
            raise line_error(table, line, problem, LabelError)
        raise line_error(
            table,
            line,
            f"{extra[0]!r} is in a column that earlier lines lack. Give every line the same columns.",
            LabelError,
        )
    return kept


def _group_in_path(path: str) -> str:
    found = GROUP_FOLDER.search(path)
    return found[1] if found else path.rpartition("/")[0]


def _regular_columns(chunk: list[list[str]], columns: Columns) -> dict[int, list[str]] | None:
    """The used columns, if they show as wholes that no row needs a closer look. This is what makes long lists quick."""
    widths = set(map(len, chunk))
    if len(widths) > 1 or widths.pop() <= max(columns.used):
        return None
    others = dict(enumerate(zip(*chunk, strict=True)))
    used = {column: list(map(str.strip, others.pop(column))) for column in columns.used}
    joined = "\0".join(itertools.chain(*used.values()))
    is_regular = (
        (
            columns.has_ids
            or all(map(str.endswith, map(str.lower, used[columns.path]), itertools.repeat(IMAGE_SUFFIXES)))
        )
        and all(map(all, used.values()))
        and not ("\n" in joined or "# " in joined)
        and not any(any(cells) for column, cells in others.items() if column not in columns.ignored)
    )
    return used if is_regular else None
