"""The run folder: who may write to it, its settings, and its metrics."""

import errno
import fcntl
import importlib.metadata
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml

from .atomic import PARTIAL, atomic_file
from .checkpoint import list_checkpoints
from .errors import JobError
from .log import copy_log_to, log

LOCK_WAIT_S = 5  # a job that was just killed may still be exiting
RESULTS = ("metrics.jsonl", "per_class.csv", "pictures", "tensorboard", "encoder", "encoder_ema")


class RunFolder:
    """Only rank 0 writes; on the other ranks each method does nothing."""

    def __init__(self, path: Path, *, writes: bool) -> None:
        self.path = path
        self.writes = writes
        self._lock: IO[str] | None = None
        self._board: Any = None

    def lock(self) -> None:
        """A POSIX lock: it ends with its process, however that dies, and loader workers do not inherit it."""
        if not self.writes or self._lock:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        file = (self.path / ".lock").open("a+")
        deadline = time.monotonic() + LOCK_WAIT_S
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    log.warning(f"{self.path} is on a file system without locks. Never start two jobs on this folder.")
                    break
                if time.monotonic() > deadline:
                    file.close()
                    raise JobError(
                        f"Another job is writing to {self.path}. Wait for it, stop it, or choose another --output_dir."
                    ) from None
                time.sleep(0.1)
        self._lock = file

    def require_writable(self) -> None:
        """Finds out without writing."""
        nearest = next(path for path in (self.path.absolute(), *self.path.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise JobError(f"{nearest} is no folder that this job may write to. Choose another --output_dir.")

    def clear(self) -> None:
        """Remove an earlier run's results. Its log, and files that selfsight did not write, stay."""
        if self.writes:
            for path in [*list_checkpoints(self.path), *(self.path / name for name in RESULTS)]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def start_log(self, command: list[str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        copy_log_to(self.path / "log.txt")
        if self.writes:
            versions = [
                f"{name} {importlib.metadata.version(name)}" for name in ("torch", "torchvision", "timm", "numpy")
            ]
            log.info(f"Command: {shlex.join(command)}")
            log.info(f"Versions: selfsight {_own_version()}, Python {sys.version.split()[0]}, {', '.join(versions)}")
            for leftover in self.path.glob(f"checkpoint_*{PARTIAL}"):
                leftover.unlink()

    def write_config(self, settings: Mapping[str, Any]) -> None:
        if self.writes:
            with atomic_file(self.path / "config.yaml") as file:
                text = yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None, allow_unicode=True)
                file.write_text(text, encoding="utf-8")

    def open_tensorboard(self, first_step: int | None) -> None:
        """Events of an earlier attempt from `first_step` on are hidden, since those steps will be taken again."""
        if self.writes:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.path / "tensorboard"), purge_step=first_step)

    def plot(self, group: str, values: Mapping[str, Any], step: int) -> None:
        if self._board:
            for name, value in values.items():
                if isinstance(value, float):
                    self._board.add_scalar(f"{group}/{name}", value, step)

    def plot_picture(self, picture: np.ndarray, step: int) -> None:
        if self._board:
            self._board.add_image("reconstructions", picture, step, dataformats="HWC")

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
        for resource in (self._board, self._lock):
            if resource:
                resource.close()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    lines = []
    for text in (folder / "metrics.jsonl").read_text(errors="replace").splitlines():
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


def _own_version() -> str:
    root = Path(__file__).resolve().parents[1]
    try:
        if (root / ".git").exists():
            describe = ["git", "-C", str(root), "describe", "--always", "--dirty"]
            return "commit " + subprocess.run(describe, capture_output=True, text=True, check=True).stdout.strip()
        installed = importlib.metadata.distribution("selfsight")
    except (OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return "(commit unknown)"
    commit = json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return installed.version + (f" commit {commit[:7]}" if commit else "")
