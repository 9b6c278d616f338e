"""Targets with a value for each pixel, in a file of their own: masks and depth."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decode import decode
from selfsight.data.sets.index import Index
from selfsight.data.sets.targets import UNKNOWN, Targets

SAMPLED_FILES = 32


@dataclass(frozen=True)
class PixelTargets(Targets):
    source: Index
    rows: np.ndarray  # (N,) of the source: each image's file

    def read(self, item: int) -> np.ndarray:
        """(H, W)."""
        raise NotImplementedError

    def read_for(self, item: int, image_shape: tuple[int, ...]) -> np.ndarray:
        target = self.read(item)
        if target.shape != image_shape[:2]:
            raise WrongFormat(
                f"it is {image_shape[0]} × {image_shape[1]}, and its target {target.shape[0]} × {target.shape[1]}; "
                "make them alike"
            )
        return target

    def select(self, items: np.ndarray) -> Self:
        return replace(self, rows=self.rows[items])

    def identity(self) -> bytes:
        return self.rows.tobytes()

    def of_batch(self, items: Sequence[int]) -> None:
        return None

    def sample(self) -> np.ndarray:
        values = []
        for item in np.unique(np.linspace(0, len(self.rows) - 1, SAMPLED_FILES).astype(int)):
            with contextlib.suppress(UnreadableImage):
                values.append(self.read(item)[::4, ::4].ravel())
        return np.concatenate(values)


@dataclass(frozen=True)
class Masks(PixelTargets):
    kind = "mask"

    classes: tuple[str, ...] = ()
    ignore_index: int | None = 255
    is_binary: bool = False  # 255 is the class 1

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        return np.dtype(("<i2", size))

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes

    def inferred_flags(self) -> dict[str, Any]:
        return {"num_classes": len(self.classes), "ignore_index": self.ignore_index}

    def read(self, item: int) -> np.ndarray:
        """(H, W) class indices, UNKNOWN where a pixel is ignored."""
        row = int(self.rows[item])
        stored = read_map(self.source, row, "mask")
        mask = np.where(
            stored == self.ignore_index, UNKNOWN, np.minimum(stored, 1) if self.is_binary else stored.astype(np.int32)
        )
        is_odd = (stored != 0) & (stored != 255) if self.is_binary else (mask >= len(self.names)) | (mask < UNKNOWN)
        if is_odd.any():
            raise WrongFormat(
                f"its mask {self.source.name(row)} has the value {stored[is_odd][0]}, which is none of the "
                f"{len(self.names)} classes; see --num_classes and --ignore_index"
            )
        return mask.astype(np.int16)


@dataclass(frozen=True)
class Depths(PixelTargets):
    kind = "depth"

    scale: float | None
    valid_range: Sequence[float]

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        return np.dtype(("<f4", size))

    @property
    def names(self) -> tuple[str, ...]:
        return ("depth",)

    def read(self, item: int) -> np.ndarray:
        """(H, W) in metres, 0 where a pixel is not valid."""
        row = int(self.rows[item])
        stored = read_map(self.source, row, "depth")
        if stored.dtype == np.uint8 and self.scale is None:
            raise WrongFormat(f"its depth {self.source.name(row)} has 8 bits, so no usual unit; give --depth_scale")
        depth = stored.astype(np.float32) / (self.scale or (1 if stored.dtype.kind == "f" else 1000))
        is_valid = (depth > self.valid_range[0]) & (depth < self.valid_range[1])
        if stored.dtype == np.uint16:
            is_valid &= stored != 65535  # sensors' mark for no reading
        return np.where(is_valid, depth, np.float32(0))


def read_map(source: Index, row: int, what: str) -> np.ndarray:
    name = source.name(row)
    try:
        with source.open(row) as stream:
            if what == "mask" and stream.read(3) == b"\xff\xd8\xff":
                raise WrongFormat("JPEG changes its values; save it as PNG")
            stream.seek(0)
            decoded = decode(stream, channels=1, keeps_palette=what == "mask")
    except (UnreadableImage, OSError) as error:
        kind = WrongFormat if isinstance(error, WrongFormat) else UnreadableImage
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise kind(f"its {what} {name}: {reason}") from None
    pixels = decoded.pixels
    if what == "depth" and (missing := decoded.missing()) is not None:
        pixels = np.where(missing, pixels.dtype.type(0), pixels)
    if pixels.shape[2] > 1 and not (pixels[..., 1:3] == pixels[..., :1]).all():
        raise WrongFormat(f"its {what} {name} is in colours; save one value for each pixel, or a palette")
    if what == "mask" and pixels.dtype.kind == "f" and (pixels != pixels.round()).any():
        raise WrongFormat(f"its mask {name} has values that are not whole; save class indices")
    return pixels[..., 0]
