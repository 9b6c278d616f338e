"""Where selfsight keeps what it can make again: listings, downloads and compiled code."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from selfsight.utils.atomic import atomic_file

UNUSED_S = 30 * 24 * 3600  # After this, no job can still have a file mapped.


def cache_folder() -> Path:
    if chosen := os.environ.get("SELFSIGHT_CACHE"):
        return Path(chosen)
    try:
        folder = platformdirs.user_cache_path("selfsight")
    except RuntimeError:  # The user has no home. Older releases of platformdirs leave the ~ in the path instead.
        return temporary_cache_folder()
    return folder if folder.is_absolute() else temporary_cache_folder()


def temporary_cache_folder() -> Path:
    """For a user who has no home, or cannot write there."""
    return Path(tempfile.gettempdir()) / f"selfsight-{os.getuid()}"


def cached_array(kind: str, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if (array := find_cached(kind, key)) is None:
        store_cached(kind, key, array := compute())
    return array


def find_cached(kind: str, key: object) -> np.ndarray | None:
    """Mapped from the cache, if it has been stored for this `key`."""
    with contextlib.suppress(OSError, ValueError, EOFError):  # it is absent or cut short
        os.utime(path := _path_for(kind, key))
        return np.asarray(np.load(path, mmap_mode="r"))
    return None


def store_cached(kind: str, key: object, array: np.ndarray) -> None:
    """Files that have long been unused are removed."""
    path = _path_for(kind, key)
    with contextlib.suppress(OSError):  # then it is computed again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as partial, partial.open("wb") as file:
            np.save(file, array)
        for other in path.parent.iterdir():
            if time.time() - other.stat().st_mtime > UNUSED_S:
                other.unlink()


def _path_for(kind: str, key: object) -> Path:
    return cache_folder() / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npy"
