"""What the tasks with a target for each pixel share: their recipes, views and heads, and inference in windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from selfsight.data.sets.targets import TargetOptions
from selfsight.data.views.dense import CentreWindow, DenseTransform, DenseView, WholeView
from selfsight.data.views.transforms import CentreView, RandomView, Transform
from selfsight.models.tasks import recipes
from selfsight.models.tasks.heads import enlarged
from selfsight.models.tasks.task import Task, TaskOptions
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings.declaration import flag


@dataclass(frozen=True)
class DenseOptions(TaskOptions):
    scale_to: str = flag(
        "segment, depth: shrink an image to cover --img_size, or keep its pixels and work in windows (default: fit, "
        "unless that would lose thin shapes)",
        "fit",
        choices=["fit", "native"],
    )
    target_name: str | None = flag(
        "segment, depth: where an image has several target files, a part of the name of the one to use", metavar="TEXT"
    )
    target_orientation: str | None = flag(
        "segment, depth: whether the targets of photos with an EXIF orientation lie as those are shown, or as stored",
        choices=["shown", "stored"],
    )

    def for_reading(self) -> TargetOptions:
        return TargetOptions(target_name=self.target_name, target_orientation=self.target_orientation)


OwnOptions = TypeVar("OwnOptions", bound=DenseOptions)


class DenseTask(Task[OwnOptions]):
    """`outputs` are (B, K, H, W), at the size of the targets."""

    Options: ClassVar[type[TaskOptions]] = DenseOptions
    recipe: ClassVar = {
        "optimizer": "adamw",
        "batch_size": 16,
        "grad_accumulate": 1,
        "crop_min": 0.25,
        "ema": 0.0,
        "rep_aug": 1,
    }
    refuses = ("aa", "reprob", "pool")
    fine_tuning_head = "pyramid"
    sparse_inputs: ClassVar[tuple[int, ...]] = ()  # in images of so many channels, the last has gaps and is not blended

    @classmethod
    def fine_tuning_recipe(cls, model: str) -> dict[str, Any]:
        own = {"base_lr": 8e-3, "encoder_lr": 0.1, "weight_decay": 0.05, "max_epoch": 50, "wp_epoch": 2}
        return super().fine_tuning_recipe(model) | own

    @classmethod
    def probing_recipe(cls, model: str, head: str) -> dict[str, Any]:
        return {**recipes.probing(model, "linear_map"), **cls.recipe}

    @classmethod
    def probing_head(cls, head: str) -> str:
        if head != "linear":
            raise UserError("A task with a target for each pixel has a linear head of its own. Leave out --head.")
        return "linear_map"

    def training_view(self, view: RandomView, channels: int) -> Transform:
        return self._dense(DenseView, view, channels)

    def evaluation_view(self, view: CentreView, channels: int) -> Transform:
        return self._dense(WholeView, view, channels)

    def cached_view(self, view: CentreView, channels: int) -> Transform:
        return self._dense(CentreWindow, view, channels)

    def _dense(self, kind: type[DenseTransform], view: Transform, channels: int) -> Transform:
        return kind.like(view, scale_to=self.options.scale_to, has_sparse_channel=channels in self.sparse_inputs)

    def at_size(self, outputs: Tensor, size: Sequence[int]) -> Tensor:
        return enlarged(outputs, size)

    def infer(self, logits_of: Callable[[Batch], Tensor], batch: Batch, window: Sequence[int]) -> Tensor:
        """Of one whole image, at the size of its file."""
        size = batch["targets"].shape[1:] if "targets" in batch else batch["shape"][0].tolist()
        outputs = in_windows(lambda images: logits_of({"images": images}).flatten(1, 2), batch["images"], window)
        return enlarged(outputs, size).unflatten(1, (-1, len(self.names)))

    def colours(self, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """(H, W, 3) for a picture of a target or a prediction (H, W), on the scale of `truth`. Unknown is black."""
        raise NotImplementedError

    def save_prediction(self, predicted: np.ndarray, folder: Path, stem: str) -> Path:
        """For tools.predict. Returns the file."""
        np.save(file := folder / f"{stem}.npy", predicted)
        return file


def in_windows(outputs_of: Callable[[Tensor], Tensor], image: Tensor, size: Sequence[int], at_once: int = 8) -> Tensor:
    """(1, C, H, W) to (1, K, H, W). Windows of `size` overlap by a third or more, and their outputs are averaged."""
    starts = [
        sorted({*range(0, whole - side, max(2 * side // 3, 1)), whole - side})
        for whole, side in zip(image.shape[2:], size, strict=True)
    ]
    windows = [(..., slice(top, top + size[0]), slice(left, left + size[1])) for top, left in product(*starts)]
    total, counts = None, image.new_zeros(image.shape[2:], dtype=torch.float32)
    for first in range(0, len(windows), at_once):
        some = windows[first : first + at_once]
        for window, outputs in zip(some, enlarged(outputs_of(torch.cat([image[w] for w in some])), size), strict=True):
            total = outputs.new_zeros(1, len(outputs), *image.shape[2:]) if total is None else total
            total[window] += outputs
            counts[window] += 1
    assert total is not None
    return total / counts
