"""A model's outputs for an image of any size, a tile at a time, so that memory does not follow classes × pixels.

The image is run in overlapping windows. Each one's coarse outputs are enlarged to its size, averaged where windows
overlap, and resized to the size of the file. All three steps are linear, and treat rows and columns apart, so one
sparse matrix for each axis does them at once. A tile needs only a small block of it, and a few windows.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from selfsight.models.objective import without_autocast
from selfsight.utils.log import log

WINDOWS_AT_ONCE = 8
TILE_VALUES, LARGEST_TILE = 2**21, 512  # over all channels; pixels along a side


class Tile(NamedTuple):
    rows: slice
    columns: slice
    values: Tensor  # (..., rows, columns)


class _Block(NamedTuple):
    """Along one axis: some pixels of the result, as weighted sums of the windows' outputs, laid end to end."""

    pixels: slice
    sources: slice
    weights: Tensor  # (pixels, sources)


def in_tiles(
    outputs_of: Callable[[Tensor], Tensor], image: Tensor, window: Sequence[int], size: Sequence[int]
) -> Iterator[Tile]:
    """For `image` (1, C, H, W), tiles (1, ..., rows, columns) in float32 that cover `size`. Each window runs once."""
    strips = _strips(outputs_of, image, window)
    held = {0: next(strips)}  # by their numbers; only those that the present tiles need
    *channels, height, width = held[0].shape
    width //= len(_starts(image.shape[3], window[1]))
    side = min(max(math.isqrt(TILE_VALUES // math.prod(channels)), 16), LARGEST_TILE)
    across = _blocks(image.shape[3], window[1], width, size[1], side, image.device)
    for down in _blocks(image.shape[2], window[0], height, size[0], side, image.device):
        first, last = down.sources.start // height, (down.sources.stop - 1) // height
        held |= {number: next(strips) for number in range(max(held) + 1, last + 1)}
        held = {number: strip for number, strip in held.items() if number >= first}
        rows = slice(down.sources.start - first * height, down.sources.stop - first * height)
        for block in across:
            log.debug("tiles")
            coarse = torch.cat([strip[..., block.sources] for strip in held.values()], dim=-2)[..., rows, :]
            with without_autocast(image.device):
                values = down.weights @ (coarse @ block.weights.T)
            yield Tile(down.pixels, block.pixels, values[None])


def stitched(tiles: Iterable[Tile], size: Sequence[int]) -> Tensor:
    """(..., *size), on the CPU."""
    whole = None
    for rows, columns, values in tiles:
        if whole is None:
            whole = torch.empty(*values.shape[:-2], *size, dtype=values.dtype)
        whole[..., rows, columns] = values.cpu()
    assert whole is not None
    return whole


def _starts(whole: int, window: int) -> list[int]:
    """Windows overlap by a third or more."""
    return [*range(0, whole - window, max(2 * window // 3, 1)), whole - window]


def _strips(outputs_of: Callable[[Tensor], Tensor], image: Tensor, window: Sequence[int]) -> Iterator[Tensor]:
    """For each row of windows, their coarse outputs side by side: (..., h, windows × w)."""
    tops, lefts = (_starts(whole, side) for whole, side in zip(image.shape[2:], window, strict=True))
    crops = [image[..., top : top + window[0], left : left + window[1]] for top in tops for left in lefts]
    waiting: list[Tensor] = []
    for first in range(0, len(crops), WINDOWS_AT_ONCE):
        log.debug("windows")
        waiting += outputs_of(torch.cat(crops[first : first + WINDOWS_AT_ONCE])).float().unbind()
        while len(waiting) >= len(lefts):
            strip, waiting = torch.cat(waiting[: len(lefts)], dim=-1), waiting[len(lefts) :]
            yield strip


@functools.lru_cache(maxsize=8)  # most sets have few sizes
def _blocks(whole: int, window: int, coarse: int, size: int, side: int, device: torch.device) -> list[_Block]:
    """Along an axis on which the model's image has `whole` pixels, a window `coarse` outputs, and the result `size`."""
    starts = _starts(whole, window)
    pixels = np.add.outer(starts, np.arange(window)).ravel()  # of the image, for each of the enlarged windows'
    averaging = sparse.csr_array((1 / np.bincount(pixels)[pixels], (pixels, np.arange(len(pixels)))))
    enlarging = sparse.block_diag([_bilinear(coarse, window)] * len(starts), format="csr")
    matrix = _bilinear(whole, size) @ averaging @ enlarging
    blocks = []
    for start in range(0, size, side):
        own = slice(start, min(start + side, size))
        sources = slice(int(matrix[own].indices.min()), int(matrix[own].indices.max()) + 1)
        blocks.append(_Block(own, sources, torch.from_numpy(matrix[own, sources].toarray()).float().to(device)))
    return blocks


def _bilinear(old: int, new: int) -> sparse.csr_array:
    """(new, old), as `F.interpolate` weighs them."""
    position = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    before = position.astype(int)
    neighbours = np.r_[before, np.minimum(before + 1, old - 1)]
    weights = np.r_[1 - (position - before), position - before]
    return sparse.csr_array((weights, (np.tile(np.arange(new), 2), neighbours)), shape=(new, old))
