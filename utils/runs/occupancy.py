"""Which run a folder holds, whether a command may use it, and what --overwrite and --keep_checkpoints remove."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path

from selfsight.utils.atomic import PARTIAL
from selfsight.utils.errors import DamagedFile, UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.runs.checkpoint_files import peek_checkpoint
from selfsight.utils.runs.file_names import BEST, EXPORT_FILES, LAST, METRICS, epoch_in_name, list_checkpoints
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.runs.tensor_file import read_tensor_file
from selfsight.utils.runs.write_checks import require_no_input

OVERWRITTEN = ".overwritten"  # a run waits in here until the one that replaces it has saved
MOVED_LIST = ".moved"  # the files that were moved there
# What --overwrite replaces. The log goes on, and what tools have written into the folder stays.
RESULTS = set(Role) - {Role.RUN_FOLDER, Role.LOG, Role.TOOL_FILE, Role.TOOL_EXPORT, Role.TOOL_MAPS}


def require_free(folder: RunFolder, resumed: Checkpoint | None, encoders: Collection[str], *, overwrite: bool) -> bool:
    """Refuses to train if that would replace an input or a file of the user's, or without --overwrite another run.

    `encoders` are the folders that the run will export to. Returns whether there is another run to replace.
    """
    runs, listed = _runs_of_checkpoints(folder), folder.manifest.listed()
    _refuse(
        path for path, run in runs.items() if run is None and not ((resumed or path in listed) and _is_damaged(path))
    )
    is_occupied = _holds_another_run(folder, runs, resumed)
    if is_occupied and not overwrite:
        raise UserError(
            f"{folder.path} already holds {'another' if resumed else 'a'} run"
            + (". Continue it with --resume auto, choose" if runs else ", without its checkpoints. Choose")
            + " another --output_dir, or replace it with --overwrite."
        )
    exports = [folder.path / encoder / name for encoder in encoders for name in EXPORT_FILES]
    replaced, inputs = exports, folder.inputs
    if is_occupied:
        replaced = exports + _results(folder)
        inputs = inputs | ({folder.resumed_file: "--resume"} if folder.resumed_file else {})
        _refuse(path for path, run in runs.items() if run and path not in replaced)
    require_no_input(replaced, inputs, "Copy it elsewhere first, or choose another --output_dir.")
    _refuse(path for path in exports if path.parent.is_file() or (path.exists() and path not in listed))
    require_own_metrics(folder)
    return is_occupied


def require_own_metrics(folder: RunFolder) -> None:
    """One that has been edited is still the run's. It is backed up before it is rewritten."""
    _refuse(set(folder.manifest.foreign([folder.path / METRICS])) - set(folder.manifest.listed(Role.METRICS)))


def clear(folder: RunFolder) -> None:
    """Makes room for a new run. The earlier one is deleted only once the new one has saved."""
    files = _results(folder)
    waiting = folder.back_up(files, OVERWRITTEN)
    (waiting / MOVED_LIST).write_text("\n".join(map(folder.manifest.name_of, files)))
    log.info(f"The earlier run is kept in {waiting} until this one has saved.")
    if changed := folder.manifest.listed(Role.CHECKPOINT, Role.ENCODER, Role.METRICS, Role.REPORT):
        log.warning(
            f"{changed[0]} has changed since the earlier run wrote it, so it is backed up in {folder.back_up(changed)}"
        )
    folder.manifest.forget(RESULTS)


def tidy_after_save(folder: RunFolder, keep_checkpoints: int | None) -> None:
    kept = {*folder.inputs, folder.resumed_file}
    for listing in folder.path.glob(f"{OVERWRITTEN}/*/{MOVED_LIST}"):
        files = [*(listing.parent / name for name in listing.read_text().splitlines()), listing]
        for file in files:
            if not kept & {file.resolve(), file.resolve().parent}:
                file.unlink(missing_ok=True)
        for emptied in sorted({folder.path / OVERWRITTEN, *(file.parent for file in files)}, reverse=True):
            with contextlib.suppress(OSError):  # it stays if it holds anything else
                emptied.rmdir()
    if keep_checkpoints is not None:
        by_epoch = [path for path in _own_checkpoints(folder) if epoch_in_name(path) >= 0]
        for path in by_epoch[: max(len(by_epoch) - keep_checkpoints, 0)]:
            if path.resolve() not in kept:
                path.unlink()


def remove_partial_checkpoints(folder: RunFolder) -> None:
    """Those that a kill has left."""
    for partial in folder.path.glob(f"checkpoint_*.pth{PARTIAL}"):
        if partial.stem in (LAST, BEST) or epoch_in_name(Path(partial.stem)) >= 0:
            partial.unlink()


def _runs_of_checkpoints(folder: RunFolder) -> dict[Path, str | None]:
    """The id of each one's run, with checkpoint_last.pth last. None for a file that is damaged, or no checkpoint."""
    paths = list_checkpoints(folder.path)
    known = folder.manifest.unchanged(paths)

    def read_run_id(path: Path) -> str | None:
        checkpoint = None if path.is_symlink() else peek_checkpoint(path)
        return checkpoint.run.run_id if checkpoint else None

    return {path: known[path].run_id if path in known else read_run_id(path) for path in paths}


def _newest_run(runs: dict[Path, str | None]) -> str | None:
    return next(filter(None, reversed(runs.values())), None)


def _own_checkpoints(folder: RunFolder) -> list[Path]:
    """Not those that the user has brought here from other runs."""
    runs = _runs_of_checkpoints(folder)
    return [path for path, run in runs.items() if run and run == _newest_run(runs)]


def _results(folder: RunFolder) -> list[Path]:
    others = folder.manifest.unchanged(folder.manifest.listed(*RESULTS - {Role.CHECKPOINT}))
    return [*_own_checkpoints(folder), *others]


def _holds_another_run(folder: RunFolder, runs: dict[Path, str | None], resumed: Checkpoint | None) -> bool:
    if runs:
        return not resumed or _newest_run(runs) != resumed.run.run_id
    # A run that was killed before its first save may simply start again.
    has_saved = any(entry.role == Role.CHECKPOINT for entry in folder.manifest.entries())
    return has_saved and bool(folder.manifest.listed(Role.METRICS, Role.ENCODER))


def _is_damaged(path: Path) -> bool:
    try:
        read_tensor_file(path)
    except DamagedFile:
        return True
    return False


def _refuse(foreign: Iterable[Path]) -> None:
    for path in foreign:
        raise UserError(
            f"{path} does not belong to this run, and the run needs to write a file of that name. Move it, or choose "
            "another --output_dir."
        )
