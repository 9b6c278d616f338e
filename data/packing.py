"""Writes images as WebDataset tar shards."""

import io
import re
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from .decode import Decoded, decode
from .dense import resize_by_nearest
from .errors import DataError, UnreadableImage
from .geometry import resize_to_cover
from .image_set import ImageSet
from .index import Index

JPEG_QUALITY = 90
JPEG_SUFFIXES = ("jpg", "jpeg", "jpe", "jfif")


class Shard(NamedTuple):
    path: Path
    items: range


class Written(NamedTuple):
    unreadable: dict[str, str]  # file: reason
    refusal: str = ""  # why the pack cannot go on


@dataclass(frozen=True)
class ShardWriter:
    """The work of one packing process."""

    images: ImageSet
    short_side: int | None = None
    encoding: str = "keep"
    companions: Mapping[str, np.ndarray] = field(default_factory=dict)  # each image's row of its mask, or its depth

    def __getitem__(self, shard: Shard) -> Written:
        unreadable = {}
        try:
            with tarfile.open(shard.path, "w", format=tarfile.USTAR_FORMAT) as archive:
                for item in shard.items:
                    try:
                        self._add_sample(archive, item)
                    except UnreadableImage as error:
                        unreadable[self.images.shown_name(item)] = str(error)
        except DataError as error:
            return Written(unreadable, str(error))
        except OSError as error:
            return Written(
                unreadable, f"{shard.path} could not be written: {error}. Free some space and run this again."
            )
        return Written(unreadable)

    def _add_sample(self, archive: tarfile.TarFile, item: int) -> None:
        name = Path(self.images.name(item))
        suffix, content = self._encode(item, name)
        # The number keeps keys apart, and the name says where the image came from. A key may hold no dot.
        key = f"{item:09d}_{re.sub(r'[^A-Za-z0-9_-]', '_', name.stem)[:80]}"
        members = {suffix: content}
        if self.images.labels is not None:
            members["cls"] = str(self.images.labels[item]).encode()
        for kind, rows in self.companions.items():
            if rows[item] >= 0:
                members |= self._encode_companion(kind, int(rows[item]))
        for suffix, content in members.items():
            member = tarfile.TarInfo(f"{key}.{suffix}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))

    def _encode_companion(self, kind: str, row: int) -> dict[str, bytes]:
        """Shrunk as its image is, but never blended."""
        source = self.images.source
        assert isinstance(source, Index)
        with source.open(row) as stream:
            pixels = decode(stream, channels=1, keeps_palette=True).pixels
        if self.short_side and (short := min(pixels.shape[:2])) > self.short_side:
            height, width = (side * self.short_side // short for side in pixels.shape[:2])
            pixels = resize_by_nearest(pixels, (height, width))
        suffix, content = _encode_exactly(Decoded(pixels), compressed=self.encoding != "raw")
        return {f"{kind}.{suffix}": content}

    def _encode(self, item: int, name: Path) -> tuple[str, bytes]:
        decoded, suffix = self.images.decode(item), name.suffix[1:].lower()  # decoded even if kept: it must be whole
        shrinks = self.short_side is not None and min(decoded.pixels.shape[:2]) > self.short_side
        was_jpeg = suffix in JPEG_SUFFIXES
        if not shrinks and (self.encoding == "keep" or (self.encoding == "jpeg" and was_jpeg)):
            assert isinstance(self.images.source, Index)
            with self.images.source.open(int(self.images.rows[item])) as stream:
                return "jpg" if was_jpeg else suffix, stream.read()
        pixels = _shrink(decoded.pixels, self.short_side) if self.short_side and shrinks else decoded.pixels
        is_plain = pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3)
        if self.encoding == "jpeg" and not is_plain:
            raise DataError(
                f"JPEG cannot hold {name}: {pixels.shape[2]} channels of {pixels.dtype}. Use --encoding keep or raw."
            )
        if self.encoding == "jpeg" or (self.encoding == "keep" and was_jpeg and is_plain):
            return "jpg", cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
        return _encode_exactly(Decoded(pixels, decoded.has_alpha), compressed=self.encoding == "keep" and is_plain)


def _shrink(pixels: np.ndarray, short_side: int) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return resize_to_cover(pixels, (short_side, short_side))
    smaller = resize_to_cover(pixels.astype(np.float32), (short_side, short_side)).clip(pixels.min(), pixels.max())
    return smaller if pixels.dtype.kind == "f" else smaller.round().astype(pixels.dtype)


def _encode_exactly(decoded: Decoded, *, compressed: bool) -> tuple[str, bytes]:
    """A bare array cannot say that its last channel is transparency, so such images keep a format that can."""
    stream, pixels = io.BytesIO(), np.ascontiguousarray(decoded.pixels)
    if pixels.dtype == np.uint8 and (compressed or decoded.has_alpha):
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(stream, "PNG")
        return "png", stream.getvalue()
    if decoded.has_alpha:
        colour = "rgb" if pixels.shape[2] == 4 else "minisblack"
        tifffile.imwrite(stream, pixels, photometric=colour, extrasamples=["unassalpha"])
        return "tif", stream.getvalue()
    np.save(stream, pixels)
    return "npy", stream.getvalue()
