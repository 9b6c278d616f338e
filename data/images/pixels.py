"""Brings decoded pixels to the channels and the value range that a model expects."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decoded import HUGE, NO_HEADER, Decoded

SMALL_PART = 1 / 4  # of a range; values that fill no more look nearly blank


def full_scale(image: np.ndarray) -> float:
    """White in a converted image: it is 8-bit, or else float32 from 0 to 1."""
    return 255.0 if image.dtype == np.uint8 else 1.0


def range_for(low: float, high: float, is_integer: bool) -> tuple[float, float]:
    """One that holds these values: whole bits if they start near 0, or else four digits, rounded outwards."""
    if is_integer:
        return (0, 2 ** max(int(high).bit_length(), 1) - 1) if 0 <= low <= high / 2 else (low, max(high, low + 1))
    digits = 3 - math.floor(math.log10(high - low or abs(high) or 1))
    first, last = math.floor(round(low * 10**digits, 3)), math.ceil(round(high * 10**digits, 3))
    return round(first / 10**digits, digits), round(max(last, first + 1) / 10**digits, digits)


def range_flag(ends: Iterable[float]) -> str:
    return "--value_range " + " ".join(f"{end:.12g}" for end in ends)


def suggest_range(low: float, high: float, is_integer: bool) -> str:
    return range_flag(range_for(low, high, is_integer))


@dataclass(frozen=True)
class PixelFormat:
    channels: int = 3
    value_range: tuple[float, ...] | None = None  # the two ends, for all bands or for each in turn
    bands: tuple[int, ...] | None = None  # which of the file's, from 1
    is_strict: bool = True  # It goes by a file's header, and refuses bands whose meaning is in doubt.

    @property
    def stored_channels(self) -> int | None:
        """How many bands a file should have, if that is known."""
        return None if self.bands else self.channels

    @property
    def has_range_per_band(self) -> bool:
        return len(self.value_range or ()) > 2

    def range_of(self, dtype: np.dtype, band: int = 0, white: int | None = None) -> tuple[float, float]:
        """`white` is what the file declares."""
        if self.value_range is None:
            if white and self.is_strict:
                return 0, white
            return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # A range that 8 bits cannot hold was meant for the files of high bit depth, not for the 8-bit ones among them.
        if dtype == np.uint8 and (min(self.value_range) < 0 or max(self.value_range) > 255):
            return 0, 255
        first = 2 * band if self.has_range_per_band else 0
        return self.value_range[first], self.value_range[first + 1]

    def select(self, decoded: Decoded) -> Decoded:
        """The chosen bands."""
        if not self.bands:
            return decoded
        if (count := decoded.pixels.shape[2]) < max(self.bands):
            raise WrongFormat(f"it has {count} bands, and --bands asks for number {max(self.bands)}")
        return replace(decoded, pixels=decoded.pixels[..., [band - 1 for band in self.bands]], has_alpha=False)

    def composites(self, decoded: Decoded) -> bool:
        return decoded.has_alpha and not self.bands and decoded.pixels.shape[2] != self.channels

    def doubt_about(self, decoded: Decoded) -> str:
        """With its cure. There is none about bands that the user has named."""
        if self.bands or not (doubt := decoded.header.doubt) or (decoded.has_alpha and not self.composites(decoded)):
            return ""
        count = decoded.pixels.shape[2] - decoded.has_alpha
        naming = f"--bands {' '.join(str(band + 1) for band in range(count))}"
        if decoded.has_alpha:
            return (
                f"{doubt}; keep it with --img_dim {count + 1}, leave it out with {naming}, or composite the image on "
                "white with --decoding plain"
            )
        return f"{doubt}; save each image as a file of its own, or if that is right, give {naming}"

    def inverts(self, decoded: Decoded) -> bool:
        """A file whose lowest value is white is inverted last, so a window is about the values as they were."""
        return self.is_strict and decoded.header.mirror is not None

    def measurements(self, decoded: Decoded) -> Decoded:
        """The bands and the values that --value_range is about."""
        if self.inverts(decoded):
            pixels = decoded.pixels if decoded.pixels.dtype.kind == "u" else decoded.pixels.astype(np.float32)
            values, missing = pixels.dtype.type(decoded.header.mirror) - pixels, decoded.missing()
            decoded = replace(decoded, pixels=values if missing is None else np.where(missing, pixels, values))
        if self.composites(decoded):
            return replace(decoded, pixels=decoded.pixels[..., :-1], has_alpha=False)
        return self.select(decoded)

    def convert(self, decoded: Decoded) -> np.ndarray:
        """(H, W, channels). Plain 8-bit data stays 8-bit; all else becomes float32 from 0 to 1. Nodata becomes 0."""
        pixels = decoded.pixels
        is_photo = pixels.dtype == np.uint8 and decoded.nodata is None and decoded.header is NO_HEADER
        if is_photo and pixels.shape[2] == self.channels and not (self.bands or self.value_range):
            return pixels  # as below, without a dozen calls for each image
        if self.is_strict and (doubt := self.doubt_about(decoded)):
            raise WrongFormat(doubt)
        measured = self.measurements(decoded)
        bands = measured.pixels.shape[2]
        is_fitting = bands == self.channels or {bands, self.channels} == {1, 3}
        if not is_fitting:
            choice = ", or choose among them with --bands" if bands > self.channels else ""
            raise WrongFormat(
                f"it has {bands} channels, not the {self.channels} expected; use --img_dim {bands}{choice}"
            )
        if self.has_range_per_band and 2 * bands != len(self.value_range or ()):
            raise WrongFormat(f"it has {bands} channels, and --value_range has a range for each of another number")
        pixels = self._scale(measured)
        if self.inverts(decoded):
            pixels = pixels.dtype.type(full_scale(pixels)) - pixels
            pixels = pixels if (missing := decoded.missing()) is None else pixels * ~missing
        if self.composites(decoded):
            opacity = decoded.pixels[..., -1:].astype(np.float32) / np.iinfo(decoded.pixels.dtype).max
            blended = pixels * opacity + np.float32(full_scale(pixels)) * (1 - opacity)
            pixels = blended.round().astype(np.uint8) if pixels.dtype == np.uint8 else blended
        if bands == self.channels:
            return pixels
        if bands == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]

    def _scale(self, decoded: Decoded) -> np.ndarray:
        pixels, missing = decoded.pixels, decoded.missing()
        ranges = [
            self.range_of(pixels.dtype, band, decoded.header.white)
            for band in range(pixels.shape[2] if self.has_range_per_band else 1)
        ]
        if pixels.dtype == np.uint8 and set(ranges) == {(0, 255)}:
            return pixels if missing is None else pixels * ~missing
        if pixels.dtype.kind == "f" or self.value_range:
            for band, span in enumerate(self.spans(decoded)):
                self._check_values(span, ranges[band], pixels.dtype)
        elif self.is_strict and not decoded.header.white:
            self._require_known_white(self.spans(decoded)[0], ranges[0], pixels.dtype)
        lows, widths = np.array([(low, high - low) for low, high in ranges], np.float32).T
        with np.errstate(over="ignore", invalid="ignore"):  # nodata may be the type's lowest value
            scaled = pixels.astype(np.float32, order="C")
            scaled -= lows
            scaled /= widths
        if missing is not None:
            scaled[missing] = 0
        return np.clip(scaled, 0, 1, out=scaled)

    def spans(self, measured: Decoded) -> list[tuple[float, float]]:
        """The least and the greatest value under each range; inf and -inf where all is nodata."""
        lows, highs = measured.band_spans()
        if self.has_range_per_band:
            return list(zip(lows.tolist(), highs.tolist(), strict=True))
        return [(float(lows.min()), float(highs.max()))]

    def _require_known_white(self, span: tuple[float, float], ends: tuple[float, float], dtype: np.dtype) -> None:
        """A run whose images fill their type stores its range. Without one, a dark image may have fewer bits."""
        if 0 < span[1] - span[0] <= (ends[1] - ends[0]) * SMALL_PART:
            raise WrongFormat(
                f"its {dtype} values run from {span[0]:g} to {span[1]:g}, and nothing says which is white; give "
                f"{suggest_range(*span, True)}, or {range_flag(ends)} for all that the type holds"
            )

    def _check_values(self, span: tuple[float, float], ends: tuple[float, float], dtype: np.dtype) -> None:
        (least, most), (low, high) = span, ends
        if least > most:
            return
        if not (np.abs(span) < HUGE).all():
            raise UnreadableImage(
                "it holds values that are not finite (NaN, infinity or above 1e30); replace them, or give a TIFF a "
                "nodata tag"
            )
        # A range that the user chose is a window, and may cut off peaks. It must still meet the image.
        reach = (most, least) if self.value_range else (least, most)
        if reach[0] < low - (high - low) or reach[1] > high + (high - low):
            example = (
                "for each band" if self.has_range_per_band else f"such as {suggest_range(*span, dtype.kind != 'f')}"
            )
            raise WrongFormat(
                f"its values run from {least:.6g} to {most:.6g}, far outside {low:g} to {high:g}; give the data's "
                f"range, {example}"
            )
