"""Writes images as WebDataset tar shards."""

import io
import re
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decode import TIFF_STARTS
from selfsight.data.images.decoded import NO_HEADER, Decoded
from selfsight.data.images.extra_formats import is_dicom
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.images.tiff import NODATA_TAG, OWN_METADATA
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import IMAGE_SUFFIXES
from selfsight.data.sets.map_files import of_target, read_map
from selfsight.data.sets.pixel_targets import measured_depths
from selfsight.data.views.dense import resize_by_nearest
from selfsight.data.views.geometry import resize_to_cover
from selfsight.utils.errors import UserError

JPEG_QUALITY = 90
JPEG_START = b"\xff\xd8\xff"
JPEG_SUFFIXES = ("jpg", "jpeg", "jpe", "jfif")


class Shard(NamedTuple):
    path: Path
    items: range


class Tally(NamedTuple):
    unreadable: dict[str, str]  # file: reason
    refusal: str  # why the pack cannot go on
    samples: int
    empty: int  # tiles that were left out


@dataclass(frozen=True)
class ShardWriter:
    """The work of one packing process."""

    images: ImageSet
    short_side: int | None = None
    encoding: str = "keep"
    target_rows: Mapping[str, np.ndarray] = field(default_factory=dict)  # each image's row of its mask, or its depth
    img_dim: int | None = None
    target_orientation: str | None = None

    def __getitem__(self, shard: Shard) -> Tally:
        unreadable, refusal, samples, empty = {}, "", 0, 0
        try:
            with tarfile.open(shard.path, "w", format=tarfile.USTAR_FORMAT) as archive:
                for number in shard.items:
                    try:
                        for sample in self.add(archive, number):
                            samples, empty = samples + (sample is not None), empty + (sample is None)
                    except UnreadableImage as error:
                        unreadable[self.images.shown_name(self.item_of(number))] = str(error)
        except UserError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"{shard.path} could not be written: {error}. Free some space and run this again."
        return Tally(unreadable, refusal, samples, empty)

    def item_of(self, number: int) -> int:
        return number

    def add(self, archive: tarfile.TarFile, number: int) -> Iterator[Decoded | None]:
        """Each sample once it is written; None for one that is left out as empty."""
        name, row = Path(self.images.name(number)), int(self.images.rows[number])
        decoded = self.images.decode(number, channels=self.img_dim)  # even if it is kept: it must be whole
        with self._open(row) as stream:
            start = stream.read(132)
            was_jpeg = start.startswith(JPEG_START)
            # A bare array is not written anew, as only training may know which axis holds its bands.
            is_in_form = {"keep": True, "jpeg": was_jpeg, "raw": start.startswith(b"\x93NUMPY")}[self.encoding]
            if is_in_form and not self._shrinks(decoded):
                members = {"jpg" if was_jpeg else _suffix(name, start): start + stream.read()}
            else:
                members = self._encode(decoded, name, was_jpeg)
        members |= self._describe(number)
        for kind, rows in self.target_rows.items():
            if rows[number] >= 0:
                members |= self._encode_target(kind, self._read_target(number, kind, decoded))
        add_members(archive, self._key(number), members)
        yield decoded

    def _read_target(self, item: int, kind: str, image: Decoded) -> Decoded:
        source, row = self.images.index, int(self.target_rows[kind][item])
        try:
            target = read_map(source, row, image, self.target_orientation)
        except WrongFormat as error:
            raise UserError(f"{self.images.name(item)}: {of_target(source, row, kind, error)}.") from None
        except (UnreadableImage, FileNotFoundError, PermissionError) as error:
            raise of_target(source, row, kind, error) from None
        if source.is_drawn and len(source.tables.classes) <= 255:
            return Decoded(target.pixels.astype(np.uint8))  # which makes 255 of what is ignored
        return target

    def _open(self, row: int) -> BinaryIO:
        try:
            return self.images.index.open(row)
        except (FileNotFoundError, PermissionError) as error:
            raise UnreadableImage(f"{error.filename}: {error.strerror}") from None

    def _key(self, item: int, length: int = 76) -> str:
        """The number keeps keys apart, and the name says where the image came from. A key may hold no dot."""
        return f"{item:09d}_{re.sub(r'[^A-Za-z0-9_-]', '_', Path(self.images.name(item)).stem)[:length]}"

    def _describe(self, item: int) -> dict[str, bytes]:
        columns = {"cls": self.images.labels, "group": self.images.groups}
        members = {suffix: b"%d" % values[item] for suffix, values in columns.items() if values is not None}
        if has_rows(self.images):
            source = self.images.index
            members["row"] = source.tables.labels[source.columns["label"][self.images.rows[item]]].encode()
        return members

    def _shrinks(self, decoded: Decoded) -> bool:
        return self.short_side is not None and min(decoded.pixels.shape[:2]) > self.short_side

    def _encode_target(self, kind: str, target: Decoded) -> dict[str, bytes]:
        """Shrunk as its image is, but never blended."""
        pixels = target.pixels
        if self.short_side and self._shrinks(target):
            height, width = (side * self.short_side // min(pixels.shape[:2]) for side in pixels.shape[:2])
            pixels = resize_by_nearest(pixels, (height, width))
        exact = replace(target, pixels=pixels)
        if target.unit and kind == "depth":
            exact = Decoded(measured_depths(exact)[..., None])
        if image := _with_palette(exact):
            return {f"{kind}.png": image}
        members = _exactly(exact, compressed=self.encoding != "raw" and exact.pixels.shape[2] in (1, 3))
        return {f"{kind}.{suffix}": content for suffix, content in members.items()}

    def _encode(self, decoded: Decoded, name: Path, was_jpeg: bool = False) -> dict[str, bytes]:
        if self.short_side and self._shrinks(decoded):
            whole, decoded = decoded.pixels, _shrink(decoded, self.short_side)
            if "depth" in self.target_rows and whole.shape[2] in (2, 4):  # sparse depth, whose gaps must not be blended
                decoded.pixels[..., -1] = resize_by_nearest(whole[..., -1], decoded.pixels.shape[:2])
        pixels = decoded.pixels
        is_plain = pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3)
        if self.encoding == "jpeg" and decoded.header.doubt:
            raise UserError(f"JPEG cannot hold {name}: {decoded.header.doubt}. Use --encoding keep or raw.")
        if self.encoding == "jpeg" and not is_plain:
            raise UserError(
                f"JPEG cannot hold {name}: {pixels.shape[2]} channels of {pixels.dtype}. Use --encoding keep or raw."
            )
        if self.encoding == "jpeg" or (self.encoding == "keep" and was_jpeg and is_plain):
            pixels = PixelFormat(pixels.shape[2]).convert(decoded)  # which blackens nodata
            return {
                "jpg": cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
            }
        return _exactly(decoded, compressed=self.encoding == "keep" and is_plain)


def has_rows(images: ImageSet) -> bool:
    """Whether a pack gets the cells of their table, for several labels or for numbers."""
    tables = images.index.tables
    return images.labels is None and bool(tables.label_columns and tables.labels) and not images.why_unlabelled


def add_members(archive: tarfile.TarFile, key: str, members: Mapping[str, bytes]) -> None:
    for suffix, content in members.items():
        member = tarfile.TarInfo(f"{key}.{suffix}")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


def _suffix(name: Path, start: bytes) -> str:
    """Any of an image's will do for selfsight, which goes by the content."""
    if name.suffix.lower() in IMAGE_SUFFIXES:
        return name.suffix[1:].lower()
    return "dcm" if is_dicom(start) else "tif" if start.startswith(TIFF_STARTS) else "png"


def _shrink(decoded: Decoded, short_side: int) -> Decoded:
    pixels, missing, size = decoded.pixels, decoded.missing(), (short_side, short_side)
    if missing is not None and not missing.all():  # nodata must not be blended into its neighbours
        fractions = resize_to_cover((~missing).astype(np.float32), size, "bilinear")
        sums = resize_to_cover(np.where(missing, 0, pixels).astype(np.float32), size, "bilinear")
        means = (sums / fractions.clip(0.5)).clip(pixels[~missing].min(), pixels[~missing].max())
        means = means if pixels.dtype.kind == "f" else means.round()
        return replace(decoded, pixels=np.where(fractions < 0.5, pixels[missing][:1].sum(), means).astype(pixels.dtype))
    if missing is not None:
        return replace(decoded, pixels=resize_to_cover(pixels.astype(float), size, "nearest").astype(pixels.dtype))
    if pixels.dtype == np.uint8:
        return replace(decoded, pixels=resize_to_cover(pixels, size))
    smaller = resize_to_cover(pixels.astype(np.float32), size).clip(pixels.min(), pixels.max())
    return replace(decoded, pixels=smaller if pixels.dtype.kind == "f" else smaller.round().astype(pixels.dtype))


def _with_palette(mask: Decoded) -> bytes | None:
    if mask.palette is None or mask.pixels.dtype != np.uint8 or mask.nodata is not None:
        return None
    image = Image.fromarray(np.ascontiguousarray(mask.pixels[..., 0]))
    image.putpalette(np.resize(mask.palette, (256, 3)).tobytes())  # or PNG would cut the indices to fewer bits
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def _exactly(decoded: Decoded, compressed: bool) -> dict[str, bytes]:
    """A bare array cannot mark transparency or nodata and has no header, so images with those get a TIFF."""
    stream, pixels, missing = io.BytesIO(), np.ascontiguousarray(decoded.pixels), decoded.missing()
    has_nodata, has_header = missing is not None and bool(missing.any()), decoded.header != NO_HEADER
    if pixels.dtype == np.uint8 and (compressed or decoded.has_alpha) and not (has_nodata or has_header):
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(stream, "PNG")
        return {"png": stream.getvalue()}
    if decoded.has_alpha or has_nodata or has_header:
        bands = pixels.shape[2]
        tifffile.imwrite(
            stream,
            pixels[..., 0] if bands == 1 else pixels,
            photometric="rgb" if bands - decoded.has_alpha == 3 else "minisblack",
            planarconfig="contig" if bands > 1 else None,
            extrasamples=["unassalpha"] if decoded.has_alpha else None,
            extratags=[(NODATA_TAG, "s", 0, f"{decoded.nodata:.17g}")] if has_nodata else [],
            metadata={OWN_METADATA: asdict(decoded.header)} if has_header else {},
        )
        return {"tif": stream.getvalue()}
    np.save(stream, pixels)
    return {"npy": stream.getvalue()}
