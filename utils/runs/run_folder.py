"""The run folder: who may write to it, its settings, and its metrics."""

import contextlib
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import cv2
import fasteners
import numpy as np
import yaml

from selfsight.utils.atomic import PARTIAL, atomic_file, atomic_files
from selfsight.utils.errors import UserError
from selfsight.utils.log import by_product, copy_log_to, log
from selfsight.utils.paths import ROOT
from selfsight.utils.runs import own_files
from selfsight.utils.runs.checkpoint_files import epoch_in_name, list_checkpoints
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.tracking import Tracker

LOCK_WAIT_S = 5  # a job that was just killed may still be exiting
SET_ASIDE, OVERWRITTEN = "set_aside", ".overwritten"
REPORT_LIST = ".written"  # in a report's folder: each file's digest
MOVED_LIST = ".moved"  # in an overwritten run's folder: the files that were moved there
IMAGE_RECORD = ".training_images.gz"
FEATURE_FILES = "features_" + "[0-9a-f]" * 16 + ".*"
EXPORTS = ("encoder", "encoder_ema", "encoder_best")
PICTURE = re.compile(r"(?:epoch_(\d{4,})|eval)\.png")


class RunFolder:
    """Only rank 0 writes; on the other ranks each method does nothing."""

    def __init__(self, path: Path, *, writes: bool) -> None:
        self.path = path
        self.writes = writes
        self.inputs: dict[Path, str] = {}  # what the command reads, with the flag that names it
        self.resumed_file: Path | None = None  # if the user named it
        self.exports: tuple[str, ...] = ()  # the folders that this run will write encoders to
        self._lock: fasteners.InterProcessLock | None = None
        self._board: Any = None
        self._tracker: Tracker | None = None

    def lock(self) -> None:
        """A POSIX lock ends with its process, however that dies. Unlike flock, loader workers do not inherit it."""
        if not self.writes or self._lock:
            return
        lock = fasteners.InterProcessLock(self.path / ".lock")
        try:
            if not lock.acquire(timeout=LOCK_WAIT_S):
                raise UserError(
                    f"Another job is writing to {self.path}. Wait for it, stop it, or choose another --output_dir."
                )
        except threading.ThreadError:
            log.warning(f"{self.path} is on a file system without locks. Never start two jobs on this folder.")
        self._lock = lock

    def require_writable(self) -> None:
        own_files.require_writable(self.path, "--output_dir")

    def place_for(self, name: str, is_own: Callable[[Path], bool]) -> Path:
        """A by-product steps aside, to selfsight_NAME, for an input or a file of the user's that has its name."""
        path = self.path / name
        is_taken = os.path.lexists(path) and (path.resolve() in self.inputs or not is_own(path))
        return self.path / f"selfsight_{name}" if is_taken else path

    @property
    def log_file(self) -> Path:
        return self.place_for("log.txt", own_files.is_own_log)

    @property
    def split_file(self) -> Path:
        """A user's own may have the very same header, so the log must have named it too."""
        is_named = re.search(rb"\] Split: (.*/)?split\.csv\n", self._log_text())
        return self.place_for("split.csv", lambda path: bool(is_named) and own_files.is_own_table(path))

    def _picture_file(self, name: str) -> Path:
        def has_room(folder: Path) -> bool:
            holds_input = any(path.is_relative_to(folder.resolve()) for path in self.inputs)
            file = folder / f"{name}.png"
            return folder.is_dir() and not holds_input and (not file.exists() or self._is_own_picture(file))

        return self.place_for("pictures", has_room) / f"{name}.png"

    def write_picture(self, picture: np.ndarray, name: str, step: int) -> Path | None:
        """`picture` is (H, W, 3), 8-bit."""
        self.plot_picture(picture, step)
        with by_product("A picture"):
            path = self._picture_file(name)
            path.parent.mkdir(exist_ok=True)
            log.info(f"Pictures: {path}")
            with atomic_file(path) as file:
                file.write_bytes(cv2.imencode(".png", picture[..., ::-1])[1].tobytes())
            return path
        return None

    def _is_own_picture(self, path: Path) -> bool:
        """A picture does not say who drew it, but the log names each before it is written."""
        return bool(re.search(rf"[/ ]{path.parent.name}/{path.name}\n".encode(), self._log_text()))

    def _log_text(self) -> bytes:
        return self.log_file.read_bytes() if self.log_file.is_file() else b""

    def _export_files(self, names: Iterable[str] = EXPORTS) -> list[Path]:
        folders = [self.path / name for name in names if own_files.is_own_export(self.path / name)]
        return [folder / name for folder in folders for name in own_files.EXPORT_FILES if (folder / name).exists()]

    def results_after(self, epoch: int) -> list[Path]:
        """What evaluations have written since that epoch."""
        pictures = [
            path
            for path in (*self.path.glob("pictures/*.png"), *self.path.glob("selfsight_pictures/*.png"))
            if (found := PICTURE.fullmatch(path.name)) and int(found[1] or 0) > epoch and self._is_own_picture(path)
        ]
        tables = [
            path for path in [self.place_for("per_class.csv", own_files.is_own_table)] if own_files.is_own_table(path)
        ]
        exports = [path for path in self._export_files() if self._has_exported(path.parent)]
        return exports + pictures + tables + self.report_files()

    def report_files(self, name: str = "report") -> list[Path]:
        """Those that are still as they were written, and their list."""
        listing = self.place_for(name, _is_own_report) / REPORT_LIST
        if not listing.is_file():
            return []
        digests = dict(line.partition(" ")[::2] for line in listing.read_text().splitlines())
        files = [path for path in listing.parent.iterdir() if path.name in digests and path.is_file()]
        return [*(path for path in files if digests[path.name] == _digest(path)), listing]

    def write_report(self, name: str, files: Mapping[str, Callable[[Path], object]]) -> None:
        """Each of `files` writes itself to the path that it is given."""
        if not self.writes:
            return
        with by_product("The report"):
            folder, earlier = self.place_for(name, _is_own_report), self.report_files(name)
            if edited := [path for file in files if (path := folder / file).exists() and path not in earlier]:
                log.warning(f"{edited[0]} has been edited, so it is set aside in {self.set_aside(edited)}")
            with atomic_files(folder) as staging:
                for file, write in files.items():
                    write(staging / file)
                (staging / REPORT_LIST).write_text("".join(f"{file} {_digest(staging / file)}\n" for file in files))
            for path in earlier:
                if path.name not in (*files, REPORT_LIST):
                    path.unlink()

    def _has_exported(self, folder: Path) -> bool:
        """A run writes only encoders, and only in pre-training. Anything else here came from tools.export."""
        is_encoder = not own_files.export_config(folder).get("num_classes")
        return is_encoder and (
            folder.name in self.exports or b"] Monitor: " in self._log_text() or b"] Encoder: " in self._log_text()
        )

    def own_checkpoints(self) -> list[Path]:
        """Not those that the user has brought here from other runs."""
        paths = [path for path in list_checkpoints(self.path) if own_files.is_own_checkpoint(path)]
        runs = [own_files.run_id_in(path) for path in paths]  # checkpoint_last.pth comes last
        own_run = next((run for run in reversed(runs) if run), None)
        return [path for path, run in zip(paths, runs, strict=True) if run in (None, own_run)]

    def results(self) -> list[Path]:
        """Every file of the run that the folder holds, but its log."""
        files = self.own_checkpoints()
        files += [path for path in [self.path / "metrics.jsonl"] if own_files.is_own_metrics(path)]
        files += [*self.results_after(-1), *self.path.glob(FEATURE_FILES), *self.path.glob(IMAGE_RECORD)]
        files += self.report_files("report_eval")
        files += [path for path in [self.split_file] if path.exists()]
        config = self.place_for("config.yaml", own_files.is_own_config)
        if own_files.is_own_config(config):
            files.append(config)
            if b"tfboard: true" in config.read_bytes():
                files += self.path.glob("tensorboard/events.out.tfevents.*")
        return files

    def holds_results(self) -> bool:
        """Of a run that got past its first save. One that was killed before it may simply start again."""
        if self._overwritten_runs():
            return False
        if not own_files.is_own_metrics(self.path / "metrics.jsonl"):
            return bool(self._export_files(self.exports)) and not self._log_text()
        epochs = sum("loss" in line for line in read_metrics(self.path))
        return epochs > 1 or (epochs == 1 and bool(re.search(rb"\] (Encoder: |Best )", self._log_text())))

    def require_own(self, *, replaces_run: bool) -> None:
        """Refuses to start if the run would replace an input, or a file of the user's."""
        exports = [self.path / folder / name for folder in self.exports for name in own_files.EXPORT_FILES]
        replaced = exports + (self.results() if replaces_run else [])
        own_files.require_no_input(replaced, self.inputs, "Copy it elsewhere first, or choose another --output_dir.")
        foreign = [path for path in exports if path.exists() and not own_files.is_own_export(path.parent)]
        foreign += [
            path for path in exports if path.exists() and own_files.export_config(path.parent).get("num_classes")
        ]
        if replaces_run:
            foreign += [path for path in list_checkpoints(self.path) if path not in replaced]
        self._refuse(foreign + [path for name in self.exports if (path := self.path / name).is_file()])
        self.require_own_metrics()

    def require_own_metrics(self) -> None:
        path = self.path / "metrics.jsonl"
        self._refuse([path] if os.path.lexists(path) and not own_files.is_own_metrics(path) else [])

    def _refuse(self, foreign: list[Path]) -> None:
        if foreign:
            raise UserError(
                f"{foreign[0]} is not this run's, which needs its name. Move it, or choose another --output_dir."
            )

    def set_aside(self, files: Iterable[Path], under: str = SET_ASIDE) -> Path:
        """Moves them into a new numbered folder, which it returns."""
        aside = next(path for n in itertools.count(1) if not (path := self.path / under / str(n)).exists())
        aside.mkdir(parents=True)
        for file in files:
            target = aside / file.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            shutil.move(file, target)
            if file.parent != self.path:
                with contextlib.suppress(OSError):  # it stays if it holds anything else
                    file.parent.rmdir()
        return aside

    def clear(self) -> None:
        """Makes room for a new run. The earlier one is deleted only once the new one has saved."""
        if self.writes:
            files = self.results()
            aside = self.set_aside(files, OVERWRITTEN)
            (aside / MOVED_LIST).write_text("\n".join(str(file.relative_to(self.path)) for file in files))
            log.info(f"The earlier run waits in {aside} until this one has saved.")

    def _overwritten_runs(self) -> list[Path]:
        return [listing.parent for listing in self.path.glob(f"{OVERWRITTEN}/*/{MOVED_LIST}")]

    def _remove_overwritten(self, aside: Path) -> None:
        """Only what was moved there, and no input of this command."""
        kept = {*self.inputs, self.resumed_file}
        files = [aside / name for name in (*(aside / MOVED_LIST).read_text().splitlines(), MOVED_LIST)]
        for file in files:
            if not kept & {file.resolve(), file.resolve().parent}:
                file.unlink(missing_ok=True)
        for folder in sorted({aside.parent, *(file.parent for file in files)}, reverse=True):
            with contextlib.suppress(OSError):  # it stays if it holds anything else
                folder.rmdir()

    def tidy_after_save(self, keep_checkpoints: int | None) -> None:
        for aside in self._overwritten_runs():
            self._remove_overwritten(aside)
        if keep_checkpoints is None:
            return
        by_epoch = [path for path in self.own_checkpoints() if epoch_in_name(path) >= 0]
        for path in by_epoch[: max(len(by_epoch) - keep_checkpoints, 0)]:
            if path.resolve() not in (*self.inputs, self.resumed_file):
                path.unlink()

    def start_log(self, command: list[str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.writes:
            versions = [
                f"{name} {importlib.metadata.version(name)}" for name in ("torch", "torchvision", "timm", "numpy")
            ]
            log.info(f"Command: {shlex.join(command)}")
            log.info(f"Versions: selfsight {_own_version()}, Python {sys.version.split()[0]}, {', '.join(versions)}")
            for leftover in self.path.glob(f"checkpoint_*.pth{PARTIAL}"):
                if own_files.is_own_checkpoint(leftover):
                    leftover.unlink()
        with by_product("The log file"):
            copy_log_to(self.log_file)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        if not self.writes:
            return
        path = self.place_for("config.yaml", own_files.is_own_config)
        if path.name != "config.yaml":
            log.info(f"config.yaml stays as it is, so this run's settings are in {path}")
        with by_product(str(path)), atomic_file(path) as file:
            text = yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None, allow_unicode=True)
            file.write_text(text, encoding="utf-8")

    def open_tensorboard(self, first_step: int | None) -> None:
        """Events of an earlier attempt from `first_step` on are hidden, since those steps will be taken again."""
        if self.writes:
            from torch.utils.tensorboard import SummaryWriter

            with by_product("TensorBoard's events"):
                self._board = SummaryWriter(str(self.path / "tensorboard"), purge_step=first_step)

    def open_wandb(self, run_id: str, settings: Mapping[str, Any]) -> None:
        if self.writes:
            self._tracker = Tracker(self.path, run_id, settings)

    def _to_board(self, method: str, *arguments: Any, **options: Any) -> None:
        board, self._board = self._board, None  # and so it stays, if this write fails
        if board:
            with by_product("TensorBoard's events"):
                getattr(board, method)(*arguments, **options)
                self._board = board

    def plot(self, group: str, values: Mapping[str, Any], step: int) -> None:
        scalars = {f"{group}/{name}": value for name, value in values.items() if isinstance(value, float)}
        for name, value in scalars.items():
            self._to_board("add_scalar", name, value, step)
        if self._tracker:
            self._tracker.add(scalars, step)

    def plot_picture(self, picture: np.ndarray, step: int) -> None:
        self._to_board("add_image", "reconstructions", picture, step, dataformats="HWC")
        if self._tracker:
            self._tracker.add_picture(picture, step)

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        if self.writes:
            # JSON has no NaN.
            line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
            with (self.path / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")
                file.flush()
                os.fsync(file.fileno())
            self.plot("epoch", line, line["step"])

    def keep_metrics(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        """Drop the lines that a resumed run will write again, and one that a kill cut short."""
        if self.writes and (self.path / "metrics.jsonl").exists():
            lines = [line for line in read_metrics(self.path) if line.get("eval") or keep(line)]
            with atomic_file(self.path / "metrics.jsonl") as file:
                file.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def close(self) -> None:
        self._to_board("close")
        if self._lock and self._lock.acquired:
            self._lock.release()
        if self._tracker:
            self._tracker.close()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_own_report(folder: Path) -> bool:
    return (folder / REPORT_LIST).is_file()


def _own_version() -> str:
    try:
        if (ROOT / ".git").exists():
            describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
            return "commit " + subprocess.run(describe, capture_output=True, text=True, check=True).stdout.strip()
        installed = importlib.metadata.distribution("selfsight")
    except (OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return "(commit unknown)"
    commit = json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return installed.version + (f" commit {commit[:7]}" if commit else "")
