"""Reads the file of a mask or a depth map, and lays it over its image."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decode import decode
from selfsight.data.images.decoded import Decoded
from selfsight.data.sets.drawings import paint
from selfsight.data.sets.index import Index
from selfsight.data.sets.targets import UNKNOWN

CLEAR = 2**24  # among colours, which are 0xRRGGBB: a transparent pixel
GREY_TO_COLOUR = 0x010101
JPEG_COLOUR_NOISE = 24


class Form(IntEnum):
    GREY = 0
    PALETTE = 1
    COLOUR = 2
    ONE_HOT = 3  # Its values are the number of the channel from 1, or 0 for none.


COLOURED = (Form.PALETTE, Form.COLOUR)


@dataclass(frozen=True)
class StoredMask:
    """A whole number for each pixel, before anything is known about classes."""

    values: np.ndarray  # (H, W); a negative one is no class
    form: Form = Form.GREY
    palette: np.ndarray | None = None  # the colour of each index
    nodata: float | None = None

    @classmethod
    def of(cls, decoded: Decoded, *, is_lossy: bool = False) -> "StoredMask":
        pixels, opacity = decoded.pixels, None
        if decoded.palette is not None:
            palette = np.zeros(max(len(decoded.palette), 256), np.int32)
            palette[: len(decoded.palette)] = packed(decoded.palette)
            return cls(pixels[..., 0], Form.PALETTE, palette, decoded.nodata)
        if decoded.has_alpha:
            pixels, opacity = pixels[..., :-1], pixels[..., -1]
        if opacity is not None and (is_clear := opacity <= np.iinfo(opacity.dtype).max // 2).any():
            colours = packed(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
            return cls(np.where(is_clear, CLEAR, colours), Form.COLOUR)
        if pixels.shape[2] == 1 or (pixels == pixels[..., :1]).all():
            return cls(_whole(pixels[..., 0]), nodata=decoded.nodata)
        if is_lossy and np.ptp(pixels, axis=2).max() <= JPEG_COLOUR_NOISE:
            return cls(pixels[..., 1])
        if pixels.shape[2] == 3 and pixels.dtype == np.uint8 and pixels.max() > 1:
            return cls(packed(pixels), Form.COLOUR)
        is_on = pixels == pixels.max()
        if (is_on | (pixels == 0)).all() and is_on.sum(2).max() == 1:
            return cls(np.where(is_on.any(2), is_on.argmax(2) + 1, 0), Form.ONE_HOT)
        raise WrongFormat(
            f"its {pixels.shape[2]} channels are neither colours nor one-hot; save the mask with one class index for "
            "each pixel"
        )

    def as_colours(self, values: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            return self.palette[values]
        return values if self.form == Form.COLOUR else values.astype(np.int32) * GREY_TO_COLOUR


def read_map(source: Index, row: int, image: Decoded, orientation: str | None) -> Decoded:
    """Its stored values, laid as `image` is shown."""
    with source.open(row) as stream:
        if source.is_drawn:  # Labelling tools show a photo upright.
            return laid_over(
                Decoded(paint(stream.read(), image.pixels.shape[:2])[..., None]), image, orientation or "shown"
            )
        return laid_over(decode(stream, channels=1, keeps_palette=True), image, orientation)


def read_mask(source: Index, row: int, image: Decoded, orientation: str | None) -> StoredMask:
    stored = read_map(source, row, image, orientation)
    # JPEG's noise matters only between channels, so most masks are spared a second opening.
    return StoredMask.of(stored, is_lossy=stored.pixels.shape[2] > 1 and is_jpeg(source, row))


def is_jpeg(source: Index, row: int) -> bool:
    with source.open(row) as stream:
        return stream.read(3) == b"\xff\xd8\xff"


def laid_over(target: Decoded, image: Decoded, orientation: str | None) -> Decoded:
    """A mask has no EXIF tag of its own. It was drawn on the photo as that is shown, or as it is stored."""
    size, own = image.pixels.shape[:2], target.pixels.shape[:2]
    if image.orientation != 1 and target.orientation == 1:
        if image.orientation > 4 and size[0] != size[1]:  # a quarter turn, so the sizes tell
            orientation = "shown" if own == size else "stored"
        if orientation is None:
            raise WrongFormat(
                "the photo has an EXIF orientation, but this file has none; give --target_orientation shown if it was "
                "drawn on the upright photo, or --target_orientation stored if not"
            )
        target = target.turned(image.orientation) if orientation == "stored" else target
    require_same_place(target.pixels.shape, target.grid, size, image.grid)
    return target


def require_same_place(
    shape: Sequence[int], grid: Sequence[float] | None, image_shape: Sequence[int], image_grid: Sequence[float] | None
) -> None:
    if tuple(shape[:2]) != tuple(image_shape[:2]):
        raise WrongFormat(
            f"it is {shape[0]} × {shape[1]}, and the image {image_shape[0]} × {image_shape[1]}; give both the same size"
        )
    if grid and image_grid:
        shift, stretch = np.subtract(grid, image_grid).reshape(2, 2)
        if (np.abs([shift, shift + stretch * shape[1::-1]]) > 0.51 * np.abs(image_grid[2:])).any():
            raise WrongFormat(
                "its georeferenced coordinates are not the image's; resample it onto the image's grid, as gdalwarp does"
            )


def of_target(source: Index, row: int, what: str, error: UnreadableImage | OSError) -> UnreadableImage:
    """The error as one of the image."""
    kind = WrongFormat if isinstance(error, WrongFormat) else UnreadableImage
    return kind(f"its {what} {source.name(row)}: {getattr(error, 'strerror', None) or error}")


def packed(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., 0].astype(np.int32) << 16 | rgb[..., 1].astype(np.int32) << 8 | rgb[..., 2]


def unpacked(colours: Sequence[int] | np.ndarray) -> np.ndarray:
    return (np.asarray(colours)[:, None] >> np.array([16, 8, 0])).astype(np.uint8)


def _whole(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    is_known = np.abs(values) < 2**31  # and not NaN
    values = np.where(is_known, values, UNKNOWN)
    if (values != values.round()).any() and not 0 <= values[is_known].min() <= values.max() <= 1:
        raise WrongFormat("it has values that are not whole numbers; save the mask as class indices")
    return np.floor(values + 0.5).astype(np.int32)  # a soft mask from 0 to 1 is cut at a half
