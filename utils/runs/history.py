"""A run folder has one history. Going back to an earlier checkpoint backs up the later files."""

import shutil
from dataclasses import replace
from pathlib import Path

from selfsight.utils.atomic import atomic_file
from selfsight.utils.log import log
from selfsight.utils.runs.best_encoder import bring_best_encoder
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.runs.checkpoint_files import peek_checkpoint
from selfsight.utils.runs.file_names import BEST, LAST, METRICS, epoch_in_name, list_checkpoints, numbered
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.progress import Score
from selfsight.utils.runs.run_folder import BACKUPS, RunFolder


def go_back_to(folder: RunFolder, resumed: Checkpoint, source: Path) -> Score | None:
    """Makes the folder that of `resumed`. Returns its best score, or None if that checkpoint is nowhere to be found."""
    progress, best, last = resumed.progress, folder.path / BEST, folder.path / LAST
    later = [path for path in list_checkpoints(folder.path) if epoch_in_name(path) > progress.epoch]
    if best.exists() and not _is_best_of(best, resumed):
        later.append(best)
    if last.exists() and not last.samefile(source):
        newest = peek_checkpoint(last)
        if newest is None or (newest.progress.epoch, newest.progress.step) > (progress.epoch, progress.step):
            later.append(last)
    if later:
        folder.has_branched = folder.resumed_file is not None  # else a kill or a damaged file has left them
        has_later_epochs = any(line["epoch"] > progress.epoch for line in read_metrics(folder.path))
        results = _results_after(folder, progress.epoch) if has_later_epochs else []
        if has_later_epochs and best in later:  # a report stays with its checkpoint
            results += folder.report_files()
        backup = folder.back_up(results + later)
        if has_later_epochs:
            shutil.copy(folder.path / METRICS, backup)
        log.info(f"What came after step {progress.step} is backed up in {backup}")
    if last in later:
        _copy(source, last)
    bring_best_encoder(folder, resumed, source)
    return progress.best and _restore_best(folder, resumed, source)


def _results_after(folder: RunFolder, epoch: int) -> list[Path]:
    own = folder.manifest.unchanged(folder.manifest.listed(Role.ENCODER, Role.PICTURE, Role.PER_CLASS))
    return [path for path, entry in own.items() if (entry.epoch or 0) > epoch]


def _restore_best(folder: RunFolder, resumed: Checkpoint, source: Path) -> Score | None:
    assert resumed.progress.best
    best, name = folder.path / BEST, numbered(resumed.progress.best.epoch)
    if best.exists():
        return resumed.progress.best
    places = [source, folder.path / name, source.parent / name, source.parent / BEST]
    for path in (*places, *folder.path.glob(f"{BACKUPS}/*/{BEST}")):
        if _is_best_of(path, resumed):
            _copy(path, best)
            return resumed.progress.best
    log.warning(
        f"The checkpoint of the best epoch, {resumed.progress.best.epoch}, is gone. The choice of the best checkpoint "
        "restarts here."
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
