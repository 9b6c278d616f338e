"""Decodes every image of a set in full, and adds up what it finds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decoded import HUGE
from selfsight.data.images.pixels import PixelFormat, full_scale, range_for
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.inspection import fault_of_range

NARROW_BAND = 1 / 16  # of the range of all bands; such a band would look blank under it


@dataclass
class Findings:
    """Of some images; `add` merges those of others."""

    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    spans: dict[np.dtype, list[tuple[float, float, str]]] = field(default_factory=dict)  # the lowest and highest image
    moments: np.ndarray | float = 0.0  # (3, C): count, sum and sum of squares of the values from 0 to 1
    readable: list[int] = field(default_factory=list)  # items
    unreadable: dict[str, str] = field(default_factory=dict)
    band_spans: dict[int, np.ndarray] = field(default_factory=dict)  # by the count of bands: (2, C), but not of 8 bits
    warnings: dict[str, str] = field(default_factory=dict)  # how a file was read: the first such file
    depths: list[tuple[float, float, float]] = field(default_factory=list)  # an image's valid fraction, least and most

    def add(self, other: "Findings") -> None:
        self.sizes.update(other.sizes)
        self.kinds.update(other.kinds)
        for dtype, spans in other.spans.items():
            self.add_spans(dtype, spans)
        self.moments = self.moments + other.moments
        self.readable += other.readable
        self.unreadable |= other.unreadable
        for spans_of_bands in other.band_spans.values():
            self.add_band_spans(spans_of_bands)
        self.warnings = other.warnings | self.warnings
        self.depths += other.depths

    def add_target(self, target: np.ndarray) -> None:
        if target.dtype.kind == "f":
            is_valid = target > 0
            self.depths.append(
                (float(is_valid.mean()), float(target[is_valid].min(initial=np.inf)), float(target.max()))
            )

    def add_band_spans(self, spans: np.ndarray) -> None:
        known = self.band_spans.get(spans.shape[1], spans)
        self.band_spans[spans.shape[1]] = np.stack([np.minimum(known[0], spans[0]), np.maximum(known[1], spans[1])])

    def add_spans(self, dtype: np.dtype, spans: list[tuple[float, float, str]]) -> None:
        spans = self.spans.get(dtype, []) + spans
        self.spans[dtype] = [min(spans), max(spans, key=lambda span: span[1])]

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        count, total, squares = np.asarray(self.moments)
        count = np.maximum(count, 1)
        return total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))


@dataclass(frozen=True)
class Surveyor:
    """The work of one checking process."""

    images: ImageSet
    pixel_format: PixelFormat

    def __getitem__(self, items: range) -> Findings:
        found = Findings()
        for item in items:
            name = self.images.shown_name(item)
            try:
                decoded = self.images.decode(item, channels=self.pixel_format.stored_channels)
                pixels = np.ascontiguousarray(decoded.pixels)
                found.sizes[pixels.shape[0], pixels.shape[1]] += 1
                transparency = " with transparency" if decoded.has_alpha else ""
                found.kinds[f"{pixels.shape[2]} × {pixels.dtype}{transparency}"] += 1
                if self.pixel_format.warning_about(decoded):
                    found.warnings.setdefault(decoded.warning, name)
                spans = self.pixel_format.measurements(decoded).band_spans()
                if (np.abs(span := (float(spans[0].min()), float(spans[1].max()))) < HUGE).all():
                    found.add_spans(pixels.dtype, [(*span, name)])
                    if pixels.dtype != np.uint8:
                        found.add_band_spans(spans)
                if self.images.pixel_targets:
                    found.add_target(self.images.pixel_targets.read(item, decoded))
                converted = self.pixel_format.convert(decoded)
            except UnreadableImage as error:
                found.unreadable[name] = str(error)
                continue
            found.moments = found.moments + _moments(converted, self.pixel_format.measurements(decoded).missing())
            found.readable.append(item)
        return found


def _moments(image: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """Nodata is 0 by now, so only the count must leave it out."""
    rows, scale = image.reshape(len(image), -1), full_scale(image)  # long rows sum far faster than 3 channels
    sums = [rows.sum(0, np.float64) / scale, np.einsum("ij,ij->j", rows, rows, dtype=np.float64) / scale**2]
    count = np.full(image.shape[2], image.shape[0] * image.shape[1])
    if missing is not None:
        count -= (missing if missing.shape == image.shape else missing.all(2, keepdims=True)).sum((0, 1))
    return np.stack([count, *(part.reshape(-1, image.shape[2]).sum(0) for part in sums)])


def guess_channels(images: ImageSet) -> int:
    """The commonest count among some of the images; colour if there is any among grey."""
    counts: Counter[int] = Counter()
    for item in images.spread(48):
        try:
            decoded = images.decode(item)
        except UnreadableImage:
            continue
        counts[decoded.pixels.shape[2] - decoded.has_alpha] += 1
    commonest = counts.most_common(1)[0][0] if counts else 3
    return 3 if commonest == 1 and counts[3] else commonest


def advise_range(findings: Sequence[Findings], pixel_format: PixelFormat) -> tuple[float, ...] | None:
    """A range that holds every value of high bit depth, if the types' own would serve them badly."""
    whole = Findings()
    for found in findings:
        whole.add(found)
    high_depth = {dtype: spans for dtype, spans in whole.spans.items() if dtype != np.uint8} or whole.spans
    if not high_depth:
        return None
    is_integer = all(dtype.kind != "f" for dtype in high_depth)
    low, high = min(spans[0][0] for spans in high_depth.values()), max(spans[1][1] for spans in high_depth.values())
    if len(whole.band_spans) == 1:
        lows, highs = next(iter(whole.band_spans.values()))
        widths = highs - lows
        if (widths > 0).all() and widths.min() < (high - low) * NARROW_BAND:
            return tuple(
                end for span in zip(lows.tolist(), highs.tolist(), strict=True) for end in range_for(*span, is_integer)
            )
    plain = PixelFormat(pixel_format.channels)
    is_poor = len(high_depth) > 1 or any(fault_of_range(dtype, spans, plain) for dtype, spans in high_depth.items())
    return range_for(low, high, is_integer) if is_poor else None
