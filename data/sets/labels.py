"""What a written label means: whole numbers are class indices, anything else is a name."""

import json
import re
import unicodedata
from collections.abc import Sequence

MAX_CLASSES = 1_000_000
WHOLE_NUMBER = re.compile(r"([+-]?\d+)(?:[.,]0{1,2})?", re.ASCII)  # spreadsheets and pandas write 7 as 7.0
DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
EXPONENT_FORM = re.compile(r"[+-]?\d+(\.\d+)?[eE][+-]\d+", re.ASCII)  # and NumPy as 7.000e+00
MEANS_UNKNOWN = ("n/a", "#n/a", "<na>", "nan", "null", "#ref!", "#value!", "#nv", "?")
LIST_ITEM = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\b\d+\b(?:\.\d*)?"""
# As pandas saves a list, an array, a tuple or a set, and as Label Studio saves several choices.
LIST_CELL = re.compile(
    rf"""(?:\{{\s*["']\w+["']\s*:\s*)?[\[({{]\s*((?:(?:{LIST_ITEM})[\s,]*)*+)[\])}}]\s*\}}?|set\(\)"""
)


def listed_names(cell: str) -> list[str] | None:
    """None unless the cell is a list."""
    if not (found := LIST_CELL.fullmatch(cell)):
        return None
    items = re.findall(LIST_ITEM, found[1] or "")
    try:
        return [json.loads(item) if item.startswith('"') else item.strip("'") for item in items]
    except ValueError:
        return None


def find_unlabelled(labels: Sequence[str]) -> list[int]:
    """The positions of those that stand for no class. NA may be North America, and a dash may be negative."""
    codes = any(re.fullmatch("[A-Z]{2}", label) for label in labels if label != "NA")
    unknown = {"", "-1", "-1.0", *MEANS_UNKNOWN} | (set() if codes else {"na"}) | (set() if "+" in labels else {"-"})
    return [position for position, label in enumerate(labels) if label.lower() in unknown]


def as_index(label: str) -> int | None:
    if EXPONENT_FORM.fullmatch(label):
        return int(float(label)) if float(label).is_integer() else None
    found = WHOLE_NUMBER.fullmatch(label)
    return int(found[1]) if found else None


def are_indices(labels: Sequence[str]) -> bool:
    return all(as_index(label) is not None for label in labels)


def other_task(labels: Sequence[str]) -> tuple[str, str] | None:
    """A label that looks like no class, and the --task that it looks like."""
    if several := next((label for label in labels if "|" in label or ";" in label), None):
        return several, "multilabel"
    names = set(labels)
    if several := next(
        (label for label in labels if "," in label and {part.strip() for part in label.split(",")} <= names), None
    ):
        return several, "multilabel"
    if _are_numbers(labels) and (decimal := next((label for label in labels if as_index(label) is None), None)):
        return decimal, "regress"
    return None


def _are_numbers(labels: Sequence[str]) -> bool:
    return all(DECIMAL.fullmatch(label) for label in labels)


def find_ambiguous(labels: Sequence[str]) -> tuple[int, str] | None:
    """The position of the first label that cannot be trusted, and why."""
    spellings: dict[str, str] = {}
    if _are_numbers(labels) and not are_indices(labels):
        return None  # measurements, which are names if they are meant as classes
    for position, label in enumerate(labels):
        index = as_index(label)
        if (index is None) != (as_index(labels[0]) is None):
            return position, f"the labels {labels[0]!r} and {label!r} mix class indices with names. Use one kind."
        if index is not None and not 0 <= index < MAX_CLASSES:
            return position, (
                f"{label} is not a valid class index, as indices run from 0 to {MAX_CLASSES - 1}. Use names instead."
            )
        if (other := spellings.setdefault(plain_spelling(label), label)) != label:
            return position, f"the labels {other!r} and {label!r} {describe_respelling(other, label)}"
    return None


def plain_spelling(label: str) -> str:
    """The same for labels that are probably meant as one."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def describe_respelling(first: str, second: str) -> str:
    how = "letter case" if first.casefold() == second.casefold() else "how they are typed"
    return f"differ only in {how}. Spell them alike."
