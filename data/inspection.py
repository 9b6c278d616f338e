"""A look at some images before a run starts, so that a wrong --img_dim or --value_range is caught at once."""

import logging

import numpy as np

from .errors import DataError, UnreadableImage, WrongFormat
from .image_set import ImageSet
from .pixels import PixelFormat, suggest_range

log = logging.getLogger("selfsight")

LOOKED_AT = 48


def inspect_images(images: ImageSet, pixel_format: PixelFormat) -> bool:
    """Raises or warns about what it sees. Returns whether the images are plain 8-bit."""
    spans: dict[np.dtype, list[tuple[float, float, str]]] = {}
    failure, composited, is_8_bit = "", "", True
    for item in images.spread(LOOKED_AT):
        log.debug("inspecting")
        name = images.shown_name(item)
        try:
            decoded = images.decode(item, channels=pixel_format.channels, enough_side=None if images.is_dense else 64)
            if images.is_dense:
                read_fitting_target(images, item, decoded.pixels.shape)
            is_8_bit &= pixel_format.convert(decoded).dtype == np.uint8
        except WrongFormat as error:
            raise DataError(f"{name}: {error}.") from None
        except UnreadableImage as error:
            failure = failure or f"{name}: {error}"
            continue
        pixels = decoded.pixels
        if decoded.has_alpha and pixels.shape[2] != pixel_format.channels:
            composited = f"Transparency, as in {name}, is composited on white. --img_dim {pixels.shape[2]} keeps it."
            pixels = pixels[..., :-1]
        spans.setdefault(pixels.dtype, []).append((float(pixels.min()), float(pixels.max()), name))
    if not spans:
        raise DataError(f"None of the images tried can be read. The first is {failure}. tools.check_data lists all.")
    if composited:
        log.info(composited)
    for dtype, found in spans.items():
        warn_about_range(dtype, found, pixel_format)
    return is_8_bit


def read_fitting_target(images: ImageSet, item: int, shape: tuple[int, ...]) -> np.ndarray:
    target = images.read_target(item)
    if target.shape != shape[:2]:
        raise WrongFormat(
            f"it is {shape[0]} × {shape[1]}, and its target {target.shape[0]} × {target.shape[1]}; make them alike"
        )
    return target


def warn_about_range(dtype: np.dtype, spans: list[tuple[float, float, str]], pixel_format: PixelFormat) -> None:
    """`spans` holds the least value, the greatest value and the name of some images of one type."""
    low, high = pixel_format.range_of(dtype)
    least, most, width = min(span[0] for span in spans), max(span[1] for span in spans), high - low
    better = suggest_range(least, most, dtype.kind != "f")
    if 0 < most - least <= width / 4 and max(abs(least), abs(most)) <= width / 4 and (dtype != np.uint8 or most <= 16):
        log.warning(
            f"The {dtype} images hold values from {least:.6g} to {most:.6g}, a small part of the range {low:g} to "
            f"{high:g}, so they will look nearly blank. Consider {better}."
        )
    elif outside := [span for span in spans if span[0] < low - width / 4 or span[1] > high + width / 4]:
        log.warning(
            f"{outside[0][2]} holds values from {outside[0][0]:.6g} to {outside[0][1]:.6g}, far outside the range "
            f"{low:g} to {high:g}. They are clipped; {better} would keep them."
        )
