"""Where each image of a data set lies, in flat arrays that ranks and workers share through one mapped file."""

import hashlib
import io
import json
import logging
import os
import tarfile
import tempfile
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .errors import DataError

log = logging.getLogger("selfsight")

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".avif",
    ".jp2",
    ".ppm",
    ".pgm",
    ".pbm",
    ".npy",
)
CACHE_VERSION = 1
STREAMED_FROM_BYTES = 32 * 2**20  # a larger member is not read whole before its header has been checked
# ends: where each name stops. folder, label: rows of the tables below. shard, offset, size: for tar members.
COLUMNS = {"names": "B", "ends": "q", "folder": "i", "label": "i", "shard": "i", "offset": "q", "size": "q"}
NO_LABEL = -1


@dataclass
class Tables:
    folders: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # as written in the list or the .cls files
    classes: list[str] = field(default_factory=list)  # names for numbered labels, where a pack recorded them
    shards: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the log
    stamps: dict[str, list[int]] = field(default_factory=dict)  # the listing holds while these paths are unchanged


class IndexBuilder:
    """Names, shards and stamps are relative to `base`. A column that a layout has no use for stays empty."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.tables = Tables()
        self.columns: dict[str, array[int]] = {name: array(kind) for name, kind in COLUMNS.items()}

    def __len__(self) -> int:
        return len(self.columns["ends"])

    def add(self, names: Sequence[str], **columns: Any) -> None:
        if not names:
            return
        joined = os.fsencode("\0".join(names) + "\0")
        columns["ends"] = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0) + len(self.columns["names"])
        if len(columns["ends"]) != len(names):
            raise DataError(f"A path near {names[0]!r} holds a NUL character. Save the list as UTF-8 text.")
        self.columns["names"].frombytes(joined)
        for name, values in columns.items():
            self.columns[name].frombytes(np.broadcast_to(np.asarray(values, COLUMNS[name]), len(names)).tobytes())

    def watch(self, relative: str) -> None:
        """Call before reading a path. Waits out the file system's clock tick, in which a change would go unseen."""
        stamp = _stamp(self.base / relative)
        tick = 1.0 if stamp[0] % 10**9 == 0 else 0.02
        if 0 <= (age := time.time() - stamp[0] / 1e9) < tick:
            time.sleep(tick - age)
        self.tables.stamps[relative] = stamp

    def finish(self) -> "Index":
        arrays = {name: np.frombuffer(column, COLUMNS[name]) for name, column in self.columns.items()}
        return Index(self.base, self.tables, arrays)


class Index:
    def __init__(self, base: Path, tables: Tables, columns: dict[str, np.ndarray], file: Path | None = None) -> None:
        self.base, self.tables, self.columns, self.file = str(base), tables, columns, file

    def __len__(self) -> int:
        return len(self.columns["ends"])

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker maps the file again, and does not get a copy."""
        if self.file:
            return _map_again, (self.file, Path(self.base), self.tables.stamps)
        return Index, (Path(self.base), self.tables, self.columns)

    def _name_bytes(self, first: int, last: int) -> np.ndarray:
        ends = self.columns["ends"]
        return self.columns["names"][ends[first - 1] + 1 if first else 0 : ends[last]]

    def name(self, row: int) -> str:
        name = os.fsdecode(self._name_bytes(row, row).tobytes())
        if self.tables.shards:
            name = f"{self.tables.shards[self.columns['shard'][row]]}/{name}"
        return os.path.join(self.base, name)

    def identity(self, first: int, last: int) -> np.ndarray:
        """Bytes that tell these rows from other data, wherever the root has been moved."""
        return self._name_bytes(first, last)

    def open(self, row: int) -> BinaryIO:
        if not self.tables.shards:
            return open(self.name(row), "rb")
        shard = os.path.join(self.base, self.tables.shards[self.columns["shard"][row]])
        offset, size = int(self.columns["offset"][row]), int(self.columns["size"][row])
        if size >= STREAMED_FROM_BYTES:
            member = tarfile.TarInfo()
            member.offset_data, member.size = offset, size
            return tarfile.TarFile(shard).extractfile(member)  # type: ignore[return-value]
        descriptor = os.open(shard, os.O_RDONLY)  # not kept: thousands of shards would exhaust the descriptors
        try:
            return io.BytesIO(os.pread(descriptor, size, offset))
        finally:
            os.close(descriptor)


def cache_folder() -> Path:
    if chosen := os.environ.get("SELFSIGHT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "selfsight"


def cached_index(root: Path, build: Callable[[Path], IndexBuilder]) -> Index:
    """The index of `root`, from the cache if nothing that it was made from has changed."""
    base = root if root.is_dir() else root.parent
    name = hashlib.sha256(os.fsencode(root)).hexdigest()[:32] + f".index{CACHE_VERSION}"
    files = [cache_folder() / "listings" / name, Path(tempfile.gettempdir()) / f"selfsight-{os.getuid()}-{name}"]
    for file in files:
        try:
            if file.stat().st_uid == os.getuid():
                index = _map(file, base)
                if all(_stamp(base / path) == stamp for path, stamp in index.tables.stamps.items()):
                    log.info(f"{root} is unchanged, so its listing is reused.")
                    return index
        except (OSError, ValueError, TypeError):  # no cache yet, a damaged one, or a path that is gone
            continue
    log.info(f"Listing {root}")
    index = build(root).finish()
    for file in files:
        try:
            _write(index, file)
            return _map(file, base)
        except OSError:
            continue
    log.warning(f"The listing cannot be kept in {files[0].parent}, so each rank makes its own. Set SELFSIGHT_CACHE.")
    return index


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size]


def _write(index: Index, file: Path) -> None:
    """One line of JSON, then the columns, each at a multiple of 8 bytes."""
    header = {"tables": asdict(index.tables), "lengths": {name: len(column) for name, column in index.columns.items()}}
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        with open(Path(folder) / "index", "wb") as partial:
            partial.write(json.dumps(header).encode() + b"\n")
            for column in index.columns.values():
                partial.write(bytes(-partial.tell() % 8))
                partial.write(column.data)
            partial.flush()
            os.fsync(partial.fileno())
        os.replace(partial.name, file)


def _map(file: Path, base: Path) -> Index:
    with file.open("rb") as stream:
        header = json.loads(stream.readline())
        position = stream.tell()
        content = np.asarray(np.memmap(stream, np.uint8, "r"))
    columns = {}
    for name, length in header["lengths"].items():
        position += -position % 8
        columns[name] = np.frombuffer(content.data, COLUMNS[name], length, position)
        position += columns[name].nbytes
    return Index(base, Tables(**header["tables"]), columns, file)


def _map_again(file: Path, base: Path, stamps: dict[str, list[int]]) -> Index:
    index = _map(file, base)
    if index.tables.stamps != stamps:
        raise DataError(f"{base} was changed and listed again while this job ran. Start the job again.")
    return index
