"""Runs a model over a set, and keeps for each image what its task's metrics need."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.familiarity import summaries_of
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Records, Task
from selfsight.utils.batch import Batch
from selfsight.utils.errors import NONE_READABLE, NOT_FINITE, UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.report import PREVIEW_WIDTH, preview_row
from selfsight.utils.memory import naming_shortage

PREVIEWS = 6
OUT_OF_MEMORY = (
    "Out of memory in an evaluation, which holds a batch, and the results for {images:,} images and {outputs:,} "
    "outputs. Give the job more memory, or use a lower --max_batch_per_gpu or a smaller --val_root."
)
OUT_OF_MEMORY_IN_TILES = (
    "Out of memory in an evaluation, which takes one whole image at a time, whatever the batch. Give the job more "
    "memory, lower --num_workers, or cut the images with tools.pack --tile."
)


@torch.no_grad()
def collect_records(
    model: Supervised,
    images: ImageSet,
    loader: EvaluationLoader,
    batches: Iterable[Batch],
    *,
    to_calibrate: bool = False,
    summarises: bool = False,
) -> list[Records]:
    """For each head, of all ranks' `batches` of `images`.

    `to_calibrate` adds the logits, if the task has any to calibrate, and `summarises` each image's "features".
    """
    task, job, shown = model.task, loader.job, set(images.spread(PREVIEWS).tolist())
    heads: dict[int, _Collected] = defaultdict(lambda: _Collected(len(job.world.shard_of(len(images)))))
    shortage = OUT_OF_MEMORY.format(images=len(images), outputs=len(task.names))
    with naming_shortage(OUT_OF_MEMORY_IN_TILES if isinstance(task, DenseTask) else shortage):
        for batch in batches:
            with ExitStack() as hooks:
                seen = hooks.enter_context(summaries_of(model.encoder)) if summarises else []
                if isinstance(task, DenseTask):
                    by_head = _of_tiles(model, task, batch, loader, is_shown=int(batch["items"][0]) in shown)
                else:
                    by_head = _of_batch(model, batch, loader, to_calibrate=to_calibrate and task.is_calibrated)
            further = {"items": batch["items"]}
            if summarises:  # averaged over an image's windows
                further["features"] = torch.cat(seen).unflatten(0, (len(batch["items"]), -1)).mean(1)
            for head, found in enumerate(by_head):
                heads[head].add(found | further)
        if not (of_ranks := list(filter(None, job.world.gather([own.records() for own in heads.values()])))):
            raise UserError(NONE_READABLE)
        return [joined(parts) for parts in zip(*of_ranks, strict=True)]


class _Collected:
    """A head's records on this rank. Rows go straight into their place, since they may be too many to hold twice."""

    def __init__(self, most_images: int) -> None:
        self._most, self._count = most_images, 0
        self._rows: dict[str, Tensor] = {}
        self._whole: dict[str, Tensor] = {}

    def add(self, found: dict[str, Tensor]) -> None:
        for key, value in found.items():
            if key.startswith("total_"):
                self._whole[key] = value + self._whole.get(key, 0)
            elif key == "previews":
                self._whole[key] = torch.cat([self._whole.get(key, value[:0]), value])
            else:
                if key not in self._rows:
                    self._rows[key] = value.new_empty((self._most, *value.shape[1:]))
                self._rows[key][self._count : self._count + len(value)] = value
        self._count += len(found["items"])

    def records(self) -> Records:
        filled = {key: rows[: self._count] for key, rows in self._rows.items()}
        return {key: value.cpu().numpy() for key, value in (filled | self._whole).items()}


def record_of(task: Task, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """What the task records, with each image's number of known targets and its summed loss."""
    known = task.is_known(targets).reshape(len(targets), -1).sum(1)
    return {"known": known, "loss": task.loss_sums(outputs, targets)} | task.record(outputs, targets)


def _of_batch(
    model: Supervised, batch: Batch, loader: EvaluationLoader, *, to_calibrate: bool
) -> list[dict[str, Tensor]]:
    with loader.job.compute.autocast():
        outputs, targets = model.outputs(batch, loader.view.size), batch["targets"]
    return [
        ({"logits": own, "targets": targets} if to_calibrate else {}) | record_of(model.task, own, targets)
        for own in outputs.unbind(1)
    ]


def _of_tiles(
    model: Supervised, task: DenseTask, batch: Batch, loader: EvaluationLoader, *, is_shown: bool
) -> list[dict[str, Tensor]]:
    """Of one image. Only a tile's outputs exist at a time."""

    def logits_of(windows: Batch) -> Tensor:
        with loader.job.compute.autocast():
            return model.logits(windows)

    targets = batch["targets"]
    step = max(targets.shape[2] // PREVIEW_WIDTH, 1)  # between the pixels of a preview
    sums: dict[int, dict[str, Tensor]] = defaultdict(dict)
    predicted: dict[int, Tensor] = defaultdict(lambda: torch.empty_like(targets[0, ::step, ::step]))
    for rows, columns, outputs in task.tiles(logits_of, batch, loader.view.size):
        for head, own in enumerate(outputs.unbind(1)):
            for key, value in record_of(task, own, targets[:, rows, columns]).items():
                sums[head][key] = value + sums[head].get(key, 0)
            if is_shown:
                some = task.predict(own[..., -rows.start % step :: step, -columns.start % step :: step])[0]
                top, left = -(-rows.start // step), -(-columns.start // step)
                predicted[head][top : top + some.shape[0], left : left + some.shape[1]] = some
    for head, own in predicted.items():
        sums[head]["previews"] = _preview(task, batch["images"][0], targets[0, ::step, ::step], own)
    return list(sums.values())


def joined(parts: Sequence[Records]) -> Records:
    """Of several sets of images."""
    if len(parts) == 1:
        return parts[0]
    found = {key: [part[key] for part in parts if key in part] for part in parts for key in part}
    return {key: np.sum(own, 0) if key.startswith("total_") else np.concatenate(own) for key, own in found.items()}


def of_images(records: Records, rows: np.ndarray) -> Records:
    """What has a row for each image is cut down to `rows`. Totals and pictures stay as they are."""
    return {key: value[rows] if is_by_image(key) else value for key, value in records.items()}


def is_by_image(key: str) -> bool:
    return not (key.startswith("total_") or key == "previews")


def metrics_of(task: Task, records: Records) -> dict[str, float]:
    if not np.isfinite(records["loss"]).all():
        raise UserError(NOT_FINITE)
    return {key: float(value) for key, value in task.metrics(records).items()} if records["known"].any() else {}


def _preview(task: DenseTask, image: Tensor, truth: Tensor, predicted: Tensor) -> Tensor:
    maps = (task.colours(values.cpu().numpy(), truth.cpu().numpy()) for values in (truth, predicted))
    return torch.from_numpy(preview_row(image.permute(1, 2, 0).cpu().numpy(), *maps))
