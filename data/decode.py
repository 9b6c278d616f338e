"""Turns a file into upright pixels with all their bands and bits. The content decides the decoder, not the name."""

import functools
import io
import math
import warnings
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from .errors import UnreadableImage

MAX_PIXELS = 180_000_000
MAX_VALUES = 4 * MAX_PIXELS  # pixels × bands
MAX_PICTURE_BYTES = 2**30  # of a format that is read whole, which TIFF and .npy are not
ORIENTATION_TAG = 274
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_END = b"\xff\xd9"
REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "TIFF", "PPM", "JPEG2000")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # _check_size refuses those
warnings.filterwarnings("ignore", message=".*EXIF data")
cv2.setNumThreads(0)  # loader processes are the parallelism


class Decoded(NamedTuple):
    pixels: np.ndarray  # (H, W, C), in the file's own type
    has_alpha: bool = False  # the last channel is transparency


def decode(
    stream: BinaryIO, *, channels: int | None = None, enough_side: int | None = None, keeps_palette: bool = False
) -> Decoded:
    """`channels` tells a bare array's band axis. A large JPEG may come back smaller, down to `enough_side`."""
    start = stream.read(8)
    stream.seek(0)
    if not start:
        raise UnreadableImage("the file is empty")
    try:
        if start.startswith(b"\x93NUMPY"):
            decoded = _decode_npy(stream, channels)
        elif start.startswith(TIFF_STARTS):
            decoded = _decode_tiff(stream, channels, keeps_palette)
        elif stream.seek(0, io.SEEK_END) > MAX_PICTURE_BYTES:
            raise UnreadableImage("it is larger than the limit of 1 GB; cut it into tiles, or save it as a TIFF")
        else:
            stream.seek(0)
            decoded = _decode_picture(stream, enough_side, keeps_palette)
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has more than {MAX_PIXELS // 10**6} megapixels; cut it into tiles") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("it is not an image, or its header is damaged") from None
    except Exception as error:  # each library has its own ways to say so
        raise UnreadableImage(f"it is half-copied or damaged ({error})") from None
    pixels = decoded.pixels
    if pixels.size == 0 or pixels.dtype.kind not in "buif":
        raise UnreadableImage(f"it holds {pixels.dtype} values of shape {pixels.shape}, which make no image")
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    elif not pixels.dtype.isnative:
        pixels = pixels.astype(pixels.dtype.newbyteorder("="))
    return Decoded(pixels, decoded.has_alpha)


def _check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS or height * width * bands > MAX_VALUES:
        raise UnreadableImage(
            f"at {width} × {height} × {bands} it is over the limit of {MAX_PIXELS // 10**6} megapixels or "
            f"{MAX_VALUES // 10**6} million values; cut it into tiles"
        )


def _decode_picture(stream: BinaryIO, enough_side: int | None = None, keeps_palette: bool = False) -> Decoded:
    image = Image.open(stream, formats=PILLOW_FORMATS)
    _check_size(image.height, image.width)
    if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
        orientation = _orientation(image) if "exif" in image.info else 1
        stream.seek(0)
        return Decoded(_upright(_decode_jpeg(stream.read(), image, enough_side), orientation))
    if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return _decode_wide_png(stream, image)
    image.load()
    orientation = _orientation(image)  # Pillow has turned a TIFF already, and dropped its tag
    if keeps_palette and image.mode == "P":  # a mask's indices, not their colours
        return Decoded(_upright(np.atleast_3d(np.asarray(image)), orientation))
    has_alpha = image.has_transparency_data and not image.mode.startswith(("I", "F"))
    if image.mode == "I" and image.format != "TIFF":  # Pillow's mode for a 16-bit PGM
        pixels = np.asarray(image).astype(np.uint16)
    elif image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
    else:
        mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * has_alpha
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return Decoded(_upright(np.atleast_3d(pixels), orientation), has_alpha)


def _decode_jpeg(content: bytes, header: Image.Image, enough_side: int | None) -> np.ndarray:
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR_RGB if header.mode == "RGB" else cv2.IMREAD_GRAYSCALE)
    if enough_side:  # libjpeg can shrink by 2, 4 or 8 for less than the full picture costs
        flags |= next((flag for factor, flag in REDUCED.items() if min(header.size) >= factor * enough_side), 0)
    # A copy that reserved its space and then broke off ends in zeros, which decode as a grey area.
    is_padded = content.endswith(bytes(64)) and JPEG_END not in content[content.rfind(b"\xff\xda") :]
    pixels = None if is_padded else cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise UnreadableImage("it is half-copied or damaged")
    return np.atleast_3d(pixels)


def _decode_wide_png(stream: BinaryIO, header: Image.Image) -> Decoded:
    """Pillow keeps only 8 of the 16 bits of these."""
    is_grey = header.tile[0].args == "LA;16B"  # type: ignore[attr-defined]
    orientation = _orientation(header) if "exif" in header.info else 1
    stream.seek(0)
    pixels = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)  # BGR or BGRA
    if pixels is None:
        raise UnreadableImage("it is half-copied or damaged")
    has_alpha = pixels.shape[2] == 4
    return Decoded(_upright(pixels[..., ([0] if is_grey else [2, 1, 0]) + [3] * has_alpha], orientation), has_alpha)


def _decode_tiff(stream: BinaryIO, channels: int | None, keeps_palette: bool) -> Decoded:
    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(stream, name="image") as tiff:
        series = tiff.series[0]
        page = series.keyframe
        is_jpeg = page.photometric == kinds.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
        if not (is_jpeg or page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB)):
            stream.seek(0)
            return _decode_picture(stream, None, keeps_palette)  # palette, CMYK and the like
        # tifffile calls an axis Q where the writer just dumped an array: then only the sizes can tell.
        axes = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1 or axis in "YX"]
        shape = tuple(size for _, size in axes)
        named = next((place for place, (axis, _) in enumerate(axes) if axis not in "YXQ"), None)
        band_axis = _check_array(shape, channels, named)
        ends = np.add(page.dataoffsets, page.databytecounts)
        if ends.max(initial=0) > tiff.filehandle.size:
            raise UnreadableImage("it is half-copied")
        pixels = np.atleast_3d(np.moveaxis(series.asarray(maxworkers=1).reshape(shape), band_axis, -1))
        orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
    if pixels.dtype == np.uint8 and page.bitspersample < 8:
        pixels = pixels * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == kinds.MINISWHITE and pixels.dtype.kind in "bu":
        pixels = ~pixels
    has_alpha = pixels.shape[2] in (2, 4) and tuple(page.extrasamples) in ((1,), (2,))
    if has_alpha and pixels.dtype != np.uint8:
        # Writers mark any fourth band as alpha. Real transparency is opaque somewhere; near-infrared hardly is.
        has_alpha = pixels.dtype == np.uint16 and bool(np.median(pixels[..., -1]) in (0, 65535))
        has_alpha = has_alpha and bool(pixels[..., -1].max() == 65535)
    return Decoded(_upright(pixels, orientation), has_alpha)


@functools.lru_cache(maxsize=4096)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Cached, since NumPy takes longer to parse a header than we take to crop the image."""
    stream = io.BytesIO(header)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(stream)


def _decode_npy(stream: BinaryIO, channels: int | None) -> Decoded:
    header = stream.read(12)  # its length field may hold a newline
    shape, is_fortran, dtype = _npy_header(header + stream.readline(10_000))
    band_axis = _check_array(shape, channels)
    if dtype.kind not in "buif":
        raise UnreadableImage(f"it holds {dtype} values, which make no image")
    if isinstance(stream, io.BytesIO):
        values = np.frombuffer(stream.getvalue(), dtype, math.prod(shape), stream.tell())  # no copy
    else:
        values = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
    pixels = values.reshape(shape, order="F" if is_fortran else "C")
    return Decoded(pixels.transpose(1, 2, 0) if band_axis == 0 else np.atleast_3d(pixels))


def _check_array(shape: tuple[int, ...], channels: int | None, band_axis: int | None = None) -> int:
    """Refuses what is no image or too large. Returns the axis of the bands, or -1 if there is none."""
    if len(shape) == 2:
        _check_size(*shape)
        return -1
    if len(shape) != 3:
        raise UnreadableImage(f"an array of shape {shape} is not one image; save each image as a file of its own")
    if band_axis is None:
        band_axis = 2 if shape[2] == channels else 0 if shape[0] == channels or shape[0] < shape[2] else 2
    height, width = (size for axis, size in enumerate(shape) if axis != band_axis)
    _check_size(height, width, shape[band_axis])
    return band_axis


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ORIENTATION_TAG, 1))
    except Exception:  # broken metadata does not spoil the pixels
        return 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo EXIF orientations 2 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
