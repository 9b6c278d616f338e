"""Writes the report of an evaluation: its results by image and by class."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.task import Records, Task
from selfsight.utils.evaluation.report import captioned, confusion_picture
from selfsight.utils.runs.run_folder import RunFolder, Writer, png_writer
from selfsight.utils.spreadsheet import write_csv


def write_report(
    folder: RunFolder,
    name: str,
    task: Task,
    records: Records,
    images: ImageSet,
    more: Mapping[str, Writer] | None = None,
) -> None:
    if not folder.writes:
        return
    losses = records["loss"] / records["known"].clip(1)
    header, rows = task.per_image(records)
    named = list(zip(records["items"].tolist(), losses.tolist(), rows, strict=True))
    worst_first = (named[row] for row in np.argsort(-losses, kind="stable"))
    lines = ((images.name(item), round(loss, 6), *row) for item, loss, row in worst_first)
    files: dict[str, Writer] = {"predictions.csv": partial(write_csv, header=("path", "loss", *header), rows=lines)}
    if table := task.per_class(records):
        files["per_class.csv"] = partial(write_csv, header=table[0], rows=table[1])
    if (confusion := task.confusion(records)) is not None:
        counts = [(label, *row) for label, row in zip(task.names, confusion.tolist(), strict=True)]
        files["confusion.csv"] = partial(write_csv, header=("truth", *task.names), rows=counts)
        files["confusion.png"] = png_writer(confusion_picture(confusion, task.names))
    if "previews" in records:
        files["pictures.png"] = png_writer(captioned(records["previews"], ("image", "truth", "prediction"), task))
    folder.write_report(name, files | dict(more or {}))
