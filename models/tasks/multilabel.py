"""Any number of labels for each image. A target is 1, 0, or -1 for unknown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.data.sets.table_targets import MultiLabels
from selfsight.data.sets.targets import TargetOptions, Targets
from selfsight.data.views.transforms import WHOLE_VIEW
from selfsight.models.tasks.ranking import label_scores
from selfsight.models.tasks.task import HIGHER, BalancedOptions, Records, State, Table, Task, mean_percent
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.declaration import flag

# A crop may cut away the very thing that a label or a number is about.
WHOLE_IMAGE = WHOLE_VIEW | {"crop_min": 1.0, "reprob": 0.0}
MOST_IN_COLUMNS = 50  # A report with more labels lists each image's own, and its likeliest.
LIKELIEST = 5
LABELS_AT_ONCE = 64


@dataclass(frozen=True)
class MultiLabelOptions(BalancedOptions):
    label_separator: str | None = flag(
        "multilabel: the character that separates the labels in a table's cell (default: |, a semicolon or a comma)",
        metavar="MARK",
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
        negatives, positives = targets.clip(1)  # as `MultiLabels.counts` has them
        return {"class_weights": (negatives / positives).tolist()} if options.balance_classes else {}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = self.class_weights if self.training else None
        return F.binary_cross_entropy_with_logits(outputs, (targets == 1).float(), pos_weight=weights, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Under the names that calibration reads, so that the one large array is held once."""
        return {"logits": outputs, "targets": targets.to(torch.int8)}

    def _labels(self, records: Records) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each one's logits and truth, (N,). Some are copied out at a time, since a column is slow to read."""
        for first in range(0, len(self.names), LABELS_AT_ONCE):
            log.debug("scoring labels")
            logits, truth = (records[key][:, first : first + LABELS_AT_ONCE].copy() for key in ("logits", "targets"))
            yield from zip(logits.T.copy(), truth.T.copy(), strict=True)  # which by now lie in the cache

    def _by_label(self, records: Records, blocks: np.ndarray | None = None) -> np.ndarray:
        """(labels, B, 3), as `label_scores` gives them."""
        unscored = np.full((1 if blocks is None else blocks.max() + 1, 3), np.nan)
        return np.stack(
            [label_scores(logits, truth, blocks) if 1 in truth else unscored for logits, truth in self._labels(records)]
        )

    def metrics(self, records: Records) -> dict[str, float]:
        return dict(zip(self.directions, map(mean_percent, self._by_label(records)[:, 0].T), strict=True))

    def replicates(self, records: Records, blocks: np.ndarray) -> dict[str, list[float]]:
        """`metrics` without each block of images in turn, for the cost of one ranking."""
        by_metric = self._by_label(records, blocks).T
        return {name: list(map(mean_percent, own)) for name, own in zip(MultiLabel.directions, by_metric, strict=True)}

    def unscored(self, records: Records) -> list[str]:
        labels = zip(self.names, self._labels(records), strict=True)
        return [name for name, (_, truth) in labels if not (0 in truth and 1 in truth)]

    def require_scorable(self, targets: Targets, count: int, title: str) -> None:
        assert isinstance(targets, MultiLabels)
        negatives, positives = targets.counts()
        if not (negatives * positives).any():
            cure = (
                "A blank is unknown; write 0 where a label does not apply." if positives.any() else "None has a label."
            )
            raise UserError(
                f"No label has both a 1 and a 0 among the {count} {title} images, so none can be scored: "
                f"{', '.join(self.names[:5])}. {cure}"
            )

    def calibration_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_known = self.is_known(targets).float()
        smoothed = (targets.float() * len(targets) + 1) / (len(targets) + 2)
        return F.binary_cross_entropy_with_logits(outputs, smoothed, is_known, reduction="sum") / is_known.sum()

    def per_class(self, records: Records) -> Table:
        counts = [(int((truth >= 0).sum()), int((truth == 1).sum())) for _, truth in self._labels(records)]
        rows = [
            (name, *own, *(None if np.isnan(score) else round(100 * score, 3) for score in scores))
            for name, own, scores in zip(self.names, counts, self._by_label(records)[:, 0].tolist(), strict=True)
        ]
        return ("class", "images", "positive", "ap", "auroc", "f1"), rows

    def per_image(self, records: Records) -> Table:
        logits, targets = torch.from_numpy(records["logits"]), records["targets"]
        if len(self.names) <= MOST_IN_COLUMNS:
            return super().per_image({"truth": targets, "predicted": self.predict(logits).numpy()})

        def listed(labels: list[int], own: Tensor) -> tuple[str, str]:
            probabilities = self.predict(own[labels]).tolist()
            return "|".join(self.names[label] for label in labels), "|".join(f"{p:.3g}" for p in probabilities)

        def row(own: Tensor, truth: np.ndarray) -> tuple[str, ...]:
            log.debug("report")
            present = np.flatnonzero(truth == 1).tolist()
            return *listed(present, own), *listed(own.topk(max(len(present), LIKELIEST)).indices.tolist(), own)

        return ("truth", "truth_probabilities", "likeliest", "likeliest_probabilities"), map(row, logits, targets)
