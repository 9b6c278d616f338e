"""Reads a TIFF as its tags describe it, whole or by windows."""

import math
import re
from dataclasses import replace
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decoded import (
    INFRARED_OR_ALPHA,
    Decoded,
    Header,
    check_size,
    find_band_axis,
    image_shape,
    is_mostly_translucent,
    looks_like_alpha,
    white_of,
)

ORIENTATION_TAG, MODEL_SCALE_TAG, NODATA_TAG = 274, 33550, 42113
TIE_POINT_TAG, TRANSFORMATION_TAG, GDAL_METADATA_TAG = 33922, 34264, 42112
FAX_AND_OLD_JPEG = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, COMPRESSION.OJPEG)
GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
CONVERTED_BY_PILLOW = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
STACKS = {"Z": "slices", "T": "time points", "I": "pages"}
OWN_METADATA = "selfsight"  # the key under which a pack's TIFF keeps the header of the file that it was made from


class Tiff:
    """The file's first image, at its full resolution."""

    def __init__(self, stream: BinaryIO, channels: int | None = None, keeps_palette: bool = False) -> None:
        self.keeps_palette = keeps_palette
        self.file = tifffile.TiffFile(stream, name="image")
        self.series = self.file.series[0]
        self.page = page = self.series.keyframe
        if any(plane is None or plane.parent is not self.file for plane in self._planes()):  # tifffile fills in zeros
            raise UnreadableImage("some of its planes lie in other files; merge them into one, as bfconvert does")
        if np.add(page.dataoffsets, page.databytecounts).max(initial=0) > self.file.filehandle.size:
            raise UnreadableImage("it is half-copied")
        # tifffile calls an axis Q where the writer just dumped an array: then only the sizes can tell.
        sizes = zip(self.series.axes, self.series.shape, strict=True)
        self.axes, self.stored_shape = zip(*((axis, n) for axis, n in sizes if n > 1 or axis in "YX"), strict=True)
        guessed = find_band_axis(self.stored_shape, channels)
        self.band_axis = next((place for place, axis in enumerate(self.axes) if axis not in "YXQ"), guessed)
        self.shape = image_shape(self.stored_shape, self.band_axis)
        self.orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # tifffile widens 5-6-5
        if page.dtype is None or page.dtype.kind not in "buif":
            raise UnreadableImage(f"it holds {page.dtype} values, which make no image")
        self.needs_pillow = self._needs_pillow()
        others = [series.keyframe for series in self.file.series[1:]]
        self.mask_page = next((other for other in others if other.is_mask and other.shape == self.shape[:2]), None)
        self.images = 1 + sum(other.size >= page.size and not other.is_mask for other in others)

    def _planes(self) -> list[Any]:
        return list(self.series.pages) if self.file.is_ome else []

    def _needs_pillow(self) -> bool:
        page = self.page
        is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        if page.photometric == PHOTOMETRIC.MINISWHITE and page.dtype.kind == "f":
            raise UnreadableImage("it says that 0 is white, and floats have no black; save it as min-is-black")
        if is_jpeg or page.photometric in (*GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
            needs_pillow = page.compression in FAX_AND_OLD_JPEG  # tifffile garbles some faxes
        elif page.photometric in CONVERTED_BY_PILLOW and page.dtype == np.uint8 and not page.extrasamples:
            needs_pillow = True
        else:
            kind = getattr(page.photometric, "name", page.photometric)
            raise UnreadableImage(f"its samples are {kind} in {page.dtype}, which is not read; save it as RGB or grey")
        if self.shape[2] > page.samplesperpixel and (needs_pillow or page.photometric == PHOTOMETRIC.PALETTE):
            raise UnreadableImage(f"it has {self.shape[2]} pages; save each image as a file of its own")
        return needs_pillow

    def read(self) -> Decoded:
        check_size(*self.shape)
        stored = self.series.asarray(maxworkers=1).reshape(self.stored_shape)
        is_valid = None if self.mask_page is None else self.mask_page.asarray(maxworkers=1) > 0
        return self._interpret(np.atleast_3d(np.moveaxis(stored, self.band_axis, -1)), is_valid)

    @property
    def has_windows(self) -> bool:
        is_in_pages = self.shape[:2] == (self.page.imagelength, self.page.imagewidth) and self.page.imagedepth == 1
        is_listed = len(self.series.pages) * self.page.samplesperpixel == self.shape[2]
        return is_in_pages and is_listed and self.orientation == 1 and not self.needs_pillow

    def read_window(self, rows: range, columns: range) -> Decoded:
        """Decodes only the tiles or strips that it touches."""
        read = self._uncompressed_rows if self.page.is_final else self._segments
        parts = [read(page, rows, columns) for page in self.series.pages]  # each (planes, rows, columns, samples)
        is_valid = None if self.mask_page is None else self._segments(self.mask_page, rows, columns)[0, ..., 0] > 0
        return self._interpret(np.concatenate([plane for part in parts for plane in part], axis=2), is_valid)

    def _uncompressed_rows(self, page: Any, rows: range, columns: range) -> np.ndarray:
        """Such an image is often one strip."""
        planes, _, height, width, samples = self.page.shaped
        dtype, parts = self.page.dtype.newbyteorder(self.file.byteorder), []
        for plane in range(planes):
            self.file.filehandle.seek(
                page.dataoffsets[0] + (plane * height + rows.start) * width * samples * dtype.itemsize
            )
            values = self.file.filehandle.read_array(dtype, len(rows) * width * samples)
            parts.append(values.reshape(len(rows), width, samples)[:, columns.start : columns.stop])
        return np.stack(parts)

    def _segments(self, page: Any, rows: range, columns: range) -> np.ndarray:
        key = page.keyframe
        planes, _, height, width, samples = key.shaped
        tall, wide = (key.tilelength, key.tilewidth) if key.is_tiled else (min(key.rowsperstrip, height), width)
        check_size(tall, wide, samples)
        grid = np.arange(len(page.dataoffsets)).reshape(planes, math.ceil(height / tall), math.ceil(width / wide))
        down, across = (
            slice(span.start // side, (span.stop - 1) // side + 1) for span, side in ((rows, tall), (columns, wide))
        )
        touched = grid[:, down, across].ravel().tolist()
        shape = (planes, (down.stop - down.start) * tall, (across.stop - across.start) * wide, samples)
        block = np.full(shape, key.nodata, key.dtype)  # a sparse file leaves out its empty tiles
        places = ([page.dataoffsets[number] for number in touched], [page.databytecounts[n] for n in touched])
        for content, number in self.file.filehandle.read_segments(*places, indices=touched):
            segment, (plane, _, top, left, _), _ = key.decode(
                content, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader
            )
            if segment is not None:  # (1, rows, columns, samples)
                top, left = top - down.start * tall, left - across.start * wide
                block[plane, top : top + segment.shape[1], left : left + segment.shape[2]] = segment[0]
        top, left = rows.start % tall, columns.start % wide
        return block[:, top : top + len(rows), left : left + len(columns)]

    def _interpret(self, pixels: np.ndarray, is_valid: np.ndarray | None) -> Decoded:
        page = self.page
        mark = page.tags.valueof(NODATA_TAG)
        nodata = None if mark is None or self.bits < 8 else float(mark.replace(",", "."))
        if page.photometric == PHOTOMETRIC.PALETTE:
            values, palette = self._through_palette(pixels)
            nodata = nodata if self.keeps_palette else None
            return _masked(Decoded(values, nodata=nodata, palette=palette, grid=self.grid), is_valid).turned(
                self.orientation
            )
        if pixels.dtype == bool:
            pixels = pixels.astype(np.uint8)
        if pixels.shape[2] == 3 and self._is_left_as_ycbcr():
            pixels = cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        header = self._header(pixels.dtype)
        if self.is_white_at_zero and not self.keeps_palette:
            both_ends = 2**self.bits - 1 if pixels.dtype.kind == "u" else -1
            greys = 1 if page.extrasamples else pixels.shape[2]
            pixels = np.dstack([both_ends - pixels[..., :greys], pixels[..., greys:]])
            nodata = None if nodata is None else both_ends - nodata
            header = replace(header, mirror=both_ends) if self.bits > 8 and not page.extrasamples else header
        if self.bits < 8 and not (self.keeps_palette and self.bits > 1):  # a mask's values are indices
            pixels = np.round(pixels * (255 / (2**self.bits - 1))).astype(np.uint8)
        extras = tuple(page.extrasamples)
        is_marked = pixels.shape[2] in (2, 4) and extras in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        has_alpha = is_marked and looks_like_alpha(pixels[..., -1])
        if has_alpha and is_mostly_translucent(pixels[..., -1]):
            has_alpha = not page.is_geotiff and MODEL_SCALE_TAG not in page.tags  # no map is half transparent
            header = replace(header, doubt=INFRARED_OR_ALPHA) if has_alpha else header
        if has_alpha and extras == (EXTRASAMPLE.ASSOCALPHA,) and (pixels <= pixels[..., -1:]).all():
            colour = pixels[..., :-1] * (np.iinfo(pixels.dtype).max / np.maximum(pixels[..., -1:], 1))
            pixels = np.dstack([colour.round().astype(pixels.dtype), pixels[..., -1]])  # it was premultiplied
        decoded = Decoded(pixels, has_alpha, nodata, header, grid=self.grid, unit=self._unit())
        return _masked(decoded, is_valid).turned(self.orientation)

    def _is_left_as_ycbcr(self) -> bool:
        """Aperio's JPEG 2000 has no tag for it. The codec converts only where the colours are subsampled."""
        if self.page.compression != COMPRESSION.APERIO_JP2000_YCBC:
            return False
        self.file.filehandle.seek(max(self.page.dataoffsets))
        start = self.file.filehandle.read(48)
        return start.startswith(b"\xff\x4f") and start[46] == 1

    @property
    def is_white_at_zero(self) -> bool:
        return self.page.photometric == PHOTOMETRIC.MINISWHITE

    @property
    def grid(self) -> tuple[float, ...] | None:
        scale, tie, matrix = map(self.page.tags.valueof, (MODEL_SCALE_TAG, TIE_POINT_TAG, TRANSFORMATION_TAG))
        if scale is not None and tie is not None:
            return tie[3] - tie[0] * scale[0], tie[4] + tie[1] * scale[1], scale[0], -scale[1]
        return None if matrix is None else tuple(np.ravel(matrix)[[3, 7, 0, 5]].tolist())

    def _unit(self) -> tuple[float, float] | None:
        found = dict(re.findall(r'role="(scale|offset)"[^>]*>([^<]+)<', self.page.tags.valueof(GDAL_METADATA_TAG, "")))
        unit = float(found.get("scale", 1)), float(found.get("offset", 0))
        return None if unit == (1, 0) else unit

    def _through_palette(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The colours; or with `keeps_palette`, the indices and the palette."""
        if indices.shape[2] > 1 or indices.dtype.kind not in "bu" or self.page.colormap is None:
            raise UnreadableImage("it is no plain palette image, though it says so; save it as RGB or grey")
        indices = indices.astype(np.uint8) if indices.dtype == bool else indices
        colours = self.page.colormap.T  # of 16 bits, though some writers put 8 there
        palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        return (indices, palette) if self.keeps_palette else (palette[indices[..., 0]], None)

    def _header(self, dtype: np.dtype) -> Header:
        if own := (self.file.shaped_metadata or [{}])[0].get(OWN_METADATA):
            return Header(**own)
        axis, doubt = self.axes[self.band_axis], ""
        if self.shape[2] == 3 and axis in STACKS:  # another number of them is named by --img_dim
            doubt = f"its 3 {STACKS[axis]} would pass for colours"
        elif self.images > 1:
            doubt = f"only the first of its {self.images} images would be read"
        return Header(white_of(self.bits, dtype), doubt=doubt)


def _masked(decoded: Decoded, is_valid: np.ndarray | None) -> Decoded:
    """What GDAL's mask page hides becomes nodata, under a value that no valid pixel has."""
    if is_valid is None or is_valid.all():
        return decoded
    pixels, nodata = decoded.pixels, decoded.nodata
    if pixels.dtype.kind == "f":
        nodata = np.nan if nodata is None else nodata
    elif nodata is None:
        top = np.iinfo(pixels.dtype).max
        nodata = int(np.setdiff1d(np.arange(top - 255, top + 1), pixels[is_valid]).max(initial=-1))
        if nodata < 0:  # a photo has every value, and does not miss the last
            pixels, nodata = np.minimum(pixels, top - 1), top
    return replace(decoded, pixels=np.where(is_valid[..., None], pixels, pixels.dtype.type(nodata)), nodata=nodata)
