"""The one forward pass of timm's VisionTransformer that all methods use, and its initialisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from selfsight.models.conv_stem import ConvStem
from selfsight.models.encoders.partial_block import PartialBlock, Wanted, is_ordinary, select
from selfsight.models.encoders.patches import patchify, take
from selfsight.utils.errors import UserError


def sincos_table(grid: tuple[int, int], width: int) -> Tensor:
    """(1, 1 + rows × columns, width): zeros for the class token, then sine and cosine of column and of row."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    angles = [axis.reshape(-1, 1) * frequencies for axis in (columns, rows)]  # each (patches, width / 4)
    embedding = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], dim=1)
    return F.pad(embedding, (0, 0, 1, 0)).float()[None]


def init_xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def init_vit(vit: VisionTransformer, *, as_moco: bool) -> None:
    init_xavier(vit)
    init_fixed_positions(vit)
    if vit.reg_token is not None:
        nn.init.normal_(vit.reg_token, std=1e-6)
    nn.init.normal_(vit.cls_token, std=1e-6 if as_moco else 0.02)
    if isinstance(projection := vit.patch_embed.proj, nn.Conv2d) and projection.bias is not None:
        nn.init.xavier_uniform_(projection.weight.view(vit.embed_dim, -1))
        nn.init.zeros_(projection.bias)
    if as_moco:  # q, k and v as three square matrices
        bound = math.sqrt(3 / vit.embed_dim)
        for block in vit.blocks:
            nn.init.uniform_(block.attn.qkv.weight, -bound, bound)


@torch.no_grad()
def init_fixed_positions(vit: VisionTransformer) -> None:
    """For methods that freeze the position embedding, which timm starts at random."""
    patches = sincos_table(vit.patch_embed.grid_size, vit.embed_dim)[:, 1:]
    vit.pos_embed.copy_(F.pad(patches, (0, 0, vit.pos_embed.shape[1] - patches.shape[1], 0)))  # zeros for the prefix


@torch.no_grad()
def zero_residual_branches(blocks: Any) -> None:
    """Each block then starts as the identity, and the first steps need not undo what random branches add."""
    for block in blocks:
        attention = getattr(block, "attn", block)  # a cross-attention block holds its projection itself
        if not (hasattr(attention, "proj") and hasattr(block, "mlp")):
            raise UserError(f"--zero_init does not support blocks of the type {type(block).__name__}. Leave it out.")
        for layer in (attention.proj, block.mlp.fc2):
            nn.init.zeros_(layer.weight)


def is_vit(model: Any) -> bool:
    """Whether `forward_vit` computes what the model's own forward pass does."""
    return (
        type(model) is VisionTransformer
        and model.pos_embed is not None
        and type(model.patch_embed) in (PatchEmbed, ConvStem)
    )


def can_mask_patches(model: Any) -> bool:
    """Only under a linear projection does a patch's embedding depend on that patch alone."""
    return is_vit(model) and isinstance(model.patch_embed.proj, nn.Conv2d)


def is_plain_vit(model: Any) -> bool:
    """The original ViT: one class token, a position embedding that includes it, and ordinary blocks."""
    return (
        type(model) is VisionTransformer
        and model.cls_token is not None
        and model.num_prefix_tokens == 1
        and model.pos_embed is not None
        and not (model.no_embed_class or model.dynamic_img_size)
        and all(map(is_ordinary, model.blocks))
    )


def has_linear_patches(model: nn.Module) -> bool:
    return is_plain_vit(model) and can_mask_patches(model)


def freeze_head(vit: VisionTransformer) -> None:
    """Masked methods never pool, and DDP would wait for the gradients of the layers that do."""
    for layer in (vit.attn_pool, vit.fc_norm):
        if layer is not None:
            layer.requires_grad_(False)


def forward_vit(
    vit: VisionTransformer,
    images: Tensor,
    *,
    ids_keep: Tensor | None = None,
    mask: Tensor | None = None,
    mask_token: Tensor | None = None,
    wanted: Wanted | None = None,
    every_layer: bool = False,
    to_grid: Tensor | None = None,
) -> list[Tensor]:
    """The tokens (B, prefix + patches, D) before the final norm, for images of any grid of patches.

    ids_keep     (B, K): only these patches enter, in this order
    mask         (B, patches, 1): where true, `mask_token` takes the place of the patch's embedding
    wanted       the last layer has only these tokens
    every_layer  the list has the blocks' input and each block's output, not the last alone
    to_grid      (patches, the model's patches): resizes the position embedding, in place of timm's way
    """
    tokens = tokens_of(vit, images, ids_keep=ids_keep, mask=mask, mask_token=mask_token, to_grid=to_grid)
    return run_blocks(vit.blocks, tokens, wanted=wanted, every_layer=every_layer, recompute=vit.grad_checkpointing)


def tokens_of(
    vit: VisionTransformer,
    images: Tensor,
    *,
    ids_keep: Tensor | None = None,
    mask: Tensor | None = None,
    mask_token: Tensor | None = None,
    to_grid: Tensor | None = None,
) -> Tensor:
    """The first block's input. The keywords are those of `forward_vit`."""
    side = vit.patch_embed.patch_size[0]
    if ids_keep is None and mask is None:
        tokens = _embed_images(vit, images)
    else:
        patches = patchify(images, side)
        tokens = embed_patches(vit, patches if ids_keep is None else take(patches, ids_keep))
    if mask is not None and mask_token is not None:
        tokens = torch.where(mask if ids_keep is None else take(mask, ids_keep), mask_token, tokens)
    positions = _patch_positions(vit, (images.shape[2] // side, images.shape[3] // side), to_grid)
    return with_class_token(vit, tokens + (positions if ids_keep is None else positions[0, ids_keep]))


def tokens_under_masks(vit: VisionTransformer, images: Tensor, ids_keep: Tensor) -> Tensor:
    """`tokens_of` for M masks of each image, (B, M, K), as (B·M, prefix + K, D). Each patch is embedded once."""
    side = vit.patch_embed.patch_size[0]
    positions = _patch_positions(vit, (images.shape[2] // side, images.shape[3] // side), None)
    kept = take(_embed_images(vit, images) + positions, ids_keep.flatten(1))  # (B, M·K, D)
    return with_class_token(vit, kept.view(-1, ids_keep.shape[2], vit.embed_dim))


def run_blocks(
    blocks: Any, tokens: Tensor, *, wanted: Wanted | None = None, every_layer: bool = False, recompute: bool = False
) -> list[Tensor]:
    """Each block is called as a module, so that FSDP gathers its weights and torch.compile sees it."""
    layers = []
    for number, block in enumerate(blocks, 1):
        if every_layer:
            layers.append(tokens)
        if wanted is None or number < len(blocks):
            tokens = run(block, tokens, recompute=recompute)
        elif isinstance(block, PartialBlock):
            tokens = run(block, tokens, wanted, recompute=recompute)
        else:
            tokens = select(run(block, tokens, recompute=recompute), wanted)
    return [*layers, tokens]


def run(block: Any, *inputs: Any, recompute: bool) -> Tensor:
    """Call `block`, under gradient checkpointing if asked."""
    return checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)


def _embed_images(vit: VisionTransformer, images: Tensor) -> Tensor:
    """(B, patches, D). timm's PatchEmbed would refuse any size but its own."""
    if isinstance(vit.patch_embed, ConvStem):
        return vit.patch_embed(images)
    return vit.patch_embed.norm(vit.patch_embed.proj(images).flatten(2).mT)


def embed_patches(vit: VisionTransformer, patches: Tensor) -> Tensor:
    """The patch convolution as a linear map, so that it can run on some patches. (B, K, P·P·C) to (B, K, D)."""
    projection = vit.patch_embed.proj
    weight = projection.weight.permute(0, 2, 3, 1).flatten(1)  # (D, P·P·C)
    return vit.patch_embed.norm(F.linear(patches, weight, projection.bias))


def _patch_positions(vit: VisionTransformer, grid: Sequence[int], to_grid: Tensor | None) -> Tensor:
    """(1, patches, D), resized as timm does it if the grid is not the model's own."""
    positions = vit.pos_embed if vit.no_embed_class else vit.pos_embed[:, vit.num_prefix_tokens :]
    if to_grid is not None:
        with torch.autocast("cpu" if positions.is_meta else positions.device.type, enabled=False):
            return to_grid.to(positions.dtype) @ positions
    if tuple(grid) == tuple(vit.patch_embed.grid_size):
        return positions
    return resample_abs_pos_embed(positions, list(grid), list(vit.patch_embed.grid_size), num_prefix_tokens=0)


def with_class_token(vit: VisionTransformer, tokens: Tensor) -> Tensor:
    """Puts the class token and any registers before `tokens`, which already carry their positions."""
    if vit.num_prefix_tokens:
        prefix = torch.cat([token for token in (vit.cls_token, vit.reg_token) if token is not None], dim=1)
        if not vit.no_embed_class:
            prefix = prefix + vit.pos_embed[:, : vit.num_prefix_tokens]
        tokens = torch.cat([prefix.expand(len(tokens), -1, -1), tokens], dim=1)  # (B, prefix + K, D)
    return vit.norm_pre(tokens)


def class_token(vit: VisionTransformer, images: Tensor) -> Tensor:
    """The class token after the final norm, (B, D)."""
    return vit.norm(forward_vit(vit, images, wanted=slice(0, 1))[-1][:, 0])
