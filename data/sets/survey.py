"""Decodes every image of a set in full, and adds up what it finds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.pixels import PixelFormat, full_scale
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.value_range import Values


@dataclass
class Findings:
    """Of some images; `add` merges those of others."""

    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    values: Values = field(default_factory=Values)
    moments: np.ndarray | float = 0.0  # (3, C): count, sum and sum of squares of the values from 0 to 1
    readable: list[int] = field(default_factory=list)  # items
    unreadable: dict[str, str] = field(default_factory=dict)
    depths: list[tuple[float, float, float]] = field(default_factory=list)  # an image's valid fraction, least and most

    def add(self, other: "Findings") -> None:
        self.sizes.update(other.sizes)
        self.kinds.update(other.kinds)
        self.values.add(other.values.spans.items())
        self.moments = self.moments + other.moments
        self.readable += other.readable
        self.unreadable |= other.unreadable
        self.depths += other.depths

    def add_target(self, target: np.ndarray) -> None:
        if target.dtype.kind == "f":
            is_valid = target > 0
            self.depths.append(
                (float(is_valid.mean()), float(target[is_valid].min(initial=np.inf)), float(target.max()))
            )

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
                found.values.add_image(decoded, self.pixel_format)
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


def advise_range(findings: Sequence[Findings]) -> tuple[float, ...] | None:
    values = Values()
    for found in findings:
        values.add(found.values.spans.items())
    return values.range_to_store()
