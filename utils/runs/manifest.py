"""The list of the files that selfsight has written into a folder, with their digests.

Only a file that is listed, and unchanged since, is ever replaced or removed. Any other is the user's.
"""

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from selfsight.utils.atomic import atomic_file, atomic_files

MANIFEST = ".selfsight_manifest.jsonl"


class Role(StrEnum):
    RUN_FOLDER = auto()  # no file: it says that all of a run's files are listed
    CHECKPOINT = auto()
    CONFIG = auto()
    ENCODER = auto()
    EVENTS = auto()
    FEATURES = auto()
    IMAGE_LIST = auto()
    LABELS = auto()
    LOG = auto()
    METRICS = auto()
    PER_CLASS = auto()
    PICTURE = auto()
    REPORT = auto()
    SCORES = auto()
    SPLIT = auto()
    TOOL_FILE = auto()
    TOOL_EXPORT = auto()
    TOOL_MAPS = auto()


class Entry(NamedTuple):
    name: str  # the path within the folder
    role: Role
    digest: str | None = None  # None where the name is enough: it is unique, or the file is only ever appended to
    first_bytes: int | None = None  # for a file that grows, the part that the digest covers
    epoch: int | None = None  # of the evaluation that wrote it
    run_id: str | None = None  # of a checkpoint


def digest_of(path: Path, first_bytes: int | None = None) -> str:
    """A zip file, such as a checkpoint, is known by its members' checksums, so that gigabytes need not be read."""
    with path.open("rb") as file:
        if first_bytes is not None:
            return hashlib.sha256(file.read(first_bytes)).hexdigest()
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
            return hashlib.sha256(json.dumps(members).encode()).hexdigest()
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


class Manifest:
    """Entries are appended, each before its file is put in place. So a kill at any moment leaves the file listed, in
    its old form or its new one, and several jobs can write into one folder.
    """

    def __init__(self, folder: Path, adopted: Iterable[Entry] = ()) -> None:
        """`adopted` are files from before there were manifests. They are stored with the first entry that is added."""
        self.folder = folder
        self._adopted = list(adopted)

    def entries(self) -> list[Entry]:
        """The oldest first."""
        stored, file = [], self.folder / MANIFEST
        for line in file.read_bytes().splitlines() if file.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # a kill cut the line short
                stored.append(Entry(**json.loads(line)))
        return self._adopted + stored

    def listed(self, *roles: Role) -> list[Path]:
        """The files of these roles, or of any, that still exist, changed or not. The newest comes last."""
        paths = [self.folder / entry.name for entry in self.entries() if not roles or entry.role in roles]
        return [path for path in reversed(dict.fromkeys(reversed(paths))) if path.is_file()]

    def unchanged(self, paths: Iterable[Path]) -> dict[Path, Entry]:
        """Those of `paths` that are still as they were written. A link is the user's, wherever it leads."""
        versions: dict[Path, list[Entry]] = {path: [] for path in paths if path.is_file() and not path.is_symlink()}
        for entry in self.entries():
            versions.get(self.folder / entry.name, []).append(entry)
        found = {}
        for path, entries in versions.items():
            digests = {size: digest_of(path, size) for size in {entry.first_bytes for entry in entries if entry.digest}}
            if matches := [entry for entry in entries if entry.digest in (None, digests.get(entry.first_bytes))]:
                found[path] = matches[-1]
        return found

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """Those of `paths` that exist, and are the user's."""
        present = list(filter(os.path.lexists, paths))
        own = self.unchanged(present)
        return [path for path in present if path not in own]

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def add(self, entries: Iterable[Entry]) -> None:
        with (self.folder / MANIFEST).open("ab") as file:
            file.write(_as_lines([*self._adopted, *entries]))
            file.flush()
            os.fsync(file.fileno())
        self._adopted = []

    def forget(self, roles: Collection[Role]) -> None:
        with atomic_file(self.folder / MANIFEST) as partial:
            partial.write_bytes(_as_lines(entry for entry in self.entries() if entry.role not in roles))
        self._adopted = []

    @contextlib.contextmanager
    def writing(self, path: Path, role: Role, *, epoch: int | None = None, grows: bool = False) -> Iterator[Path]:
        """Yields a path to write to, which then takes the place of `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as partial:
            yield partial
            first_bytes = partial.stat().st_size if grows else None
            self.add([Entry(self.name_of(path), role, digest_of(partial, first_bytes), first_bytes, epoch)])

    @contextlib.contextmanager
    def writing_set(
        self, folder: Path, role: Role, make_room: Callable[[list[Path]], object], *, epoch: int | None = None
    ) -> Iterator[Path]:
        """Yields an empty folder, whose files then take the place of the earlier ones of that role in `folder`.

        `make_room` is given any files of the user's that are in the way. It must move them, or raise.
        """
        earlier = [path for path in self.listed(role) if path.parent == folder]
        with atomic_files(folder) as staging:
            yield staging
            written = {folder / file.name: file for file in staging.iterdir()}
            if in_the_way := self.foreign(written):
                make_room(in_the_way)
            self.add(Entry(self.name_of(path), role, digest_of(file), epoch=epoch) for path, file in written.items())
        for path in self.unchanged(set(earlier) - written.keys()):
            path.unlink()


def _as_lines(entries: Iterable[Entry]) -> bytes:
    """Each line starts with its line break, so that it never continues one that was cut short."""
    return "".join(
        "\n" + json.dumps({key: value for key, value in entry._asdict().items() if value is not None})
        for entry in entries
    ).encode()
