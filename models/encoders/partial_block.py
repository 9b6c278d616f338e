"""A transformer block that can leave out the outputs that nobody reads."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from selfsight.models.encoders.patches import take

Wanted = slice | Tensor  # the same tokens of every image, or (B, K) token numbers


class PartialBlock(Block):
    """timm's block. As a last block it need compute only the `wanted` tokens."""

    sample_drop = 0.0  # the fraction of the batch that each branch leaves out in training

    def forward(
        self, tokens: Tensor, wanted: Wanted | None = None, *, with_mlp_output: bool = False, **options: Any
    ) -> Any:
        if with_mlp_output:  # for a teacher, which drops no paths
            tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
            mlp_output = self.mlp(self.norm2(tokens))
            return tokens + self.ls2(mlp_output), mlp_output
        if self.training and self.sample_drop:
            tokens = self._add_for_some(tokens, lambda some: self.ls1(self.attn(self.norm1(some))))
            tokens = tokens if wanted is None else select(tokens, wanted)
            return self._add_for_some(tokens, lambda some: self.ls2(self.mlp(self.norm2(some))))
        if wanted is None:
            return super().forward(tokens, **options)
        if type(self.attn.qkv) is not nn.Linear:  # an adapter, which `block_output` would pass by
            return select(super().forward(tokens), wanted)
        return block_output(self, tokens, wanted)

    def _add_for_some(self, tokens: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        kept = max(int(len(tokens) * (1 - self.sample_drop)), 1)
        chosen = torch.randperm(len(tokens), device=tokens.device)[:kept]
        return tokens.index_add(0, chosen, branch(tokens[chosen]).to(tokens.dtype), alpha=len(tokens) / kept)


def is_ordinary(block: Any) -> bool:
    """Whether a PartialBlock can take its place."""
    return type(block) in (Block, PartialBlock) and type(block.attn) is Attention and block.attn.gate is None


def drop_whole_samples(blocks: Any, fraction: float) -> None:
    """DINOv2's stochastic depth: equal in all blocks, and a dropped sample costs nothing. Other blocks keep timm's."""
    for block in blocks:
        if is_ordinary(block):
            block.__class__, block.sample_drop = PartialBlock, fraction
            block.drop_path1 = block.drop_path2 = nn.Identity()


def select(tokens: Tensor, wanted: Wanted) -> Tensor:
    return tokens[:, wanted] if isinstance(wanted, slice) else take(tokens, wanted)


def attend(queries: Tensor, keys_and_values: Tensor, heads: int, attention: Attention | None = None) -> Tensor:
    """(B, Q, D) on (B, K, 2·D) to (B, Q, D). `attention` lends its query and key norms."""
    q = queries.unflatten(2, (heads, -1)).transpose(1, 2)  # (B, heads, Q, D / heads)
    k, v = keys_and_values.unflatten(2, (2, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
    if attention is not None:
        q, k = attention.q_norm(q), attention.k_norm(k)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def block_output(block: Block, tokens: Tensor, wanted: Wanted) -> Tensor:
    """select(block(tokens), wanted). The other tokens give only their keys and values, a sixth of their cost."""
    attention, width = block.attn, block.attn.attn_dim
    weights = attention.qkv.weight.split([width, 2 * width])
    biases = (None, None) if attention.qkv.bias is None else attention.qkv.bias.split([width, 2 * width])
    normed = block.norm1(tokens)
    queries = F.linear(select(normed, wanted).contiguous(), weights[0], biases[0])
    mixed = attend(queries, F.linear(normed, weights[1], biases[1]), attention.num_heads, attention)
    tokens = select(tokens, wanted) + block.drop_path1(block.ls1(attention.proj(attention.norm(mixed))))
    return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
