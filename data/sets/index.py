"""Where each image of a data set lies, in flat arrays that ranks and workers can share."""

import errno
import io
import os
import stat
import tarfile
import time
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from selfsight.data.errors import DataChanged, UnreadableImage
from selfsight.data.images.decode import decode
from selfsight.data.images.decoded import Decoded
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".btf", ".svs", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".dcm", ".dicom", ".ima", ".npy"),
)
STREAMED_FROM_BYTES = 32 * 2**20  # a larger member is not read whole before its header has been checked
# ends: where each name stops. folder, label: rows of the tables below. shard, offset, size: for tar members.
COLUMNS = {"names": "B", "ends": "q", "folder": "i", "label": "i", "shard": "i", "offset": "q", "size": "q"}
COLUMNS |= {"split": "b", "group": "q", "numbers": "d"}  # of a table; numbers has a value for each label column
COLUMNS |= {"likely_group": "q"}  # of a column that no flag has named, and whose heading is such as patient_id
COLUMNS |= {"image_row": "q", "is_depth": "b"}  # of a mask or depth map among folders: its image's row, or -1
COLUMNS |= {"drawings": "B", "drawing_ends": "q"}  # the masks of an annotation file, each as JSON
NO_LABEL = -1


@dataclass
class Tables:
    folders: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # as written in the list or the .cls files
    classes: list[str] = field(default_factory=list)  # names for numbered labels, or for what drawings show
    shards: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the log, as warnings
    remarks: list[str] = field(default_factory=list)  # for the log
    stamps: dict[str, list[int]] = field(default_factory=dict)  # the listing holds while these paths are unchanged
    label_columns: list[str] = field(default_factory=list)  # a table's headings
    target_count: int = 0  # so many last rows are no images, but masks or depth
    target_kind: str = ""  # of those rows, if there is one for each image and in the same order
    why_unlabelled: str = ""
    group_heading: str = ""  # of the column group, or else of likely_group
    has_local_groups: bool = False  # They are numbered anew in each split.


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
        log.debug("listing")
        joined = os.fsencode("\0".join(names) + "\0")
        columns["ends"] = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0) + len(self.columns["names"])
        if len(columns["ends"]) != len(names):
            raise UserError(f"A path near {names[0]!r} holds a NUL character. Save the list as UTF-8 text.")
        self.columns["names"].frombytes(joined)
        for name, values in columns.items():
            self.columns[name].frombytes(np.broadcast_to(np.asarray(values, COLUMNS[name]), len(names)).tobytes())

    def watch(self, relative: str) -> None:
        """Call before reading a path. Waits out the file system's clock tick, in which a change would go unseen."""
        stamp = stamp_of(self.base / relative)
        tick = 1.0 if stamp[0] % 10**9 == 0 else 0.02
        if 0 <= (age := time.time() - stamp[0] / 1e9) < tick:
            time.sleep(tick - age)
        self.tables.stamps[relative] = stamp

    def finish(self) -> "Index":
        arrays = {name: np.frombuffer(column, COLUMNS[name]) for name, column in self.columns.items()}
        return Index(self.base, self.tables, arrays)


class Index:
    def __init__(self, base: Path, tables: Tables, columns: dict[str, np.ndarray]) -> None:
        self.base, self.tables, self.columns = str(base), tables, columns

    def __len__(self) -> int:
        return len(self.columns["ends"])

    @property
    def image_count(self) -> int:
        return len(self) - self.tables.target_count

    @property
    def index(self) -> "Index":
        return self

    def _name_bytes(self, first: int, last: int) -> np.ndarray:
        ends = self.columns["ends"]
        return self.columns["names"][ends[first - 1] + 1 if first else 0 : ends[last]]

    def name(self, row: int) -> str:
        return os.path.join(self.base, self.relative_name(row))

    def relative_name(self, row: int) -> str:
        name = os.fsdecode(self._name_bytes(row, row).tobytes())
        return f"{self.tables.shards[self.columns['shard'][row]]}/{name}" if self.tables.shards else name

    def is_nameless(self) -> np.ndarray:
        """For each row. A table's cell for a mask may be blank."""
        return np.diff(self.columns["ends"], prepend=-1) == 1

    def identity(self, first: int, last: int) -> np.ndarray:
        """Bytes that tell these rows from other data, wherever the root has been moved."""
        return self._name_bytes(first, last)

    def decode(self, row: int, channels: int | None, enough_side: int | None) -> Decoded:
        try:
            with self.open(row) as stream:
                return decode(stream, channels=channels, enough_side=enough_side)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # These are no fault of the file's.
                raise
            raise UnreadableImage(error.strerror or str(error)) from None

    @property
    def is_drawn(self) -> bool:
        return len(self.columns["drawing_ends"]) > 0

    def drawing(self, row: int) -> bytes:
        ends, number = self.columns["drawing_ends"], row - self.image_count
        return self.columns["drawings"][ends[number - 1] if number else 0 : ends[number]].tobytes()

    def open(self, row: int) -> BinaryIO:
        if self.is_drawn and row >= self.image_count:
            return io.BytesIO(self.drawing(row))
        if not self.tables.shards:
            return open(self.name(row), "rb", opener=_open_regular_file)
        name = self.tables.shards[self.columns["shard"][row]]
        shard = os.path.join(self.base, name)
        offset, size = int(self.columns["offset"][row]), int(self.columns["size"][row])
        changed = (
            f"{shard} has been rewritten or removed since this job listed it. Wait until nothing writes to it, and "
            "then start the job again."
        )
        try:
            descriptor = os.open(shard, os.O_RDONLY)  # not kept: thousands of shards would exhaust the descriptors
        except FileNotFoundError:
            raise DataChanged(changed) from None
        try:
            status = os.fstat(descriptor)
            if [status.st_mtime_ns, status.st_size] != self.tables.stamps[name][1:]:
                raise DataChanged(changed)
            if size < STREAMED_FROM_BYTES:
                return io.BytesIO(os.pread(descriptor, size, offset))
        finally:
            os.close(descriptor)
        member = tarfile.TarInfo()
        member.offset_data, member.size = offset, size
        return tarfile.TarFile(shard).extractfile(member)  # type: ignore[return-value]

    def size_and_time(self, row: int) -> tuple[int, int]:
        """Of the image's file; zeros if that is gone."""
        if self.is_drawn and row >= self.image_count:
            return len(drawing := self.drawing(row)), zlib.crc32(drawing)
        if self.tables.shards:
            return int(self.columns["size"][row]), self.tables.stamps[self.tables.shards[self.columns["shard"][row]]][1]
        try:
            status = os.stat(self.name(row))
        except OSError:
            return 0, 0
        return status.st_size, status.st_mtime_ns


def _open_regular_file(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK)  # a named pipe would wait for a writer
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise UnreadableImage("it is a pipe, a device or a folder, not a file")
    return descriptor


def stamp_of(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size]
