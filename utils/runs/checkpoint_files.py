"""Checkpoint files: safe writing, and finding the newest one that is whole."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from selfsight.utils.atomic import atomic_file
from selfsight.utils.errors import DamagedFile, UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Checkpoint, is_checkpoint, upgrade
from selfsight.utils.runs.file_names import BEST, LAST, list_checkpoints
from selfsight.utils.runs.tensor_file import read_tensor_file


def require_finite(state: Mapping[str, Any], step: int) -> None:
    if name := next(_non_finite(state), None):
        raise UserError(
            f"At step {step}, {name} is not finite, so nothing was saved and the last checkpoint is unchanged. "
            "Continue from it with --resume auto and a lower --base_lr, or with --max_grad_norm 1."
        )


def _non_finite(state: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in state.items():
        if isinstance(value, Mapping):
            yield from _non_finite(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor) and not value.isfinite().all():
            yield prefix + name


def save_checkpoint(content: Mapping[str, Any], folder: Path, also_as: Sequence[str] = ()) -> None:
    """checkpoint_last.pth is renamed into place last: a resumed run then never finds its other copies missing."""
    require_finite(content, content["step"])
    try:
        with atomic_file(folder / LAST) as partial:
            with partial.open("wb") as file:
                torch.save(content, file)
            for name in also_as:
                with atomic_file(folder / name) as copy:
                    shutil.copyfile(partial, copy)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch hides the OSError
        raise UserError(
            f"The checkpoint of step {content['step']} could not be written to {folder}: {cause}. Any "
            "earlier checkpoints are intact. Free some disk space, then continue with --resume auto."
        ) from None


def rewrite_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with atomic_file(path) as partial, partial.open("wb") as file:
        torch.save(checkpoint.content(), file)


def load_checkpoint(path: Path, *, verify: bool = True) -> Checkpoint:
    if path.is_dir():
        raise UserError(f"--resume {path} is a folder. Name a checkpoint, or use --output_dir {path} --resume auto.")
    if not path.exists():
        raise UserError(
            f"The checkpoint {path} does not exist. Check --resume; 'auto' continues a run if there is one."
        )
    content = read_tensor_file(path, verify)
    if not is_checkpoint(content):
        raise UserError(f"{path} is not a selfsight checkpoint, so it has no run to continue. Use --pretrained.")
    return upgrade(content, path)


def peek_checkpoint(path: Path) -> Checkpoint | None:
    """For its plain values: no tensor is read from the disk. None if it is absent, damaged or no checkpoint."""
    try:
        content = read_tensor_file(path) if path.is_file() else None
    except DamagedFile:
        return None
    return upgrade(content, path) if is_checkpoint(content) else None


def find_newest(folder: Path) -> Path | None:
    """The checkpoint that --resume auto continues, or None if the folder holds no run."""
    paths = list_checkpoints(folder)
    last = [path for path in paths if path.name == LAST]
    best = [path for path in paths if path.name == BEST]
    by_epoch = [path for path in reversed(paths) if path not in last + best]
    whole = _first_whole(last) or max(_first_whole(by_epoch), _first_whole(best))
    if paths and not whole:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one, or start again with --overwrite and without "
            "--resume."
        )
    return whole[1] if whole else None


def _first_whole(paths: list[Path]) -> tuple[int, Path] | tuple[()]:
    for path in paths:
        try:
            content = read_tensor_file(path, verify=True)
        except DamagedFile:
            content = None
        if is_checkpoint(content):
            return content.get("step", 0), path
        log.warning(f"{path} is damaged. Looking for an earlier checkpoint.")
    return ()
