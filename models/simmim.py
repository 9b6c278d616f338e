"""SimMIM (Xie et al. 2021): the encoder sees every position, and one linear layer predicts the hidden pixels."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn

from .encoders import Encoder, EncoderSpec
from .errors import ModelError, require_divisible
from .masking import MaskedMethod, from_patches, take, to_patches
from .objective import Normalise, freeze_unused
from .vit import embed_patches, has_linear_patches, run, with_class_token


def square_side(size: tuple[int, int], unit: int) -> int:
    """32 pixels at 224. Smaller images get smaller squares, so that seven still fit along the short side."""
    fitting = [
        side for side in range(unit, 33, unit) if size[0] % side == size[1] % side == 0 and 7 * side <= min(size)
    ]
    return max(fitting, default=unit)


class SimMIM(MaskedMethod):
    flags = ("mask_ratio",)

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "mask_ratio": 0.6,
            "optimizer": "adamw",
            "betas": (0.9, 0.999),
            "base_lr": 5e-5,
            "weight_decay": 0.05,
            "max_grad_norm": 5.0,
            "max_epoch": 400,
            "wp_epoch": 10,
            "crop_min": 0.67,
        }

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, *, mask_ratio: float) -> None:
        super().__init__(encoder, normalise)
        self.size, self.is_vit = spec.img_size, has_linear_patches(encoder)
        if self.is_vit:
            self.patch = self.stride = encoder.patch_embed.patch_size[0]
            self.square, width = square_side(self.size, self.patch), encoder.embed_dim
            self.mask_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
        else:
            last = freeze_unused(encoder, spec, encoder.forward_features)
            if isinstance(encoder, VisionTransformer) or last.ndim != 4 or last.shape[1] != encoder.num_features:
                raise ModelError(
                    f"SimMIM needs a plain ViT or a ConvNet, and {spec.model} is neither. Use --method moco."
                )
            self.stride, width = 2 ** round(math.log2(max(self.size) / max(last.shape[2:]))), last.shape[1]
            require_divisible(self.size, self.stride, f"the stride of {spec.model}")
            self.patch = self.square = square_side(self.size, 1)
            self.map_size = (self.size[0] // self.stride, self.size[1] // self.stride)
        cells = (self.size[0] // self.square) * (self.size[1] // self.square)
        self.set_mask(cells, cells - math.ceil(round(cells * mask_ratio, 6)), mask_ratio)
        self.pred = nn.Linear(width, self.stride**2 * spec.img_dim)

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(prediction, target)

    def predict(self, images: Tensor, order: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        hidden = self._patches_in(order[:, self.visible :])
        patches = to_patches(images, self.patch)
        is_hidden = torch.zeros_like(patches[..., :1], dtype=torch.bool)  # (B, N, 1)
        is_hidden.scatter_(1, hidden[..., None], True)
        if self.is_vit:
            vit = self.encoder
            tokens = torch.where(is_hidden, self.mask_token, embed_patches(vit, patches))
            tokens = with_class_token(vit, tokens + vit.pos_embed[:, 1:])  # (B, 1 + N, D)
            for block in vit.blocks:
                tokens = run(block, tokens, recompute=self.recompute)
            return self.pred(vit.norm(take(tokens, 1 + hidden))), hidden
        last = self.encoder.forward_features(from_patches(patches.masked_fill(is_hidden, 0), self.patch, self.size))
        if last.shape[2:] != self.map_size:  # nets without padding, such as Inception, end a little smaller
            last = F.interpolate(last, self.map_size, mode="bilinear")
        pixels = from_patches(self.pred(last.flatten(2).transpose(1, 2)), self.stride, self.size)  # (B, C, H, W)
        return take(to_patches(pixels, self.patch), hidden), hidden

    def _patches_in(self, squares: Tensor) -> Tensor:
        """(B, K) squares to the (B, K·r·r) patches that they cover, r along each side."""
        ratio, per_row = self.square // self.patch, self.size[1] // self.square
        within = torch.arange(ratio, device=squares.device)
        rows = (squares // per_row * ratio)[..., None, None] + within[:, None]
        columns = (squares % per_row * ratio)[..., None, None] + within
        return (rows * per_row * ratio + columns).flatten(1)
