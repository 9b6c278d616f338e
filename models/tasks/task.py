"""What a supervised task declares: its targets, its loss, its predictions and its metrics."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

Records = dict[str, np.ndarray]  # by name, a row for each image. A name that starts with "total_" is summed instead
Table = tuple[Sequence[str], Iterable[Sequence[Any]]]  # header and rows
HIGHER, LOWER = 1, -1


class Task(nn.Module):
    """`outputs` are (B, K), or for a dense task (B, K, H, W) at the size of the targets."""

    kind: ClassVar[str]  # of its targets, as data.layouts reads them
    directions: ClassVar[Mapping[str, int]]  # of each metric that may decide, the default first
    flags: ClassVar[tuple[str, ...]] = ()  # that only it takes
    recipe: ClassVar[Mapping[str, Any]] = {}  # where it departs from classification
    is_dense: ClassVar[bool] = False
    output_name: ClassVar[str] = "logits"  # in ONNX. Anything but logits is what `predict` gives
    class_weights: Tensor

    def __init__(self, names: Sequence[str], state: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.names, self.state = list(names), dict(state or {})  # `state` is plain data, and travels with the weights
        self.register_buffer("class_weights", torch.tensor(self.state.get("class_weights", [1.0])), persistent=False)

    @classmethod
    def study(cls, targets: np.ndarray, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Its `state`, from training targets and the flags."""
        return {}

    def is_known(self, targets: Tensor) -> Tensor:
        return targets >= 0

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each target value. Where that is unknown it may be anything finite."""
        raise NotImplementedError

    def loss_sums(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(B,), over the known values."""
        return (self.losses(outputs, targets) * self.is_known(targets)).reshape(len(outputs), -1).sum(1)

    def predict(self, outputs: Tensor) -> Tensor:
        """What users want: probabilities, values in their own units, class indices or metres."""
        raise NotImplementedError

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What `metrics` needs of a batch."""
        return {"predicted": self.predict(outputs), "truth": targets}

    def metrics(self, records: Records) -> dict[str, float]:
        raise NotImplementedError

    def per_class(self, records: Records) -> Table | None:
        return None

    def per_image(self, records: Records) -> Table:
        """Each image's prediction beside its truth."""
        header = [f"{name}_{part}" for name in self.names for part in ("truth", "predicted")]
        pairs = np.stack([records["truth"], records["predicted"]], axis=2).reshape(len(records["truth"]), -1)
        return header, ([None if np.isnan(value) else float(f"{value:.6g}") for value in row] for row in pairs.tolist())

    def confusion(self, records: Records) -> np.ndarray | None:
        """(truth, predicted)."""
        return None


def mean_percent(values: Iterable[float]) -> float:
    """Over the classes that have a value."""
    defined = [value for value in values if not np.isnan(value)]
    return 100 * float(np.mean(defined)) if defined else float("nan")
