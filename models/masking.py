"""What MAE, SimMIM and SparK share: patches, masks, and the loss on hidden pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import ModelError
from .objective import Batch, Method
from .vit import has_linear_patches


def to_patches(images: Tensor, side: int) -> Tensor:
    """(B, C, H, W) to (B, patches, side·side·C). Patches go row by row; pixels by row, column, channel."""
    batch, channels, height, width = images.shape
    grid = images.permute(0, 2, 3, 1).reshape(batch, height // side, side, width // side, side * channels)
    return grid.transpose(2, 3).reshape(batch, -1, side * side * channels)


def from_patches(patches: Tensor, side: int, size: tuple[int, int]) -> Tensor:
    """The inverse of to_patches."""
    grid = patches.reshape(len(patches), size[0] // side, size[1] // side, side, -1).transpose(2, 3)
    return grid.reshape(len(patches), *size, -1).permute(0, 3, 1, 2)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Each image's own rows. (B, N, D) and (B, K) to (B, K, D)."""
    starts = torch.arange(len(index), device=index.device)[:, None] * rows.shape[1]
    return rows.flatten(0, 1).index_select(0, (starts + index).flatten()).unflatten(0, index.shape)


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(patches, dim=-1, keepdim=True)
    return mean, (variance + 1e-6).sqrt()


class MaskedMethod(Method):
    """Predicts hidden pixels. A sample's "order" shuffles its cells; the first `visible` of them stay in view."""

    patch: int  # side of the squares that `predict` returns
    visible: int
    norm_pix_loss = False

    def set_mask(self, cells: int, visible: int, mask_ratio: float) -> None:
        if cells < 2:
            raise ModelError("The whole image is one patch, so there is nothing to hide. Use a larger --img_size.")
        if not 0 < visible < cells:
            raise ModelError(
                f"--mask_ratio {mask_ratio:g} hides {'none' if visible >= cells else 'all'} of the {cells} patches. "
                f"Use a value between {1 / cells:.3g} and {1 - 1 / cells:.3g}."
            )
        self.mask_cells, self.visible = cells, visible

    def predict(self, images: Tensor, order: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        """From normalised images to pixels (B, K, patch·patch·C), and the K hidden patches that they are for."""
        raise NotImplementedError

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(prediction, target)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        images = self.normalise(batch["images"])
        prediction, hidden = self.predict(images, batch["order"])
        target = take(to_patches(images, self.patch), hidden)
        if self.norm_pix_loss:
            mean, deviation = patch_statistics(target)
            target = (target - mean) / deviation
        return {"loss": self.distance(prediction.to(target.dtype), target)}

    def embed(self, images: Tensor) -> Tensor:
        if has_linear_patches(self.encoder):  # no loss trains the class token to sum up the image
            return self.encoder.forward_features(self.normalise(images))[:, 1:].mean(1)
        return super().embed(images)
