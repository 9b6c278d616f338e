"""Whether a value range suits some images, and one that does."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from selfsight.data.images.decoded import HUGE, Decoded
from selfsight.data.images.pixels import PixelFormat, range_for

SMALL_PART = 1 / 4  # of a range; values that fill no more look nearly blank
NARROW_BAND = 1 / 16  # of the range of all bands; such a band would look blank under it
HOT_PIXELS = 8  # times as far from the least value as the 99.9th percentile


class Depth(NamedTuple):
    """Images of one depth have one range, unless --value_range gives another."""

    dtype: np.dtype
    white: int | None = None  # as their headers declare it

    def __str__(self) -> str:
        return f"{self.white.bit_length()}-bit" if self.white else str(self.dtype)


@dataclass(frozen=True)
class Span:
    """The values of some images."""

    lows: np.ndarray  # (C,); inf for a band that is all nodata
    highs: np.ndarray
    bulk: float  # the greatest value that is no hot pixel

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def has_hot_pixels(self) -> bool:
        return 0 < HOT_PIXELS * (self.bulk - self.low) < self.high - self.low

    def __or__(self, other: "Span") -> "Span":
        bulk = max(self.bulk, other.bulk)
        if len(self.lows) != len(other.lows):  # grey among colour
            return Span(np.array([min(self.low, other.low)]), np.array([max(self.high, other.high)]), bulk)
        return Span(np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs), bulk)

    def fills_little_of(self, low: float, high: float) -> bool:
        return 0 < (self.bulk if self.has_hot_pixels else self.high) - self.low <= (high - low) * SMALL_PART

    def is_far_outside(self, low: float, high: float) -> bool:
        return self.low < low - (high - low) / 4 or self.high > high + (high - low) / 4

    def band(self, number: int) -> "Span":
        return Span(self.lows[[number]], self.highs[[number]], float(self.highs[number]))


@dataclass
class Values:
    """What some images hold, by depth."""

    spans: dict[Depth, Span] = field(default_factory=dict)

    def add_image(self, decoded: Decoded, pixel_format: PixelFormat) -> None:
        measured = pixel_format.measurements(decoded)
        pixels, (lows, highs) = measured.pixels, measured.band_spans()
        if not (np.abs([lows.min(), highs.max()]) < HUGE).all():  # all nodata, or unreadable
            return
        bulk = highs.max()
        if pixels.dtype != np.uint8:
            known = pixels.ravel() if (missing := measured.missing()) is None else pixels[~missing]
            bulk = np.percentile(known[:: len(known) // 2**16 | 1].astype(float), 99.9, method="lower")
        white = measured.header.white if pixel_format.is_strict else None
        self.add([(Depth(pixels.dtype, white), Span(lows, highs, float(bulk)))])

    def add(self, spans: Iterable[tuple[Depth, Span]]) -> None:
        for depth, span in spans:
            self.spans[depth] = self.spans[depth] | span if depth in self.spans else span

    @property
    def of_high_depth(self) -> dict[Depth, Span]:
        return {depth: span for depth, span in self.spans.items() if depth.dtype != np.uint8}

    def advised_range(self) -> tuple[float, ...] | None:
        """One that holds the values of high bit depth, or one for each band. None if each depth's own serves."""
        if not (spans := self.of_high_depth or self.spans):
            return None
        whole, *others = spans.values()
        for span in others:
            whole |= span
        is_integer, widths = all(depth.dtype.kind != "f" for depth in spans), whole.highs - whole.lows
        high = whole.bulk if whole.has_hot_pixels else whole.high
        if self.of_high_depth and (widths > 0).all() and widths.min() < (high - whole.low) * NARROW_BAND:
            ends = zip(whole.lows.tolist(), np.minimum(whole.highs, high).tolist(), strict=True)
            return tuple(end for band in ends for end in range_for(*band, is_integer))
        is_mixed = len({depth.dtype for depth in spans}) > 1
        if is_mixed or any(suits_badly(depth, span) for depth, span in spans.items()):
            return range_for(whole.low, high, is_integer) if self.of_high_depth else (0, max(high, 15))  # 4 bits
        return None


def own_range(depth: Depth) -> tuple[float, float]:
    return PixelFormat().range_of(depth.dtype, white=depth.white)


def suits_badly(depth: Depth, span: Span) -> bool:
    """Of the depth's own range. An 8-bit photo may well be dark."""
    is_blank = span.fills_little_of(*own_range(depth)) and (depth.dtype != np.uint8 or span.high <= 16)
    return is_blank or span.is_far_outside(*own_range(depth))
