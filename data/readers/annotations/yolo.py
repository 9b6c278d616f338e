"""YOLO's text files in labels/ beside images/, with the classes' names in a YAML file or in classes.txt."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from selfsight.data.readers.annotations import listing
from selfsight.data.readers.annotations.listing import Annotated, Region
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import TableOptions, split_named_in
from selfsight.data.sets.class_lists import ClassList
from selfsight.data.sets.index import IndexBuilder
from selfsight.utils.errors import UserError
from selfsight.utils.runs.file_names import MAP_LIST
from selfsight.utils.text import read_lines, read_text


def recognises(path: Path, options: TableOptions) -> bool:
    if path.is_file():
        return path.suffix in (".yaml", ".yml") and _has_labels(path.parent)
    return listing.is_wanted(path, options) and _has_labels(path)


def read(path: Path, options: TableOptions) -> list[Listing]:
    return listing.list_annotations(path, options, "YOLO", _parse)


def polygon_file(image: Path) -> Path | None:
    """A line for a box has five numbers, and a line for a polygon has more."""
    file = Path(_label_file(str(image)))
    return file if file.is_file() and any(len(line.split()) > 5 for line in read_lines(file)) else None


def _label_file(image: str) -> str:
    """Empty for an image outside images/."""
    above, is_in_images, below = f"/{image}".rpartition("/images/")
    return f"{above}/labels/{os.path.splitext(below)[0]}.txt"[1:] if is_in_images else ""


def _has_labels(root: Path) -> bool:
    folders = (folder for folder, names in listing.walk(root, 4) if any(name.endswith(".txt") for name in names))
    return any("labels" in Path(folder).relative_to(root).parts for folder in folders)


def _parse(index: IndexBuilder) -> tuple[list[Annotated], list[str]]:
    files = []
    for folder, own in listing.walk(index.base):
        index.watch(relative := os.path.relpath(folder, index.base))
        files += [os.path.normpath(f"{relative}/{name}") for name in own]
    settings = _settings(index, files)
    names, splits, texts, images = _class_names(index, files, settings), _splits(index, settings), set(files), []
    labelled_folders = {os.path.dirname(file) for file in files if file.endswith(".txt")}
    for path in filter(listing.is_image, files):
        if not (file := _label_file(path)):
            continue
        regions: list[Region] | None = [] if os.path.dirname(file) in labelled_folders else None  # no file, no objects
        if file in texts:
            index.watch(file)
            lines = enumerate(read_lines(index.base / file), 1)
            regions = [
                _region(text, names, f"{index.base / file}, line {line}") for line, text in lines if text.strip()
            ]
        places = (os.path.basename(path), *map(str, Path(path).parents))
        split = next((splits[place] for place in places if place in splits), split_named_in(os.path.dirname(path)))
        images.append(Annotated(path, file, regions, split=split))
    if not any(image.source in texts for image in images):
        raise UserError(
            f"No image in {index.base} has a label file. Put the folders images/ and labels/ side by side, with "
            "labels/NAME.txt for images/NAME.jpg."
        )
    used = sorted(
        {region.name for image in images for region in image.regions or ()}, key=lambda name: (len(name), name)
    )
    return images, list(names.values()) or used


def _settings(index: IndexBuilder, files: list[str]) -> dict[str, Any]:
    """The first YAML file that names classes."""
    for file in sorted(files, key=lambda file: file.count("/")):
        if file.endswith((".yaml", ".yml")):
            try:
                content = yaml.load(read_text(index.base / file), yaml.BaseLoader)  # or a class `no` would be False
            except yaml.YAMLError:
                raise UserError(f"{index.base / file} is not valid YAML. Mend it, or remove it.") from None
            if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
                if "kpt_shape" in content:
                    raise UserError(f"{index.base / file} describes keypoints, which are not read. Export polygons.")
                index.watch(file)
                return content
    return {}


def _splits(index: IndexBuilder, settings: dict[str, Any]) -> dict[str, str]:
    """By a folder, or by an image's name in a list. Their paths may begin on another machine."""
    found: dict[str, str] = {}
    for split in ("train", "val", "test"):
        for parts in (Path(entry).parts for entry in np.atleast_1d(settings.get(split) or [])):
            endings = (os.path.join(*parts[start:]) for start, part in enumerate(parts) if part not in ("/", ".."))
            if own := next((ending for ending in endings if (index.base / ending).exists()), None):
                index.watch(own)
                listed = read_lines(index.base / own) if (index.base / own).is_file() else None
                places = (
                    [own] if listed is None else [os.path.basename(line.strip().replace("\\", "/")) for line in listed]
                )
                found = dict.fromkeys(places, split) | found
    return found


def _class_names(index: IndexBuilder, files: list[str], settings: dict[str, Any]) -> dict[int, str]:
    if names := settings.get("names"):
        return dict(
            enumerate(names) if isinstance(names, list) else sorted((int(n), name) for n, name in names.items())
        )
    lists = (file for file in files if os.path.basename(file) in ("classes.txt", "obj.names"))
    # The list beside predicted masks counts from the background.
    if listed := next((file for file in lists if not (index.base / file).with_name(MAP_LIST).exists()), None):
        index.watch(listed)
        return dict(enumerate(ClassList.read(index.base / listed).names))
    return {}


def _region(line: str, names: dict[int, str], place: str) -> Region:
    try:
        number, *points = map(float, line.split())
    except ValueError:
        number, points = -1, []
    is_box = len(points) == 4
    if not float(number).is_integer() or number < 0 or len(points) < 4 or len(points) % 2 or max(map(abs, points)) > 2:
        raise UserError(
            f"{place} should hold a class index and then pairs of x and y, as fractions of the image's size. Export "
            "the labels again."
        )
    if names and int(number) not in names:
        raise UserError(
            f"{place} has the class {number:.0f}, which is not among the data set's {len(names)} class names. Add the "
            "missing names."
        )
    return Region(names.get(int(number), f"class {number:.0f}"), None if is_box else "yolo", points)
