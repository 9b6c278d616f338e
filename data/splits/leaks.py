"""Keeps what a model has learnt from out of its scores: the same images, their copies, and their groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.copies import components, find_copies, sketches_of
from selfsight.data.splits.signatures import signatures_of


@dataclass(frozen=True)
class Relations:
    """Of a set's images. The numbers hold across all the sets that were compared."""

    digests: np.ndarray  # (N,) of the pixels
    copies: np.ndarray  # (N,) equal for copies
    groups: np.ndarray | None  # (N,)
    sketches: np.ndarray  # (N,) of SKETCH

    def select(self, items: np.ndarray) -> "Relations":
        groups = None if self.groups is None else self.groups[items]
        return Relations(self.digests[items], self.copies[items], groups, self.sketches[items])

    def has_copy_in(self, other: "Relations") -> np.ndarray:
        return np.isin(self.copies, other.copies)

    def has_group_in(self, other: "Relations") -> np.ndarray:
        if self.groups is None or other.groups is None:
            return np.zeros(len(self.copies), bool)
        return np.isin(self.groups, other.groups)


@dataclass(frozen=True)
class LeftOut:
    """Of a set that is scored."""

    copies: int = 0  # of images that the model has seen
    of_groups: int = 0  # that it has seen

    def __len__(self) -> int:
        return self.copies + self.of_groups


def relate(sets: Sequence[ImageSet], channels: int | None, workers: int) -> list[Relations]:
    signatures = [signatures_of(images, channels, workers) for images in sets]
    copies = find_copies(np.concatenate(signatures) if len(sets) > 1 else signatures[0])
    parts = np.split(copies, np.cumsum([len(images) for images in sets])[:-1])
    return [
        Relations(np.array(own["digest"]), part, images.groups, sketches_of(own))
        for images, own, part in zip(sets, signatures, parts, strict=True)
    ]


def unseen(scored: Relations, seen: Sequence[Relations]) -> tuple[np.ndarray, LeftOut]:
    """The items of `scored` that have neither a copy nor their group among the `seen`."""
    nothing = np.zeros(len(scored.copies), bool)
    is_copy = np.any([nothing, *(scored.has_copy_in(other) for other in seen)], 0)
    is_of_group = np.any([nothing, *(scored.has_group_in(other) for other in seen)], 0) & ~is_copy
    return np.flatnonzero(~(is_copy | is_of_group)), LeftOut(int(is_copy.sum()), int(is_of_group.sum()))


def families(sets: Sequence[Relations]) -> list[np.ndarray]:
    """For each image of each set, a number that it shares with all that copies and groups lead to."""
    ends = np.cumsum([len(each.copies) for each in sets])
    items = np.arange(ends[-1])
    keyed: list[tuple[np.ndarray, np.ndarray]] = [(items, np.concatenate([each.copies for each in sets]))]
    if groups := [each.groups for each in sets if each.groups is not None]:
        has_group = np.repeat([each.groups is not None for each in sets], np.diff(ends, prepend=0))
        keyed.append((items[has_group], np.concatenate(groups)))
    links = []
    for own, numbers in keyed:
        _, first, members = np.unique(numbers, return_index=True, return_inverse=True)
        links.append((own, own[first[members]]))
    return np.split(components(len(items), links), ends[:-1])


def with_copies_grouped(images: ImageSet, relations: Relations) -> ImageSet:
    """Copies join one group, so that no split parts them and no interval counts them twice."""
    if len(np.unique(relations.copies)) == len(images):
        return images
    # Shuffled, since a held-out split takes the groups with the lowest numbers.
    return replace(images, groups=np.random.RandomState(0).permutation(len(images))[families([relations])[0]])


def conflicts(images: ImageSet, relations: Relations) -> np.ndarray:
    """The items that have a copy in another class, with the copies side by side."""
    if images.labels is None:
        return np.empty(0, int)
    pairs = np.unique(np.column_stack([relations.copies, images.labels]), axis=0)
    numbers, counts = np.unique(pairs[:, 0], return_counts=True)
    items = np.flatnonzero(np.isin(relations.copies, numbers[counts > 1]))
    return items[np.argsort(relations.copies[items], kind="stable")]
