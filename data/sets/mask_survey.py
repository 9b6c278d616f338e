"""Counts the values in every mask of a set, once, so that their meaning is decided on all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import cv2
import joblib
import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decoded import Decoded
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.map_files import is_jpeg, of_target, read_mask
from selfsight.utils.cache import cached_array
from selfsight.utils.errors import UserError
from selfsight.utils.log import log, progress_bar

MOST_VALUES = 4096  # in one mask
SAMPLED_DRAWINGS = 500  # Their classes are named, so they are painted only for the shares in the log.
# A row for each value of each mask. "inner" counts its pixels whose eight neighbours have it too.
COUNTS = np.dtype(
    [(name, "<i4") for name in ("row", "value", "colour", "pixels", "inner", "border", "side")]
    + [(name, "u1") for name in ("form", "is_nodata", "is_lossy")]
)
Result = TypeVar("Result")


@dataclass(frozen=True)
class MaskSurvey:
    counts: np.ndarray  # of COUNTS, with one more field: "set", the number of the set
    sets: Sequence[ImageSet]

    @classmethod
    def of(cls, sets: Sequence[ImageSet], rows: Sequence[np.ndarray], orientation: str | None) -> "MaskSurvey":
        parts = [_count_set(images, own, orientation) for images, own in zip(sets, rows, strict=True)]
        counts = np.empty(sum(map(len, parts)), [*COUNTS.descr, ("set", "u1")])
        counts[list(COUNTS.names or ())] = np.concatenate(parts)
        counts["set"] = np.repeat(np.arange(len(sets)), list(map(len, parts)))
        return cls(counts, sets)

    def where(self, chosen: np.ndarray) -> "MaskSurvey":
        return MaskSurvey(self.counts[chosen], self.sets)

    def __getitem__(self, field: str) -> np.ndarray:
        return self.counts[field]

    def distinct(self, field: str) -> list[int]:
        return np.unique(self[field]).tolist()

    def total(self, field: str, chosen: np.ndarray | bool = True) -> int:
        return int(self[field].sum(dtype=np.int64, where=chosen))

    def example(self, chosen: np.ndarray) -> str:
        """The file of the first chosen row."""
        first = self.counts[chosen.argmax()]
        return self.sets[first["set"]].index.name(int(first["row"]))

    def by_file(self, values: np.ndarray, reduce: np.ufunc = np.add) -> np.ndarray:
        """For each row, what `reduce` makes of the `values` of its file's rows."""
        is_first = np.diff(self["row"] + (self["set"].astype(np.int64) << 32), prepend=-1) != 0
        return reduce.reduceat(values.astype(np.int64), np.flatnonzero(is_first))[is_first.cumsum() - 1]


def survey_targets(
    images: ImageSet, rows: np.ndarray, what: str, measure: Callable[[int, Decoded], np.ndarray], key: object
) -> np.ndarray:
    """`measure` of each target's row and its image, joined. A target that does not fit its image is refused."""

    def of_item(item: int) -> np.ndarray | None:
        log.debug("reading targets")
        try:
            image = images.decode(item)
        except UnreadableImage:  # Training names a damaged file, and goes on without it.
            return None
        try:
            return measure(int(rows[item]), image)
        except WrongFormat as error:
            raise UserError(f"{images.name(item)}: {of_target(images.index, int(rows[item]), what, error)}.") from None
        except (UnreadableImage, OSError):
            return None

    def compute() -> np.ndarray:
        items, found = np.flatnonzero(rows >= 0).tolist(), []
        threads = joblib.Parallel(min(joblib.cpu_count(), 8), prefer="threads", return_as="generator")
        with progress_bar(len(items), f"reading each {what}") as bar:
            for part in threads(map(joblib.delayed(of_item), items)):
                found += [] if part is None else [part]
                bar.update()
        if not found:
            raise UserError(
                f"No image can be read with its {what}, such as {images.name(0)}. tools.check_data says why."
            )
        return np.concatenate(found)

    files = ImageSet(images.source, np.union1d(images.rows, rows[rows >= 0]))
    return cached_array("targets", (files.files_key(), what, key), compute)


def _count_set(images: ImageSet, rows: np.ndarray, orientation: str | None) -> np.ndarray:
    source = images.index
    if source.is_drawn:
        items = images.spread(SAMPLED_DRAWINGS)
        images, rows = images.select(items), rows[items]

    def count(row: int, image: Decoded) -> np.ndarray:
        mask = read_mask(source, row, image, orientation)
        values, places = _numbered(mask.values)
        if len(values) > MOST_VALUES:
            raise WrongFormat(
                f"it has {len(values):,} different values, as a photo would; save the mask with one value for each "
                "class"
            )
        window = np.ones((3, 3), np.uint8)
        is_inner = cv2.erode(places, window) == cv2.dilate(places, window)
        border = np.concatenate([places[0], places[-1], places[:, 0], places[:, -1]])
        found = np.zeros(len(values), COUNTS)
        for field, own in (("pixels", places.ravel()), ("inner", places[is_inner]), ("border", border)):
            found[field] = np.bincount(own, minlength=len(values))
        found["row"], found["value"], found["colour"], found["side"] = (
            row,
            values,
            mask.as_colours(values),
            min(places.shape),
        )
        found["form"], found["is_nodata"], found["is_lossy"] = mask.form, values == mask.nodata, is_jpeg(source, row)
        return found[found["pixels"] > 0]

    if not (rows >= 0).any():
        return np.empty(0, COUNTS)
    return survey_targets(images, rows, "mask", count, (orientation, COUNTS))


def _numbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values that may occur, and (H, W) each pixel's place among them."""
    if values.dtype == np.uint8:
        return np.arange(256), np.ascontiguousarray(values)
    distinct = np.unique(values)
    return distinct, np.searchsorted(distinct, np.ascontiguousarray(values)).astype(np.uint16)
