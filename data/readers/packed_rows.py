"""Gives the labels in shards the form of a table's, for tasks with several labels or with numbers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from selfsight.data.readers.table_cells import NumberColumn
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.index import Index
from selfsight.data.sets.labels import as_index
from selfsight.data.sets.table_targets import COLUMN_MARK


def as_table(index: Index, options: TableOptions) -> Index:
    tables, columns = index.tables, index.columns
    if not (tables.shards and tables.labels):
        return index
    if options.holds not in ("labels", "numbers"):
        if not tables.label_columns:
            return index
        why = f"The pack holds the columns {', '.join(tables.label_columns[:5])}, for --task multilabel or regress."
        return Index(Path(index.base), replace(tables, labels=[], label_columns=[], why_unlabelled=why), columns)
    texts, headings = tables.labels, tables.label_columns or ["label"]
    if not tables.label_columns:
        named = dict(enumerate(tables.classes)) | {-1: ""}
        texts = [named.get(number, text) if (number := as_index(text)) is not None else text for text in texts]
    texts = [*texts, COLUMN_MARK * (len(headings) - 1)]  # which a sample without a label gets, by its -1
    if options.holds == "numbers":
        by_column = zip(*(text.split(COLUMN_MARK) for text in texts), strict=True)
        numbers = [
            _numbers(f"{index.base}, {heading}, value", cells)
            for heading, cells in zip(headings, by_column, strict=True)
        ]
        columns = columns | {"numbers": np.column_stack(numbers)[columns["label"]].ravel()}
    return Index(Path(index.base), replace(tables, labels=texts, label_columns=headings), columns)


def _numbers(place: str, cells: tuple[str, ...]) -> np.ndarray:
    column = NumberColumn(place, expects_commas=False)
    values = column.read(cells, range(1, len(cells) + 1))
    column.finish()
    return values
