"""Lists a folder tree: its images, or its tar shards if it has no images."""

import contextlib
import os
import re
from collections import Counter
from itertools import filterfalse
from pathlib import Path

from selfsight.data.images.extra_formats import LIBRARIES, is_dicom, missing_libraries
from selfsight.data.readers.left_out import NEEDS_PACKING, describe_left_out, readable_suffixes, suffix_of
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.shards import (
    COMPRESSED_SUFFIXES,
    INCOMPLETE,
    MANIFEST,
    add_shards,
    is_clutter,
    manifest_shards,
    paired_index,
    refuse_compressed,
)
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.class_lists import FILE_NAMES
from selfsight.data.sets.index import IMAGE_SUFFIXES, Index, IndexBuilder
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs import manifest

RUN_FOLDER_FILES = {"log.txt", ".lock"}  # a run's own pictures are not data


def recognises(path: Path, options: TableOptions) -> bool:
    return path.is_dir()


def read(path: Path, options: TableOptions) -> list[Listing]:
    return [Listing(paired_index(path, _list_folder, options))]


def _list_folder(root: Path) -> Index:
    index = IndexBuilder(root)
    others: list[str] = []  # archives and manifests
    passed_over: Counter[str] = Counter()
    readable, twins = readable_suffixes(), 0
    pending = [("", frozenset(_identity(folder) for folder in root.resolve().parents))]
    while pending:
        relative, ancestors = pending.pop()
        if (identity := _identity(root / relative)) in ancestors:
            continue  # a link back up the tree
        index.watch(relative)
        folders, files = _entries(root / relative)
        if INCOMPLETE in files:
            raise UserError(f"{root / relative} holds a pack that was interrupted. Run tools.pack again.")
        if relative and RUN_FOLDER_FILES.issubset(files):
            del index.tables.stamps[relative]
            continue
        files = _without_results(root / relative, files, keeps_maps=not relative or _is_for_targets(root, relative))
        files = list(filterfalse(is_clutter, files))
        if not relative and (tables := [name for name in files if _is_table(name)]):
            index.tables.remarks.append(f"{root / tables[0]} is not read. To use that table, give it as --root.")
        prefix, images = relative and f"{relative}/", []
        converted = _converted(files)
        for name in files:
            if name in converted:
                twins += 1
            elif name.lower().endswith(readable):
                images.append(prefix + name)
            elif _is_unnamed_dicom(root / relative, name):
                if ".dcm" in readable:
                    images.append(prefix + name)
                else:
                    passed_over[".dcm"] += 1
            elif name == MANIFEST or name.lower().endswith((".tar", *COMPRESSED_SUFFIXES)):
                others.append(prefix + name)
            else:
                passed_over[suffix_of(name)] += 1
        if images:
            index.add(images, folder=len(index.tables.folders))
            index.tables.folders.append(relative)
        pending += [(prefix + name, ancestors | {identity}) for name in reversed(folders) if not is_clutter(name)]

    shards = [name for name in others if name.lower().endswith(".tar")]
    manifests = [name for name in others if os.path.basename(name) == MANIFEST]
    if MANIFEST in manifests:  # a pack, whatever else has been put into its folder
        manifests, own = [MANIFEST], manifest_shards(root / MANIFEST)
        if strangers := [name for name in shards if name not in own]:
            index.tables.notes.append(f"{strangers[0]} is not part of the pack {root}, and is not read.")
        shards = [name for name in shards if name in own]
    if manifests or (shards and not len(index)):
        listed, index = index.tables, IndexBuilder(root)
        index.tables.stamps, index.tables.notes = listed.stamps, listed.notes
        add_shards(index, shards, manifests)
    elif shards:
        index.tables.notes.append(f"{root} holds images and tar files. Using the images; {shards[0]} is not read.")
    if not len(index):
        for name in others:
            refuse_compressed(root / name)
        if passed_over[".parquet"]:
            raise UserError(NEEDS_PACKING.format(root=root, format="Parquet"))
        if cures := [cure for suffix, cure in missing_libraries().items() if passed_over[suffix]]:
            raise UserError(f"The images in {root} need a library. Run: {cures[0]}")
        found = ", ".join(f"{count} {suffix or 'without a suffix'}" for suffix, count in passed_over.most_common(3))
        raise UserError(
            f"{root} holds no images. Looked in all its subfolders for {' '.join(IMAGE_SUFFIXES)} and .tar shards"
            + (f"; the files there are {found}" if found else "")
            + ". Check --root; for a list file, name the file itself."
        )
    passed_over.update(suffix_of(name) for name in others if name.lower().endswith(COMPRESSED_SUFFIXES))
    index.tables.notes += describe_left_out(passed_over)
    if twins:
        index.tables.notes.append(f"{twins} DICOM or HEIC files are left out, as each has a converted copy beside it.")
    return index.finish()


def _is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".jsonl")) and name not in FILE_NAMES


def _without_results(folder: Path, files: list[str], *, keeps_maps: bool) -> list[str]:
    """What a tool has written is no image of the user's, even once corrected."""
    if manifest.MANIFEST not in files:
        return files
    roles = [manifest.Role.TOOL_FILE, *([] if keeps_maps else [manifest.Role.TOOL_MAPS])]
    results = set(manifest.Manifest(folder).listed(*roles))
    return [name for name in files if folder / name not in results]


def _is_for_targets(root: Path, relative: str) -> bool:
    """Whether it is, or lies in, a folder such as masks/ beside images/."""
    names = {name for own in FOLDERS.values() for name in own}
    above = (Path(relative), *Path(relative).parents)
    return any(folder.name.lower() in names and (root / folder.parent / "images").is_dir() for folder in above)


def _converted(files: list[str]) -> set[str]:
    """The DICOM and HEIC files that share their stem with another image."""
    extras = [name for name in files if name.lower().endswith(tuple(LIBRARIES))]
    if not extras:
        return set()
    stems = {name.rpartition(".")[0] for name in set(files).difference(extras) if name.lower().endswith(IMAGE_SUFFIXES)}
    return {name for name in extras if name in stems or name.rpartition(".")[0] in stems}


def _is_unnamed_dicom(folder: Path, name: str) -> bool:
    """Scanners write names such as IM0001 and 1.2.840.5."""
    if name == "DICOMDIR" or not re.fullmatch(r"(\.\d+)?", suffix_of(name)) or not (folder / name).is_file():
        return False
    with contextlib.suppress(OSError), (folder / name).open("rb") as file:
        return is_dicom(file.read(132))
    return False


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for number, entry in enumerate(entries):
            if number % 1000 == 0:
                log.debug("listing")
            try:
                (folders if entry.is_dir() else files).append(entry.name)
            except OSError:  # a link to itself
                files.append(entry.name)
    return sorted(folders), sorted(files)
