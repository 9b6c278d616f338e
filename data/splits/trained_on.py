"""What weights keep about their training images, so that no later score counts those: about 30 bytes for each."""

import base64
from dataclasses import dataclass, replace

import numpy as np

from selfsight.data.splits.copies import SKETCH, has_match
from selfsight.data.splits.leaks import Relations

MOST_SKETCHES = 50_000  # Of more images, only the exact pixels are recognised, by four bytes each.


@dataclass(frozen=True)
class TrainedOn:
    digests: np.ndarray  # of the pixels
    sketches: np.ndarray  # by which rescaled copies are recognised
    groups: np.ndarray

    @classmethod
    def unpack(cls, text: str | None) -> "TrainedOn":
        parts = zip((text or "::").split(":"), ("<u4", SKETCH, "<i8"), strict=True)
        return cls(*(np.frombuffer(base64.b64decode(part), kind) for part, kind in parts))  # type: ignore[call-overload]

    def pack(self) -> str:
        return ":".join(base64.b64encode(part.tobytes()).decode() for part in vars(self).values())

    def with_images(self, images: Relations) -> "TrainedOn":
        sketches = np.concatenate([self.sketches, images.sketches[images.digests != 0]])
        # Small numbers stand for images without a group, and mean nothing in another set.
        groups = np.empty(0, "<i8") if images.groups is None else images.groups[np.abs(images.groups) >= 2**32]
        return TrainedOn(
            np.union1d(self.digests, images.digests.astype("<u4")),
            sketches if len(sketches) <= MOST_SKETCHES else self.sketches,
            np.union1d(self.groups, groups),
        )

    def for_export(self) -> "TrainedOn":
        """An export is handed on, and must not show whether a patient's id was among the groups."""
        return replace(self, groups=self.groups[:0])

    def recognised(self, images: Relations) -> Relations:
        """Those of `images` that are training images, or their copies."""
        is_known = np.isin(images.digests.astype("<u4"), self.digests) | has_match(images.sketches, self.sketches)
        return images.select(is_known & (images.digests != 0))

    def seen_among(self, sets: list[Relations]) -> list[Relations]:
        """For `unseen`: the images of `sets` that these weights have seen, and the groups."""
        nothing = sets[0].select(np.empty(0, int))
        return [*map(self.recognised, sets), replace(nothing, groups=self.groups)]
