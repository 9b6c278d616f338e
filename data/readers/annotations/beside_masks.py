"""Refuses a folder in which some images have polygons and others have mask files.

A reader takes only one of the two kinds. Images of the other kind would be dropped, or be learnt as all background.
"""

import os
from pathlib import Path

import numpy as np

from selfsight.data.readers import folders
from selfsight.data.readers.annotations import coco, labelme, yolo
from selfsight.data.readers.pairing import lone_predictions
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.class_lists import OF_ONE_MASK
from selfsight.data.sets.index import Index
from selfsight.data.sets.pixel_pairing import target_owners
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import MAP_LIST
from selfsight.utils.runs.manifest import Manifest, Role

TO_COMBINE = (
    "Polygons and mask files are not read together. Keep the polygons and their photos in a folder of their own, and "
    "turn them into masks: python -m tools.check_data --task segment --root POLYGONS --dump ALL/masks/polygons. Then "
    "put the other masks into ALL/masks/corrected and all photos into ALL/images, and give --root ALL."
)


def require_polygons_or_masks(source: Index, root: Path) -> None:
    if source.tables.shards:
        return
    if not source.is_drawn:
        _require_no_polygons(source)
    elif root.is_dir() or root.suffix.lower() != ".json":  # To name COCO's file is to choose its images alone.
        files = folders.read(Path(source.base), TableOptions(holds="mask"))[0].index
        _require_no_corrected_predictions(files)
        stems = _stems_with_polygons(source)
        _require_no_mask_files(files, stems)
        _require_no_lone_predictions(files, stems)


def _masks_of(source: Index) -> dict[int, int]:
    """From the row of each mask to the row of its image."""
    owners = target_owners(source)
    rows = np.flatnonzero(owners >= 0)
    if not source.tables.target_kind:  # A folder may hold depth maps as well.
        rows = rows[source.columns["is_depth"][rows] == 0]
    return dict(zip(rows.tolist(), owners[rows].tolist(), strict=True))


def _require_no_polygons(source: Index) -> None:
    masks = _masks_of(source)
    for file in map(source.name, masks):
        if file.endswith(".json") and labelme.holds_shapes(Path(file)):
            raise UserError(f"{file} holds LabelMe's polygons, where a mask file is expected. {TO_COMBINE}")
    if not masks or source.tables.target_kind:  # A table says itself which images have no mask.
        return
    bare = np.setdiff1d(np.flatnonzero(target_owners(source) < 0), list(masks.values()))
    if not len(bare):
        return
    in_coco = coco.polygon_files(Path(source.base))
    for image in map(Path, map(source.name, bare.tolist())):
        if polygons := in_coco.get(image) or labelme.polygon_file(image) or yolo.polygon_file(image):
            raise UserError(f"{image} has polygons in {polygons}, and other images have mask files. {TO_COMBINE}")


def _stems_with_polygons(drawn: Index) -> set[str]:
    return {Path(drawn.name(image)).stem for row, image in _masks_of(drawn).items() if os.path.isfile(drawn.name(row))}


def _require_no_lone_predictions(files: Index, stems: set[str]) -> None:
    """Without their photos they would pass for photos, which to YOLO show only background."""
    images = np.flatnonzero(files.columns["folder"] >= 0)
    is_drawn = np.array([Path(files.name(row)).stem in stems for row in images.tolist()], bool)
    if lone := lone_predictions(files, images[~is_drawn].tolist(), images[is_drawn].tolist()):
        raise UserError(f"{files.name(lone[0])} looks like a mask, and other images have polygons. {TO_COMBINE}")


def _require_no_mask_files(files: Index, stems: set[str]) -> None:
    """Other than those that a labelling tool has exported from the same polygons."""
    if not (masks := _masks_of(files)):
        return
    for mask, owner in masks.items():
        image = Path(files.name(owner))
        if image.stem not in stems and not (image.parent / OF_ONE_MASK).exists():
            raise UserError(f"{image} has the mask {files.name(mask)}, and other images have polygons. {TO_COMBINE}")
    log.info(f"The polygons are read, and not the masks such as {files.name(min(masks))}.")


def _require_no_corrected_predictions(files: Index) -> None:
    """A folder's listing leaves predictions out, so the manifests are asked."""
    for folder in (Path(files.base, relative) for relative in files.tables.stamps):
        if (folder / MAP_LIST).is_file():
            manifest = Manifest(folder)
            masks = [file for file in manifest.listed(Role.TOOL_MAPS) if file.suffix == ".png"]
            if corrected := manifest.foreign(masks):
                raise UserError(f"{corrected[0]} is a corrected mask, and other images have polygons. {TO_COMBINE}")
