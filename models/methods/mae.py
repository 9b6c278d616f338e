"""Masked autoencoders (He et al. 2021), with the cross decoder of CrossMAE (Fu et al. 2024) as an option."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from selfsight.models.encoders.build import VITS, Encoder, EncoderSpec
from selfsight.models.encoders.partial_block import PartialBlock, attend
from selfsight.models.encoders.vit import (
    can_mask_patches,
    forward_vit,
    freeze_head,
    init_fixed_positions,
    init_xavier,
    run,
    run_blocks,
    sincos_table,
    zero_residual_branches,
)
from selfsight.models.methods.masking import MaskedMethod
from selfsight.models.objective import MethodOptions, Normalise, at_least_fp32, without_autocast
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag, switch

LayerNorm = partial(nn.LayerNorm, eps=1e-6)
# Encoder width: the decoder's width, heads and depth, and the cross decoder's depth.
DECODERS = {96: (64, 4, 1, 2), 192: (192, 3, 4, 4), 384: (256, 8, 8, 8), 768: (512, 16, 8, 12)}


def squared_correlation(features: Tensor) -> Tensor:
    """The mean over all pairs of channels of (B, D), as in Barlow Twins (Zbontar et al. 2021) but within one view."""
    with without_autocast(features.device):
        features = at_least_fp32(features)
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        standardised = (features - mean) / (variance + 1e-6).sqrt()
        squares = (standardised.T @ standardised / len(features)).square()  # (D, D)
        return (squares.sum() - squares.diagonal().sum()) / (squares.numel() - len(squares))


@dataclass(frozen=True)
class MAEOptions(MethodOptions):
    """The other masked methods take some of these flags too."""

    mask_ratio: float = flag("fraction of each image that is masked", 0.75, type=types.fraction, metavar="X")
    norm_pix_loss: bool = switch("normalise each target patch by its own mean and standard deviation")
    decoder: str = flag(
        "MAE's decoder: self uses self-attention, as in the paper; cross is CrossMAE's cheaper decoder",
        "self",
        choices=["self", "cross"],
        scope=Scope.FIXED,
    )
    decoder_dim: int = flag("width of the decoder", type=types.up_to(8192), metavar="N", scope=Scope.FIXED)
    decoder_depth: int = flag("number of blocks in the decoder", type=types.up_to(128), metavar="N", scope=Scope.FIXED)
    decoder_heads: int = flag(
        "number of attention heads in the decoder", type=types.up_to(256), metavar="N", scope=Scope.FIXED
    )
    predict_ratio: float | None = flag(
        "MAE: predict only this fraction of all patches (default: every masked patch; 0.25 with --decoder cross)",
        type=types.positive_fraction,
        metavar="X",
    )
    zero_init: bool = switch("MAE: initialise every block as the identity, which speeds up early training")
    decorrelation: float | None = flag(
        "MAE: weight of an extra loss that penalises correlation between the channels of the pooled features",
        type=types.amount,
        metavar="X",
    )

    @property
    def lr_factor(self) -> float:
        """CrossMAE's rule."""
        is_partial = self.decoder == "cross" and self.mask_ratio
        return self.predict_ratio / self.mask_ratio if is_partial and self.predict_ratio else 1.0

    def warning(self, images_on_rank: int) -> str | None:
        if self.decorrelation and images_on_rank < 16:
            return (
                f"--decorrelation measures correlations within each process's micro-batch, and {images_on_rank} images "
                "are too few for that. Raise --batch_size to give each process 16 or more."
            )
        return None


class MAE(MaskedMethod):
    Options = MAEOptions

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        is_cross = chosen.get("decoder") == "cross"
        width, heads, depth, cross_depth = DECODERS[min(VITS[spec.model].width, 768) if spec.model in VITS else 768]
        return {
            "decoder_dim": width,
            "decoder_depth": cross_depth if is_cross else depth,
            "decoder_heads": heads,
            "predict_ratio": min(0.25, chosen.get("mask_ratio", MAEOptions.mask_ratio)) if is_cross else None,
            "optimizer": "adamw",
            "betas": (0.9, 0.95),
            "base_lr": 1e-3,
            "weight_decay": 0.05,
            "max_epoch": 400,
            "wp_epoch": 40,
            "crop_min": 0.2,
        }

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        if can_mask_patches(encoder):
            init_fixed_positions(encoder)
            if chosen.get("zero_init"):
                zero_residual_branches(encoder.blocks)

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: MAEOptions) -> None:
        super().__init__(encoder, normalise)
        if not can_mask_patches(encoder):
            raise UserError(
                f"MAE needs a plain ViT with a linear patch embedding, which {spec.model} is not. Use another --method."
            )
        if options.decoder_dim % options.decoder_heads or options.decoder_dim % 4:
            raise UserError(
                f"--decoder_dim {options.decoder_dim} must be a multiple of 4 and of "
                f"--decoder_heads {options.decoder_heads}."
            )
        patches = encoder.patch_embed.num_patches
        self.set_mask(patches, int(patches * (1 - options.mask_ratio)), options.mask_ratio)
        self.patch, self.norm_pix_loss = encoder.patch_embed.patch_size[0], options.norm_pix_loss
        self.predicted, self.decorrelation = patches - self.visible, options.decorrelation
        encoder.pos_embed.requires_grad_(False)
        freeze_head(encoder)

        shape = (
            encoder,
            options.decoder_dim,
            options.decoder_depth,
            options.decoder_heads,
            self.patch**2 * spec.img_dim,
        )
        self.decoder = CrossDecoder(*shape) if options.decoder == "cross" else SelfDecoder(*shape)
        if options.predict_ratio:
            if options.predict_ratio > options.mask_ratio or int(patches * options.predict_ratio) < 1:
                raise UserError(
                    f"--predict_ratio is {options.predict_ratio:g}, and must lie between {1 / patches:.3g} and "
                    f"--mask_ratio {options.mask_ratio:g}. Give a --predict_ratio in that range."
                )
            self.predicted = int(patches * options.predict_ratio)
        if options.decoder == "cross" and options.predict_ratio:
            encoder.norm.requires_grad_(False)  # this decoder reads the blocks' outputs, not the final norm's
        init_xavier(self.decoder)
        if options.zero_init:
            zero_residual_branches(self.decoder.blocks)
            nn.init.zeros_(self.decoder.pred.weight)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if not self.decorrelation:
            return super().forward(batch)
        images = self.normalise(batch["images"])
        ids_keep, ids_masked = self.random_masking(batch["ids_shuffle"])
        latent = self.forward_encoder(images, ids_keep)
        loss = self.forward_loss(images, self.forward_decoder(latent, ids_keep, ids_masked), ids_masked)
        correlation = squared_correlation(latent[-1][:, -self.visible :].mean(1))
        return {"loss": loss + self.decorrelation * correlation, "correlation": correlation}

    def predict(self, images: Tensor, ids_shuffle: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        """`ids_shuffle` is (B, patches)."""
        ids_keep, ids_masked = self.random_masking(ids_shuffle, every_patch)
        latent = self.forward_encoder(images, ids_keep)
        return self.forward_decoder(latent, ids_keep, ids_masked), ids_masked

    def random_masking(self, ids_shuffle: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        """The patches that the encoder sees (B, K), and those to predict (B, M).

        The loader draws each image's shuffle, so that its mask is the same on any number of ranks.
        """
        len_keep = self.visible
        end = None if every_patch else len_keep + self.predicted
        return ids_shuffle[:, :len_keep], ids_shuffle[:, len_keep:end]

    def forward_encoder(self, images: Tensor, ids_keep: Tensor) -> list[Tensor]:
        """The layers that the decoder reads, each (B, prefix + K, D): all for the cross decoder, else the last."""
        if isinstance(self.decoder, CrossDecoder):
            return forward_vit(self.encoder, images, ids_keep=ids_keep, every_layer=True)
        return [self.encoder.norm(forward_vit(self.encoder, images, ids_keep=ids_keep)[-1])]

    def forward_decoder(self, latent: list[Tensor], ids_keep: Tensor, ids_masked: Tensor) -> Tensor:
        """The pixels of the masked patches, (B, M, P·P·C). `MaskedMethod.forward_loss` compares them."""
        if isinstance(self.decoder, CrossDecoder):
            return self.decoder(latent, ids_masked, self.recompute)
        return self.decoder(latent[-1], ids_keep, ids_masked, self.recompute)


class Decoder(nn.Module):
    """The parts that both decoders have."""

    pos_embed: Tensor

    def __init__(self, encoder: Encoder, width: int, pixels: int) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(nn.init.normal_(torch.empty(1, 1, width), std=0.02))
        self.pos_embed = nn.Parameter(sincos_table(encoder.patch_embed.grid_size, width), requires_grad=False)
        self.norm = LayerNorm(width)
        self.pred = nn.Linear(width, pixels)

    def mask_tokens(self, hidden: Tensor) -> Tensor:
        return self.mask_token + self.pos_embed[0, 1 + hidden]  # (B, M, width)


class SelfDecoder(Decoder):
    def __init__(self, encoder: Encoder, width: int, depth: int, heads: int, pixels: int) -> None:
        super().__init__(encoder, width, pixels)
        self.embed = nn.Linear(encoder.embed_dim, width)
        self.blocks = nn.ModuleList(
            PartialBlock(width, heads, qkv_bias=True, norm_layer=LayerNorm) for _ in range(depth)
        )

    def forward(self, encoded: Tensor, kept: Tensor, hidden: Tensor, recompute: bool) -> Tensor:
        ids_keep, ids_masked = kept, hidden
        # The class token and any registers take row 0 of the position embedding, which is zero.
        positions = F.pad(1 + ids_keep, (encoded.shape[1] - ids_keep.shape[1], 0))  # (B, prefix + K)
        # Attention ignores order, so there is no ids_restore: the tokens need not go back to their places.
        tokens = torch.cat([self.embed(encoded) + self.pos_embed[0, positions], self.mask_tokens(ids_masked)], dim=1)
        tokens = run_blocks(self.blocks, tokens, wanted=slice(encoded.shape[1], None), recompute=recompute)[-1]
        return self.pred(self.norm(tokens))  # (B, M, P·P·C)


class CrossBlock(nn.Module):
    def __init__(self, encoder_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.context_norm, self.norm2 = LayerNorm(width), LayerNorm(encoder_width), LayerNorm(width)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(encoder_width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.mlp = Mlp(width, 4 * width)

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        tokens = tokens + self.proj(attend(self.q(self.norm1(tokens)), self.kv(self.context_norm(context)), self.heads))
        return tokens + self.mlp(self.norm2(tokens))


class CrossDecoder(Decoder):
    """Mask tokens read the visible tokens and never each other, so a subset of them is enough to train on."""

    def __init__(self, encoder: Encoder, width: int, depth: int, heads: int, pixels: int) -> None:
        super().__init__(encoder, width, pixels)
        self.layer_mix = nn.Parameter(nn.init.xavier_normal_(torch.empty(depth, 1 + len(encoder.blocks))))
        self.blocks = nn.ModuleList(CrossBlock(encoder.embed_dim, width, heads) for _ in range(depth))

    def forward(self, layers: list[Tensor], hidden: Tensor, recompute: bool) -> Tensor:
        mixes = self.layer_mix @ torch.stack(layers).flatten(1)
        contexts = mixes.unflatten(1, layers[0].shape)  # (depth, B, 1 + K, D)
        tokens = self.mask_tokens(hidden)
        for block, context in zip(self.blocks, contexts.unbind(0), strict=True):
            tokens = run(block, tokens, context, recompute=recompute)
        return self.pred(self.norm(tokens))  # (B, M, P·P·C)
