"""The folders of Pascal VOC, as CVAT and LabelMe export them too: JPEGImages/, SegmentationClass/ and ImageSets/."""

import os
from dataclasses import replace
from pathlib import Path

from selfsight.data.readers.annotations import listing
from selfsight.data.readers.entries import Entries
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import SPLITS, TableOptions
from selfsight.data.sets.index import Index
from selfsight.data.sets.index_cache import cached_index
from selfsight.utils.errors import UserError
from selfsight.utils.text import read_lines

IMAGES, MASKS, LISTS = "JPEGImages", "SegmentationClass", "ImageSets/Segmentation"


def recognises(path: Path, options: TableOptions) -> bool:
    return options.holds in ("mask", "labels") and options.needs_targets and path.is_dir() and bool(_folders_in(path))


def read(path: Path, options: TableOptions) -> list[Listing]:
    base, *others = _folders_in(path.absolute())
    if others:
        raise UserError(f"{path} holds both {base} and {others[0]}. Give --root one of them.")
    return [
        Listing(cached_index(base, lambda _: _list(base, options), "VOC"), remark=f"Reading {base} as VOC's folders")
    ]


def _folders_in(root: Path) -> list[Path]:
    found = (masks.parent for depth in range(3) for masks in root.glob("*/" * depth + MASKS))
    return [folder for folder in found if (folder / IMAGES).is_dir()]


def _list(base: Path, options: TableOptions) -> Index:
    entries = Entries(base / "VOC", replace(options, holds="mask", image_root=None), "image")
    images, masks = (_by_stem(entries, name) for name in (IMAGES, MASKS))
    splits: dict[str, str] = {}
    if (base / LISTS).is_dir():
        entries.index.watch(LISTS)
        for file in sorted((base / LISTS).glob("*.txt")):
            if (split := file.stem.lower()) in SPLITS:
                entries.index.watch(f"{LISTS}/{file.name}")
                splits |= dict.fromkeys(filter(None, map(str.strip, read_lines(file))), split)
    stems = [stem for stem in images if stem in splits or not splits]
    if len(stems) < len(images):
        entries.index.tables.remarks.append(
            f"Not used: {len(images) - len(stems)} images that no list in {LISTS} names."
        )
    paths, targets = [images[stem] for stem in stems], [masks.get(stem, "") for stem in stems]
    entries.add(paths, [targets], splits=[splits[stem] for stem in stems] if splits else None)
    entries.target_headings = []  # They are no table's.
    return entries.finish()


def _by_stem(entries: Entries, name: str) -> dict[str, str]:
    """LabelMe writes each mask as .npy and then as .png, of which the later one stays."""
    found = {}
    for folder, names in listing.walk(top := entries.index.base / name):
        entries.index.watch(os.path.relpath(folder, entries.index.base))
        for path in (os.path.relpath(f"{folder}/{own}", top) for own in names if listing.is_image(own)):
            found[os.path.splitext(path)[0]] = f"{name}/{path}"
    return found
