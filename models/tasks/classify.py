"""One class for each image."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.tasks.task import HIGHER, Records, Table, Task

MAX_CONFUSION_CLASSES = 1000


class Classify(Task):
    kind = "class"
    directions: ClassVar = {"acc1": HIGHER, "balanced_acc1": HIGHER, "f1": HIGHER, "auroc": HIGHER}
    flags = ("balance_classes", "mixup", "cutmix", "smoothing", "loss")

    @classmethod
    def study(cls, targets: np.ndarray, chosen: Mapping[str, Any]) -> dict[str, Any]:
        if not chosen.get("balance_classes"):
            return {}
        counts = np.bincount(targets, minlength=chosen["num_classes"])
        # Each class weighs the same in all, and the mean image 1.
        return {"class_weights": np.where(counts, len(targets) / np.count_nonzero(counts) / counts.clip(1), 0).tolist()}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        top, probabilities = outputs.topk(min(5, outputs.shape[1])).indices, self.predict(outputs)
        found = {"truth": targets, "predicted": top[:, 0], "in_five": (top == targets[:, None]).any(1)}
        return found | {"confidence": probabilities.amax(1), "of_second_class": probabilities[:, 1]}

    def metrics(self, records: Records) -> dict[str, float]:
        from sklearn import metrics

        truth, predicted = records["truth"], records["predicted"]
        present = np.unique(truth)
        found = {"acc1": 100 * int((truth == predicted).sum()) / len(truth)}
        if len(self.names) >= 5:
            found["acc5"] = 100 * int(records["in_five"].sum()) / len(truth)
        found["balanced_acc1"] = 100 * metrics.recall_score(truth, predicted, labels=present, average="macro")
        found["f1"] = 100 * metrics.f1_score(truth, predicted, average="macro")
        if len(self.names) == len(present) == 2:
            found["auroc"] = 100 * metrics.roc_auc_score(truth, records["of_second_class"])
        return found

    def per_class(self, records: Records) -> Table:
        truth, count = records["truth"], len(self.names)
        images, right = (
            np.bincount(some, minlength=count).tolist() for some in (truth, truth[truth == records["predicted"]])
        )
        rows = zip(self.names, images, right, strict=True)
        return ("class", "images", "correct", "acc1"), [
            (name, n, hits, round(100 * hits / n, 3)) for name, n, hits in rows if n
        ]

    def per_image(self, records: Records) -> Table:
        rows = zip(*(records[key].tolist() for key in ("truth", "predicted", "confidence")), strict=True)
        return ("truth", "predicted", "probability"), ((self.names[a], self.names[b], round(p, 6)) for a, b, p in rows)

    def confusion(self, records: Records) -> np.ndarray | None:
        if (count := len(self.names)) > MAX_CONFUSION_CLASSES:
            return None
        return np.bincount(records["truth"] * count + records["predicted"], minlength=count**2).reshape(count, count)
