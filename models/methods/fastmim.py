"""FastMIM (Guo et al. 2022): small images, masked in pixel space, with histograms of gradients as the targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.encoders.partial_block import PartialBlock
from selfsight.models.encoders.patches import as_mask, patchify, take, unpatchify
from selfsight.models.encoders.vit import (
    forward_vit,
    freeze_head,
    init_fixed_positions,
    init_xavier,
    is_vit,
    run_blocks,
)
from selfsight.models.methods.hog import BINS, cell_side, hog
from selfsight.models.methods.mae import LayerNorm
from selfsight.models.methods.masking import MaskedMethod, convnet_tokens, last_map
from selfsight.models.objective import MethodOptions, Normalise
from selfsight.utils.errors import UserError

GLYPH_SIDE = 15  # pixels for the histogram of one cell, in a picture


@dataclass(frozen=True)
class FastMIMOptions(MethodOptions):
    mask_ratio: float = 0.75
    decoder_dim: int = 256
    decoder_depth: int = 1
    decoder_heads: int = 8


class FastMIM(MaskedMethod):
    Options = FastMIMOptions
    default_img_size = 128
    descriptor = "HOG"
    descriptor_note = "Strokes run along the edges in each masked cell, averaged over the channels."

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "optimizer": "adamw",
            "betas": (0.9, 0.95),
            "base_lr": 1.5e-4,
            "weight_decay": 0.05,
            "max_epoch": 800,
            "wp_epoch": 20,
            "crop_min": 0.2,
        }

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        if is_vit(encoder):
            init_fixed_positions(encoder)

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: FastMIMOptions) -> None:
        super().__init__(encoder, normalise)
        if options.decoder_dim % options.decoder_heads:
            raise UserError(
                f"--decoder_dim {options.decoder_dim} must be a multiple of --decoder_heads {options.decoder_heads}."
            )
        self.size, self.is_vit = spec.img_size, is_vit(encoder)
        if self.is_vit:
            self.patch, width = encoder.patch_embed.patch_size[0], encoder.embed_dim
            encoder.pos_embed.requires_grad_(False)
            freeze_head(encoder)
        else:  # a patch is what one position of the last feature map stands for
            self.patch, width = last_map(encoder, spec, "FastMIM")
        patches = self.size[0] * self.size[1] // self.patch**2
        self.set_mask(patches, int(patches * (1 - options.mask_ratio)), options.mask_ratio)
        self.cell = cell_side(self.patch)
        self.mask_token = nn.Parameter(nn.init.normal_(torch.empty(1, spec.img_dim, 1, 1), std=0.02))  # a colour
        values = spec.img_dim * BINS * (self.patch // self.cell) ** 2
        self.decoder = HogDecoder(width, options.decoder_dim, options.decoder_depth, options.decoder_heads, values)
        init_xavier(self.decoder)

    def predict(self, images: Tensor, ids_shuffle: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        ids_masked = ids_shuffle[:, self.visible :]
        mask = as_mask(ids_masked, self.mask_cells).expand(-1, -1, self.patch**2)
        masked = torch.where(unpatchify(mask, self.patch, self.size), self.mask_token, images)  # (B, C, H, W)
        if self.is_vit:
            tokens = self.encoder.norm(forward_vit(self.encoder, masked)[-1])  # (B, prefix + patches, D)
        else:
            tokens = convnet_tokens(self.encoder, masked, self.patch)  # (B, patches, D)
        prefix = tokens.shape[1] - self.mask_cells
        return self.decoder(tokens, prefix + ids_masked, self.recompute), ids_masked

    def targets(self, images: Tensor, ids_masked: Tensor) -> Tensor:
        """(B, M, values), by channel, bin, cell row and cell column."""
        histograms = F.pixel_unshuffle(hog(images, self.cell), self.patch // self.cell)  # (B, values, rows, columns)
        return take(patchify(histograms, 1), ids_masked)

    def draw_descriptors(self, values: Tensor, ids_masked: Tensor) -> Tensor:
        """A stroke for each bin of each cell, as bright as the bin is full."""
        every_patch = values.new_zeros(len(values), self.mask_cells, values.shape[2])
        every_patch.scatter_(1, ids_masked[..., None].expand_as(values), values)
        grid = (self.size[0] // self.patch, self.size[1] // self.patch)
        histograms = F.pixel_shuffle(unpatchify(every_patch, 1, grid), self.patch // self.cell)
        histograms = histograms.unflatten(1, (-1, BINS)).mean(1).clamp(min=0)  # (B, 9, cell rows, cell columns)

        # A bin's angle is the gradient's, from the vertical. Its edge runs across that, so where this projection is 0.
        angles = (torch.arange(BINS, device=values.device)[:, None, None] + 0.5) * math.pi / BINS
        offsets = torch.arange(GLYPH_SIDE, device=values.device) - GLYPH_SIDE // 2
        strokes = (1 - (offsets * angles.sin() + offsets[:, None] * angles.cos()).abs()).clamp(min=0)  # (9, side, side)
        strokes = strokes * (offsets**2 + offsets[:, None] ** 2 < (GLYPH_SIDE // 2) ** 2)
        return F.conv_transpose2d(2 * histograms.square(), strokes[:, None], stride=GLYPH_SIDE)


class HogDecoder(nn.Module):
    """It adds no positions: the encoder has seen every patch in its place."""

    def __init__(self, encoder_width: int, width: int, depth: int, heads: int, values: int) -> None:
        super().__init__()
        self.embed = nn.Linear(encoder_width, width)
        self.blocks = nn.ModuleList(
            PartialBlock(width, heads, qkv_bias=True, norm_layer=LayerNorm) for _ in range(depth)
        )
        self.norm = LayerNorm(width)
        self.pred = nn.Linear(width, values)

    def forward(self, tokens: Tensor, wanted: Tensor, recompute: bool) -> Tensor:
        tokens = run_blocks(self.blocks, self.embed(tokens), wanted=wanted, recompute=recompute)[-1]
        return self.pred(self.norm(tokens))  # (B, M, values)
