"""The run folder: its lock, and the writing of its files, each of which enters the manifest."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import fasteners
import numpy as np
import yaml

from selfsight.utils.errors import UserError
from selfsight.utils.log import copy_log_to, log, optional_output
from selfsight.utils.runs.adoption import adopt_run
from selfsight.utils.runs.file_names import METRICS, REPORTS, SCORES, WANDB_RUN
from selfsight.utils.runs.manifest import Entry, Manifest, Role, digest_of
from selfsight.utils.runs.metrics_file import as_line, read_metrics
from selfsight.utils.runs.tracking import Dashboard, TensorBoard, WeightsAndBiases
from selfsight.utils.runs.versions import describe_versions

LOCK_WAIT_S = 5  # a job that was just killed may still be exiting
BACKUPS = "set_aside"
Writer = Callable[[Path], object]  # writes a file to the path that it is given


class RunFolder:
    """Only rank 0 writes; on the other ranks each method does nothing."""

    def __init__(self, path: Path, *, writes: bool) -> None:
        self.path = path
        self.writes = writes
        self.inputs: dict[Path, str] = {}  # what the command reads, with the flag that names it
        self.resumed_file: Path | None = None  # if the user named it
        self.has_branched = False  # the user has gone back to an earlier checkpoint
        self.must_stop: Callable[[], bool] = lambda: False
        self._lock: fasteners.InterProcessLock | None = None
        self._dashboards: list[Dashboard] = []

    @cached_property
    def manifest(self) -> Manifest:
        manifest = Manifest(self.path)
        if any(entry.role == Role.RUN_FOLDER for entry in manifest.entries()):
            return manifest
        return Manifest(self.path, [*adopt_run(self.path), Entry(".", Role.RUN_FOLDER)])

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

    def close(self) -> None:
        if self._lock and self._lock.acquired:
            self._lock.release()
        for dashboard in self._dashboards:
            dashboard.close()

    def place_for(self, name: str) -> Path:
        """An optional file becomes selfsight_NAME if an input or a file of the user's has its name."""
        path = self.path / name
        is_taken = path.resolve() in self.inputs or self.manifest.foreign([path])
        return self.path / f"selfsight_{name}" if is_taken else path

    def write_optional(self, name: str, role: Role, write: Writer, *, epoch: int | None = None) -> Path | None:
        """A file that the run can do without, so a failure is only a warning."""
        with optional_output(name):
            return self._write(self.place_for(name), role, write, epoch) if self.writes else None
        return None

    def _write(self, path: Path, role: Role, write: Writer, epoch: int | None = None, *, grows: bool = False) -> Path:
        if edited := self.manifest.foreign([path]):
            self._back_up_edited(edited)
        with self.manifest.writing(path, role, epoch=epoch, grows=grows) as partial:
            write(partial)
        return path

    def writing_encoder(self, name: str, epoch: int) -> contextlib.AbstractContextManager[Path]:
        """Yields an empty folder for an export."""
        return self.manifest.writing_set(self.path / name, Role.ENCODER, self._back_up_edited, epoch=epoch)

    def write_report(self, name: str, files: Mapping[str, Writer]) -> None:
        if not self.writes:
            return
        if (folder := self._report_folder(name)).name != name:
            log.info(f"{self.path / name} does not belong to this run, so the report is in {folder}")
        with (
            optional_output("The report"),
            self.manifest.writing_set(folder, Role.REPORT, self._back_up_edited) as staging,
        ):
            for file, write in files.items():
                write(staging / file)

    def remove_scores(self) -> None:
        """The final ones of a run that now goes on."""
        if self.writes:
            for path in (*self.manifest.unchanged([self.path / SCORES]), *self.report_files(REPORTS["test"])):
                path.unlink()

    def report_files(self, name: str = "report") -> list[Path]:
        """Those that are still as they were written."""
        folder = self._report_folder(name)
        return list(
            self.manifest.unchanged(path for path in self.manifest.listed(Role.REPORT) if path.parent == folder)
        )

    def _report_folder(self, name: str) -> Path:
        folder = self.path / name
        is_own = any(entry.name.startswith(f"{name}/") for entry in self.manifest.entries())
        is_free = not os.path.lexists(folder) or (folder.is_dir() and not any(folder.glob("[!.]*")))
        return folder if is_own or is_free else self.path / f"selfsight_{name}"

    def write_picture(self, picture: np.ndarray, name: str, *, epoch: int, step: int) -> Path | None:
        """`picture` is (H, W, 3), 8-bit."""
        for dashboard in self._dashboards:
            dashboard.add_picture(picture, step)
        with optional_output("A picture"):
            folder = self.path / "pictures"
            holds_input = any(path.is_relative_to(folder.resolve()) for path in self.inputs)
            if holds_input or folder.is_file() or self.manifest.foreign([folder / f"{name}.png"]):
                folder = self.path / "selfsight_pictures"
            log.info(f"Pictures: {folder / name}.png")
            return self._write(folder / f"{name}.png", Role.PICTURE, png_writer(picture), epoch)
        return None

    def write_config(self, settings: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None, allow_unicode=True)
        path = self.write_optional("config.yaml", Role.CONFIG, lambda file: file.write_text(text, encoding="utf-8"))
        if path and path.name != "config.yaml":
            log.info(f"config.yaml stays as it is, so this run's settings are in {path}")

    def add_checkpoints(self, names: Sequence[str], run_id: str) -> None:
        """After they are in place. One that a kill leaves unlisted still names its run itself."""
        with optional_output("The list of the run's files"):
            digest = digest_of(self.path / names[0])  # the others are its copies
            self.manifest.add(Entry(name, Role.CHECKPOINT, digest, run_id=run_id) for name in names)

    def start_log(self, command: Sequence[str]) -> Path | None:
        """Returns the log file, to which the other ranks then append their errors."""
        if not self.writes:
            return None
        self.path.mkdir(parents=True, exist_ok=True)
        log.info(f"Command: {shlex.join(command)}")
        log.info(f"Versions: {describe_versions()}")
        path = self.place_for("log.txt")
        with optional_output("The log file"):
            self.manifest.add([Entry(path.name, Role.LOG)])
            copy_log_to(path)
            return path
        return None

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        if not self.writes:
            return
        if (self.path / METRICS).exists():
            with (self.path / METRICS).open("a") as file:
                file.write(as_line(line))
                file.flush()
                os.fsync(file.fileno())
        else:
            self._write_metrics([line])
        self.plot("epoch", line, line["step"])

    def keep_metrics(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        """Drops the lines that a resumed run will write again, and one that a kill cut short."""
        if self.writes and (self.path / METRICS).exists():
            self._write_metrics([line for line in read_metrics(self.path) if line.get("eval") or keep(line)])

    def _write_metrics(self, lines: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(map(as_line, lines))
        self._write(self.path / METRICS, Role.METRICS, lambda file: file.write_text(text), grows=True)

    def open_tensorboard(self, first_step: int | None) -> None:
        if self.writes:
            events = self.path / "tensorboard"
            before = set(events.glob("*"))
            self._dashboards.append(TensorBoard(events, first_step))
            with optional_output("The list of the run's files"):
                self.manifest.add(
                    Entry(f"{events.name}/{path.name}", Role.EVENTS) for path in {*events.glob("*")} - before
                )

    def open_wandb(self, run_id: str, settings: Mapping[str, Any]) -> None:
        if self.writes:
            self._dashboards.append(WeightsAndBiases(self.path, self._wandb_id(run_id), settings, self.must_stop))

    def _wandb_id(self, run_id: str) -> str:
        """Every restart keeps it. A branch, here or in another folder, would draw over the curves that it came from."""
        file, here = self.path / WANDB_RUN, str(self.path.resolve())
        # The first release had no such file, and took the checkpoints' id.
        wandb_id, folder = run_id, here if any(self.path.glob(f"wandb/*-{run_id}")) else None
        if file.is_file():
            wandb_id, folder = json.loads(file.read_text())
        if self.has_branched or folder != here:
            wandb_id = uuid.uuid4().hex
        self.write_optional(WANDB_RUN, Role.EVENTS, lambda path: path.write_text(json.dumps([wandb_id, here])))
        return wandb_id

    def plot(self, group: str, values: Mapping[str, Any], step: int) -> None:
        scalars = {f"{group}/{name}": value for name, value in values.items() if isinstance(value, float)}
        for dashboard in self._dashboards:
            dashboard.add_scalars(scalars, step)

    def back_up(self, files: Iterable[Path], under: str = BACKUPS) -> Path:
        """Moves them into a new numbered folder, which it returns."""
        backup = next(path for n in itertools.count(1) if not (path := self.path / under / str(n)).exists())
        backup.mkdir(parents=True)
        for file in files:
            target = backup / file.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            shutil.move(file, target)
            if file.parent != self.path:
                with contextlib.suppress(OSError):  # it stays if it holds anything else
                    file.parent.rmdir()
        return backup

    def _back_up_edited(self, files: list[Path]) -> None:
        log.warning(f"{files[0]} has been edited, so it is backed up in {self.back_up(files)}")


def png_writer(picture: np.ndarray) -> Writer:
    """`picture` is (H, W, 3), 8-bit RGB."""
    return lambda path: path.write_bytes(cv2.imencode(".png", picture[..., ::-1])[1].tobytes())
