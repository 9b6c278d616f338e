"""A depth for each pixel, in metres. The head learns its logarithm; a target of 0 is not valid."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from selfsight.models.tasks.segment import DENSE_RECIPE
from selfsight.models.tasks.task import HIGHER, LOWER, Records, Table, Task
from selfsight.utils.errors import UserError


class Depth(Task):
    kind = "depth"
    directions: ClassVar = {"rmse": LOWER, "abs_rel": LOWER, "delta1": HIGHER}
    flags = ("depth_scale", "depth_range", "scale_to")
    recipe: ClassVar = DENSE_RECIPE | {"crop_min": 1.0}  # a zoom would change how far things look, and not their depth
    is_dense = True
    output_name = "depth"

    @classmethod
    def study(cls, targets: np.ndarray, chosen: Mapping[str, Any]) -> dict[str, Any]:
        if not (targets > 0).any():
            raise UserError("No depth lies within --depth_range. Check it, and --depth_scale.")
        return {"mean_log": float(np.log(targets[targets > 0]).mean()), "range": list(chosen["depth_range"])}

    def is_known(self, targets: Tensor) -> Tensor:
        return targets > 0

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each pixel's own, unlike the scale-invariant loss, which would depend on how the batch is split."""
        return (outputs[:, 0] + self.state["mean_log"] - targets.clamp(min=1e-6).log()).square()

    def predict(self, outputs: Tensor) -> Tensor:
        low, high = self.state["range"]
        return (outputs[:, 0] + self.state["mean_log"]).clamp(math.log(max(low, 1e-6)), math.log(high)).exp()

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        predicted, is_valid, truth = self.predict(outputs), targets > 0, targets.clamp(min=1e-6)

        def mean(values: Tensor) -> Tensor:
            return (values * is_valid).sum((1, 2)) / is_valid.sum((1, 2))  # NaN for an image without a valid pixel

        return {
            "rmse": mean((predicted - truth).square()).sqrt(),
            "abs_rel": mean((predicted - truth).abs() / truth),
            "delta1": 100 * mean(torch.maximum(predicted / truth, truth / predicted) < 1.25),
        }

    def metrics(self, records: Records) -> dict[str, float]:
        return {name: float(np.nanmean(records[name], dtype=np.float64)) for name in self.directions}

    def per_image(self, records: Records) -> Table:
        scores = np.stack([records[name] for name in self.directions], axis=1).astype(float)
        return tuple(self.directions), scores.round(4).tolist()
