"""One class for each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from selfsight.data.sets.targets import ClassLabels
from selfsight.models.tasks import recipes
from selfsight.models.tasks.mixup import Mixer
from selfsight.models.tasks.task import HIGHER, BalancedOptions, Records, State, Table, Task
from selfsight.utils.batch import Batch
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag

MAX_CONFUSION_CLASSES = 1000
TOP_CLASSES = 5


@dataclass(frozen=True)
class ClassifyOptions(BalancedOptions):
    mixup: float = flag(
        "classify: strength of mixup, which blends pairs of images; 0 turns it off",
        0.0,
        type=types.amount,
        metavar="ALPHA",
        scope=Scope.FINE_TUNING,
    )
    cutmix: float = flag(
        "classify: strength of CutMix, which pastes in a box from another image; 0 turns it off",
        1.0,
        type=types.amount,
        metavar="ALPHA",
        scope=Scope.FINE_TUNING,
    )
    smoothing: float = flag(
        "classify: amount of label smoothing", 0.1, type=types.below_one, metavar="X", scope=Scope.FINE_TUNING
    )
    loss: str = flag(
        "classify: the loss, either cross-entropy (ce) or binary cross-entropy (bce) (default: bce with --optimizer "
        "lamb, otherwise ce)",
        "ce",
        choices=["ce", "bce"],
        scope=Scope.FINE_TUNING,
    )


class Classify(Task[ClassifyOptions]):
    kind = ClassLabels.kind
    directions: ClassVar = {"acc1": HIGHER, "balanced_acc1": HIGHER, "f1": HIGHER, "auroc": HIGHER}
    Options = ClassifyOptions
    is_calibrated = True

    @classmethod
    def study(cls, targets: np.ndarray, names: Sequence[str], options: ClassifyOptions) -> State:
        if not options.balance_classes:
            return {}
        counts = np.bincount(targets, minlength=len(names))
        # Each class weighs the same in all, and the mean image 1.
        return {"class_weights": np.where(counts, len(targets) / np.count_nonzero(counts) / counts.clip(1), 0).tolist()}

    @classmethod
    def probing_recipe(cls, model: str, head: str) -> dict[str, Any]:
        return {**recipes.probing(model, head), **cls.recipe}

    def mixer(self, rep_aug: int) -> Mixer:
        own = self.options
        return Mixer(len(self.names), mixup=own.mixup, cutmix=own.cutmix, smoothing=own.smoothing, rep_aug=rep_aug)

    def before_step(self, micro_batches: Sequence[Batch]) -> None:
        """Every target is known, so the ranks need not count them."""

    def training_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if batch["targets"].is_floating_point():
            return self._soft_loss(logits[:, 0], batch["targets"])
        heads = logits.shape[1]
        logits, labels = logits.flatten(0, 1), batch["targets"].repeat_interleave(heads)
        if "class_weights" in self.state:
            return heads * (self.losses(logits, labels) * self.class_weights[labels]).mean()
        return heads * F.cross_entropy(logits, labels)

    def _soft_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Both are (B, K), as the mixer has blended the targets."""
        criterion = F.binary_cross_entropy_with_logits if self.options.loss == "bce" else F.cross_entropy
        if "class_weights" in self.state:
            losses = criterion(logits, targets, reduction="none").reshape(len(logits), -1).mean(1)
            return (losses * (targets * self.class_weights).sum(1)).mean()
        return criterion(logits, targets)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def prediction_table(self, predicted: Tensor) -> Table:
        top = predicted.topk(min(TOP_CLASSES, len(self.names)))
        header = [f"{word}_{place + 1}" for place in range(top.values.shape[1]) for word in ("class", "probability")]
        ranked = (zip(*row, strict=True) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return header, ([cell for label, p in row for cell in (self.names[label], round(p, 6))] for row in ranked)

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        top, probabilities = outputs.topk(min(5, outputs.shape[1])).indices, self.predict(outputs)
        found = {"truth": targets, "predicted": top[:, 0], "in_five": (top == targets[:, None]).any(1)}
        return found | {"confidence": probabilities.amax(1), "of_second_class": probabilities[:, 1]}

    def metrics(self, records: Records) -> dict[str, float]:
        """The same as scikit-learn's, whose checks of its input would take most of a jackknife's time."""
        truth, predicted = records["truth"], records["predicted"]
        images, guesses, right = (
            np.bincount(some, minlength=len(self.names)) for some in (truth, predicted, truth[truth == predicted])
        )
        found = {"acc1": 100 * int(right.sum()) / len(truth)}
        if len(self.names) >= 5:
            found["acc5"] = 100 * int(records["in_five"].sum()) / len(truth)
        is_present, is_met = images > 0, images + guesses > 0
        found["balanced_acc1"] = 100 * float(np.mean(right[is_present] / images[is_present]))
        found["f1"] = 100 * float(np.mean(2 * right[is_met] / (images + guesses)[is_met]))
        if len(self.names) == is_present.sum() == 2:
            from sklearn.metrics import roc_auc_score

            found["auroc"] = 100 * roc_auc_score(truth, records["of_second_class"])
        return found

    def image_scores(self, records: Records) -> Records:
        return {"acc1": records["truth"] == records["predicted"], "acc5": records["in_five"]}

    def unscored(self, records: Records) -> list[str]:
        return [self.names[label] for label in np.setdiff1d(np.arange(len(self.names)), records["truth"])]

    def calibration_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, label_smoothing=2 / (len(targets) + 2))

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
