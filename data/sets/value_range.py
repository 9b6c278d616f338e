"""Whether a value range suits some images, and one that does."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from selfsight.data.images.decoded import HUGE, Decoded
from selfsight.data.images.pixels import SMALL_PART, PixelFormat, range_for

NARROW_BAND = 1 / 16  # of the range of all bands; such a band would look blank under it
OUTLYING = 8  # times the width of all other values; so far away lie hot pixels and fill values
NO_VALUES = np.array([np.inf, -np.inf])
FOUR_BITS = 16  # 8-bit images with no higher value hold data of four bits, and are not just dark photos
MOST_SAMPLED = 2**16  # values of an image


class Depth(NamedTuple):
    """Images of one depth have one range, unless --value_range gives another."""

    dtype: np.dtype
    white: int | None = None  # as their headers declare it

    def __str__(self) -> str:
        return f"{self.white.bit_length()}-bit" if self.white else str(self.dtype)


@dataclass(frozen=True)
class Span:
    """The values of some images."""

    ends: np.ndarray  # (2, C): each band's least and greatest; inf and -inf if it is all nodata
    bulk: np.ndarray  # (2, C): the same, without an image's two extreme values and its rarest ones
    median: float  # the least of the images' medians

    @classmethod
    def of(cls, image: Decoded) -> "Span":
        pixels, ends = image.pixels, image.band_spans()
        if pixels.dtype == np.uint8:  # It has no room for outliers, and photos should cost no time.
            return cls(ends, ends, float(ends.min()))
        step, missing = pixels.size // MOST_SAMPLED | 1, image.missing()
        bands = pixels.reshape(-1, pixels.shape[2])[::step].astype(float)
        if missing is not None:
            bands[missing.reshape(-1, pixels.shape[2])[::step]] = np.nan
        inner = [band[(band > low) & (band < high)] for band, low, high in zip(bands.T, *ends, strict=True)]
        bulk = [np.percentile(own, (0.01, 99.99), method="nearest") if len(own) else NO_VALUES for own in inner]
        known = bands[~np.isnan(bands)]
        return cls(ends, np.array(bulk).T, float(np.median(known)) if len(known) else np.inf)

    def __or__(self, other: "Span") -> "Span":
        return Span(_hull(self.ends, other.ends), _hull(self.bulk, other.bulk), min(self.median, other.median))

    @property
    def meant(self) -> np.ndarray:
        """`ends`, without hot pixels, and without a fill value that no tag declares, such as -9999 or a border of 0."""
        with np.errstate(invalid="ignore"):
            width = self.bulk[1] - self.bulk[0]
            return np.where((width > 0) & (np.abs(self.ends - self.bulk) > OUTLYING * width), self.bulk, self.ends)

    @property
    def low(self) -> float:
        return float(self.meant[0].min())

    @property
    def high(self) -> float:
        return float(self.meant[1].max())

    def fills_little_of(self, low: float, high: float, part: float = SMALL_PART) -> bool:
        return 0 < self.high - self.low <= (high - low) * part

    def is_outside(self, low: float, high: float, by: float = 1 / 4) -> bool:
        return self.low < low - (high - low) * by or self.high > high + (high - low) * by

    def band(self, number: int) -> "Span":
        return Span(self.ends[:, [number]], self.bulk[:, [number]], -np.inf)


def _hull(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if first.shape != second.shape:  # grey among colour
        first, second = (np.array([[ends[0].min()], [ends[1].max()]]) for ends in (first, second))
    return np.stack([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])


@dataclass
class Values:
    """What some images hold, by depth."""

    spans: dict[Depth, Span] = field(default_factory=dict)

    def add_image(self, decoded: Decoded, pixel_format: PixelFormat) -> None:
        measured = pixel_format.measurements(decoded)
        span, white = Span.of(measured), measured.header.white if pixel_format.is_strict else None
        if (np.abs([span.ends[0].min(), span.ends[1].max()]) < HUGE).all():  # else it is all nodata, or unreadable
            self.add([(Depth(measured.pixels.dtype, white), span)])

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
        whole = functools.reduce(operator.or_, spans.values())
        is_integer, widths = all(depth.dtype.kind != "f" for depth in spans), whole.meant[1] - whole.meant[0]
        if self.of_high_depth and (widths > 0).all() and widths.min() < (whole.high - whole.low) * NARROW_BAND:
            return tuple(end for band in whole.meant.T.tolist() for end in range_for(band[0], band[1], is_integer))
        is_mixed = len({depth.dtype for depth in spans}) > 1
        if not (is_mixed or any(_suits_badly(depth, span) for depth, span in spans.items())):
            return None
        return range_for(whole.low, whole.high, is_integer) if self.of_high_depth else (0, max(whole.high, 15))

    def range_to_store(self) -> tuple[float, ...] | None:
        return self.advised_range() or self.range_of_type()

    def range_of_type(self) -> tuple[float, float] | None:
        """For integers without a header. Once it is stored, it tells that a dark image is truly dark."""
        depths = list(self.of_high_depth)
        return (
            own_range(depths[0]) if len(depths) == 1 and depths[0].dtype.kind != "f" and not depths[0].white else None
        )


def own_range(depth: Depth) -> tuple[float, float]:
    return PixelFormat().range_of(depth.dtype, white=depth.white)


def looks_blank(depth: Depth, span: Span, low: float, high: float) -> bool:
    """Whether the values fill little of the range from `low` to `high`. An 8-bit photo may just be dark."""
    return span.fills_little_of(low, high) and (depth.dtype != np.uint8 or span.high <= FOUR_BITS)


def _suits_badly(depth: Depth, span: Span) -> bool:
    """Of the depth's own range."""
    return looks_blank(depth, span, *own_range(depth)) or span.is_outside(*own_range(depth), by=0.02)
