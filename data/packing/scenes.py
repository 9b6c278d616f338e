"""Cuts large scenes and slides into tiles. A TIFF is read by windows, and any other image whole."""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from selfsight.data.images.decode import TIFF_STARTS, as_unreadable, decode
from selfsight.data.images.decoded import Decoded
from selfsight.data.images.extra_formats import is_dicom
from selfsight.data.images.tiff import Tiff

WINDOW_BYTES = 2**27
GLASS, EMPTY_FROM = 220, 0.95  # a slide's background is at least this bright; the blank fraction of an empty tile


class Scene:
    def __init__(self, source: Tiff | Decoded) -> None:
        self.source, self.grid = source, source.grid
        self.shape = source.shape if isinstance(source, Tiff) else source.pixels.shape

    @classmethod
    def open(cls, stream: BinaryIO, channels: int | None = None) -> "Scene":
        return cls(windowed_tiff(stream, channels) or decode(stream, channels=channels))

    def outline(self) -> Decoded:
        """How the image lies, to lay a target over it."""
        if isinstance(self.source, Decoded):
            return self.source
        return Decoded(np.broadcast_to(np.uint8(0), self.shape), grid=self.grid)

    def tiles(self, top: int, side: int) -> Iterator[tuple[int, Decoded]]:
        """One row of them, each with its left edge."""
        rows, lefts = range(top, min(top + side, self.shape[0])), tile_starts(self.shape[1], side)
        at_once = max(WINDOW_BYTES // (4 * side * side * self.shape[2]), 1)
        for first in range(0, len(lefts), at_once):
            near = lefts[first : first + at_once]
            window = self._window(rows, range(near[0], min(near[-1] + side, self.shape[1])))
            for left in near:
                yield left, replace(window, pixels=window.pixels[:, left - near[0] : left - near[0] + side])

    def _window(self, rows: range, columns: range) -> Decoded:
        if isinstance(self.source, Decoded):
            return replace(self.source, pixels=self.source.pixels[rows.start : rows.stop, columns.start : columns.stop])
        with as_unreadable():
            return self.source.read_window(rows, columns)


def windowed_tiff(stream: BinaryIO, channels: int | None = None, keeps_palette: bool = False) -> Tiff | None:
    start = stream.read(132)
    is_tiff = start.startswith(TIFF_STARTS) and not is_dicom(start)
    stream.seek(0)
    with as_unreadable():
        tiff = Tiff(stream, channels, keeps_palette) if is_tiff else None
        has_windows = tiff is not None and tiff.has_windows
    stream.seek(0)
    return tiff if has_windows else None


def tile_starts(length: int, side: int) -> list[int]:
    """The last tile overlaps its neighbour, so that it is whole and nothing is cut off."""
    return [*range(0, length - side, side), max(length - side, 0)]


def is_empty(tile: Decoded) -> bool:
    """All of one colour, or nearly all nodata, transparent, black or a slide's glass."""
    pixels = tile.pixels
    lows, highs = replace(tile, nodata=None).band_spans()
    if (lows == highs).all():
        return True
    bands = list(np.moveaxis(pixels[..., :-1] if tile.has_alpha else pixels, 2, 0))
    is_blank = np.logical_and.reduce([band == 0 for band in bands])
    if pixels.dtype == np.uint8:
        is_blank |= np.logical_and.reduce([band >= GLASS for band in bands])
    if tile.has_alpha:
        is_blank |= pixels[..., -1] == 0
    if (missing := tile.missing()) is not None:
        is_blank |= missing.all(2)
    return bool(is_blank.mean() >= EMPTY_FROM)
