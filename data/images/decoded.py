"""What every decoder returns, and the checks that they share."""

from dataclasses import dataclass, replace

import numpy as np

from selfsight.data.errors import UnreadableImage

MAX_PIXELS = 180_000_000
MAX_VALUES = 4 * MAX_PIXELS  # pixels × bands
HUGE = 1e30  # no measurement, but a mark
INFRARED_OR_ALPHA = "its last band is marked as transparency, and looks like infrared"
CUT_IT = "cut it into tiles, which tools.pack --tile does for a TIFF"


@dataclass(frozen=True)
class Header:
    """What a file says about its values, and what a bare array could not hold."""

    white: int | None = None  # the greatest value of its bits, if they are fewer than its type's
    mirror: float | None = None  # a file whose lowest value is white is read as mirror - value
    doubt: str = ""  # why its bands may not be the channels of one picture


NO_HEADER = Header()


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # (H, W, C), in the file's own type
    has_alpha: bool = False  # the last channel is transparency
    nodata: float | None = None  # the value that stands for no measurement
    header: Header = NO_HEADER
    orientation: int = 1  # the EXIF tag that has been undone
    palette: np.ndarray | None = None  # (indices, 3), if `pixels` are a palette's indices
    grid: tuple[float, ...] | None = None  # a GeoTIFF's: x and y of its corner, and a pixel's width and height
    unit: tuple[float, float] | None = None  # GDAL's scale and offset, from stored values to measurements

    def turned(self, orientation: int) -> "Decoded":
        return (
            self
            if orientation == 1
            else replace(self, pixels=upright(self.pixels, orientation), orientation=orientation)
        )

    def missing(self) -> np.ndarray | None:
        """(H, W, C), true where there is no measurement. None if the file has no such mark."""
        if self.nodata is None:
            return None
        if self.pixels.dtype.kind == "f":
            if abs(self.nodata) >= HUGE:  # the type's last value, of which a tag may have too few digits
                return ~(np.abs(self.pixels) < min(HUGE, float(np.finfo(self.pixels.dtype).max)))
            with np.errstate(over="ignore"):
                return (self.pixels == self.pixels.dtype.type(self.nodata)) | np.isnan(self.pixels)
        marked = self.pixels == self.nodata
        if self.pixels.dtype == np.uint8:  # one band of a vivid colour is often 0 or 255
            return np.broadcast_to(marked.all(2, keepdims=True), marked.shape)
        return marked

    def band_spans(self) -> np.ndarray:
        """(2, C): each band's least and greatest measurement; inf and -inf for a band without any."""
        missing = self.missing()
        if missing is None:  # rows first, which is far faster than three channels at a time
            return np.stack([self.pixels.min(0).min(0), self.pixels.max(0).max(0)]).astype(float)
        return np.stack(
            [np.where(missing, np.inf, self.pixels).min((0, 1)), np.where(missing, -np.inf, self.pixels).max((0, 1))]
        ).astype(float)


def check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS or height * width * bands > MAX_VALUES:
        raise UnreadableImage(
            f"at {width} × {height} × {bands} it is over the limit of {MAX_PIXELS // 10**6} megapixels or "
            f"{MAX_VALUES // 10**6} million values; {CUT_IT}"
        )


def find_band_axis(shape: tuple[int, ...], channels: int | None) -> int:
    """Of a bare array: 0 or 2, or -1 if it has no such axis."""
    if len(shape) == 2:
        return -1
    if len(shape) != 3:
        raise UnreadableImage(f"an array of shape {shape} is not one image; save each image as a file of its own")
    if channels in (shape[0], shape[2]):
        return 2 if shape[2] == channels else 0
    if shape[1] in (shape[0], shape[2]):  # a square is the image, however many bands it has
        return 2 if shape[0] == shape[1] else 0
    return 0 if shape[0] < shape[2] else 2


def image_shape(shape: tuple[int, ...], band_axis: int) -> tuple[int, int, int]:
    height, width = (size for axis, size in enumerate(shape) if axis != band_axis)
    return height, width, 1 if band_axis < 0 else shape[band_axis]


def looks_like_alpha(band: np.ndarray) -> bool:
    """Writers mark any fourth band as alpha. Transparency is fully opaque or clear in places; near-infrared is not."""
    if band.dtype == np.uint16:
        return bool(np.median(band) in (0, 65535) and band.max() == 65535)
    if band.dtype != np.uint8:
        return False
    is_extreme = (band == 0) | (band == 255)
    return bool(band.min() == band.max() or (band.max() == 255 and is_extreme.mean() > 0.02))


def is_mostly_translucent(band: np.ndarray) -> bool:
    """As transparency seldom is, and near-infrared always."""
    some = band[::4, ::4]
    return bool(some.min() < some.max() and ((some > 0) & (some < np.iinfo(band.dtype).max)).mean() > 0.5)


def white_of(bits: int, dtype: np.dtype) -> int | None:
    return 2**bits - 1 if dtype.kind == "u" and 8 < bits < 8 * dtype.itemsize else None


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo EXIF orientations 2 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
