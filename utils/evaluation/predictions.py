"""Writes what a model gives for each of a set's images: features, a table, or masks and depth."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.task import Task
from selfsight.utils.runs.file_names import MAP_LIST
from selfsight.utils.spreadsheet import write_csv


@dataclass(frozen=True)
class Result:
    """Of a batch."""

    items: list[int]
    values: Tensor  # on the CPU, with a row for each item
    unfamiliar: np.ndarray | None = None  # for weights that know their training set

    def marks(self, row: int) -> list[int]:
        """The last cell of a line."""
        return [] if self.unfamiliar is None else [int(self.unfamiliar[row])]

    @property
    def heading(self) -> list[str]:
        return [] if self.unfamiliar is None else ["unfamiliar"]


def write_features(file: Path, results: Iterable[Result], images: ImageSet) -> None:
    results = list(results)
    paths = np.array([images.name(item) for result in results for item in result.items])
    with file.open("wb") as stream:
        np.savez(stream, paths=paths, features=np.concatenate([result.values for result in results]))


def write_table(file: Path, results: Iterable[Result], images: ImageSet, task: Task) -> None:
    first = next(results := iter(results))
    rows = (
        [images.name(result.items[row]), *cells, *result.marks(row)]
        for result in chain([first], results)
        for row, cells in enumerate(task.prediction_table(result.values)[1])
    )
    write_csv(file, ["path", *task.prediction_table(first.values)[0], *first.heading], rows)


def write_maps(folder: Path, results: Iterable[Result], images: ImageSet, task: DenseTask) -> None:
    """A file for each image, and a table of them."""
    rows: list[list[str | int]] = []
    for result in results:
        name = images.name(item := result.items[0])
        stem = f"{item:06d}_{Path(name).stem[:100]}"  # numbered, since stems may repeat
        rows.append([name, task.save_prediction(result.values[0].numpy(), folder, stem).name, *result.marks(0)])
    write_csv(folder / MAP_LIST, ["path", "file_predicted", *result.heading], rows)
