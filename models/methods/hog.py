"""Histograms of oriented gradients (Dalal and Triggs 2005), as FastMIM's targets."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

BINS = 9


def cell_side(patch: int) -> int:
    """8 pixels, or the largest side below that which divides the patch."""
    return max(side for side in range(1, 9) if patch % side == 0)


def hog(images: Tensor, cell: int) -> Tensor:
    """(B, C, H, W) to (B, C·9, H / cell, W / cell): for each channel and cell, nine bins of unit length together."""
    padded = F.pad(images.detach(), (1, 1, 1, 1), mode="reflect")
    # Sobel filters as sums: autocast would run a convolution in half precision, and move pixels into other bins.
    across, down = padded[..., :-2] - padded[..., 2:], padded[..., :-2, :] - padded[..., 2:, :]
    gx = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    gy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    bins = (torch.atan2(gx, gy) / math.pi * BINS).floor().long() % BINS

    def by_cell(values: Tensor) -> Tensor:
        """(B, C, H, W) to (B, C, rows, columns, cell·cell)."""
        return values.unflatten(3, (-1, cell)).unflatten(2, (-1, cell)).transpose(3, 4).flatten(4)

    lengths = by_cell(torch.hypot(gx, gy))
    histograms = lengths.new_zeros(*lengths.shape[:4], BINS).scatter_add_(4, by_cell(bins), lengths)
    return F.normalize(histograms, dim=4).permute(0, 1, 4, 2, 3).flatten(1, 2)
