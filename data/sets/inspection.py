"""A look at some images before a run starts, to measure their range and to catch a wrong --img_dim at once."""

import contextlib

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.pixels import SMALL_PART, PixelFormat, range_flag, suggest_range
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.value_range import Depth, Span, Values, looks_blank
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

LOOKED_AT, MEASURED = 48, 256  # images
ENOUGH_SIDE = 64
FEW_IMAGES = 8
# A refusal needs more evidence than the warning at SMALL_PART. It still catches 12 bits, which fill a sixteenth of 16.
BLANK_PART = 1 / 15


def measure_values(images: ImageSet, pixel_format: PixelFormat) -> Values:
    """Of some of the images, and of more if any has a high bit depth."""
    values, first = Values(), images.spread(LOOKED_AT)
    for items in (first, np.setdiff1d(images.spread(MEASURED), first)):
        for item in items:
            log.debug("measuring")
            with contextlib.suppress(UnreadableImage):  # `inspect_images` says why
                decoded = images.decode(item, channels=pixel_format.stored_channels, enough_side=ENOUGH_SIDE)
                values.add_image(decoded, pixel_format)
        if not values.of_high_depth:
            break
    return values


def inspect_images(images: ImageSet, pixel_format: PixelFormat, *, trusts_range: bool = False) -> bool:
    """Refuses images that the format does not fit, unless the user has vouched for its range. True for 8-bit ones."""
    values, failure, composited, doubt, is_8_bit, has_read = Values(), "", "", "", True, False
    for item in images.spread(LOOKED_AT):
        log.debug("inspecting")
        name, enough_side = images.shown_name(item), None if images.pixel_targets else ENOUGH_SIDE
        try:
            decoded = images.decode(item, channels=pixel_format.stored_channels, enough_side=enough_side)
            if images.pixel_targets:
                images.pixel_targets.read(item, decoded)
            is_8_bit &= pixel_format.convert(decoded).dtype == np.uint8
        except WrongFormat as error:
            raise UserError(f"{name}: {error}.") from None
        except UnreadableImage as error:
            failure = failure or f"{name}: {error}"
            continue
        has_read = True
        values.add_image(decoded, pixel_format)
        if not doubt and (about := pixel_format.doubt_about(decoded)):
            doubt = f"--decoding plain accepts {name}, which would otherwise be refused: {about}."
        if pixel_format.composites(decoded):
            keeping = f"--img_dim {decoded.pixels.shape[2]}"
            composited = f"Transparency, as in {name}, is composited on white. {keeping} keeps it."
    if not has_read:
        if len(images) == 1:
            raise UserError(f"{failure}.")
        raise UserError(
            f"None of the images tried can be read. The first is {failure}. tools.check_data lists them all."
        )
    if composited:
        log.info(composited)
    if doubt:
        log.warning(doubt)
    if pixel_format.is_strict and not trusts_range:
        _require_fitting_range(values, pixel_format, len(images))
    warn_about_range(values, pixel_format)
    return is_8_bit


def _require_fitting_range(values: Values, pixel_format: PixelFormat, images: int) -> None:
    """The range was made for other images. A window may clip much, and a few images may truly be dark."""
    for depth, span in {} if pixel_format.has_range_per_band else values.of_high_depth.items():
        low, high = pixel_format.range_of(depth.dtype, white=depth.white)
        is_clipped = span.median > 2 * high - low if pixel_format.value_range else span.is_outside(low, high)
        is_known = images >= FEW_IMAGES or bool(depth.white and depth.white < high)
        if is_clipped or (is_known and span.fills_little_of(low, high, BLANK_PART)):
            raise UserError(
                f"The {depth} images hold values from {span.low:.6g} to {span.high:.6g}, and the model takes "
                f"{low:g} to {high:g}, so they would look nearly blank. Give "
                f"{suggest_range(span.low, span.high, depth.dtype.kind != 'f')}, or {range_flag((low, high))} if that "
                "is right."
            )


def warn_about_range(values: Values, pixel_format: PixelFormat) -> None:
    """About a range that the user or the weights have chosen."""
    ends = pixel_format.value_range or (0, 255)
    if not values.of_high_depth and (min(ends) < 0 or max(ends) > 255):
        log.info("These images have 8 bits, and --value_range goes outside 0 to 255, so it is not applied.")
    for depth, span in values.spans.items():
        for band in range(len(ends) // 2 if span.ends.size == len(ends) else 1):
            own = span.band(band) if pixel_format.has_range_per_band else span
            if fault := _fault_of_range(depth, own, pixel_format, band):
                log.warning(fault)


def _fault_of_range(depth: Depth, span: Span, pixel_format: PixelFormat, band: int) -> str:
    low, high = pixel_format.range_of(depth.dtype, band, depth.white)
    if span.low > span.high:
        return ""
    found = f"The {depth} images hold values from {span.low:.6g} to {span.high:.6g}"
    better = suggest_range(span.low, span.high, depth.dtype.kind != "f")
    if pixel_format.has_range_per_band:
        found, better = f"{found} in channel {band + 1}", f"{better.partition(' ')[2]} for it in --value_range"
    is_dark = max(abs(span.low), abs(span.high)) <= (high - low) * SMALL_PART  # else it is just a faint image
    if is_dark and looks_blank(depth, span, low, high):
        return f"{found}, a small part of the range {low:g} to {high:g}, so they look nearly blank. Consider {better}."
    if span.is_outside(low, high):
        return f"{found}, far outside the range {low:g} to {high:g}. They are clipped; {better} would keep them."
    return ""
