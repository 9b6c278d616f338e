"""Finds the slips in typed labels, each of which would be learnt as a class of its own."""

import re
from itertools import takewhile

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.pixel_targets import Masks
from selfsight.data.sets.table_targets import MultiLabels

MOST_USES = 2  # A label that more images have is meant.
MOST_CLASSES = 200  # Nobody types more by hand, and a longer list has true names that are alike.
SHORTEST_WORD = 4  # "cat" and "car", or "type I" and "type II", are no slips
DOUBTS = ("", "skip", "unsure", "notsure", "unclear")  # without their spaces and question marks


def describe_misspellings(images: ImageSet) -> str | None:
    """Every rare label that looks like a slip, with an image that has it."""
    items = _items_by_label(images)
    rarest_first, slips = sorted(items, key=lambda name: len(items[name])), []
    for place, name in enumerate(rarest_first):
        if len(items[name]) > MOST_USES:
            break
        example = f"{name!r}, as for {images.name(int(items[name][0]))},"
        commoner = rarest_first[:place:-1]
        if meant := next((other for other in commoner if is_slip(name, other) or is_short_for(name, other)), None):
            slips.append(f"{example} may be a slip for {meant!r}.")
        elif "".join(_words(name)) in DOUBTS and name != "-":  # which is a class only beside "+"
            slips.append(f"{example} may stand for no label, which is a blank.")
    return f"Some rare labels would become classes of their own. {' '.join(slips)}" if slips else None


def is_slip(first: str, second: str) -> bool:
    """Whether they differ only in spaces and marks, or by one keystroke in one word."""
    own, other = _words(first), _words(second)
    if "".join(own) == "".join(other):
        return not any(map(str.isdigit, first))  # 1-12 is not 11-2
    differing = [pair for pair in zip(own, other, strict=False) if pair[0] != pair[1]]
    return len(own) == len(other) and len(differing) == 1 and _is_one_keystroke(*differing[0])


def is_short_for(short: str, whole: str) -> bool:
    """As "Resid" is for "Residential". The first words of a name, as "road" of "road sign", are a name too."""
    start = short.rstrip(".").casefold()
    rest = whole[len(start) :]
    return len(start) >= SHORTEST_WORD and whole.casefold().startswith(start) and rest[:1].islower()


def _words(label: str) -> list[str]:
    return re.findall(r"[^\s_?!-]+", label.casefold())


def _is_one_keystroke(first: str, second: str) -> bool:
    """A letter is added, dropped or changed, or two are swapped."""
    if max(len(first), len(second)) < SHORTEST_WORD:
        return False
    first, second = _after_common_start(first, second)
    first, second = _after_common_start(first[::-1], second[::-1])
    longest = max(len(first), len(second))
    return (first + second).isalpha() and (longest == 1 or (longest == 2 and first == second[::-1]))


def _after_common_start(first: str, second: str) -> tuple[str, str]:
    shared = len(list(takewhile(bool, map(str.__eq__, first, second))))
    return first[shared:], second[shared:]


def _items_by_label(images: ImageSet) -> dict[str, np.ndarray]:
    """Of the labels that were typed for each image or shape. A folder's or a column's name is typed only once."""
    targets = images.targets
    if targets is None or len(targets.names) > MOST_CLASSES:
        return {}
    labels = range(len(targets.names))
    if images.labels is not None and images.has_table_labels:
        masks = (images.labels == label for label in labels)
    elif isinstance(targets, MultiLabels) and targets.is_by_name:
        masks = (targets.table[:, [label]].toarray()[targets.rows, 0] == 1 for label in labels)
    elif isinstance(targets, Masks) and images.index.is_drawn:
        rows, classes = targets.found.T
        masks = (np.isin(targets.rows, rows[classes == label]) for label in labels)
    else:
        return {}
    return {name: np.flatnonzero(mask) for name, mask in zip(targets.names, masks, strict=True) if mask.any()}
