"""A depth for each pixel, in metres. The head learns its logarithm; a target of 0 is not valid."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import cv2
import numpy as np
import torch
from torch import Tensor

from selfsight.data.errors import UnreadableImage
from selfsight.data.sets.pixel_targets import Depths
from selfsight.data.sets.targets import TargetOptions, Targets
from selfsight.models.tasks.dense import DenseOptions, DenseTask
from selfsight.models.tasks.task import HIGHER, LOWER, Records, State, Table
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import flag


@dataclass(frozen=True)
class DepthOptions(DenseOptions):
    depth_scale: float | None = flag(
        "depth: the stored value that equals one metre (default: 1000 for integers, 1 for floats)",
        type=types.positive,
        metavar="X",
    )
    depth_range: Sequence[float] = flag(
        "depth: the range of valid depths in metres. Pixels outside it are ignored",
        TargetOptions.depth_range,
        type=types.amount,
        nargs=2,
        metavar=("LO", "HI"),
    )

    def for_reading(self) -> TargetOptions:
        return replace(super().for_reading(), depth_scale=self.depth_scale, depth_range=self.depth_range)


class Depth(DenseTask[DepthOptions]):
    kind = Depths.kind
    directions: ClassVar = {"rmse": LOWER, "abs_rel": LOWER, "delta1": HIGHER}
    Options = DepthOptions
    # A zoom would change how far things look, and not their depth.
    recipe: ClassVar = DenseTask.recipe | {"crop_min": 1.0, "hflip": 0.5}  # a mirrored scene is just as far away
    sparse_inputs = (2, 4)  # grey or RGB, and measured depth
    learns_in_state = True
    output_name = "depth"

    @classmethod
    def study(cls, targets: np.ndarray, names: Sequence[str], options: DepthOptions) -> State:
        if not (targets > 0).any():
            raise UserError("No depth lies within --depth_range. Check --depth_range and --depth_scale.")
        return {"mean_log": float(np.log(targets[targets > 0]).mean()), "range": list(options.depth_range)}

    def offset_from(self, state: State) -> float:
        return state["mean_log"] - self.state["mean_log"]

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

        errors = {
            "squared_error": (predicted - truth).square(),
            "relative_error": (predicted - truth).abs() / truth,
            "close_pixels": torch.maximum(predicted / truth, truth / predicted) < 1.25,
        }
        return {name: (values * is_valid).sum((1, 2)) for name, values in errors.items()}

    def require_scorable(self, targets: Targets, count: int, title: str) -> None:
        assert isinstance(targets, Depths)
        for item in range(count):
            log.debug("reading targets")
            with contextlib.suppress(UnreadableImage):
                if targets.read(item).any():
                    return
        raise UserError(
            f"No depth of the {count} {title} images lies within --depth_range. Check --depth_range and --depth_scale."
        )

    def _by_image(self, records: Records) -> dict[str, np.ndarray]:
        """NaN for an image without a valid pixel."""
        pixels = np.where(records["known"] > 0, records["known"], np.nan)
        return {
            "rmse": np.sqrt(records["squared_error"] / pixels),
            "abs_rel": records["relative_error"] / pixels,
            "delta1": 100 * records["close_pixels"] / pixels,
        }

    def metrics(self, records: Records) -> dict[str, float]:
        return {name: float(np.nanmean(values)) for name, values in self._by_image(records).items()}

    def per_image(self, records: Records) -> Table:
        scores = self._by_image(records)
        return tuple(scores), np.stack(list(scores.values()), axis=1).round(4).tolist()

    def colours(self, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
        shades = (255 * (values / max(float(truth.max()), 1e-6)).clip(0, 1)).astype(np.uint8)
        return cv2.applyColorMap(shades, cv2.COLORMAP_TURBO)[..., ::-1] * (values > 0)[..., None]
