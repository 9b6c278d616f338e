"""A look at some images before a run starts, so that a wrong --img_dim or --value_range is caught at once."""

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.pixels import PixelFormat, suggest_range
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

LOOKED_AT = 48


def inspect_images(images: ImageSet, pixel_format: PixelFormat) -> bool:
    """Raises or warns about what it sees. Returns whether the images are plain 8-bit."""
    spans: dict[tuple[np.dtype, int], list[tuple[float, float, str]]] = {}  # by type and band
    failure, composited, warning, is_8_bit, has_read = "", "", "", True, False
    for item in images.spread(LOOKED_AT):
        log.debug("inspecting")
        name, enough_side = images.shown_name(item), None if images.pixel_targets else 64
        try:
            decoded = images.decode(item, channels=pixel_format.stored_channels, enough_side=enough_side)
            if not warning and pixel_format.warning_about(decoded):
                warning = f"{name}: {decoded.warning}"
            if images.pixel_targets:
                images.pixel_targets.read(item, decoded)
            is_8_bit &= pixel_format.convert(decoded).dtype == np.uint8
        except WrongFormat as error:
            raise UserError(f"{name}: {error}.") from None
        except UnreadableImage as error:
            failure = failure or f"{name}: {error}"
            continue
        has_read = True
        if pixel_format.composites(decoded):
            keeping = f"--img_dim {decoded.pixels.shape[2]}"
            composited = f"Transparency, as in {name}, is composited on white. {keeping} keeps it."
        for band, (least, most) in enumerate(pixel_format.spans(pixel_format.measurements(decoded))):
            if least <= most:
                spans.setdefault((decoded.pixels.dtype, band), []).append((least, most, name))
    if not has_read:
        if len(images) == 1:
            raise UserError(f"{failure}.")
        raise UserError(f"None of the images tried can be read. The first is {failure}. tools.check_data lists all.")
    if composited:
        log.info(composited)
    if warning:
        log.warning(warning)
    for (dtype, band), found in spans.items():
        warn_about_range(dtype, found, pixel_format, band)
    ends = pixel_format.value_range or (0, 255)
    if all(dtype == np.uint8 for dtype, _ in spans) and (min(ends) < 0 or max(ends) > 255):
        log.warning("These images have 8 bits, and --value_range reaches beyond those, so it is not applied.")
    high_depth = sorted({str(dtype) for dtype, _ in spans if dtype != np.uint8 and dtype.kind != "f"})
    if len(high_depth) > 1 and not pixel_format.value_range:
        log.warning(
            f"The {' and '.join(high_depth)} images are each scaled from their own type's range. Give --value_range."
        )
    return is_8_bit


def warn_about_range(
    dtype: np.dtype, spans: list[tuple[float, float, str]], pixel_format: PixelFormat, band: int = 0
) -> None:
    if fault := fault_of_range(dtype, spans, pixel_format, band):
        log.warning(fault)


def fault_of_range(
    dtype: np.dtype, spans: list[tuple[float, float, str]], pixel_format: PixelFormat, band: int = 0
) -> str:
    """`spans` holds the least value, the greatest value and the name of some images of one type."""
    low, high = pixel_format.range_of(dtype, band)
    least, most, width = min(span[0] for span in spans), max(span[1] for span in spans), high - low
    better, where = suggest_range(least, most, dtype.kind != "f"), ""
    if pixel_format.has_range_per_band:
        better, where = f"{better.partition(' ')[2]} for it in --value_range", f" in channel {band + 1}"
    if 0 < most - least <= width / 4 and max(abs(least), abs(most)) <= width / 4 and (dtype != np.uint8 or most <= 16):
        return (
            f"The {dtype} images hold values from {least:.6g} to {most:.6g}{where}, a small part of the range {low:g} "
            f"to {high:g}, so they will look nearly blank. Consider {better}."
        )
    if outside := [span for span in spans if span[0] < low - width / 4 or span[1] > high + width / 4]:
        return (
            f"{outside[0][2]} holds values from {outside[0][0]:.6g} to {outside[0][1]:.6g}{where}, far outside the "
            f"range {low:g} to {high:g}. They are clipped; {better} would keep them."
        )
    return ""
