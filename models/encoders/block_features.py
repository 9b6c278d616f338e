"""An image's features from several depths of an encoder.

The last block keeps what told the encoder's own training images apart. Colour and texture, which often tell a user's
classes apart, are clearer in the earlier ones.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, pooled
from selfsight.models.encoders.trunk import chain_of_layers
from selfsight.models.encoders.vit import is_vit, run, tokens_of
from selfsight.utils.blocks import find_blocks

LEAST_STD = 0.1  # of the mean one, or a channel that few images leave silent would decide for a new image


def block_features(encoder: Encoder, images: Tensor) -> list[Tensor]:
    """Two (B, D): the summaries of four blocks side by side, and the encoder's own pooled features."""
    return top_features(encoder, 0, *trunk_features(encoder, 0, images))


def trunk_features(encoder: Encoder, depth: int, images: Tensor) -> tuple[Tensor, Tensor]:
    """The output of the first `depth` layers, as `Split.trunk` gives it, and the summaries that lie among them."""
    hidden = tokens_of(encoder, images) if is_vit(encoder) else images
    return _through(encoder, chain_of_layers(encoder)[:depth], hidden, hidden.new_zeros(hidden.shape[0], 0))


def top_features(
    encoder: Encoder, depth: int, hidden: Tensor, summaries: Tensor, *, recompute: bool = False
) -> list[Tensor]:
    """`block_features`, from `trunk_features`."""
    if layers := chain_of_layers(encoder):
        hidden, summaries = _through(encoder, layers[depth:], hidden, summaries, recompute=recompute)
        return [summaries, pooled(encoder, encoder.norm(hidden) if is_vit(encoder) else hidden)]
    if not hasattr(encoder, "forward_intermediates"):
        return [pooled(encoder, encoder.forward_features(hidden))] * 2
    last, maps = encoder.forward_intermediates(hidden, indices=_quarters(len(encoder.feature_info)))
    return [torch.cat([each.mean((2, 3)) for each in maps], dim=1), pooled(encoder, last)]


def _through(
    encoder: Encoder, layers: Sequence[nn.Module], hidden: Tensor, summaries: Tensor, *, recompute: bool = False
) -> tuple[Tensor, Tensor]:
    blocks = find_blocks(encoder)
    read = [blocks[number] for number in _quarters(len(blocks))] if layers else []
    for layer in layers:
        hidden = run(layer, hidden, recompute=recompute and not getattr(layer, "inplace", False))
        if layer in read:
            summaries = torch.cat([summaries, _summary(encoder, hidden)], dim=1)
    return hidden, summaries


def _quarters(count: int) -> list[int]:
    return sorted({max(count * quarter // 4 - 1, 0) for quarter in (1, 2, 3, 4)})


def _summary(encoder: Encoder, hidden: Tensor) -> Tensor:
    """A ConvNet's mean over its map; a ViT's mean patch and its class token."""
    if not is_vit(encoder):
        return hidden.mean((2, 3))
    tokens = F.layer_norm(hidden, hidden.shape[2:])  # or a few patches of high norm would make the mean
    return torch.cat([tokens[:, encoder.num_prefix_tokens :].mean(1), tokens[:, 0]], dim=1)


class Standardise(nn.Module):
    """Standardises the channels of `block_features`, and gives each of its two parts unit length."""

    mean: Tensor
    std: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("mean", torch.zeros(sum(widths)))
        self.register_buffer("std", torch.ones(sum(widths)))

    def fit(self, features: Tensor) -> "Standardise":
        stds = features.std(0, correction=0).split(self.widths)
        self.mean.copy_(features.mean(0))
        self.std.copy_(torch.cat([std.clamp(min=LEAST_STD * float(std.mean()) or 1.0) for std in stds]))
        return self

    def forward(self, features: Tensor) -> Tensor:
        """(B, D), with the parts side by side."""
        parts = ((features - self.mean) / self.std).split(self.widths, dim=1)
        return torch.cat([F.normalize(part, dim=1) for part in parts], dim=1)
