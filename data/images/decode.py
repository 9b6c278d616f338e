"""Turns a file into upright pixels with all their bands and bits. The content decides the decoder, not the name."""

import contextlib
import functools
import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decoded import (
    CUT_IT,
    INFRARED_OR_ALPHA,
    MAX_PIXELS,
    Decoded,
    Header,
    check_size,
    find_band_axis,
    image_shape,
    is_mostly_translucent,
    looks_like_alpha,
    white_of,
)
from selfsight.data.images.extra_formats import decode_dicom, decode_heic, is_dicom, is_heic
from selfsight.data.images.tiff import ORIENTATION_TAG, Tiff

MAX_PICTURE_BYTES = 2**30  # of a format that is read whole, which TIFF and .npy are not
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_END = b"\xff\xd9"
JPEG_2000_CODESTREAM, JPEG_2000_FILE = b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "
REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "TIFF", "PPM", "JPEG2000")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # 64 MB; editors write histories of several
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # check_size refuses those
warnings.filterwarnings("ignore", message=".*EXIF data")
cv2.setNumThreads(0)  # loader processes are the parallelism


def decode(
    stream: BinaryIO, *, channels: int | None = None, enough_side: int | None = None, keeps_palette: bool = False
) -> Decoded:
    """`channels` tells a bare array's band axis. A large JPEG may come back smaller, down to `enough_side`.

    `keeps_palette` gives a mask's stored values, however the file would show them.
    """
    with as_unreadable():
        return _checked(_decode(stream, channels, enough_side, keeps_palette))


def from_array(array: np.ndarray, channels: int | None = None) -> Decoded:
    band_axis = find_band_axis(array.shape, channels)
    return _checked(Decoded(array.transpose(1, 2, 0) if band_axis == 0 else np.atleast_3d(array)))


def _checked(decoded: Decoded) -> Decoded:
    pixels = decoded.pixels
    if pixels.size == 0 or pixels.dtype.kind not in "buif":
        raise UnreadableImage(f"it holds {pixels.dtype} values of shape {pixels.shape}, which make no image")
    if pixels.dtype == bool:
        return replace(decoded, pixels=pixels * np.uint8(255))
    return decoded if pixels.dtype.isnative else replace(decoded, pixels=pixels.astype(pixels.dtype.newbyteorder("=")))


@contextlib.contextmanager
def as_unreadable() -> Iterator[None]:
    """Each library has its own ways to say that it cannot read a file."""
    try:
        yield
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it has more than {MAX_PIXELS // 10**6} megapixels; {CUT_IT}") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("it is not an image, or its header is damaged") from None
    except Exception as error:
        raise UnreadableImage(f"it is half-copied or damaged ({error})") from None


def _decode(stream: BinaryIO, channels: int | None, enough_side: int | None, keeps_palette: bool) -> Decoded:
    start, size = stream.read(132), stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if not start:
        raise UnreadableImage("the file is empty")
    if start.startswith(b"\x93NUMPY"):
        return _decode_npy(stream, channels)
    if start.startswith(TIFF_STARTS) and not is_dicom(start):  # DICOM's preamble may be a TIFF's header
        tiff = Tiff(stream, channels, keeps_palette)
        if not tiff.needs_pillow:
            return tiff.read()
        stream.seek(0)
        try:
            shown = _decode_picture(stream, None, keeps_palette)
            return replace(shown, pixels=~shown.pixels) if keeps_palette and tiff.is_white_at_zero else shown
        except Image.UnidentifiedImageError:
            raise UnreadableImage("this form of TIFF is not read; save it as RGB or grey") from None
    if size > MAX_PICTURE_BYTES:
        raise UnreadableImage("it is larger than the limit of 1 GB; cut it into tiles, or save it as a TIFF")
    if is_dicom(start):
        return decode_dicom(stream)
    if is_heic(start):
        return decode_heic(stream)
    if start.startswith((JPEG_2000_FILE, JPEG_2000_CODESTREAM)):
        return _decode_jpeg_2000(stream.read(), keeps_palette)
    return _decode_picture(stream, enough_side, keeps_palette)


def _decode_picture(stream: BinaryIO, enough_side: int | None = None, keeps_palette: bool = False) -> Decoded:
    image = Image.open(stream, formats=PILLOW_FORMATS)
    check_size(image.height, image.width)
    if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
        orientation = _orientation(image) if "exif" in image.info else 1
        stream.seek(0)
        return Decoded(_decode_jpeg(stream.read(), image, enough_side)).turned(orientation)
    if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return _decode_wide_png(stream, image)
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":
        white = int(image.tile[0].args[-1])  # type: ignore[index]
        if white > 255:
            return _decode_wide_ppm(stream, white)
    return from_pillow(image, keeps_palette)


def from_pillow(image: Image.Image, keeps_palette: bool = False) -> Decoded:
    if any(re.search(r"(RGB\w?|LA);16", str(tile.args)) for tile in getattr(image, "tile", ())):
        raise UnreadableImage("Pillow keeps only 8 of its 16 bits; give its path")
    image.load()
    orientation = _orientation(image)  # Pillow has turned a TIFF already, and dropped its tag
    if keeps_palette and image.mode == "P":  # a mask's indices, not their colours
        palette = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
        return Decoded(np.atleast_3d(np.asarray(image)), palette=palette).turned(orientation)
    has_alpha = image.has_transparency_data and not image.mode.startswith(("I", "F"))
    if image.mode == "I" and image.format in ("PPM", "PNG"):  # Pillow's mode for a 16-bit PGM
        pixels = np.asarray(image).astype(np.uint16)
    elif image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
    else:
        mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if has_alpha else "")
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    nodata = image.info.get("transparency") if image.mode.startswith("I") else None  # as GDAL marks it in a PNG
    return Decoded(np.atleast_3d(pixels), has_alpha, nodata).turned(orientation)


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
    channels = ([0] if is_grey else [2, 1, 0]) + ([3] if has_alpha else [])
    return Decoded(pixels[..., channels], has_alpha).turned(orientation)


def _decode_wide_ppm(stream: BinaryIO, white: int) -> Decoded:
    """Pillow keeps only 8 bits of these too. Scaled to 16, as it does for grey."""
    stream.seek(0)
    pixels = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UnreadableImage("it is half-copied or damaged")
    return Decoded(np.round(pixels[..., ::-1] * (65535 / white)).astype(np.uint16))


def _decode_jpeg_2000(content: bytes, keeps_palette: bool) -> Decoded:
    """Pillow cuts, shifts or refuses all but a few unsigned 8-bit bands, and imagecodecs cannot tell a size first."""
    size_segment = content.index(JPEG_2000_CODESTREAM) + 8
    right, bottom, left, top, bands, depth = struct.unpack_from(">4I16xHB", content, size_segment)
    check_size(bottom - top, right - left, bands)
    if depth < 8 and bands <= 4:  # the bits less one; the highest bit says signed
        decoded = _decode_picture(io.BytesIO(content), None, keeps_palette)
        has_alpha = decoded.has_alpha and looks_like_alpha(decoded.pixels[..., -1])
        doubt = INFRARED_OR_ALPHA if has_alpha and is_mostly_translucent(decoded.pixels[..., -1]) else ""
        return replace(decoded, has_alpha=has_alpha, header=Header(doubt=doubt))
    import imagecodecs

    pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(content, planar=False))
    header = Header(white_of(depth + 1, pixels.dtype))
    return Decoded(pixels, bands in (2, 4) and looks_like_alpha(pixels[..., -1]), header=header)


@functools.lru_cache(maxsize=4096)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Cached, since NumPy takes longer to parse a header than we take to crop the image."""
    stream = io.BytesIO(header)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(stream)


def _decode_npy(stream: BinaryIO, channels: int | None) -> Decoded:
    header = stream.read(12)  # its length field may hold a newline
    shape, is_fortran, dtype = _npy_header(header + stream.readline(10_000))
    check_size(*image_shape(shape, find_band_axis(shape, channels)))
    if dtype.kind not in "buif":
        raise UnreadableImage(f"it holds {dtype} values, which make no image")
    if isinstance(stream, io.BytesIO):
        values = np.frombuffer(stream.getvalue(), dtype, math.prod(shape), stream.tell())  # no copy
    else:
        values = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
    return from_array(values.reshape(shape, order="F" if is_fortran else "C"), channels)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ORIENTATION_TAG, 1))
    except Exception:  # broken metadata does not spoil the pixels
        return 1
