"""Any number of labels for each image. A target is 1, 0, or -1 for unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from selfsight.data.sets.table_targets import MultiLabels
from selfsight.data.sets.targets import TargetOptions
from selfsight.models.tasks.task import HIGHER, BalancedOptions, Records, State, Table, Task, mean_percent
from selfsight.utils.settings.declaration import flag

# A crop may cut away the very thing that a label or a number is about.
WHOLE_IMAGE = {"crop_min": 1.0, "crop_pct": 1.0, "crop_mode": "squash", "reprob": 0.0}


@dataclass(frozen=True)
class MultiLabelOptions(BalancedOptions):
    label_separator: str | None = flag(
        "multilabel: between the labels in a cell (default: |, ; or a comma)", metavar="MARK"
    )

    def for_reading(self) -> TargetOptions:
        return TargetOptions(label_separator=self.label_separator)


class MultiLabel(Task[MultiLabelOptions]):
    kind = MultiLabels.kind
    directions: ClassVar = {"map": HIGHER, "auroc": HIGHER, "f1": HIGHER}
    Options = MultiLabelOptions
    problem_type = "multi_label_classification"
    recipe: ClassVar = WHOLE_IMAGE

    @classmethod
    def study(cls, targets: np.ndarray, names: Sequence[str], options: MultiLabelOptions) -> State:
        if not options.balance_classes:
            return {}
        return {"class_weights": ((targets == 0).sum(0).clip(1) / (targets == 1).sum(0).clip(1)).tolist()}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = self.class_weights if self.training else None
        return F.binary_cross_entropy_with_logits(outputs, (targets == 1).float(), pos_weight=weights, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def _by_label(self, records: Records) -> np.ndarray:
        """(labels, 5): known and positive images, then AP, AUROC and F1, each NaN where it has no meaning."""
        from sklearn import metrics

        rows = []
        for truth, scores in zip(records["truth"].T, records["predicted"].T, strict=True):
            truth, scores = truth[truth >= 0], scores[truth >= 0]
            precision = metrics.average_precision_score(truth, scores) if truth.any() else np.nan
            area = metrics.roc_auc_score(truth, scores) if 0 < truth.sum() < len(truth) else np.nan
            f1 = metrics.f1_score(truth, scores > 0.5) if truth.any() else np.nan
            rows.append((len(truth), truth.sum(), precision, area, f1))
        return np.array(rows)

    def metrics(self, records: Records) -> dict[str, float]:
        return dict(zip(self.directions, map(mean_percent, self._by_label(records).T[2:]), strict=True))

    def per_class(self, records: Records) -> Table:
        rows = [
            (name, int(known), int(positive), *(None if np.isnan(score) else round(100 * score, 3) for score in scores))
            for name, (known, positive, *scores) in zip(self.names, self._by_label(records).tolist(), strict=True)
        ]
        return ("class", "images", "positive", "ap", "auroc", "f1"), rows
