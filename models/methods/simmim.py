"""SimMIM (Xie et al. 2021): the encoder sees every position, and one linear layer predicts the masked pixels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.encoders.patches import as_mask, patchify, take, unpatchify
from selfsight.models.encoders.vit import can_mask_patches, forward_vit, freeze_head
from selfsight.models.methods.masking import MaskedMethod, convnet_tokens, last_map
from selfsight.models.objective import MethodOptions, Normalise


def square_side(size: tuple[int, int], unit: int) -> int:
    """32 pixels at 224. Smaller images get smaller squares, so that seven still fit along the short side."""
    fitting = [
        side for side in range(unit, 33, unit) if size[0] % side == size[1] % side == 0 and 7 * side <= min(size)
    ]
    return max(fitting, default=unit)


@dataclass(frozen=True)
class SimMIMOptions(MethodOptions):
    mask_ratio: float = 0.6


class SimMIM(MaskedMethod):
    Options = SimMIMOptions

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "optimizer": "adamw",
            "betas": (0.9, 0.999),
            "base_lr": 5e-5,
            "weight_decay": 0.05,
            "max_grad_norm": 5.0,
            "max_epoch": 400,
            "wp_epoch": 10,
            "crop_min": 0.67,
        }

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: SimMIMOptions) -> None:
        super().__init__(encoder, normalise)
        self.size, self.is_vit = spec.img_size, can_mask_patches(encoder)
        if self.is_vit:
            self.patch = self.stride = encoder.patch_embed.patch_size[0]
            self.square, width = square_side(self.size, self.patch), encoder.embed_dim
            self.mask_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
            freeze_head(encoder)
        else:
            self.stride, width = last_map(encoder, spec, "SimMIM")
            self.patch = self.square = square_side(self.size, 1)
        squares = (self.size[0] // self.square) * (self.size[1] // self.square)
        self.set_mask(squares, squares - math.ceil(round(squares * options.mask_ratio, 6)), options.mask_ratio)
        self.pred = nn.Linear(width, self.stride**2 * spec.img_dim)

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(prediction, target)

    def predict(self, images: Tensor, ids_shuffle: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        ids_masked = self._patches_in(ids_shuffle[:, self.visible :])
        mask = as_mask(ids_masked, self.size[0] * self.size[1] // self.patch**2)  # (B, patches, 1)
        if self.is_vit:
            vit = self.encoder
            tokens = forward_vit(vit, images, mask=mask, mask_token=self.mask_token)[-1]  # (B, prefix + patches, D)
            return self.pred(vit.norm(take(tokens, vit.num_prefix_tokens + ids_masked))), ids_masked
        blanked = unpatchify(patchify(images, self.patch).masked_fill(mask, 0), self.patch, self.size)
        pixels = unpatchify(self.pred(convnet_tokens(self.encoder, blanked, self.stride)), self.stride, self.size)
        return take(patchify(pixels, self.patch), ids_masked), ids_masked

    def _patches_in(self, squares: Tensor) -> Tensor:
        """(B, K) squares to the (B, K·r·r) patches that they cover, r along each side."""
        ratio, per_row = self.square // self.patch, self.size[1] // self.square
        within = torch.arange(ratio, device=squares.device)
        rows = (squares // per_row * ratio)[..., None, None] + within[:, None]
        columns = (squares % per_row * ratio)[..., None, None] + within
        return (rows * per_row * ratio + columns).flatten(1)
