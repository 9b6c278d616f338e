"""What the masked methods share: the mask, and the loss on masked patches."""

import math

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.encoders.patches import patchify, take
from selfsight.models.encoders.sizes import require_divisible
from selfsight.models.encoders.vit import can_mask_patches, forward_vit
from selfsight.models.objective import Method, freeze_unused
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError


def last_map(encoder: Encoder, spec: EncoderSpec, method: str) -> tuple[int, int]:
    """The stride and the channels of a ConvNet's last feature map. Freezes the layers that come after it."""
    last = freeze_unused(encoder, spec, encoder.forward_features)
    if isinstance(encoder, VisionTransformer) or last.ndim != 4 or last.shape[1] != encoder.num_features:
        raise UserError(f"{method} needs a plain ViT or a ConvNet, and {spec.model} is neither. Use --method moco.")
    stride = 2 ** round(math.log2(max(spec.img_size) / max(last.shape[2:])))
    require_divisible(spec.img_size, stride, f"the stride of {spec.model}")
    return stride, last.shape[1]


def convnet_tokens(encoder: Encoder, images: Tensor, stride: int) -> Tensor:
    """A ConvNet's last feature map as (B, positions, D)."""
    last, grid = encoder.forward_features(images), (images.shape[2] // stride, images.shape[3] // stride)
    if last.shape[2:] != grid:  # nets without padding, such as Inception, end a little smaller
        last = F.interpolate(last, grid, mode="bilinear")
    return last.flatten(2).mT


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(patches, dim=-1, keepdim=True)
    return mean, (variance + 1e-6).sqrt()


def require_partial_mask(cells: int, visible: int, mask_ratio: float) -> None:
    if cells < 2:
        raise UserError("The whole image is one patch, so there is nothing to mask. Use a larger --img_size.")
    if not 0 < visible < cells:
        raise UserError(
            f"--mask_ratio {mask_ratio:g} masks {'none' if visible >= cells else 'all'} of the {cells} patches. "
            f"Use a value between {1 / cells:.3g} and {1 - 1 / cells:.3g}."
        )


def mean_patch(vit: VisionTransformer, images: Tensor) -> Tensor:
    """(B, D), after the final norm."""
    return vit.norm(forward_vit(vit, images)[-1])[:, vit.num_prefix_tokens :].mean(1)


class MaskedMethod(Method):
    """Predicts masked pixels. Of the mask units in a sample's "ids_shuffle", the first `visible` stay in view."""

    patch: int  # side of the squares that `predict` returns
    visible: int
    norm_pix_loss = False
    descriptor = ""  # what it predicts, if not pixels
    descriptor_note = ""  # on how to read a picture of that

    def set_mask(self, cells: int, visible: int, mask_ratio: float) -> None:
        require_partial_mask(cells, visible, mask_ratio)
        self.mask_cells, self.visible = cells, visible

    def predict(self, images: Tensor, ids_shuffle: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        """From normalised images to pixels (B, K, patch·patch·C), and the K masked patches that they are for."""
        raise NotImplementedError

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(prediction, target)

    def targets(self, images: Tensor, ids_masked: Tensor) -> Tensor:
        """What `predict` should return for these patches of normalised images."""
        target = take(patchify(images, self.patch), ids_masked)
        if self.norm_pix_loss:
            mean, std = patch_statistics(target)
            target = (target - mean) / std
        return target

    def draw_descriptors(self, values: Tensor, ids_masked: Tensor) -> Tensor:
        """From targets or predictions that are no pixels, (B, K, values), to grey images (B, 1, h, w)."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        images = self.normalise(batch["images"])
        prediction, ids_masked = self.predict(images, batch["ids_shuffle"])
        return {"loss": self.forward_loss(images, prediction, ids_masked)}

    def forward_loss(self, images: Tensor, prediction: Tensor, ids_masked: Tensor) -> Tensor:
        target = self.targets(images, ids_masked)
        return self.distance(prediction.to(target.dtype), target)

    def embed(self, images: Tensor) -> Tensor:
        if can_mask_patches(self.encoder):  # no loss trains the class token to sum up the image
            return mean_patch(self.encoder, self.normalise(images))
        return super().embed(images)
