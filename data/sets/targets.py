"""What the targets of a set of images can do, whatever their kind; and the commonest kind, a class for each image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np

UNKNOWN = -1  # in a row of labels, and in a mask


@dataclass(frozen=True)
class TargetOptions:
    label_separator: str | None = None
    ignore_index: int | None = None  # 255 unless the masks are of 0 and 255
    num_classes: int | None = None
    mask_values: str | None = None  # what they stand for, where the masks do not show it
    mask_rule: Mapping[str, Any] | None = None  # that a trained model has stored
    missing_is_background: bool = False
    target_name: str | None = None  # chooses among several files for one image
    target_orientation: str | None = None  # "shown" or "stored", for a photo with an EXIF orientation
    depth_scale: float | None = None
    depth_range: Sequence[float] = (0.001, 1000.0)


class Targets(Protocol):
    """One target for each image of a set, in the set's order."""

    kind: ClassVar[str]  # by which a task asks for these

    @property
    def names(self) -> tuple[str, ...]:
        """Of the classes, labels or columns: one for each output of a model."""

    def select(self, items: np.ndarray) -> Self: ...

    def identity(self) -> bytes:
        """What they add to the set's fingerprint. Checkpoints store that, so it must not change between releases."""

    def identity_in_parts(self) -> Iterator[bytes]:
        """The same bytes, for targets that have too many to hold at once."""
        yield self.identity()

    def of_batch(self, items: Sequence[int]) -> np.ndarray | None:
        """(B, ...). None for targets that are cropped and flipped with their image, and so are read with it."""

    def sample(self) -> np.ndarray:
        """Their values: all of them, or as many as are quick to read."""

    def to_study(self) -> np.ndarray:
        """What a task takes its statistics from."""
        return self.sample()

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        """Of one image's target in a file of cached features, for a view of this size."""
        return np.dtype(("<f4", (len(self.names),)))

    def in_order(self, names: Sequence[str], owner: str) -> Self:
        """With their columns in the order of `names`, which are the training data's or a model's."""
        return self

    def inferred_flags(self) -> dict[str, Any]:
        """Flags whose values were worked out from the files. Weights keep them, so that other data is read alike."""
        return {}

    def state(self) -> dict[str, Any]:
        """What else weights keep for that, as plain data in their task's state."""
        return {}

    def describe(self) -> str:
        """For the log."""
        more = f" and {len(self.names) - 4} more" if len(self.names) > 4 else ""
        return f"targets for {', '.join(self.names[:4])}{more}"


@dataclass(frozen=True)
class ClassLabels(Targets):
    kind = "class"

    indices: np.ndarray  # (N,)
    classes: tuple[str, ...]
    numbered: bool = False  # the labels came as class indices, so `classes` holds only their digits

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes

    def select(self, items: np.ndarray) -> Self:
        return replace(self, indices=self.indices[items])

    def identity(self) -> bytes:
        return self.indices.astype(np.int32, copy=False).tobytes()

    def of_batch(self, items: Sequence[int]) -> np.ndarray:
        return self.indices[items].astype(np.int64)

    def sample(self) -> np.ndarray:
        return self.indices

    def stored_type(self, size: tuple[int, int]) -> np.dtype:
        return np.dtype("<i4")

    def describe(self) -> str:
        return f"{len(self.classes)} classes"
