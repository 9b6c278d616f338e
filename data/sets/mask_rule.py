"""The rule from a set's mask values to its classes. Weights store it, so that all later masks are read alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from selfsight.data.errors import WrongFormat
from selfsight.data.sets.map_files import CLEAR, GREY_TO_COLOUR, StoredMask
from selfsight.data.sets.targets import UNKNOWN

NO_CLASS = -2
BACKGROUND = re.compile(
    r"back|^bg$|^n(o|on|ot|one|ull|othing)(\W|_|$)|other|void|^un(l|k|c|d)|ignore|normal|good|^ok$|health|empty|outside"
    r"|clutter|clear|rest$|negative|hintergrund|^fond|^0$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class MaskRule:
    reading: str  # "indices", "levels", "colours", "binary", "soft" or "shapes"
    names: tuple[str, ...]
    values: tuple[int, ...]  # of each class; for "binary" and "soft", the least one that it has
    ignored: tuple[int, ...] = ()  # besides the negative ones

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "MaskRule":
        return cls(state["reading"], *(tuple(state[key]) for key in ("names", "values", "ignored")))

    @property
    def is_by_colour(self) -> bool:
        return self.reading == "colours"

    @property
    def background(self) -> int | None:
        """The class whose name says so; or the first, if the classes have no names."""
        ranked = sorted(self.names, key=lambda name: "back" not in name.lower())
        if named := next(filter(BACKGROUND.search, ranked), None):
            return self.names.index(named)
        return 0 if self.names[0].isdigit() or self.names[0].startswith(("#", "transparent")) else None

    def for_drawings(self, names: Sequence[str]) -> "MaskRule":
        """For an annotation file, which numbers its classes in its own way."""
        values = tuple(names.index(name) if name in names else len(names) for name in self.names)
        return replace(self, reading="shapes", values=(0, *values[1:]), ignored=())

    def classes_of(self, values: np.ndarray) -> np.ndarray:
        """UNKNOWN for what is ignored, and NO_CLASS for a value that the rule does not know."""
        order, known = np.argsort(self.values), np.sort(self.values)
        if self.is_by_colour and CLEAR not in (*self.values, *self.ignored):
            values = np.where(values == CLEAR, self.values[0], values)
        place = (np.searchsorted(known, values, "right") - 1).clip(0)
        classes = np.where((known[place] == values) | (self.reading in ("binary", "soft")), order[place], NO_CLASS)
        return np.where((values < 0) | np.isin(values, self.ignored), UNKNOWN, classes).astype(np.int16)

    def apply(self, mask: StoredMask) -> np.ndarray:
        values = mask.values
        if self.is_by_colour:
            classes = self.classes_of(values := mask.as_colours(values))
        elif values.dtype in (np.uint8, np.int16):
            classes = self._table[values]
        else:
            classes = self.classes_of(values)
        if classes.min() == NO_CLASS:
            raise WrongFormat(self.describe_stranger(int(values.flat[classes.argmin()])))
        return classes

    @cached_property
    def _table(self) -> np.ndarray:
        """A negative value indexes from its end."""
        return self.classes_of(np.arange(2**16, dtype=np.uint16).view(np.int16))

    def describe_stranger(self, value: int) -> str:
        if self.reading == "shapes":
            return "it has a class that the training data lacks; rename or remove it"
        return (
            f"it has the {'colour' if self.is_by_colour else 'value'} {self.show(value)}, which is none of the "
            f"{len(self.names)} classes; check classes.txt, --ignore_index and --mask_values"
        )

    def show(self, value: int) -> str:
        return name_of_colour(value) if self.is_by_colour else str(value)

    def palette(self) -> np.ndarray | None:
        """(classes, 3) with which a predicted mask looks as the user's own do. None for indices, which show nothing."""
        if self.reading in ("indices", "shapes") or max(self.values) > (CLEAR if self.is_by_colour else 255):
            return None
        greys = (0, 255) if self.reading in ("binary", "soft") else self.values
        colours = np.array(self.values) if self.is_by_colour else np.array(greys) * GREY_TO_COLOUR
        rgb = (colours[:, None] >> np.array([16, 8, 0])).astype(np.uint8)
        return rgb if len(np.unique(rgb, axis=0)) == len(rgb) else None


def name_of_colour(colour: int) -> str:
    return "transparent" if colour == CLEAR else f"#{colour:06x}"
