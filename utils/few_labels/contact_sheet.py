"""Draws images side by side with captions, for a person who labels or checks them."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.evaluation.report import as_rgb
from selfsight.utils.log import log, printable

COLUMNS, SIDE, MOST_WIDTH, LINE, GAP = 10, 192, 8000, 16, 6


def draw_contact_sheet(
    images: ImageSet, items: Sequence[int], captions: Sequence[str], pixel_format: PixelFormat
) -> np.ndarray:
    """(H, W, 3), row by row. A caption may have two lines."""
    import matplotlib

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), LINE - 4)
    columns = max(min(COLUMNS, len(items)), math.isqrt(len(items)))
    side, lines = min(SIDE, MOST_WIDTH // columns), 1 + any("\n" in caption for caption in captions)
    width, height = side + GAP, side + lines * LINE + GAP
    sheet = Image.new("RGB", (columns * width, math.ceil(len(items) / columns) * height), "white")
    draw = ImageDraw.Draw(sheet)
    for number, (item, caption) in enumerate(zip(items, captions, strict=True)):
        log.debug("drawing")
        left, top = number % columns * width, number // columns * height
        with contextlib.suppress(UnreadableImage):
            pixels = pixel_format.convert(images.decode(item, channels=pixel_format.stored_channels, enough_side=side))
            sheet.paste(ImageOps.pad(Image.fromarray(as_rgb(pixels)), (side, side), color="white"), (left, top))
        for line, text in enumerate(caption.split("\n", lines - 1)):
            draw.text((left, top + side + line * LINE), _shortened(printable(text), font, side), "black", font)
    return np.asarray(sheet)


def _shortened(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """In the middle, since the names of classes often differ only at their ends."""
    for kept in range(min(len(text), 60), 0, -1):
        shown = text if kept == len(text) else f"{text[: kept // 3]}…{text[kept // 3 - kept :]}"
        if font.getlength(shown) <= width:
            return shown
    return ""
