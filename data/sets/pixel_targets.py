"""Targets with a value for each pixel, in a file of their own: masks and depth."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decoded import Decoded
from selfsight.data.sets.index import Index
from selfsight.data.sets.map_files import COLOURED, of_target, read_map, read_mask
from selfsight.data.sets.mask_rule import ABSENT, NO_CLASS, MaskRule
from selfsight.data.sets.targets import UNKNOWN, Targets
from selfsight.utils.errors import UserError

SAMPLED_FILES, MOST_DESCRIBED = 32, 20


@dataclass(frozen=True, kw_only=True)
class PixelTargets(Targets):
    source: Index
    image_rows: np.ndarray  # (N,) of the source
    rows: np.ndarray  # (N,) of the source: each image's target, or -1 for a mask that is all background
    orientation: str | None = None

    def read(self, item: int, image: Decoded | None = None) -> np.ndarray:
        """(H, W), over the upright image. Where that has no data, the target is unknown."""
        image, row = image or self.source.decode(int(self.image_rows[item]), None, None), int(self.rows[item])
        try:
            target, unknown = self._read(row, image)
        except (UnreadableImage, OSError) as error:
            raise of_target(self.source, row, self.kind, error) from None
        return target if (missing := image.missing()) is None else np.where(missing.all(2), unknown, target)

    def _read(self, row: int, image: Decoded) -> tuple[np.ndarray, np.generic]:
        """Also returns the value for a pixel without a target."""
        raise NotImplementedError

    def files(self) -> np.ndarray:
        return self.rows[self.rows >= 0]

    def select(self, items: np.ndarray) -> Self:
        return replace(self, image_rows=self.image_rows[items], rows=self.rows[items])

    def identity(self) -> bytes:
        """An annotation file is to its masks what a table is to its labels, so an edit makes other data."""
        if not self.source.is_drawn:
            return self.rows.tobytes()
        digest = hashlib.sha256(repr(self.names).encode())
        for row in self.files().tolist():
            digest.update(self.source.drawing(row))
        return digest.digest()

    def of_batch(self, items: Sequence[int]) -> None:
        return None

    def sample(self) -> np.ndarray:
        values = []
        for item in np.unique(np.linspace(0, len(self.rows) - 1, SAMPLED_FILES).astype(int)):
            with contextlib.suppress(UnreadableImage):
                values.append(self.read(item)[::4, ::4].ravel())
        return np.concatenate(values)


@dataclass(frozen=True, kw_only=True)
class Masks(PixelTargets):
    """`read` gives class indices, and UNKNOWN where a pixel is ignored."""

    kind = "mask"

    rule: MaskRule
    coloured_rule: MaskRule | None = None  # for the files with colours or a palette, if `rule` would misread those
    found: np.ndarray  # (pairs, 2): a mask's row and a class that it has, over the whole set
    shares: Sequence[float]  # of the whole set's pixels, for each class and then for the ignored ones
    thinnest: float  # the mean width of the narrowest class's shapes, as a fraction of their images' short side

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        return np.dtype(("<i2", size))

    @property
    def names(self) -> tuple[str, ...]:
        return self.rule.names

    def in_order(self, names: Sequence[str], owner: str) -> Self:
        own = [name if name in names else name.strip("_") for name in self.names]  # LabelMe writes _background_
        if self.names == tuple(names) or set(own).isdisjoint(names):
            return self
        numbers = np.array([*(names.index(name) if name in names else NO_CLASS for name in own), UNKNOWN])
        rows, classes = self.found.T
        if (is_lacking := numbers[classes] == NO_CLASS).any():
            row, number = self.found[is_lacking.argmax()].tolist()
            raise UserError(
                f"{self.source.name(row)} has the class {self.names[number]!r}, which is not among those of {owner}: "
                f"{', '.join(names[:MOST_DESCRIBED])}. Rename or remove it."
            )
        places = [own.index(name) if name in own else ABSENT for name in names]
        return replace(
            self,
            rule=self.rule.for_classes(names, places),
            coloured_rule=self.coloured_rule and self.coloured_rule.for_classes(names, places),
            found=np.column_stack([rows, numbers[classes]]),
            shares=[*(0.0 if place == ABSENT else self.shares[place] for place in places), self.shares[-1]],
        )

    def classes_in_masks(self) -> list[int]:
        rows, classes = self.found.T
        return np.unique(classes[np.isin(rows, self.rows) & (classes >= 0)]).tolist()

    def inferred_flags(self) -> dict[str, Any]:
        return {"num_classes": len(self.names)}

    def state(self) -> dict[str, Any]:
        return {
            "mask_rule": {key: list(own) if isinstance(own, tuple) else own for key, own in asdict(self.rule).items()}
        }

    def describe(self) -> str:
        return f"masks of {len(self.names)} classes"

    def describe_rule(self) -> str:
        rule = self.coloured_rule or self.rule
        start, is_drawn = "from " if rule.reading in ("binary", "soft") else "", rule.reading == "shapes"
        values = ["" if is_drawn or value == ABSENT else f"{start}{rule.show(value)}" for value in rule.values]
        parts = [
            f"{f'{value} = ' if value not in ('', name) else ''}{name} {share:.2%}"
            for name, value, share in zip(self.names, values, self.shares, strict=False)
        ]
        more = f", and {len(parts) - MOST_DESCRIBED} more" if len(parts) > MOST_DESCRIBED else ""
        return (
            f"Masks, read as {rule.reading}: {', '.join(parts[:MOST_DESCRIBED])}{more}; ignored {self.shares[-1]:.2%}"
        )

    def _read(self, row: int, image: Decoded) -> tuple[np.ndarray, np.generic]:
        if row < 0:
            return np.full(image.pixels.shape[:2], self.rule.background, np.int16), np.int16(UNKNOWN)
        mask = read_mask(self.source, row, image, self.orientation)
        rule = self.coloured_rule if self.coloured_rule and mask.form in COLOURED else self.rule
        return rule.apply(mask), np.int16(UNKNOWN)


@dataclass(frozen=True, kw_only=True)
class Depths(PixelTargets):
    """`read` gives metres, and 0 where a pixel is not valid."""

    kind = "depth"

    scale: float | None
    valid_range: Sequence[float]

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        return np.dtype(("<f4", size))

    @property
    def names(self) -> tuple[str, ...]:
        return ("depth",)

    def describe(self) -> str:
        return f"depth in 1/{self.scale:g} m" if self.scale else "depth in integer millimetres or float metres"

    def _read(self, row: int, image: Decoded) -> tuple[np.ndarray, np.generic]:
        stored = read_map(self.source, row, image, self.orientation)
        depth = measured_depths(stored) / (self.scale or (1 if is_in_metres(stored) else 1000))
        is_valid = (depth > self.valid_range[0]) & (depth < self.valid_range[1])
        return np.where(is_valid, depth, np.float32(0)), np.float32(0)


def is_in_metres(stored: Decoded) -> bool:
    return stored.pixels.dtype.kind == "f" or stored.unit is not None


def measured_depths(stored: Decoded) -> np.ndarray:
    """(H, W) in the file's unit, and 0 where it has no measurement."""
    pixels = stored.pixels
    if stored.palette is not None or not np.allclose(pixels[..., 1:3], pixels[..., :1], rtol=0, atol=0, equal_nan=True):
        raise WrongFormat("it is in colours; save one value for each pixel")
    values, (scale, offset) = pixels[..., 0], stored.unit or (1, 0)
    is_measured = np.isfinite(values) & ((values != 65535) | (values.dtype != np.uint16))  # sensors' mark for none
    if (missing := stored.missing()) is not None:
        is_measured &= ~missing[..., 0]
    return np.where(is_measured, values.astype(np.float32) * scale + offset, np.float32(0))
