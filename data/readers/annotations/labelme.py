"""LabelMe's JSON files, one for each image."""

import os
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path

import numpy as np

from selfsight.data.readers import folders
from selfsight.data.readers.annotations import listing
from selfsight.data.readers.annotations.listing import Annotated, Region
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import SPLITS, TableOptions
from selfsight.data.sets.class_lists import OF_ONE_MASK
from selfsight.data.sets.drawings import LABELME_KINDS
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import IndexBuilder
from selfsight.data.sets.pixel_pairing import target_owners
from selfsight.utils.errors import UserError

KEYS = re.compile(rb'"shapes"\s*:\s*\[')
TO_COMBINE = (
    "Polygons and mask files are not read together. Keep the polygons and their photos in a folder of their own, and "
    "turn them into masks: python -m tools.check_data --task segment --root POLYGONS --dump ALL/masks/polygons. Then "
    "put the other masks into ALL/masks/corrected and all photos into ALL/images, and give --root ALL."
)


def recognises(path: Path, options: TableOptions) -> bool:
    if not listing.is_wanted(path, options):
        return False
    by_folder = (
        [Path(folder, name) for name in names if name.endswith(".json")] for folder, names in listing.walk(path, 4)
    )
    return any(KEYS.search(listing.start_of(file)) for files in by_folder for file in files[:5])


def read(path: Path, options: TableOptions) -> list[Listing]:
    return listing.list_annotations(path, options, "LabelMe", lambda index: _parse(index, options.holds))


def _parse(index: IndexBuilder, holds: str) -> tuple[list[Annotated], list[str]]:
    files = []
    for folder, names in listing.walk(index.base):
        index.watch(relative := os.path.relpath(folder, index.base))
        files += [os.path.normpath(f"{relative}/{name}") for name in names]
    images = {os.path.splitext(file)[0]: file for file in files if listing.is_image(file)}
    found: dict[str, Annotated] = {}
    for file in files:
        if file.endswith(".json") and KEYS.search(listing.start_of(index.base / file)):
            index.watch(file)
            image = _annotated(index.base, file, images.get(file.removesuffix(".json")), holds)
            if (other := found.setdefault(image.path, image)) is not image:
                raise UserError(f"{index.base / other.source} and {file} both describe {image.path}. Keep one.")
    if holds == "mask" and sum(map(listing.is_image, files)) > len(found):
        _require_no_mask_files(index, found)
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


def _require_no_mask_files(index: IndexBuilder, described: Collection[str]) -> None:
    """Other than those that LabelMe's own scripts export from the polygons."""
    files, stems = (
        folders.read(index.base, TableOptions(holds="mask"))[0].index,
        {Path(path).stem for path in described},
    )
    owners = target_owners(files)
    masks = np.flatnonzero((owners >= 0) & (files.columns["is_depth"] == 0)).tolist()
    for row in masks:
        image = Path(files.name(int(owners[row])))
        if image.stem not in stems and not (image.parent / OF_ONE_MASK).exists():
            raise UserError(f"{image} has the mask {files.name(row)}, and other images have JSON files. {TO_COMBINE}")
    if masks:
        index.tables.remarks.append(f"The JSON files are read, and not the masks such as {files.name(masks[0])}.")


def require_no_polygons(images: ImageSet) -> None:
    """For a set of mask files. An image that has polygons instead is neither unlabelled nor all background."""
    source = images.index
    if source.is_drawn or source.tables.shards:
        return
    owners = target_owners(source)
    masks = np.flatnonzero(np.isin(owners, images.rows)).tolist()
    named = (name for name in map(source.name, masks) if name.endswith(".json"))
    beside = (f"{os.path.splitext(source.name(row))[0]}.json" for row in np.setdiff1d(images.rows, owners).tolist())
    for file in map(Path, chain(named, beside if masks else ())):
        if file.is_file() and KEYS.search(listing.start_of(file)):
            raise UserError(f"{file} holds LabelMe's polygons, where a mask file is expected. {TO_COMBINE}")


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
