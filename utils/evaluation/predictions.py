"""Writes what a model gives for each of a set's images: features, a table, or masks and depth."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.task import Task
from selfsight.utils.runs.file_names import MAP_LIST
from selfsight.utils.spreadsheet import write_csv

Results = Iterable[tuple[list[int], Tensor]]  # each batch's items, and a row for each of them


def write_features(file: Path, results: Results, images: ImageSet) -> None:
    items, features = zip(*results, strict=True)
    with file.open("wb") as stream:
        paths = np.array([images.name(item) for item in chain(*items)])
        np.savez(stream, paths=paths, features=np.concatenate(features))


def write_table(file: Path, results: Results, images: ImageSet, task: Task) -> None:
    first = next(results := iter(results))

    def rows() -> Iterator[list[str | float]]:
        for items, predicted in chain([first], results):
            for item, row in zip(items, task.prediction_table(predicted)[1], strict=True):
                yield [images.name(item), *row]

    write_csv(file, ["path", *task.prediction_table(first[1])[0]], rows())


def write_maps(folder: Path, results: Results, images: ImageSet, task: DenseTask) -> None:
    """A file for each image, and a table of them."""
    rows = []
    for (item,), predicted in results:
        stem = f"{item:06d}_{Path(images.name(item)).stem[:100]}"  # numbered, since stems may repeat
        rows.append((images.name(item), task.save_prediction(predicted[0].numpy(), folder, stem).name))
    write_csv(folder / MAP_LIST, ("path", "file_predicted"), rows)
