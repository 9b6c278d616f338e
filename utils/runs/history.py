"""A run folder has one history. Going back to an earlier checkpoint sets the later files aside."""

import shutil
from dataclasses import replace
from pathlib import Path

from selfsight.utils.atomic import atomic_file
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.best_encoder import BEST_ENCODER, bring_best_encoder, is_from_before
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.runs.checkpoint_files import (
    BEST,
    LAST,
    epoch_in_name,
    find_newest,
    list_checkpoints,
    numbered,
    peek_checkpoint,
)
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.own_files import is_own_checkpoint
from selfsight.utils.runs.progress import Score
from selfsight.utils.runs.run_folder import SET_ASIDE, RunFolder


def holds_another_run(folder: RunFolder, resumed: Checkpoint | None, source: str | None) -> bool:
    if not any(map(is_own_checkpoint, list_checkpoints(folder.path))):
        return folder.holds_results()
    if not (resumed and source):
        return True
    if Path(source).resolve() == (folder.path / LAST).resolve():
        return False
    newest = peek_checkpoint(folder.path / LAST) or peek_checkpoint(find_newest(folder.path) or folder.path / LAST)
    return not (newest and newest.run.run_id == resumed.run.run_id)


def require_free(folder: RunFolder, resumed: Checkpoint | None, source: str | None, *, overwrite: bool) -> None:
    for path in list_checkpoints(folder.path):
        if not is_own_checkpoint(path) and not (resumed and path.name == LAST and not _is_weights(path)):
            raise UserError(
                f"{path} is not selfsight's, and the run needs its name. Move it, or choose another --output_dir."
            )
    is_occupied = holds_another_run(folder, resumed, source)
    if is_occupied and not overwrite:
        has_checkpoints = bool(list_checkpoints(folder.path))
        raise UserError(
            f"{folder.path} already holds {'another' if resumed else 'a'} run"
            + (". Continue it with --resume auto, choose" if has_checkpoints else ", without its checkpoints. Choose")
            + " another --output_dir, or replace it with --overwrite."
        )
    if is_occupied and resumed and source:
        folder.inputs[Path(source).resolve()] = "--resume"
    folder.require_own(replaces_run=is_occupied)


def _is_weights(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith((b"PK", b"\x80")) or start.endswith(b"{")


def go_back_to(folder: RunFolder, resumed: Checkpoint, source: Path) -> Score | None:
    """Makes the folder that of `resumed`. Returns its best score, or None if that checkpoint is nowhere to be found."""
    best, last = folder.path / BEST, folder.path / LAST
    later = [path for path in list_checkpoints(folder.path) if epoch_in_name(path) > resumed.progress.epoch]
    if best.exists() and not _is_best_of(best, resumed):
        later.append(best)
    if last.exists() and not last.samefile(source):
        newest = peek_checkpoint(last)
        if newest is None or (newest.progress.epoch, newest.progress.step) > (
            resumed.progress.epoch,
            resumed.progress.step,
        ):
            later.append(last)
    if later:
        has_later_epochs = any(line["epoch"] > resumed.progress.epoch for line in read_metrics(folder.path))
        results = folder.results_after(resumed.progress.epoch) if has_later_epochs else []
        of_best = [] if best in later else folder.report_files()  # a report stays with its checkpoint
        if is_from_before(best_encoder := folder.path / BEST_ENCODER, resumed):
            of_best += best_encoder.iterdir()
        aside = folder.set_aside([path for path in results if path not in of_best] + later)
        if has_later_epochs:
            shutil.copy(folder.path / "metrics.jsonl", aside)
        log.info(f"What came after step {resumed.progress.step} is set aside in {aside}")
    if last in later:
        _copy(source, last)
    bring_best_encoder(folder.path, resumed, source)
    return resumed.progress.best and _restore_best(folder, resumed, source)


def _restore_best(folder: RunFolder, resumed: Checkpoint, source: Path) -> Score | None:
    assert resumed.progress.best
    best, name = folder.path / BEST, numbered(resumed.progress.best.epoch)
    if best.exists():
        return resumed.progress.best
    places = [source, folder.path / name, source.parent / name, source.parent / BEST]
    for path in (*places, *folder.path.glob(f"{SET_ASIDE}/*/{BEST}")):
        if _is_best_of(path, resumed):
            _copy(path, best)
            return resumed.progress.best
    log.warning(
        f"The checkpoint of the best epoch, {resumed.progress.best.epoch}, is gone. The best is chosen anew from here."
    )
    return None


def _is_best_of(path: Path, resumed: Checkpoint) -> bool:
    """Whether the file holds the very weights that reached `resumed`'s best score."""
    found, best = peek_checkpoint(path), resumed.progress.best
    if not (found and best and found.run.run_id == resumed.run.run_id and found.progress.best):
        return False
    # A file of the first release may not tell the number of validation images.
    is_same_score = replace(found.progress.best, val_images=best.val_images) == best
    return is_same_score and found.progress.epoch == best.epoch and found.progress.meter.steps == 0


def _copy(source: Path, target: Path) -> None:
    with atomic_file(target) as partial:
        shutil.copyfile(source, partial)
