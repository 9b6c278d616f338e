"""Tells selfsight's files from the user's, by their content. Only the former are ever replaced or removed."""

import contextlib
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from selfsight.utils.errors import UserError
from selfsight.utils.settings.settings import Scope, Settings

EXPORT_FILES = ("config.json", "model.safetensors", "preprocessor_config.json")
LOG_LINE = re.compile(rb"^\[[\d :-]{19}\] (Versions: selfsight|Listing |Data: )", re.MULTILINE)
CHECKPOINT_START = re.compile(rb"\x0e\0\0\0format_version.*\x06\0\0\0script", re.DOTALL)  # its first keys, pickled
CONFIG_KEYS = (b"path_to_save", b"save_minutes", b"tfboard", b"deterministic")  # a config by hand never has them all


def _start(path: Path, size: int = 2**16) -> bytes | None:
    """None for anything but a regular file. A link is the user's, wherever it leads."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(size)


def _by_start(recognises: Callable[[bytes], object]) -> Callable[[Path], bool]:
    """An empty file counts as ours: a kill leaves such, and nothing is lost with it."""
    return lambda path: (start := _start(path)) is not None and (not start.strip(b"\0") or bool(recognises(start)))


is_own_checkpoint = _by_start(lambda start: start.startswith(b"PK") and CHECKPOINT_START.search(start[:512]))
is_own_log = _by_start(LOG_LINE.search)
is_own_config = _by_start(lambda start: b"#" not in start[:1] and all(key + b": " in start for key in CONFIG_KEYS))
is_own_metrics = _by_start(re.compile(rb'\{"epoch": \d+, "st').match)
is_own_table = _by_start(
    re.compile(
        rb"(\xef\xbb\xbf)?(class,images,correct,acc1|path,split|path(,class_\d,probability_\d|,.*_predicted)+)\r\n"
    ).match
)


def run_id_in(checkpoint: Path) -> bytes | None:
    found = re.search(rb"run_id.{1,12}?([0-9a-f]{32})", _start(checkpoint, 1024) or b"", re.DOTALL)
    return found[1] if found else None


def export_config(folder: Path) -> dict[str, Any]:
    """Empty unless the folder holds an export of ours."""
    with contextlib.suppress(ValueError, TypeError):
        config = dict(json.loads(_start(folder / "config.json", 2**26) or b""))
        return config if "selfsight" in config else {}
    return {}


def is_own_export(folder: Path) -> bool:
    return bool(export_config(folder))


def is_own_result(file: Path) -> bool:
    """Of a tool: predictions, features, a picture or an ONNX model."""
    if is_own_table(file) or b"tEXtSoftware\0selfsight" in (_start(file, 128) or b""):
        return True
    if file.is_file() and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            return sorted(archive.namelist()) == ["features.npy", "paths.npy"]
    if _start(file, 1) == b"\x08":  # an ONNX file, whose metadata comes last
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - 2**25, 0))
            return b"\tselfsight\x12" in stream.read()
    return False


def inputs_of(settings: Settings) -> dict[Path, str]:
    """The files and folders that a command reads, each with its flag."""
    given = {flag: settings.peek(flag) for flag in settings.in_scope(Scope.INPUT_PATH)}
    paths = {flag: Path(value.removeprefix("local-dir:")) for flag, value in given.items() if value}
    return {path.resolve(): f"--{flag}" for flag, path in paths.items() if path.exists()}


def require_no_input(files: Iterable[Path], inputs: dict[Path, str], cure: str) -> None:
    """`files` are about to be replaced. An input is one of them, or the folder that holds one."""
    for file in filter(Path.exists, files):
        if flag := inputs.get(file.resolve()) or (file.name in EXPORT_FILES and inputs.get(file.resolve().parent)):
            raise UserError(f"{file} belongs to {flag}, and this command would replace it. {cure}")


def require_writable(path: Path, flag: str) -> None:
    """Tries the nearest folder that exists, with a file that has no name."""
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(
            f"{nearest} is no folder that this job may write to ({error.strerror}). Choose another {flag}."
        ) from None
