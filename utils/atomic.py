"""Writes files so that a crash or a full disk leaves the old content or the new, never a part."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"
WRITER_THREAD = "writer"  # the start of the name of a thread that writes beside the main one


def finish_writes() -> None:
    """Call before os._exit, which waits for no thread."""
    for thread in threading.enumerate():
        if thread.name.startswith(WRITER_THREAD):
            thread.join()


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to. It is synced and takes the place of `path` if the block succeeds."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        _publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_files(folder: Path, job: str = "files") -> Iterator[Path]:
    """Yields an empty folder. Its files move into `folder` once the block has written, and checked, them all."""
    is_new = not folder.exists()
    staging = folder / f".{job}{PARTIAL}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for file in sorted(staging.iterdir()):
            _publish(file, folder / file.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _publish(source: Path, target: Path) -> None:
    sync(source)
    os.replace(source, target)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
