"""Where selfsight keeps what it can make again: listings, downloads and compiled code."""

import os
import tempfile
from pathlib import Path

import platformdirs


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
