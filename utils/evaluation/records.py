"""Runs a model over a set, and keeps for each image what its task's metrics need."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Records, Task
from selfsight.utils.batch import Batch
from selfsight.utils.errors import NONE_READABLE, NOT_FINITE, UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.report import preview_row

PREVIEWS = 6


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
    heads: dict[int, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for batch in batches:
        targets, further = batch["targets"], {"items": batch["items"]}
        with job.compute.autocast():
            if summarises:
                outputs, further["features"] = model.summarised(batch, loader.view.size)
            else:
                outputs = model.outputs(batch, loader.view.size)
        further["known"] = task.is_known(targets).reshape(len(targets), -1).sum(1)
        for head, of_head in enumerate(outputs.unbind(1)):
            found = further | {"loss": task.loss_sums(of_head, targets)} | task.record(of_head, targets)
            if to_calibrate and task.is_calibrated:
                found |= {"logits": of_head, "targets": targets}
            if isinstance(task, DenseTask) and int(batch["items"][0]) in shown:
                found["previews"] = _preview(task, batch, of_head)
            for key, value in found.items():
                own = heads[head][key]
                own.append(value + own.pop() if key.startswith("total_") and own else value)
    on_rank = [
        {key: np.concatenate([part.cpu().numpy() for part in parts]) for key, parts in own.items()}
        for own in heads.values()
    ]
    if not (of_ranks := list(filter(None, job.world.gather(on_rank)))):
        raise UserError(NONE_READABLE)
    return [joined(parts) for parts in zip(*of_ranks, strict=True)]


def joined(parts: Sequence[Records]) -> Records:
    """Of several sets of images."""
    found = {key: [part[key] for part in parts if key in part] for part in parts for key in part}
    return {key: np.sum(own, 0) if key.startswith("total_") else np.concatenate(own) for key, own in found.items()}


def of_images(records: Records, rows: np.ndarray) -> Records:
    """What has a row for each image is cut down to `rows`. Totals and pictures stay as they are."""
    is_whole = {key: key.startswith("total_") or key == "previews" for key in records}
    return {key: value if is_whole[key] else value[rows] for key, value in records.items()}


def metrics_of(task: Task, records: Records) -> dict[str, float]:
    if not np.isfinite(records["loss"]).all():
        raise UserError(NOT_FINITE)
    return {key: float(value) for key, value in task.metrics(records).items()} if records["known"].any() else {}


def _preview(task: DenseTask, batch: Batch, outputs: Tensor) -> Tensor:
    tensors = (batch["images"][0].permute(1, 2, 0), batch["targets"][0], task.predict(outputs)[0])
    image, truth, predicted = (tensor.cpu().numpy() for tensor in tensors)
    return torch.from_numpy(preview_row(image, *(task.colours(values, truth) for values in (truth, predicted))))
