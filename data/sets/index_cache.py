"""Keeps an index on disk, so that a restart need not list the data again, and ranks and workers map one copy."""

import contextlib
import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from selfsight.data.sets.index import COLUMNS, Index, Tables, stamp_of
from selfsight.utils.atomic import atomic_files
from selfsight.utils.cache import UNUSED_S, cache_folder, temporary_cache_folder
from selfsight.utils.log import log

CACHE_VERSION = 9
TABLES, CHECKSUM = "tables.json", "crc32"  # beside an .npy file for each column


class MappedIndex(Index):
    def __init__(self, folder: Path, base: Path) -> None:
        self.file = folder / TABLES
        columns = {name: np.empty(0, kind) for name, kind in COLUMNS.items()}
        for name in columns:
            if (file := folder / f"{name}.npy").exists():
                columns[name] = np.asarray(np.load(file, mmap_mode="r"))  # A plain array is quicker to index.
        super().__init__(base, Tables(**json.loads(self.file.read_bytes())), columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker maps the files again, and does not get a copy."""
        return MappedIndex, (self.file.parent, Path(self.base))

    def is_current(self) -> bool:
        for path, stamp in self.tables.stamps.items():
            log.debug("checking the listing")
            if stamp_of(Path(self.base, path)) != stamp:
                return False
        return True


def cached_index(root: Path, build: Callable[[Path], Index], variant: str = "", base: Path | None = None) -> Index:
    """The index of `root`, from the cache if nothing that it was made from has changed.

    `variant` tells apart several ways to read one root. Each listing is a folder of its own, and is never replaced:
    ranks on other nodes may have mapped it.
    """
    base = base or (root if root.is_dir() else root.parent)
    stem = f"{hashlib.sha256(os.fsencode(f'{root}{variant}')).hexdigest()[:32]}.index{CACHE_VERSION}"
    caches = [cache_folder() / "listings", temporary_cache_folder() / "listings"]
    for folder in (folder for cache in caches for folder in _listings(cache, stem)):
        with contextlib.suppress(OSError, ValueError):  # It is incomplete, or lists a path that is gone.
            if (folder / CHECKSUM).read_bytes() == _checksum(folder) and (
                mapped := MappedIndex(folder, base)
            ).is_current():
                os.utime(folder)
                log.info(f"{root} is unchanged, so its listing is reused.")
                return mapped
    log.info(f"Listing {root}")
    index = build(root)
    for cache in caches:
        with contextlib.suppress(OSError):
            _save(index, folder := cache / f"{stem}.{time.time_ns()}-{uuid.uuid4().hex[:8]}")
            return MappedIndex(folder, base)
    log.warning(
        f"The list of images cannot be cached in {caches[0]}, so each process makes its own. Set SELFSIGHT_CACHE to a "
        "writable folder."
    )
    return index


def _listings(cache: Path, stem: str) -> list[Path]:
    """This user's, the newest first. Those that have long been unused are removed."""
    folders = []
    with contextlib.suppress(OSError):
        for folder in sorted((cache / name for name in os.listdir(cache) if name.startswith(stem)), reverse=True):
            status = folder.stat()
            if status.st_uid == os.getuid():
                folders.append(folder)
                if len(folders) > 1 and time.time() - status.st_mtime > UNUSED_S:
                    shutil.rmtree(folders.pop())
    return folders


def _save(index: Index, folder: Path) -> None:
    with atomic_files(folder) as staging:
        (staging / TABLES).write_text(json.dumps(asdict(index.tables)))
        for name, column in index.columns.items():
            if len(column):  # A mapped file holds a file descriptor, so an unused column gets none.
                np.save(staging / f"{name}.npy", column)
        (staging / CHECKSUM).write_bytes(_checksum(staging))


def _checksum(folder: Path) -> bytes:
    """Of all the other files, so it also shows that one is missing."""
    checksum = 0
    for name in sorted(set(os.listdir(folder)) - {CHECKSUM}):
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return b"%08x" % checksum
