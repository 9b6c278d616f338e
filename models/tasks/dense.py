"""What the tasks with a target for each pixel share: their recipes, views and heads, and inference in tiles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor

from selfsight.data.sets.targets import TargetOptions
from selfsight.data.views.dense import CentreWindow, DenseTransform, DenseView, WholeView
from selfsight.data.views.transforms import CentreView, RandomView, Transform
from selfsight.models.tasks import recipes
from selfsight.models.tasks.heads import enlarged
from selfsight.models.tasks.task import Task, TaskOptions, finite_outputs
from selfsight.models.tasks.windows import Tile, in_tiles, stitched
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings.declaration import flag


@dataclass(frozen=True)
class DenseOptions(TaskOptions):
    scale_to: str = flag(
        "segment, depth: fit resizes each image to cover --img_size; native keeps its resolution, and works on "
        "windows of that size (default: fit, or native if resizing would lose thin shapes)",
        "fit",
        choices=["fit", "native"],
    )
    target_name: str | None = flag(
        "segment, depth: if an image has several masks or depth maps, use the one whose name contains TEXT",
        metavar="TEXT",
    )
    target_orientation: str | None = flag(
        "segment, depth: for photos with an EXIF orientation, whether the mask or depth map matches the photo as it "
        "is shown, or as it is stored",
        choices=["shown", "stored"],
    )

    def for_reading(self) -> TargetOptions:
        return TargetOptions(target_name=self.target_name, target_orientation=self.target_orientation)


OwnOptions = TypeVar("OwnOptions", bound=DenseOptions)


class DenseTask(Task[OwnOptions]):
    """`outputs` are (B, K, H, W), at the size of the targets.

    In evaluation they are those of one tile. So `record` gives sums over pixels, which are added up for each image.
    """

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
            raise UserError("A probe for masks or depth always uses its own linear head. Leave out --head.")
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

    def tiles(self, logits_of: Callable[[Batch], Tensor], batch: Batch, window: Sequence[int]) -> Iterator[Tile]:
        """(1, heads, K, rows, columns) for each part of one whole image, at the size of its file."""
        return in_tiles(lambda images: logits_of({"images": images}), batch["images"], window, _file_size(batch))

    def infer(self, logits_of: Callable[[Batch], Tensor], batch: Batch, window: Sequence[int]) -> Tensor:
        """All tiles at once, which takes four bytes for each class and pixel."""
        return stitched(self.tiles(logits_of, batch, window), _file_size(batch))

    def predict_image(self, logits_of: Callable[[Batch], Tensor], batch: Batch, window: Sequence[int]) -> Tensor:
        """(1, H, W) on the CPU, by the first head."""

        def predicted(tile: Tile) -> Tile:
            return tile._replace(values=self.predict(finite_outputs(tile.values)[:, 0]))

        return stitched(map(predicted, self.tiles(logits_of, batch, window)), _file_size(batch))

    def colours(self, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """(H, W, 3) for a picture of a target or a prediction (H, W), on the scale of `truth`. Unknown is black."""
        raise NotImplementedError

    def save_prediction(self, predicted: np.ndarray, folder: Path, stem: str) -> Path:
        """For tools.predict. Returns the file."""
        np.save(file := folder / f"{stem}.npy", predicted)
        return file


def _file_size(batch: Batch) -> Sequence[int]:
    return batch["targets"].shape[1:] if "targets" in batch else batch["shape"][0].tolist()
