"""Resizes a ViT's position embedding in the ways that the authors of its weights do."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_grid(maps: Tensor, grid: Sequence[int], rule: str) -> Tensor:
    """(B, D, rows, columns), bicubic.

    The rule "size" is MAE's and transformers'. DINOv2's authors use "antialias" with registers, and "offset" without.
    """
    if rule == "offset":
        factors = [(new + 0.1) / old for new, old in zip(grid, maps.shape[2:], strict=True)]
        return F.interpolate(maps, scale_factor=factors, mode="bicubic")
    return F.interpolate(maps, tuple(grid), mode="bicubic", antialias=rule == "antialias")


def resize_positions(embedding: Tensor, old: Sequence[int], new: Sequence[int], rule: str) -> Tensor:
    """(1, prefix + patches, D). The prefix stays as it is."""
    prefix = embedding.shape[1] - old[0] * old[1]
    maps = embedding[:, prefix:].float().mT.unflatten(2, tuple(old))
    return torch.cat([embedding[:, :prefix].float(), resize_grid(maps, new, rule).flatten(2).mT], dim=1)


def resizing_matrix(old: Sequence[int], new: Sequence[int], rule: str) -> Tensor:
    """(new patches, old patches). As a product, resizing has a deterministic backward pass on a GPU too."""
    identity = torch.eye(old[0] * old[1])
    return identity if tuple(old) == tuple(new) else resize_positions(identity[None], old, new, rule)[0]
