"""The migration of a run folder from before there were manifests. It tells selfsight's files by their content, once."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfsight.utils.runs.file_names import (
    BEST_ENCODER,
    ENCODERS,
    EXPORT_FILES,
    IMAGE_LIST,
    LAST,
    METRICS,
    list_checkpoints,
)
from selfsight.utils.runs.manifest import Entry, Role, digest_of
from selfsight.utils.runs.metrics_file import read_metrics

LOG_LINE = re.compile(rb"^\[[\d :-]{19}\] (Versions: selfsight|Listing |Data: )", re.MULTILINE)
CHECKPOINT_START = re.compile(
    rb"PK.{,500}\x0e\0\0\0format_version.*?\x06\0\0\0script.*?run_id.{1,12}?([0-9a-f]{32})", re.S
)
CONFIG_KEYS = (b"path_to_save", b"save_minutes", b"tfboard", b"deterministic")  # a config by hand never has them all
METRICS_START = re.compile(rb'\{"epoch": \d+, "st|\0*$')  # a kill could leave the file empty
TABLE_HEADER = re.compile(rb"(\xef\xbb\xbf)?(class,images,correct,acc1|path,split)\r\n")


def adopt_run(folder: Path) -> Iterator[Entry]:
    def entry(path: Path, role: Role, **facts: Any) -> Entry:
        return Entry(path.relative_to(folder).as_posix(), role, digest_of(path, facts.get("first_bytes")), **facts)

    log = b""
    for path in _places(folder, "log.txt"):
        if LOG_LINE.search(_start(path)):
            log += path.read_bytes()
            yield Entry(path.name, Role.LOG)
    config = b""
    if file := released_config(folder):
        config = file.read_bytes()
        yield entry(file, Role.CONFIG)
    lines = []
    if (folder / METRICS).is_file() and METRICS_START.match(start := _start(folder / METRICS)):
        lines = [line for line in read_metrics(folder) if "loss" in line]
        yield entry(folder / METRICS, Role.METRICS, first_bytes=len(start))
    last_epoch = lines[-1]["epoch"] if lines else 0

    for path in list_checkpoints(folder):
        if found := CHECKPOINT_START.match(_start(path, 1024)):
            yield entry(path, Role.CHECKPOINT, run_id=found[1].decode())
    if len(lines) > 1 or (lines and re.search(rb"\] (Encoder: |Best )", log)):
        yield Entry(LAST, Role.CHECKPOINT, "unknown")  # the run has saved, even if its checkpoints are gone

    is_pretraining = b"\nmethod: " in config or re.search(rb"\] (Monitor|Encoder): ", log)
    for name in ENCODERS if is_pretraining else ():
        if (export := export_config(folder / name)) and not export.get("num_classes"):
            epoch = export.get("epoch") if name == BEST_ENCODER else last_epoch
            yield from (entry(path, Role.ENCODER, epoch=epoch) for path in _export_files(folder / name))
    for path in (path for pictures in _places(folder, "pictures") for path in pictures.glob("*.png")):
        found_epoch = re.fullmatch(r"epoch_(\d{4,})|eval", path.stem)
        if found_epoch and re.search(rf"[/ ]{path.parent.name}/{path.name}\n".encode(), log):
            yield entry(path, Role.PICTURE, epoch=int(found_epoch[1] or 0))
    for path in _places(folder, "per_class.csv"):
        if TABLE_HEADER.match(_start(path)):
            yield entry(path, Role.PER_CLASS, epoch=last_epoch)
    for path in _places(folder, "split.csv"):  # a user's own may have the very same header
        if TABLE_HEADER.match(_start(path)) and re.search(rf"\] Split: (.*/)?{path.name}\n".encode(), log):
            yield entry(path, Role.SPLIT)
    for listing in (report / ".written" for name in ("report", "report_eval") for report in _places(folder, name)):
        if listing.is_file():  # it has the SHA-256 of each file as it was written
            for name, digest in re.findall(r"(\S+) (\w+)", listing.read_text()):
                yield Entry(f"{listing.parent.name}/{name}", Role.REPORT, digest)
            yield entry(listing, Role.REPORT)
    yield from (Entry(path.name, Role.IMAGE_LIST) for path in folder.glob(IMAGE_LIST))
    yield from (Entry(path.name, Role.FEATURES) for path in folder.glob("features_" + "[0-9a-f]" * 16 + ".*"))
    for path in folder.glob("tensorboard/events.out.tfevents.*") if b"tfboard: true" in config else ():
        yield Entry(f"tensorboard/{path.name}", Role.EVENTS)


def released_config(folder: Path) -> Path | None:
    for path in reversed(_places(folder, "config.yaml")):
        start = _start(path)
        if not start.startswith(b"#") and all(key + b": " in start for key in CONFIG_KEYS):
            return path
    return None


def export_config(folder: Path) -> dict[str, Any]:
    """Empty unless the folder holds an export of ours."""
    with contextlib.suppress(ValueError, TypeError):
        config = dict(json.loads(_start(folder / "config.json", 2**26)))
        return config if "selfsight" in config else {}
    return {}


def _export_files(folder: Path) -> list[Path]:
    return [folder / name for name in EXPORT_FILES if (folder / name).is_file()]


def _places(folder: Path, name: str) -> list[Path]:
    return [folder / name, folder / f"selfsight_{name}"]


def _start(path: Path, size: int = 2**16) -> bytes:
    """Empty for anything but a regular file."""
    if path.is_symlink() or not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)
