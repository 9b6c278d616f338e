"""Crops of several sizes through a ViT's blocks together. Only attention needs to know where one crop ends."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.encoders.build import Encoder
from selfsight.models.encoders.partial_block import PartialBlock
from selfsight.models.encoders.vit import run

Shapes = tuple[tuple[int, int], ...]  # (crops, tokens of each) for each size, in the order of their rows


class PackedBlock(PartialBlock):
    """With `shapes`, it takes the tokens of all crops as rows, (R, D), and `wanted` numbers rows."""

    def forward(
        self,
        tokens: Tensor,
        wanted: Any = None,
        shapes: Shapes | None = None,
        kept: Sequence[Tensor] = (),
        **options: Any,
    ) -> Any:
        """Under drop path, `kept` has for each size the crops that each of the two branches runs on, (2, K)."""
        if shapes is None:
            return super().forward(tokens, wanted, **options)
        if kept:
            return self._forward_for_some(tokens, wanted, shapes, kept)
        mixed = self._attend(tokens, shapes)
        if wanted is not None:
            tokens, mixed = tokens.index_select(0, wanted), mixed.index_select(0, wanted)
        tokens = tokens + self._project(mixed)
        return tokens + self._feed_forward(tokens)

    def draw_kept(self, crops: Tensor) -> Tensor:
        count = max(int(len(crops) * (1 - self.sample_drop)), 1)
        return torch.stack([torch.randperm(len(crops), device=crops.device)[:count] for _ in range(2)])

    def _forward_for_some(
        self, tokens: Tensor, wanted: Tensor | None, shapes: Shapes, kept: Sequence[Tensor]
    ) -> Tensor:
        numbers = _by_size(torch.arange(len(tokens), device=tokens.device), shapes)
        chosen = [own[crops] for own, crops in zip(numbers, kept, strict=True)]  # each (2, K, tokens)
        kept_shapes = tuple((size.shape[1], size.shape[2]) for size in chosen)
        rows, mlp_rows = torch.cat([size.flatten(1) for size in chosen], dim=1)
        pairs = zip(shapes, kept_shapes, strict=True)
        gains = torch.cat([tokens.new_full((some * length, 1), every / some) for (every, length), (some, _) in pairs])

        branch = self._project(self._attend(tokens.index_select(0, rows), kept_shapes))
        tokens = tokens.index_add(0, rows, gains * branch.to(tokens.dtype))
        if wanted is None:
            branch = self._feed_forward(tokens.index_select(0, mlp_rows))
            return tokens.index_add(0, mlp_rows, gains * branch.to(tokens.dtype))
        gains = tokens.new_zeros(len(tokens), 1).index_copy(0, mlp_rows, gains)[wanted]
        tokens = tokens.index_select(0, wanted)
        return tokens + gains * self._feed_forward(tokens)

    def _attend(self, tokens: Tensor, shapes: Shapes) -> Tensor:
        attention, mixed = self.attn, []
        dropout = attention.attn_drop.p if self.training else 0.0
        for qkv in _by_size(attention.qkv(self.norm1(tokens)), shapes):
            # Each (crops, heads, tokens, D / heads). Parted before the transpose, their gradients join in one copy.
            q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, attention.num_heads, -1)).unbind(2))
            heads = F.scaled_dot_product_attention(attention.q_norm(q), attention.k_norm(k), v, dropout_p=dropout)
            mixed.append(heads.transpose(1, 2).reshape(-1, attention.attn_dim))
        return _joined(mixed)

    def _project(self, mixed: Tensor) -> Tensor:
        return self.ls1(self.attn.proj_drop(self.attn.proj(self.attn.norm(mixed))))

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        return self.ls2(self.mlp(self.norm2(tokens)))


def allow_packing(blocks: Any) -> None:
    """After `drop_whole_samples`, which has made a PartialBlock of each block that can be one."""
    for block in blocks:
        if type(block) is PartialBlock:
            block.__class__ = PackedBlock


def run_packed(vit: Encoder, crops: Sequence[Tensor], wanted: Tensor) -> Tensor:
    """From the first block's input for each size, (crops, tokens, D), to the last block's `wanted` rows."""
    shapes = tuple((len(size), size.shape[1]) for size in crops)
    tokens, recompute = _joined([size.flatten(0, 1) for size in crops]), vit.grad_checkpointing
    dropping = [
        block for block in vit.blocks if isinstance(block, PackedBlock) and block.training and block.sample_drop
    ]
    # Size after size, so that a seed drops the same crops as when each size takes the blocks alone.
    draws = [{block: block.draw_kept(size) for block in dropping} for size in crops]
    for number, block in enumerate(vit.blocks, 1):
        rows = wanted if number == len(vit.blocks) else None
        if isinstance(block, PackedBlock):
            kept = [of_size[block] for of_size in draws if block in of_size]
            tokens = run(block, tokens, rows, shapes, kept, recompute=recompute)
        else:
            tokens = _joined([run(block, size, recompute=recompute).flatten(0, 1) for size in _by_size(tokens, shapes)])
            tokens = tokens if rows is None else tokens.index_select(0, rows)
    return tokens


def _by_size(rows: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = rows.split([crops * length for crops, length in shapes]) if len(shapes) > 1 else [rows]
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
