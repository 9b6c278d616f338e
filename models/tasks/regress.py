"""One or more numbers for each image. The head learns them standardised; NaN is unknown."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from selfsight.data.sets.table_targets import Numbers
from selfsight.models.tasks.multilabel import WHOLE_IMAGE
from selfsight.models.tasks.task import HIGHER, LOWER, Records, State, Table, Task, TaskOptions
from selfsight.utils.errors import UserError


class Regress(Task[TaskOptions]):
    kind = Numbers.kind
    directions: ClassVar = {"rmse": LOWER, "mae": LOWER, "r2": HIGHER}
    recipe: ClassVar = WHOLE_IMAGE | {"aa": "none"}
    reuses_head = False  # its outputs are in the units of other data
    learns_in_state = True
    up_to_one = ("r2",)
    output_name = "values"
    problem_type = "regression"
    mean: Tensor
    std: Tensor
    loss_unit: Tensor

    def __init__(self, names: Sequence[str], state: State | None = None, options: TaskOptions | None = None) -> None:
        super().__init__(names, state, options)
        self.register_buffer("mean", torch.tensor(self.state.get("mean", [0.0])), persistent=False)
        self.register_buffer("std", torch.tensor(self.state.get("std", [1.0])), persistent=False)
        # Where the mean and std are folded into the head, this keeps the loss what it was in training.
        self.register_buffer("loss_unit", torch.tensor(self.state.get("loss_unit", [1.0])), persistent=False)

    @classmethod
    def study(cls, targets: np.ndarray, names: Sequence[str], options: TaskOptions) -> State:
        if np.isnan(targets).all(0).any():
            raise UserError("A label column has no number for any training image. Leave it out of --label_column.")
        mean, std = np.nanmean(targets, 0, np.float64), np.nanstd(targets, 0, np.float64)
        if (is_lost := (np.nanmax(targets, 0) > np.nanmin(targets, 0)) & (std < 1e-5 * np.abs(mean))).any():
            raise UserError(
                f"The numbers of the column {names[is_lost.argmax()]!r}, near {np.extract(is_lost, mean)[0]:.0f}, "
                "differ too little for float32, which has seven digits. Subtract an offset from them."
            )
        return {"mean": mean.tolist(), "std": np.where(std > 0, std, 1).tolist()}

    @classmethod
    def fold_state(cls, weight: Tensor, bias: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """So that every export gives numbers in their own units."""
        if cls is not Regress:  # a subclass may read the outputs in another way
            return weight, bias, state
        mean, std = torch.tensor(state["mean"]), torch.tensor(state["std"])
        return weight * std.view(-1, *[1] * (weight.ndim - 1)), bias * std + mean, {"loss_unit": std.tolist()}

    def is_known(self, targets: Tensor) -> Tensor:
        return ~targets.isnan()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ((outputs - ((targets - self.mean) / self.std).nan_to_num()) / self.loss_unit).square()

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs * self.std + self.mean

    def _by_column(self, records: Records) -> np.ndarray:
        """(columns, 4): known images, RMSE, MAE and R²."""
        from sklearn import metrics

        rows = []
        for truth, predicted in zip(
            records["truth"].T.astype(float), records["predicted"].T.astype(float), strict=True
        ):
            pair = truth[~np.isnan(truth)], predicted[~np.isnan(truth)]
            scores = (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
            rows.append((len(pair[0]), *(score(*pair) if len(pair[0]) > 1 else np.nan for score in scores)))
        return np.array(rows)

    def metrics(self, records: Records) -> dict[str, float]:
        return dict(zip(self.directions, np.nanmean(self._by_column(records), 0)[1:].tolist(), strict=True))

    def per_class(self, records: Records) -> Table:
        rows = zip(self.names, self._by_column(records).tolist(), strict=True)
        return ("class", "images", "rmse", "mae", "r2"), [
            (name, int(known), *scores) for name, (known, *scores) in rows
        ]
