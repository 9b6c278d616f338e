"""Any number of labels for each image. A target is 1, 0, or -1 for unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from selfsight.data.sets.table_targets import MultiLabels
from selfsight.data.sets.targets import TargetOptions, Targets
from selfsight.models.tasks.task import HIGHER, BalancedOptions, Records, State, Table, Task, mean_percent
from selfsight.utils.errors import UserError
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
    is_calibrated = True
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
            if 0 < truth.sum() < len(truth):  # without a 0, any model would get 100
                precision, area = metrics.average_precision_score(truth, scores), metrics.roc_auc_score(truth, scores)
                rows.append((len(truth), truth.sum(), precision, area, metrics.f1_score(truth, scores > 0.5)))
            else:
                rows.append((len(truth), truth.sum(), np.nan, np.nan, np.nan))
        return np.array(rows)

    def metrics(self, records: Records) -> dict[str, float]:
        return dict(zip(self.directions, map(mean_percent, self._by_label(records).T[2:]), strict=True))

    def unscored(self, records: Records) -> list[str]:
        has_both = (records["truth"] == 0).any(0) & (records["truth"] == 1).any(0)
        return [name for name, is_scored in zip(self.names, has_both, strict=True) if not is_scored]

    def require_scorable(self, targets: Targets, count: int, title: str) -> None:
        if len(self.unscored({"truth": targets.sample()})) == len(self.names):
            raise UserError(
                f"No label has both a 1 and a 0 among the {title} images, so none can be scored: "
                f"{', '.join(self.names[:5])}. A blank is unknown; write 0 where a label does not apply."
            )

    def calibration_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_known = self.is_known(targets)
        smoothed = (targets * len(targets) + 1) / (len(targets) + 2)
        return F.binary_cross_entropy_with_logits(outputs[is_known], smoothed[is_known])

    def per_class(self, records: Records) -> Table:
        rows = [
            (name, int(known), int(positive), *(None if np.isnan(score) else round(100 * score, 3) for score in scores))
            for name, (known, positive, *scores) in zip(self.names, self._by_label(records).tolist(), strict=True)
        ]
        return ("class", "images", "positive", "ap", "auroc", "f1"), rows
