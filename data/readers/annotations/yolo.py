"""YOLO's text files in labels/ beside images/, with the classes' names in a YAML file or in classes.txt."""

import os
from pathlib import Path

import yaml

from selfsight.data.readers.annotations import listing
from selfsight.data.readers.annotations.listing import Annotated, Region
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import TableOptions, split_named_in
from selfsight.data.sets.class_lists import ClassList
from selfsight.data.sets.index import IndexBuilder
from selfsight.utils.errors import UserError
from selfsight.utils.text import read_lines, read_text


def recognises(path: Path, options: TableOptions) -> bool:
    if path.is_file():
        return path.suffix in (".yaml", ".yml") and _has_labels(path.parent)
    return listing.is_wanted(path, options) and _has_labels(path)


def read(path: Path, options: TableOptions) -> list[Listing]:
    return listing.list_annotations(path, options, "YOLO", _parse)


def _has_labels(root: Path) -> bool:
    folders = (folder for folder, names in listing.walk(root, 4) if any(name.endswith(".txt") for name in names))
    return any("labels" in Path(folder).relative_to(root).parts for folder in folders)


def _parse(index: IndexBuilder) -> tuple[list[Annotated], list[str]]:
    files = []
    for folder, own in listing.walk(index.base):
        index.watch(relative := os.path.relpath(folder, index.base))
        files += [os.path.normpath(f"{relative}/{name}") for name in own]
    names, texts, images = _class_names(index, files), set(files), []
    labelled_folders = {os.path.dirname(file) for file in files if file.endswith(".txt")}
    for path in filter(listing.is_image, files):
        above, is_in_images, below = f"/{path}".rpartition("/images/")
        file = f"{above}/labels/{os.path.splitext(below)[0]}.txt"[1:]
        if not is_in_images:
            continue
        regions: list[Region] | None = [] if os.path.dirname(file) in labelled_folders else None  # no file, no objects
        if file in texts:
            index.watch(file)
            lines = enumerate(read_lines(index.base / file), 1)
            regions = [
                _region(text, names, f"{index.base / file}, line {line}") for line, text in lines if text.strip()
            ]
        images.append(Annotated(path, file, regions, split=split_named_in(os.path.dirname(path))))
    if not any(image.source in texts for image in images):
        raise UserError(
            f"No image in {index.base} has its file in labels/. Put images/ beside it, with the same stems."
        )
    used = sorted(
        {region.name for image in images for region in image.regions or ()}, key=lambda name: (len(name), name)
    )
    return images, list(names.values()) or used


def _class_names(index: IndexBuilder, files: list[str]) -> dict[int, str]:
    for file in sorted(files, key=lambda file: file.count("/")):
        if file.endswith((".yaml", ".yml")):
            try:
                content = yaml.load(read_text(index.base / file), yaml.BaseLoader)  # or a class `no` would be False
            except yaml.YAMLError:
                raise UserError(f"{index.base / file} is not valid YAML. Mend it, or remove it.") from None
            if isinstance(content, dict) and isinstance(names := content.get("names"), list | dict):
                index.watch(file)
                numbered = (
                    enumerate(names) if isinstance(names, list) else ((int(n), name) for n, name in names.items())
                )
                return dict(sorted(numbered))
    if listed := next((file for file in files if os.path.basename(file) in ("classes.txt", "obj.names")), None):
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
            f"{place} is not a class and then pairs of x and y, as fractions of the image. Export it again."
        )
    if names and int(number) not in names:
        raise UserError(f"{place} has the class {number:.0f}, and there are {len(names)} names. Add the missing ones.")
    return Region(names.get(int(number), f"class {number:.0f}"), None if is_box else "yolo", points)
