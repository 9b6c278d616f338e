"""A set of images with their labels, and the fixed subsets that are drawn from one."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decoded import Decoded
from selfsight.data.sets.index import Index
from selfsight.data.sets.pixel_targets import PixelTargets
from selfsight.data.sets.targets import ClassLabels, Targets
from selfsight.utils.errors import UserError
from selfsight.utils.log import log


class ImageSource(Protocol):
    """Images by row number: files, arrays in memory, or what a program hands over."""

    def name(self, row: int) -> str: ...

    def decode(self, row: int, channels: int | None, enough_side: int | None) -> Decoded: ...

    def identity(self, first: int, last: int) -> np.ndarray:
        """Bytes that tell these rows from other data. Checkpoints store their digest, so they must not change."""

    @property
    def index(self) -> Index | None:
        """Where each row's file lies, and what is written about it. None if the images are no files."""


@dataclass(frozen=True)
class ArrayImages:
    """A built-in set, held in memory."""

    title: str
    pixels: np.ndarray  # (N, H, W, C)
    index = None

    def name(self, row: int) -> str:
        return f"{self.title}/{row}"

    def decode(self, row: int, channels: int | None, enough_side: int | None) -> Decoded:
        return Decoded(self.pixels[row])

    def identity(self, first: int, last: int) -> np.ndarray:
        return np.ascontiguousarray(self.pixels[first : last + 1])


@dataclass(frozen=True)
class ImageSet:
    source: ImageSource
    rows: np.ndarray  # (N,) ascending rows of the source
    targets: Targets | None = None
    why_unlabelled: str = ""
    groups: np.ndarray | None = None  # (N,) a number for each image's group, which no split may part
    grouped_by: str = ""  # what names the groups, for the log
    unlabelled_rows: np.ndarray | None = None  # of the source: those of this split that were left out for no label

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the targets."""
        return self.targets.names if self.targets else ()

    @property
    def labels(self) -> np.ndarray | None:
        """(N,) class indices, if the targets are classes."""
        return self.targets.indices if isinstance(self.targets, ClassLabels) else None

    @property
    def numbered(self) -> bool:
        return isinstance(self.targets, ClassLabels) and self.targets.numbered

    @cached_property  # asked for each image, and a check against a protocol is slow
    def pixel_targets(self) -> PixelTargets | None:
        """The targets, if they are masks or depth."""
        return self.targets if isinstance(self.targets, PixelTargets) else None

    @property
    def has_files(self) -> bool:
        return self.source.index is not None

    @property
    def index(self) -> Index:
        """Only for a set that has files."""
        assert self.source.index is not None
        return self.source.index

    @property
    def has_table_labels(self) -> bool:
        """Whether its labels were written in a table or a shard, and are not the names of folders."""
        return self.has_files and bool(self.index.tables.labels)

    def with_classes(self, classes: Sequence[str]) -> "ImageSet":
        """The same class indices under other names, of which there may be more."""
        assert isinstance(self.targets, ClassLabels)
        return replace(self, targets=replace(self.targets, classes=tuple(classes)))

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, item: int) -> str:
        return self.source.name(int(self.rows[item]))

    def shown_name(self, item: int) -> str:
        """On one line, so that no name can pass for a line of the log."""
        return self.name(item).replace("\n", "\\n")

    def decode(self, item: int, *, channels: int | None = None, enough_side: int | None = None) -> Decoded:
        return self.source.decode(int(self.rows[item]), channels, enough_side)

    def fingerprint(self) -> str:
        """Changes with the names, their order or their labels, but not when the root is moved."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(self.source.identity(int(self.rows[0]), int(self.rows[-1])).data)
        digest.update((self.rows - self.rows[0]).data)
        for part in self.targets.identity_in_parts() if self.targets else ():
            digest.update(part)
        return digest.hexdigest()[:16]

    def files_key(self) -> tuple[str, str, str]:
        """For a cache of what was read from the files. It changes with any file, and not with the targets."""
        return self.index.base, ImageSet(self.source, self.rows).fingerprint(), self._stamps(self.rows)

    def cache_key(self) -> tuple[str, str | None]:
        """For a cache of what was made of the images and their targets."""
        rows = [self.rows, self.pixel_targets.files()] if self.pixel_targets else [self.rows]
        return self.fingerprint(), self._stamps(np.concatenate(rows)) if self.has_files else None

    def _stamps(self, rows: np.ndarray) -> str:
        digest = hashlib.sha256()
        for number, row in enumerate(rows.tolist()):
            if number % 1000 == 0:
                log.debug("looking at files")
            digest.update(repr(self.index.size_and_time(row)).encode())
        return digest.hexdigest()[:16]

    def sample_contents(self) -> str | None:
        """A digest of the first megabyte of up to 2,000 images and their targets."""
        if not self.has_files:
            return None
        digest = hashlib.sha256()
        for row in self._sampled_rows():
            log.debug("reading")
            with contextlib.suppress(OSError, UnreadableImage), self.index.open(row) as file:
                digest.update(file.read(2**20))
        return digest.hexdigest()[:16]

    def _sampled_rows(self) -> list[int]:
        items = self.spread(2000)
        return self.rows[items].tolist() + (
            self.pixel_targets.select(items).files().tolist() if self.pixel_targets else []
        )

    def sample_sizes(self) -> str | None:
        """A digest of the sizes of up to 2,000 images and their targets, which shows most replacements."""
        if not self.has_files:
            return None
        sizes = [self.index.size_and_time(row)[0] for row in self._sampled_rows()]
        return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]

    def spread(self, count: int) -> np.ndarray:
        """Up to `count` items, evenly spaced from the first to the last."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int))

    def select(self, items: np.ndarray) -> "ImageSet":
        targets, groups = self.targets and self.targets.select(items), self.groups
        return replace(self, rows=self.rows[items], targets=targets, groups=None if groups is None else groups[items])

    def hold_out(self) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and a fixed tenth of each class. A class with one image keeps it. Groups stay whole."""
        if (groups := self.groups) is not None:
            held = self._choose_groups(groups)
            return self.select(~held), self.select(held)
        held = self._choose(np.minimum(np.maximum(np.round(self._counts() / 10), 1), self._counts() - 1), salt=0)
        return self.select(~held), self.select(held)

    def fraction(self, fraction: float) -> "ImageSet":
        """A fixed fraction of each class, at least one image. A smaller one is part of every larger one."""
        if fraction >= 1:
            return self
        return self.select(self._choose(np.maximum(np.round(self._counts() * fraction), 1), salt=1))

    def _choose_groups(self, groups: np.ndarray) -> np.ndarray:
        """About a tenth of the images of each class, where a group counts for the class of its first image."""
        _, first, members, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
        classes = np.zeros(len(first), int) if self.labels is None else self.labels[first]
        held = np.zeros(len(first), bool)
        by_class = np.argsort(classes, kind="stable")  # within a class, in the order of their hashes
        for own in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
            totals = np.cumsum(sizes[own])
            held[own[: min(int(np.abs(totals - totals[-1] / 10).argmin()) + 1, len(own) - 1)]] = True
        return held[members]

    def _counts(self) -> np.ndarray:
        return np.array([len(self)]) if self.labels is None else np.bincount(self.labels)

    def _choose(self, quotas: np.ndarray, salt: int) -> np.ndarray:
        """A mask of `quotas[c]` images of each class c. RandomState's stream is the same in every NumPy release."""
        order = np.random.RandomState(salt).permutation(len(self))
        if self.labels is not None:
            order = order[np.argsort(self.labels[order], kind="stable")]
        chosen, counts = np.zeros(len(self), bool), self._counts()
        for start, count, quota in zip(np.cumsum(counts) - counts, counts, quotas, strict=True):
            chosen[order[start : start + max(min(int(quota), count), 0)]] = True
        return chosen

    def in_classes(self, classes: Sequence[str], owner: str) -> "ImageSet":
        """The same images, labelled by position in `classes`: by name, or as they are if they are indices."""
        assert self.labels is not None
        # Of equal names, the first: the spare outputs of older checkpoints may repeat one.
        position = {name: number for number, name in reversed(list(enumerate(classes)))}
        used = [self.classes[number] for number in np.flatnonzero(self._counts())]
        unknown = [name for name in used if name not in position]
        if not unknown:
            labels = np.array([position.get(name, 0) for name in self.classes], np.int32)[self.labels]
        elif self.numbered and len(self.classes) <= len(classes):
            labels = self.labels
        else:
            example = self.name(int(np.argmax(self.labels == self.classes.index(unknown[-1]))))
            raise UserError(
                f"The class {unknown[-1]!r} of {example} is not among the {len(classes)} classes of {owner} "
                f"({', '.join(classes[:3])}, ...). Rename or remove it."
            )
        return replace(self, targets=ClassLabels(labels, tuple(classes), self.numbered))


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    val: ImageSet | None = None  # chooses the weights
    test: ImageSet | None = None  # chooses nothing
