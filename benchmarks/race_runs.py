"""The runs of a race: each is one of the real scripts in a process of its own, and is made once."""

import contextlib
import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from selfsight import main_pretrain
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.settings.config_file import find_config
from selfsight.utils.setup.plugins import import_plugin

ROOT = Path(__file__).resolve().parents[1]
# The probe standardises the features, so that their scale, which differs between optimisers, decides nothing.
PROBE = "--cache_features --head bn_linear -opt sgd --lr 0.1 0.3 1 --max_epoch 30 --eval_epoch 30 --wp_epoch 1"
FOLDS = 5
FINETUNE = (
    "--base_lr 5e-3 --layer_decay 0.75 --max_epoch 12 --eval_epoch 12 --wp_epoch 2 --crop_min 1 --drop_path 0 "
    "--hflip 0.5 --aa none --mixup 0 --cutmix 0 --reprob 0"
)

BASELINE = "--method mae --norm_pix_loss --optimizer adamw --grad_accumulate 1 --crop_min 1"
BASELINE_BATCH, BASELINE_EPOCHS = 128, 20
MODELS = {"cpu": "-m vit_nano --img_size 32 --patch_size 4", "cuda": "-m vit_s --img_size 32 --patch_size 4"}


@dataclass(frozen=True)
class Entry:
    name: str
    flags: tuple[str, ...]  # of main_pretrain.py
    epochs: int  # 0 for untrained weights
    seed: int

    def with_seed(self, seed: int) -> "Entry":
        return replace(self, seed=seed)


def baseline(base_lr: float, epochs: int) -> Entry:
    flags = f"{BASELINE} --batch_size {BASELINE_BATCH} --base_lr {base_lr:g}"
    return Entry(f"baseline-{base_lr:g}", tuple(flags.split()), epochs, 0)


def recipe_entry(recipe: str) -> Entry:
    """From a --config, perhaps with flags after it that overrule it."""
    flags = ("--config", *([recipe] if os.path.isfile(recipe) else shlex.split(recipe)))
    parser = main_pretrain.build_parser()
    for plugin in parser.parse_early(flags)["plugin"] or ():
        import_plugin(plugin)
    return Entry("recipe", flags, parser.parse(flags)["max_epoch"] or BASELINE_EPOCHS, 0)


@dataclass(frozen=True)
class Runner:
    folder: Path
    root: str
    model: tuple[str, ...]
    device: str
    images: int  # in the training set
    labels: int = 0  # for fine-tuning
    _running: set[int] = field(default_factory=set)  # process ids
    _stopped: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        """Ends the runs under way, and begins no other."""
        self._stopped.set()
        for process_id in list(self._running):
            os.kill(process_id, signal.SIGTERM)

    @contextlib.contextmanager
    def stopping_on_sigterm(self) -> Iterator[None]:
        previous = signal.signal(signal.SIGTERM, lambda *_: self.stop())
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    @property
    def clock(self) -> str:
        return "CPU seconds" if self.device == "cpu" else "GPU seconds"

    def pretrain(self, entry: Entry, *, timed: bool = False) -> float:
        """The seconds of the whole command, with its start, its data loading and its saves."""
        if entry.epochs == 0:
            return 0.0
        flags = [*self.model, *entry.flags, "--max_epoch", str(entry.epochs), "--knn_images", "0"]
        return self._run("pretrain", entry, flags, timed=timed)

    def probe(self, entry: Entry) -> float:
        return read_metrics(self._score("lincls", entry, self._probe_flags))[-1]["acc1"]

    def cross_validated_probe(self, entry: Entry, table: Path) -> float:
        """On the images of `table` alone."""
        flags = [*self._probe_flags, "--root", str(table), "--folds", str(FOLDS)]
        scores = json.loads((self._score("lincls", entry, flags, name="folds") / "scores.json").read_text())
        return scores["cross_validation"]["acc1"]["value"]

    def finetune(self, entry: Entry) -> float:
        fraction, batch = min(self.labels / self.images, 1), min(50, self.labels // 2, self.images // 2)
        flags = f"{FINETUNE} --label_fraction {fraction} --batch_size {batch} -accu 1"
        return read_metrics(self._score("finetune", entry, flags.split()))[-1]["acc1"]

    @property
    def _probe_flags(self) -> list[str]:
        return [*PROBE.split(), "--batch_size", str(min(256, self.images // 2))]

    def _score(self, script: str, entry: Entry, flags: Sequence[str], *, name: str = "") -> Path:
        """Returns the run's folder. Trained weights name their own model, which a recipe may have chosen."""
        self.pretrain(entry)
        weights = [str(self._home(entry) / "pretrain" / "encoder")] if entry.epochs else ["random", *self.model]
        self._run(script, entry, [*flags, "--pretrained", *weights, "--pool", "avg", "--crop_pct", "1"], name=name)
        return self._home(entry) / (name or script)

    def _home(self, entry: Entry) -> Path:
        """Named after all that it was made from, so that a changed recipe or data set finds no stale run."""
        pairs = list(pairwise(entry.flags))
        files = [find_config(value) for flag, value in pairs if flag == "--config"]
        files += [Path(value) for flag, value in pairs if flag == "--plugin"]
        recipe = (entry.flags, [file.read_bytes() for file in files])
        inputs = (recipe, os.path.abspath(self.root), self.images, self.model, self.device)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
        return self.folder / f"{entry.name}-{entry.epochs}ep-seed{entry.seed}-{digest}"

    def _run(self, script: str, entry: Entry, flags: Sequence[str], *, timed: bool = False, name: str = "") -> float:
        folder = self._home(entry) / (name or script)
        flags = ["--root", self.root, *flags, "--device", self.device, "--seed", str(entry.seed)]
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
