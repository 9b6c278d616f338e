"""The runs of a race: each is one of the real scripts in a process of its own, and is made once."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.settings.config_file import find_config

ROOT = Path(__file__).resolve().parents[1]
# The probe standardises the features, so that their scale, which differs between optimisers, decides nothing.
PROBE = "--cache_features --head bn_linear -opt sgd --lr 0.1 0.3 1 --max_epoch 30 --eval_epoch 30 --wp_epoch 1"
FINETUNE = (
    "--base_lr 5e-3 --layer_decay 0.75 --max_epoch 12 --eval_epoch 12 --wp_epoch 2 --crop_min 1 --drop_path 0 "
    "--aa none --mixup 0 --cutmix 0 --reprob 0"
)


@dataclass(frozen=True)
class Entry:
    name: str
    flags: tuple[str, ...]  # of main_pretrain.py
    epochs: int  # 0 for untrained weights
    seed: int

    def with_seed(self, seed: int) -> "Entry":
        return replace(self, seed=seed)


@dataclass(frozen=True)
class Runner:
    folder: Path
    root: str
    model: tuple[str, ...]
    device: str
    images: int  # in the training set
    labels: int  # for fine-tuning
    _running: set[int] = field(default_factory=set)  # process ids
    _stopped: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        """Ends the runs under way, and begins no other."""
        self._stopped.set()
        for process_id in list(self._running):
            os.kill(process_id, signal.SIGTERM)

    @property
    def clock(self) -> str:
        return "CPU seconds" if self.device == "cpu" else "GPU seconds"

    def pretrain(self, entry: Entry, *, timed: bool = False) -> float:
        """The seconds of the whole command, with its start, its data loading and its saves."""
        if entry.epochs == 0:
            return 0.0
        flags = [*entry.flags, "--max_epoch", str(entry.epochs), "--knn_images", "0"]
        return self._run("pretrain", entry, flags, timed=timed)

    def probe(self, entry: Entry) -> float:
        batch = min(256, self.images // 2)
        return self._score("lincls", entry, f"{PROBE} --batch_size {batch}")

    def finetune(self, entry: Entry) -> float:
        fraction, batch = min(self.labels / self.images, 1), min(50, self.labels // 2, self.images // 2)
        return self._score("finetune", entry, f"{FINETUNE} --label_fraction {fraction} --batch_size {batch} -accu 1")

    def _score(self, script: str, entry: Entry, flags: str) -> float:
        self.pretrain(entry)
        weights = str(self._home(entry) / "pretrain" / "encoder") if entry.epochs else "random"
        self._run(script, entry, [*flags.split(), "--pretrained", weights, "--pool", "avg", "--crop_pct", "1"])
        return read_metrics(self._home(entry) / script)[-1]["acc1"]

    def _home(self, entry: Entry) -> Path:
        """Named after all that it was made from, so that a changed recipe or data set finds no stale run."""
        recipe = find_config(entry.flags[1]).read_bytes() if entry.flags[:1] == ("--config",) else entry.flags
        inputs = (recipe, os.path.abspath(self.root), self.images, self.model, self.device)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
        return self.folder / f"{entry.name}-{entry.epochs}ep-seed{entry.seed}-{digest}"

    def _run(self, script: str, entry: Entry, flags: Sequence[str], *, timed: bool = False) -> float:
        folder = self._home(entry) / script
        flags = [*flags, *self.model, "--root", self.root, "--device", self.device, "--seed", str(entry.seed)]
        environment = dict(os.environ)
        if self.device == "cpu":  # one thread, since a waiting thread spins, and that would count as CPU time
            flags, environment["OMP_NUM_THREADS"] = [*flags, "--num_workers", "0"], "1"
        if not timed:  # glibc then keeps freed memory, which saves page faults and changes no result
            environment |= {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
        record = folder.with_suffix(".json")
        if record.exists():
            earlier = json.loads(record.read_text())
            if earlier["flags"] == flags and (earlier["timed"] or not timed):
                return earlier["seconds"]

        print(f"{script} {folder.parent.name}", flush=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        command = [sys.executable, str(ROOT / f"main_{script}.py"), *flags, "--output_dir", str(folder), "--overwrite"]
        seconds = self._time(command, environment, folder.with_suffix(".out"))
        record.write_text(json.dumps({"flags": flags, "seconds": seconds, "timed": timed}))
        return seconds

    def _time(self, command: list[str], environment: dict[str, str], output: Path) -> float:
        if self._stopped.is_set():
            sys.exit("The race was stopped. With --output_dir, the same command goes on.")
        began = time.perf_counter()
        with output.open("wb") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
            self._running.add(process.pid)
            _, status, usage = os.wait4(process.pid, 0)
            self._running.discard(process.pid)
        printed = output.read_text(errors="replace")
        if status or "Stopped by" in printed:  # a stopped run exits 0
            sys.exit(f"This run did not finish: {subprocess.list2cmdline(command)}\n{printed[-2000:]}")
        return usage.ru_utime + usage.ru_stime if self.device == "cpu" else time.perf_counter() - began
