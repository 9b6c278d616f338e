"""A class for each pixel. A target of -1 is ignored."""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.tasks.task import HIGHER, Records, Table, Task, mean_percent

DENSE_RECIPE = {
    "optimizer": "adamw",
    "batch_size": 16,
    "grad_accumulate": 1,
    "crop_min": 0.25,
    "ema": 0.0,
    "rep_aug": 1,
}


class Segment(Task):
    kind = "mask"
    directions: ClassVar = {"miou": HIGHER, "pixel_acc": HIGHER}
    flags = ("ignore_index", "scale_to")
    recipe: ClassVar = DENSE_RECIPE
    is_dense = True

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets.long(), ignore_index=-1, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.max(1).indices

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        predicted, count = self.predict(outputs), len(self.names)
        pairs = torch.where(targets >= 0, targets.long() * count + predicted, count**2).flatten()
        confusion = pairs.new_zeros(count**2 + 1).index_add_(0, pairs, torch.ones_like(pairs))
        return {"total_confusion": confusion[:-1].view(count, count), "right": (predicted == targets).sum((1, 2))}

    def _iou(self, records: Records) -> np.ndarray:
        """For each class; NaN for one that is neither in the truth nor predicted."""
        from sklearn import metrics

        confusion = records["total_confusion"]
        truth, predicted = confusion.nonzero()
        options = {
            "labels": np.arange(len(confusion)),
            "sample_weight": confusion[truth, predicted],
            "zero_division": 0,
        }
        iou = metrics.jaccard_score(truth, predicted, average=None, **options) if len(truth) else 0
        return np.where(confusion.sum(0) + confusion.sum(1) > 0, iou, np.nan)

    def metrics(self, records: Records) -> dict[str, float]:
        return {
            "miou": mean_percent(self._iou(records)),
            "pixel_acc": float(100 * records["right"].sum() / records["known"].sum()),
        }

    def per_class(self, records: Records) -> Table:
        rows = zip(self.names, records["total_confusion"].sum(1).tolist(), self._iou(records).tolist(), strict=True)
        return ("class", "pixels", "iou"), [
            (name, pixels, round(100 * iou, 3)) for name, pixels, iou in rows if not np.isnan(iou)
        ]

    def per_image(self, records: Records) -> Table:
        return ("pixel_acc",), (100 * records["right"] / records["known"].clip(1)).round(3)[:, None].tolist()

    def confusion(self, records: Records) -> np.ndarray:
        return records["total_confusion"]
