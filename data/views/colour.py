"""Tone and colour changes of (H, W, C) images, 8-bit or float32. They compute what Pillow's do."""

from collections.abc import Callable

import cv2
import numpy as np

from selfsight.data.images.pixels import full_scale
from selfsight.data.views.geometry import by_four_channels

LEVELS = np.arange(256, dtype=np.float32)
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
NEEDS_RGB = frozenset({"saturation", "hue", "grey"})
NEEDS_8_BIT = frozenset({"equalize", "posterize"})


def without_meaning(channels: int, is_8_bit: bool) -> frozenset[str]:
    return (frozenset() if channels == 3 else NEEDS_RGB) | (frozenset() if is_8_bit else NEEDS_8_BIT)


def _tone(image: np.ndarray, curve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply a curve that is written for values from 0 to 255."""
    if image.dtype != np.uint8:
        return np.clip(curve(image * 255) / 255, 0, 1).astype(np.float32, copy=False)
    table = np.clip(curve(LEVELS), 0, 255).astype(np.uint8)
    return cv2.LUT(image.reshape(len(image), -1), table).reshape(image.shape)


def _clip(image: np.ndarray) -> np.ndarray:
    return image if image.dtype == np.uint8 else np.clip(image, 0, 1)


def brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return _tone(image, lambda values: values * factor)


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = np.dot(cv2.mean(image)[:3], LUMA) if image.shape[2] == 3 else image.mean()
    pivot = round(float(mean)) if image.dtype == np.uint8 else float(mean) * 255
    return _tone(image, lambda values: pivot + factor * (values - pivot))


def invert(image: np.ndarray) -> np.ndarray:
    return _tone(image, lambda values: 255 - values)


def solarize(image: np.ndarray, threshold: float) -> np.ndarray:
    return _tone(image, lambda values: np.where(values < threshold, values, 255 - values))


def solarize_add(image: np.ndarray, amount: float) -> np.ndarray:
    return _tone(image, lambda values: np.where(values < 128, values + amount, values))


def posterize(image: np.ndarray, bits: int) -> np.ndarray:
    return image & np.uint8(256 - 2 ** (8 - bits))


def _by_channel(function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    def apply(part: np.ndarray, _: slice) -> np.ndarray:
        return cv2.merge([function(channel) for channel in cv2.split(part)])

    return by_four_channels(apply, image)


def autocontrast(image: np.ndarray) -> np.ndarray:
    def stretch(channel: np.ndarray) -> np.ndarray:
        low, high = (value * 255 / full_scale(channel) for value in cv2.minMaxLoc(channel)[:2])
        return _tone(channel, lambda values: (values - low) * 255 / (high - low)) if high > low else channel

    return _by_channel(stretch, image)


def equalize(image: np.ndarray) -> np.ndarray:
    def flatten(channel: np.ndarray) -> np.ndarray:
        counts = cv2.calcHist([channel], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        step = (channel.size - counts[np.flatnonzero(counts)[-1]]) // 255
        return _tone(channel, lambda _: (np.cumsum(counts) - counts + step // 2) // step) if step else channel

    return _by_channel(flatten, image)


def sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    kernel = (1 - factor) * SMOOTH
    kernel[1, 1] += factor
    return _clip(by_four_channels(lambda part, _: cv2.filter2D(part, -1, kernel), image))


def blur(image: np.ndarray, sigma: float, taps: int = 0) -> np.ndarray:
    """With 0 `taps`, as many as `sigma` needs."""
    return by_four_channels(lambda part, _: cv2.GaussianBlur(part, (taps, taps), sigma), image)


def saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return _clip(cv2.addWeighted(image, factor, grey(image), 1 - factor, 0))


def grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def hue(image: np.ndarray, turn: float) -> np.ndarray:
    """`turn` is a fraction of the colour wheel."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    if image.dtype == np.uint8:
        hsv[..., 0] += np.uint8(int(turn * 255) % 256)  # wraps around, as the wheel does
    else:
        hsv[..., 0] = (hsv[..., 0] + 360 * turn) % 360
    return _clip(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL))
