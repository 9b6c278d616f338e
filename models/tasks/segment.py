"""A class for each pixel. A target of -1 is ignored."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from selfsight.data.sets.mask_rule import class_colours, predicted_palette
from selfsight.data.sets.mask_survey import SAMPLED_DRAWINGS
from selfsight.data.sets.pixel_targets import Masks
from selfsight.data.sets.targets import TargetOptions, Targets
from selfsight.models.tasks.dense import DenseOptions, DenseTask
from selfsight.models.tasks.task import HIGHER, Records, Table, mean_percent
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import flag, switch


@dataclass(frozen=True)
class SegmentOptions(DenseOptions):
    ignore_index: int | None = flag(
        "segment: the mask value of pixels to ignore (default: the nodata value, and 255 in masks of class indices)",
        type=types.integer,
        metavar="N",
    )
    mask_values: str | None = flag(
        "segment: how the values in a mask map to classes, as docs/tasks.md describes (default: detected from all "
        "masks)",
        choices=["indices", "levels", "colours", "binary", "soft"],
    )
    missing_is_background: bool = switch("segment: treat an image that has no mask as all background")

    def for_reading(self) -> TargetOptions:
        own = {name: getattr(self, name) for name in ("ignore_index", "mask_values", "missing_is_background")}
        return replace(super().for_reading(), **own)


class Segment(DenseTask[SegmentOptions]):
    kind = Masks.kind
    directions: ClassVar = {"miou": HIGHER, "pixel_acc": HIGHER}
    Options = SegmentOptions

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets.long(), ignore_index=-1, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.max(1).indices

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        predicted, count = self.predict(outputs), len(self.names)
        pairs = torch.where(targets >= 0, targets.long() * count + predicted, count**2).flatten(1)
        confusion = torch.zeros(len(pairs), count**2 + 1, dtype=torch.long, device=pairs.device)
        confusion = confusion.scatter_add_(1, pairs, torch.ones_like(pairs))[:, :-1].view(-1, count, count)
        return {
            "total_confusion": confusion.sum(0),
            "hits": confusion.diagonal(dim1=1, dim2=2).clone(),  # (B, classes), as the next two
            "true_pixels": confusion.sum(2),
            "predicted_pixels": confusion.sum(1),
        }

    def _iou(self, records: Records) -> np.ndarray:
        """For each class; NaN for one that is neither in the truth nor predicted."""
        hits = records["hits"].sum(0)
        with np.errstate(invalid="ignore"):
            return hits / (records["true_pixels"].sum(0) + records["predicted_pixels"].sum(0) - hits)

    def unscored(self, records: Records) -> list[str]:
        return [name for name, iou in zip(self.names, self._iou(records), strict=True) if np.isnan(iou)]

    def class_scores(self, records: Records) -> dict[str, float]:
        return {name: iou for name, _, iou in self.per_class(records)[1]}

    def require_scorable(self, targets: Targets, count: int, title: str) -> None:
        assert isinstance(targets, Masks)
        present = set(targets.classes_in_masks()) | ({targets.rule.background} if (targets.rows < 0).any() else set())
        if len(present) > 1 or (targets.source.is_drawn and count > SAMPLED_DRAWINGS):
            return
        lacking = [name for number, name in enumerate(self.names) if number not in present]
        raise UserError(
            f"The {title} masks have no pixel of {', '.join(lacking[:5])}, so a model that has learnt nothing would "
            "score 100. Add images that show those classes."
        )

    def metrics(self, records: Records) -> dict[str, float]:
        return {
            "miou": mean_percent(self._iou(records)),
            "pixel_acc": float(100 * records["hits"].sum() / records["known"].sum()),
        }

    def per_class(self, records: Records) -> Table:
        rows = zip(self.names, records["total_confusion"].sum(1).tolist(), self._iou(records).tolist(), strict=True)
        return ("class", "pixels", "iou"), [
            (name, pixels, round(100 * iou, 3)) for name, pixels, iou in rows if not np.isnan(iou)
        ]

    def per_image(self, records: Records) -> Table:
        return ("pixel_acc",), (100 * records["hits"].sum(1) / records["known"].clip(1)).round(3)[:, None].tolist()

    def confusion(self, records: Records) -> np.ndarray:
        return records["total_confusion"]

    def colours(self, values: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.vstack([class_colours(len(self.names)), np.zeros((1, 3), np.uint8)])[values]  # -1 takes the last

    def save_prediction(self, predicted: np.ndarray, folder: Path, stem: str) -> Path:
        """A PNG of class indices, with a palette if they fit one. That has the colours of the user's own masks."""
        palette = predicted_palette(self.names, self.state)
        mask = Image.fromarray(predicted.astype(np.uint16 if palette is None else np.uint8))
        if palette is not None:
            mask.putpalette(palette.tobytes())
        mask.save(file := folder / f"{stem}.png")
        return file
