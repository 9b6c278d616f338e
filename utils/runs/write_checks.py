"""Checks before anything is written: the place takes files, and no input of the command is in the way."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from selfsight.utils.errors import UserError
from selfsight.utils.runs.file_names import EXPORT_FILES
from selfsight.utils.settings.declaration import Scope
from selfsight.utils.settings.sources import Sources


def inputs_of(sources: Sources) -> dict[Path, str]:
    """The files and folders that a command reads, each with its flag."""
    given = {flag: sources[flag] for flag in sources.in_scope(Scope.INPUT_PATH)}
    paths = {flag: Path(value.removeprefix("local-dir:")) for flag, value in given.items() if value}
    return {path.resolve(): f"--{flag}" for flag, path in paths.items() if path.exists()}


def require_no_input(files: Iterable[Path], inputs: Mapping[Path, str], cure: str) -> None:
    """`files` are about to be replaced. An input is one of them, or the folder that holds one."""
    for file in filter(Path.exists, files):
        if flag := inputs.get(file.resolve()) or (file.name in EXPORT_FILES and inputs.get(file.resolve().parent)):
            raise UserError(f"{file} is an input, given by {flag}, and this command would replace it. {cure}")


def require_writable(path: Path, flag: str) -> None:
    """Tries the nearest folder that exists, with a file that has no name."""
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(
            f"{nearest} is not a folder that this job may write to ({error.strerror}). Choose another {flag}."
        ) from None
