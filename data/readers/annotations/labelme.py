"""LabelMe's JSON files, one for each image."""

import os
import re
from pathlib import Path

from selfsight.data.readers.annotations import listing
from selfsight.data.readers.annotations.listing import Annotated, Region
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import SPLITS, TableOptions
from selfsight.data.sets.drawings import LABELME_KINDS
from selfsight.data.sets.index import IndexBuilder
from selfsight.utils.errors import UserError

KEYS = re.compile(rb'"shapes"\s*:\s*\[')


def recognises(path: Path, options: TableOptions) -> bool:
    if not listing.is_wanted(path, options):
        return False
    by_folder = (
        [Path(folder, name) for name in names if name.endswith(".json")] for folder, names in listing.walk(path, 4)
    )
    return any(holds_shapes(file) for files in by_folder for file in files[:5])


def read(path: Path, options: TableOptions) -> list[Listing]:
    return listing.list_annotations(path, options, "LabelMe", lambda index: _parse(index, options.holds))


def holds_shapes(file: Path) -> bool:
    return bool(KEYS.search(listing.start_of(file)))


def polygon_file(image: Path) -> Path | None:
    file = image.with_suffix(".json")
    return file if file.is_file() and holds_shapes(file) else None


def _parse(index: IndexBuilder, holds: str) -> tuple[list[Annotated], list[str]]:
    files = []
    for folder, names in listing.walk(index.base):
        index.watch(relative := os.path.relpath(folder, index.base))
        files += [os.path.normpath(f"{relative}/{name}") for name in names]
    images = {os.path.splitext(file)[0]: file for file in files if listing.is_image(file)}
    found: dict[str, Annotated] = {}
    for file in files:
        if file.endswith(".json") and holds_shapes(index.base / file):
            index.watch(file)
            image = _annotated(index.base, file, images.get(file.removesuffix(".json")), holds)
            if (other := found.setdefault(image.path, image)) is not image:
                raise UserError(f"{index.base / other.source} and {file} both describe {image.path}. Keep one.")
    described = set(map(os.path.dirname, found))
    rest = [
        Annotated(path, "", None)
        for path in images.values()
        if path not in found and os.path.dirname(path) in described
    ]
    every = [
        image._replace(split=_split_of(image.path))
        for image in sorted([*found.values(), *rest], key=lambda each: each.path)
    ]
    return every, sorted({region.name for image in every for region in image.regions or ()})


def _annotated(base: Path, file: str, beside: str | None, holds: str) -> Annotated:
    """The image with the file's own stem comes first, since renaming a pair leaves its imagePath behind."""
    content = listing.read_json(base / file)
    try:
        path = beside or os.path.normpath(os.path.join(os.path.dirname(file), content["imagePath"].replace("\\", "/")))
        regions = [_region(shape, base / file) for shape in content["shapes"]]
        if holds == "labels":
            regions += [Region(name, None) for name, is_set in (content.get("flags") or {}).items() if is_set]
        size = (int(content["imageHeight"]), int(content["imageWidth"])) if content.get("imageHeight") else None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{base / file} does not follow the LabelMe format ({error}). Open it in LabelMe and save it again."
        ) from None
    return Annotated(path, file, regions, size)


def _region(shape: dict, file: Path) -> Region:
    if (kind := shape.get("shape_type") or "polygon") not in LABELME_KINDS:
        raise UserError(f"{file} has a shape of the type {kind!r}, which is not read. Draw it as a polygon.")
    return Region(shape["label"].strip(), kind, [shape["points"], shape["mask"]] if kind == "mask" else shape["points"])


def _split_of(path: str) -> str | None:
    return next((part for part in path.lower().split("/")[:-1] if part in SPLITS), None)
