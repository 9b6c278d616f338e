"""The rule from a set's mask values to its classes. Weights store it, so that all later masks are read alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from selfsight.data.errors import WrongFormat
from selfsight.data.sets.map_files import CLEAR, GREY_TO_COLOUR, StoredMask, unpacked
from selfsight.data.sets.targets import UNKNOWN

NO_CLASS = -2
ABSENT = -1  # in place of the value or the colour of a class that a set of masks lacks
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
    colours: tuple[int, ...] = ()  # of each class in the training masks' palette, which shows one in another order

    @classmethod
    def of_indices(cls, names: Sequence[str]) -> "MaskRule":
        return cls("indices", tuple(names), tuple(range(len(names))), (255,) * (len(names) <= 255))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "MaskRule":
        return cls(state["reading"], *(tuple(state.get(key, ())) for key in ("names", "values", "ignored", "colours")))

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
        """For an annotation file, which numbers its classes in its own way, and has no name for what is not drawn."""
        undrawn = self.names[self.background or 0]
        own = names if undrawn in names else (undrawn, *names[1:])
        return MaskRule("shapes", tuple(own), tuple(range(len(names))))

    def for_classes(self, names: Sequence[str], places: Sequence[int]) -> "MaskRule":
        """`places` has the number that each of `names` has here, or ABSENT."""
        values = tuple(ABSENT if place == ABSENT else self.values[place] for place in places)
        return MaskRule(self.reading, tuple(names), values, self.ignored)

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
        stranger = f"{self.show(value)}, which is none of the {len(self.names)} classes"
        if self.is_by_colour:
            return f"it has the colour {stranger}; paint without smoothing, or list it in classes.txt as void:R,G,B"
        return f"it has the value {stranger}; check classes.txt, --ignore_index and --mask_values"

    def show(self, value: int) -> str:
        return name_of_colour(value) if self.is_by_colour else str(value)

    def palette(self) -> np.ndarray:
        """(classes, 3) for predicted masks. They look as the user's own do, unless those hold bare indices."""
        if self.colours and ABSENT not in self.colours:
            return unpacked(self.colours)
        if self.reading in ("indices", "shapes") or max(self.values) > (CLEAR if self.is_by_colour else 255):
            return class_colours(len(self.names))
        greys = (0, 255) if self.reading in ("binary", "soft") else self.values
        rgb = unpacked(np.array(self.values) if self.is_by_colour else np.array(greys) * GREY_TO_COLOUR)
        return rgb if len(np.unique(rgb, axis=0)) == len(rgb) else class_colours(len(self.names))


def predicted_palette(names: Sequence[str], task_state: Mapping[str, Any]) -> np.ndarray | None:
    """None if a PNG's palette is too short. The first weights stored no rule."""
    stored = task_state.get("mask_rule")
    rule = MaskRule.from_state(stored) if stored else MaskRule.of_indices(names)
    return rule.palette() if len(names) <= 256 else None


def class_colours(count: int) -> np.ndarray:
    """(count, 3). Neighbours differ widely in hue. Saved predictions are read by these, so they must not change."""
    hues = (np.arange(count) * 0.618034 % 1 * 255).astype(np.uint8)
    values = (255 - np.arange(count) % 3 * 50).astype(np.uint8)
    hsv = np.stack([hues, np.full_like(hues, 190), values], axis=1)
    return cv2.cvtColor(hsv[None], cv2.COLOR_HSV2RGB_FULL)[0]


def name_of_colour(colour: int) -> str:
    return "transparent" if colour == CLEAR else f"#{colour:06x}"
