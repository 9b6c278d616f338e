"""Images as rows of patches, and back."""

import torch
from torch import Tensor


def patchify(images: Tensor, side: int) -> Tensor:
    """(B, C, H, W) to (B, patches, side·side·C). Patches go row by row; pixels by row, column, channel."""
    batch, channels, height, width = images.shape
    grid = images.permute(0, 2, 3, 1).reshape(batch, height // side, side, width // side, side * channels)
    return grid.transpose(2, 3).reshape(batch, -1, side * side * channels)


def unpatchify(patches: Tensor, side: int, size: tuple[int, int]) -> Tensor:
    """The inverse of patchify."""
    grid = patches.reshape(len(patches), size[0] // side, size[1] // side, side, -1).transpose(2, 3)
    return grid.reshape(len(patches), *size, -1).permute(0, 3, 1, 2)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Each image's own rows. (B, N, D) and (B, K) to (B, K, D)."""
    starts = torch.arange(len(index), device=index.device)[:, None] * rows.shape[1]
    return rows.flatten(0, 1).index_select(0, (starts + index).flatten()).unflatten(0, index.shape)


def as_mask(ids: Tensor, patches: int) -> Tensor:
    """(B, K) patch numbers to (B, patches, 1), true at those patches."""
    return ids.new_zeros(len(ids), patches, 1, dtype=torch.bool).scatter_(1, ids[..., None], True)
