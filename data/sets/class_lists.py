"""The file that names the classes of a set's masks, and perhaps their colours or values."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from selfsight.data.sets.index import Index
from selfsight.utils.errors import UserError
from selfsight.utils.log import printable
from selfsight.utils.text import read_text

FILE_NAMES = (
    "classes.txt",
    "labelmap.txt",
    "class_names.txt",
    "class_dict.csv",
    "label_colors.txt",
    "_classes.csv",
    "id2label.json",
)
VOID = ("void", "ignore", "ignored", "__ignore__")  # names of a colour that is no class
OF_ONE_MASK = "label_names.txt"
RGB = r"(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})"
NAME_THEN_COLOUR = re.compile(rf"(?P<name>.*?\S)[\s:,;]+{RGB}(?::.*|[\s,;]*)")
COLOUR_THEN_NAME = re.compile(rf"{RGB}[\s:,;]+(?P<name>.+)")
VALUE_THEN_NAME = re.compile(r"(?P<value>\d{1,5})(?:\s*[:=,;]\s*|\s+)(?P<name>\D.*)")
HEADER = re.compile(
    r"\w+\W+r(ed)?\W+g(reen)?\W+b(lue)?|((pixel )?(value|id|index)\W+)?(class(es|[ _]?names?)?|labels?|names?)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ClassList:
    file: Path = field(compare=False)
    names: tuple[str, ...]
    colours: tuple[int, ...] = ()  # 0xRRGGBB
    values: tuple[int, ...] = ()  # where the lines begin with them

    @classmethod
    def read(cls, file: Path) -> "ClassList":
        lines = [line.strip().strip(",;") for line in _lines_of(file) if not line.startswith("# ")]
        lines = [line.strip('"') for line in "\n".join(lines).strip().splitlines() if line != "__ignore__"]
        lines = lines[1:] if lines and HEADER.fullmatch(lines[0]) else lines
        found = cls(file, tuple(lines))
        for pattern in (NAME_THEN_COLOUR, COLOUR_THEN_NAME, VALUE_THEN_NAME) if lines else ():
            if len(rows := [row.groupdict() for row in map(pattern.fullmatch, lines) if row]) == len(lines):
                colours = tuple(int(row["r"]) << 16 | int(row["g"]) << 8 | int(row["b"]) for row in rows if "r" in row)
                values = tuple(int(row["value"]) for row in rows if "value" in row)
                found = cls(file, tuple(row["name"].strip('"') for row in rows), colours, values)
                break
        if (
            not lines
            or "" in lines
            or any(len(set(own)) < len(own) for own in (found.names, found.colours, found.values))
        ):
            raise UserError(
                f"{file} has an empty or a repeated line. List each class once, on a line of its own. The first line "
                "names the mask value 0."
            )
        return found

    @property
    def void_colours(self) -> list[int]:
        return [colour for name, colour in zip(self.names, self.colours, strict=False) if name.lower() in VOID]


def _lines_of(file: Path) -> list[str]:
    if file.suffix != ".json":
        return read_text(file).splitlines()
    try:
        names = {int(value): name for value, name in json.loads(read_text(file)).items()}
    except (ValueError, AttributeError):
        raise UserError(f'{file} does not give each mask value a name. Write it as {{"0": "background"}}.') from None
    return [f"{value}: {names[value]}" for value in sorted(names)]


def write_class_list(folder: Path, names: Iterable[str], palette: np.ndarray | None = None) -> None:
    """`palette` is (classes, 3)."""
    lines = list(map(printable, names))
    if palette is not None and len(np.unique(palette, axis=0)) == len(palette):
        lines = [f"{name}:{red},{green},{blue}" for name, (red, green, blue) in zip(lines, palette, strict=True)]
    (folder / FILE_NAMES[0]).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def find_class_list(source: Index, mask_rows: Iterable[int]) -> ClassList | None:
    """The nearest one from the masks up to --root, or beside --root if that is one split."""
    folders = list(dict.fromkeys(Path(source.name(row)).parent for row in mask_rows))
    own = {ClassList.read(file).names: file for folder in folders if (file := folder / OF_ONE_MASK).is_file()}
    if len(own) > 1:
        first, second, *_ = own.values()
        raise UserError(
            f"{first} and {second} differ, so each mask numbers its classes in its own way. Give the folder of "
            "LabelMe's JSON files as --root instead."
        )
    base, is_file = Path(source.base), cache(Path.is_file)
    nearest = (next(filter(is_file, _places_of_list(folder, base)), None) for folder in folders or [base])
    lists = list(map(ClassList.read, dict.fromkeys(filter(None, nearest)) or own.values()))
    fullest = max(lists, key=lambda listed: len(listed.colours), default=None)
    for listed in lists:
        if fullest and fullest != replace(listed, colours=listed.colours or fullest.colours):
            raise UserError(
                f"{listed.file} and {fullest.file} differ in their classes, or in their order or colours, and the "
                "masks of one split must number their classes alike. Export them with the same classes, or give one "
                "part as --val_root."
            )
    return fullest


def _places_of_list(masks: Path, base: Path) -> Iterator[Path]:
    """The nearest first. A table may name masks that lie outside its own folder."""
    above = [masks, *(folder for folder in masks.parents if folder.is_relative_to(base))]
    above += [base, base.parent] if base.name.lower().startswith(("train", "val", "test")) else [base]
    return (folder / name for folder in above for name in FILE_NAMES)
