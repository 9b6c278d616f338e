"""Brings decoded pixels to the channels and the value range that a model expects."""

from dataclasses import dataclass

import cv2
import numpy as np

from .decode import Decoded
from .errors import UnreadableImage, WrongFormat


def full_scale(image: np.ndarray) -> float:
    """White in a converted image: it is 8-bit, or else float32 from 0 to 1."""
    return 255.0 if image.dtype == np.uint8 else 1.0


def suggest_range(low: float, high: float, is_integer: bool) -> str:
    if is_integer and low >= 0:
        return f"--value_range 0 {2 ** max(int(high).bit_length(), 1) - 1}"
    return (
        f"--value_range {np.format_float_positional(low, 4, trim='-')} {np.format_float_positional(high, 4, trim='-')}"
    )


@dataclass(frozen=True)
class PixelFormat:
    channels: int = 3
    value_range: tuple[float, float] | None = None

    def range_of(self, dtype: np.dtype) -> tuple[float, float]:
        if self.value_range is None:
            return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # A range that 8 bits cannot hold was meant for the files of high bit depth, not for the 8-bit ones among them.
        is_for_wider = dtype == np.uint8 and (self.value_range[0] < 0 or self.value_range[1] > 255)
        return (0, 255) if is_for_wider else self.value_range

    def convert(self, decoded: Decoded) -> np.ndarray:
        """(H, W, channels). Plain 8-bit data stays 8-bit; all else becomes float32 from 0 to 1."""
        pixels = decoded.pixels
        if decoded.has_alpha and pixels.shape[2] != self.channels:
            opacity = pixels[..., -1:].astype(np.float32) / np.iinfo(pixels.dtype).max
            colour = self._scale(pixels[..., :-1])
            pixels = colour * opacity + np.float32(full_scale(colour)) * (1 - opacity)
            pixels = pixels.round().astype(np.uint8) if colour.dtype == np.uint8 else pixels
        else:
            pixels = self._scale(pixels)
        bands = pixels.shape[2]
        if bands == self.channels:
            return pixels
        if (bands, self.channels) == (1, 3):
            return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        if (bands, self.channels) == (3, 1):
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        raise WrongFormat(f"it has {bands} channels, not the {self.channels} expected; use --img_dim {bands}")

    def _scale(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8 and (self.value_range is None or self.range_of(pixels.dtype) == (0, 255)):
            return pixels
        low, high = self.range_of(pixels.dtype)
        if pixels.dtype.kind == "f" or self.value_range:
            self._check_values(pixels, low, high)
        scaled = pixels.astype(np.float32, order="C")
        scaled -= low
        scaled /= high - low
        return np.clip(scaled, 0, 1, out=scaled)

    def _check_values(self, pixels: np.ndarray, low: float, high: float) -> None:
        least, most, width = float(pixels.min()), float(pixels.max()), high - low
        if not np.isfinite([least, most]).all():
            raise UnreadableImage("it holds values that are not finite (NaN or infinity); replace them")
        # A range that the user chose is a window, and may cut off peaks. It must still meet the image.
        reach = (most, least) if self.value_range else (least, most)
        if reach[0] < low - width or reach[1] > high + width:
            raise WrongFormat(
                f"its values run from {least:.6g} to {most:.6g}, far outside {low:g} to {high:g}; give the data's "
                f"range, such as {suggest_range(least, most, pixels.dtype.kind != 'f')}"
            )
