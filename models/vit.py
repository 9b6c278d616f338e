"""What the methods need of timm's VisionTransformer beyond its own forward pass."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def sincos_table(grid: tuple[int, int], width: int) -> Tensor:
    """(1, 1 + rows × columns, width): zeros for the class token, then sine and cosine of column and of row."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    angles = [axis.reshape(-1, 1) * frequencies for axis in (columns, rows)]  # each (patches, width / 4)
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], dim=1)
    return F.pad(table, (0, 0, 1, 0)).float()[None]


def init_xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def init_vit(vit: VisionTransformer, *, as_moco: bool) -> None:
    init_xavier(vit)
    vit.pos_embed.copy_(sincos_table(vit.patch_embed.grid_size, vit.embed_dim))
    nn.init.normal_(vit.cls_token, std=1e-6 if as_moco else 0.02)
    if isinstance(projection := vit.patch_embed.proj, nn.Conv2d) and projection.bias is not None:
        nn.init.xavier_uniform_(projection.weight.view(vit.embed_dim, -1))
        nn.init.zeros_(projection.bias)
    if as_moco:  # q, k and v as three square matrices
        bound = math.sqrt(3 / vit.embed_dim)
        for block in vit.blocks:
            nn.init.uniform_(block.attn.qkv.weight, -bound, bound)


def is_plain_vit(model: Any) -> bool:
    """One class token, one position table that includes it, and ordinary blocks."""
    return (
        type(model) is VisionTransformer
        and model.cls_token is not None
        and model.num_prefix_tokens == 1
        and model.pos_embed is not None
        and not (model.no_embed_class or model.dynamic_img_size)
        and all(
            type(block) is Block and type(block.attn) is Attention and block.attn.gate is None for block in model.blocks
        )
    )


def has_linear_patches(model: nn.Module) -> bool:
    """Only then does a patch's embedding depend on that patch alone."""
    return is_plain_vit(model) and isinstance(getattr(model.patch_embed, "proj", None), nn.Conv2d)


def embed_patches(vit: VisionTransformer, patches: Tensor) -> Tensor:
    """The patch convolution as a linear map, so that it can run on some patches. (B, K, P·P·C) to (B, K, D)."""
    projection = vit.patch_embed.proj
    weight = projection.weight.permute(0, 2, 3, 1).flatten(1)  # (D, P·P·C)
    return vit.patch_embed.norm(F.linear(patches, weight, projection.bias))


def with_class_token(vit: VisionTransformer, tokens: Tensor) -> Tensor:
    """`tokens` already carry their positions. (B, K, D) to (B, 1 + K, D)."""
    first = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(tokens), -1, -1)
    return vit.norm_pre(torch.cat([first, tokens], dim=1))


def run(block: Any, *inputs: Any, recompute: bool) -> Tensor:
    """Call `block`, under gradient checkpointing if asked."""
    return checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)


def attend(queries: Tensor, keys_and_values: Tensor, heads: int, attention: Attention | None = None) -> Tensor:
    """(B, Q, D) on (B, K, 2·D) to (B, Q, D). `attention` lends its query and key norms."""
    q = queries.unflatten(2, (heads, -1)).transpose(1, 2)  # (B, heads, Q, D / heads)
    k, v = keys_and_values.unflatten(2, (2, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
    if attention is not None:
        q, k = attention.q_norm(q), attention.k_norm(k)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def block_output(block: Block, tokens: Tensor, wanted: slice) -> Tensor:
    """block(tokens)[:, wanted]. The other tokens give only their keys and values, a sixth of their cost."""
    attention, width = block.attn, block.attn.attn_dim
    weights = attention.qkv.weight.split([width, 2 * width])
    biases = (None, None) if attention.qkv.bias is None else attention.qkv.bias.split([width, 2 * width])
    normed = block.norm1(tokens)
    queries = F.linear(normed[:, wanted].contiguous(), weights[0], biases[0])
    mixed = attend(queries, F.linear(normed, weights[1], biases[1]), attention.num_heads, attention)
    tokens = tokens[:, wanted] + block.drop_path1(block.ls1(attention.proj(attention.norm(mixed))))
    return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))


def class_token(vit: VisionTransformer, images: Tensor) -> Tensor:
    """The class token after the final norm, (B, D)."""
    tokens = with_class_token(vit, vit.patch_embed(images) + vit.pos_embed[:, 1:])
    *body, last = vit.blocks
    for block in body:
        tokens = run(block, tokens, recompute=vit.grad_checkpointing)
    return vit.norm(block_output(last, tokens, slice(0, 1))[:, 0])
