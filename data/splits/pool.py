"""The unlabelled images that a run may learn from: none that is scored, nor a copy of one, nor one of its group."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from selfsight.data.images.decoded import Decoded
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.leaks import Relations, families


@dataclass(frozen=True)
class JoinedImages:
    """Several sets, one after the other, as one source."""

    sets: Sequence[ImageSet]
    index = None

    def name(self, row: int) -> str:
        images, item = self._find(row)
        return images.name(item)

    def decode(self, row: int, channels: int | None, enough_side: int | None) -> Decoded:
        images, item = self._find(row)
        return images.decode(item, channels=channels, enough_side=enough_side)

    def identity(self, first: int, last: int) -> np.ndarray:
        return np.frombuffer("".join(images.fingerprint() for images in self.sets).encode(), np.uint8)

    def _find(self, row: int) -> tuple[ImageSet, int]:
        for images in self.sets:
            if row < len(images):
                return images, row
            row -= len(images)
        raise IndexError(row)


@dataclass(frozen=True)
class Pool:
    selections: Sequence[tuple[ImageSet, np.ndarray]]  # sets, each with the items that are kept
    families: np.ndarray  # (N,) equal for copies, and within a group
    labelled_families: np.ndarray  # the same for the training images
    labelled_rows: np.ndarray
    left_out: dict[str, int] = field(default_factory=dict)  # by the reason, for the log

    @classmethod
    def of(cls, sets: Sequence[ImageSet], train: ImageSet, relations: Sequence[Relations]) -> "Pool":
        """`relations` are those of the training images, then of the scored sets, then of the unlabelled `sets`."""
        of_sets = families(relations)
        own = np.concatenate(of_sets[-len(sets) :])
        is_scored = np.isin(own, np.concatenate([own[:0], *of_sets[1 : -len(sets)]]))
        copies = np.concatenate([each.copies for each in relations[-len(sets) :]])
        is_first = np.isin(np.arange(len(copies)), np.unique(copies, return_index=True)[1])
        is_labelled = np.isin(copies, relations[0].copies)
        is_kept = is_first & ~is_labelled & ~is_scored
        left_out = {
            "validation or test images, their copies or their groups": int(is_scored.sum()),
            "labelled images or their copies": int((is_labelled & ~is_scored).sum()),
            "copies of one another": int((~is_first & ~is_labelled & ~is_scored).sum()),
        }
        parts = np.split(is_kept, np.cumsum([len(images) for images in sets])[:-1])
        selections = [(images, np.flatnonzero(part)) for images, part in zip(sets, parts, strict=True) if part.any()]
        return cls(selections, own[is_kept], of_sets[0], train.rows, left_out)

    def __len__(self) -> int:
        return len(self.families)

    def describe_left_out(self) -> str:
        reasons = [f"{count} {reason}" for reason, count in self.left_out.items() if count]
        return f"Left out: {'; '.join(reasons)}." if reasons else ""

    @property
    def images(self) -> ImageSet:
        return ImageSet(JoinedImages([images.select(items) for images, items in self.selections]), np.arange(len(self)))

    def items_for(self, train: ImageSet) -> np.ndarray:
        """For a fold, which trains on some of the labelled images and is scored on the rest."""
        held = self.labelled_families[~np.isin(self.labelled_rows, train.rows)]
        return np.flatnonzero(~np.isin(self.families, held))
