"""Pre-training from weights keeps the encoder with the best k-NN accuracy. Its config holds that record."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfsight.utils.log import log
from selfsight.utils.runs.adoption import export_config
from selfsight.utils.runs.best import ACCEPT
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.runs.checkpoint_files import peek_checkpoint
from selfsight.utils.runs.file_names import BEST_ENCODER, EXPORT_FILES, LAST
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.run_folder import RunFolder

WORSE_THAN_START = (
    f"Because this run was resumed from an earlier checkpoint, {BEST_ENCODER} is worse than the starting weights too."
)


@dataclass(frozen=True)
class BestEncoder:
    folder: RunFolder
    knn_set: str  # a fingerprint of the monitor's images
    accepts_change: bool

    @property
    def path(self) -> Path:
        return self.folder.path / BEST_ENCODER

    def update(self, accuracy: float, epoch: int, export: Callable[..., None], *, is_start: bool = False) -> None:
        """`export` writes the encoder, with its keywords as the record."""
        best = export_config(self.path)
        if best and best.get("knn_set") != self.knn_set:
            change = "This k-NN accuracy is on other images than the best so far, so the two are not compared"
            if not self.accepts_change:
                log.warning(f"{change}, and {BEST_ENCODER} stays that of epoch {best['epoch']}. {ACCEPT}")
                return
            backup = self.folder.back_up(path for name in EXPORT_FILES if (path := self.path / name).exists())
            log.warning(
                f"{change}. The best encoder so far is backed up in {backup}, and the comparison restarts here."
            )
            best, start = {}, None
        elif best:
            start = best["knn_start"]
        else:
            start = accuracy if is_start else self._start_without_record(accuracy)
        if accuracy >= best.get("knn_acc1", -1):  # of equals, the one that has seen more of the images
            export(knn_acc1=accuracy, epoch=epoch, knn_start=start, knn_set=self.knn_set)
        if start is not None and accuracy < start:
            is_kept = best.get("knn_acc1", -1) >= start
            log.warning(
                f"k-NN accuracy has fallen below its start, from {start:.1f}% to {accuracy:.1f}%. If that lasts, lower "
                "--base_lr. " + (f"The best encoder so far is in {self.path}" if is_kept else WORSE_THAN_START)
            )

    def _start_without_record(self, accuracy: float) -> float | None:
        """For a run that went back to before its best encoder."""
        earlier = knn_scores(self.folder.path)
        if earlier and (top := max(earlier, key=lambda line: line["knn_acc1"]))["knn_acc1"] > accuracy:
            place = f"the checkpoint of epoch {top['epoch']}" if top["epoch"] else "the starting weights"
            log.warning(
                f"The choice of {BEST_ENCODER} restarts here. An earlier k-NN accuracy was higher: "
                f"{top['knn_acc1']:.1f}% with {place}."
            )
        return earlier[0]["knn_acc1"] if earlier and "loss" not in earlier[0] else None


def knn_scores(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_metrics(folder) if "knn_acc1" in line and not line.get("eval")]


def bring_best_encoder(folder: RunFolder, resumed: Checkpoint, source: Path) -> None:
    """For a resume into another folder than that of `source`."""
    theirs = source.parent / BEST_ENCODER
    record = export_config(theirs)
    if (
        export_config(folder.path / BEST_ENCODER)
        or "knn_acc1" not in record
        or record["epoch"] > resumed.progress.epoch
    ):
        return
    if (newest := peek_checkpoint(source.parent / LAST)) and newest.run.run_id == resumed.run.run_id:
        copy_export(theirs, folder, BEST_ENCODER, record["epoch"])


def copy_export(source: Path, folder: RunFolder, name: str, epoch: int) -> None:
    with folder.writing_encoder(name, epoch) as staging:
        for file in filter(Path.exists, (source / each for each in EXPORT_FILES)):
            shutil.copyfile(file, staging / file.name)
