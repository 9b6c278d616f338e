"""Kill runs at seeded random moments, and check that each still ends as the unbroken run does.

python -m scripts.soak [--kills 100] [--jobs 1] [--seed 0] [--only NAME ...]
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import random
import re
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from selfsight.scripts.soak_runs import every_run, write_inputs
from selfsight.utils.runs.metrics_file import read_metrics

ROOT = Path(__file__).resolve().parents[1]
# Imports take longer than a run, so jobs are forked from a server that has made them.
PRELOADED = [
    "selfsight.engine_pretrain",
    "selfsight.engine_finetune",
    "torch.distributed.run",
    "torch.distributed.fsdp",
]
SERVER = multiprocessing.get_context("forkserver")
STATUS_LOCK = threading.Lock()  # a forked process's status can be read only once, and any start reads them all
LONGEST_DELAY_S = {"start-up": 6.0, "line": 0.1, "save": 0.0}
LAST_LINES = 2  # come together, once nothing is left to lose


@dataclass(frozen=True)
class Kill:
    run: str
    number: signal.Signals
    target: str  # launcher, rank or worker
    moment: str  # in start-up, just after a line of the log, or in the next save after one
    place: float  # of that line in the log, which covers caches, folds, steps and evaluations
    chance: float  # sets the delay, and which of the ranks or workers is hit

    @classmethod
    def draw(cls, run: str, rng: random.Random) -> "Kill":
        target = rng.choice(["launcher", "rank", "worker"])
        moment = rng.choice(["line"] * 5 + ["save"] * 3 + ["start-up"] * (target != "worker"))
        number = rng.choice([signal.SIGTERM, signal.SIGKILL])
        if target != "launcher" and moment != "start-up" and rng.random() < 0.3:
            number = signal.SIGSTOP
        return cls(run, number, target, moment, rng.random(), rng.random())


class Job:
    """A command on two ranks. It works in `folder`, by which its processes are known, and its run folder is run/."""

    def __init__(self, command: str, folder: Path, *, imports_afresh: bool = False) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "printed.txt").touch()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            options = ["--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        options += [] if imports_afresh else ["--run-path", "--start-method=fork"]
        script, *flags = command.split()
        arguments = [*options, str(ROOT / script), *flags, "--resume=auto", "--output_dir=run"]
        self._launcher = SERVER.Process(target=_become_torchrun, args=(arguments, folder))
        with STATUS_LOCK:
            self._launcher.start()

    @property
    def status(self) -> int | None:
        with STATUS_LOCK:
            return self._launcher.exitcode

    def members(self, target: str) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(self._launcher.pid)
            if target == "launcher":
                return [launcher]
            ranks = launcher.children()
            return ranks if target == "rank" else [worker for rank in ranks for worker in rank.children()]
        return []

    def end(self, seconds: float) -> int:
        """Waits so long for all its processes to end. Returns how many had to be killed."""
        deadline = time.monotonic() + seconds
        while self.status is None and time.monotonic() < deadline:
            time.sleep(0.05)
        while (left := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, 10)
        return len(left)

    def succeeds(self) -> bool:
        return not self.end(300) and self.status == 0

    def _processes(self) -> list[psutil.Process]:
        """With those that have outlived their parent."""
        marked = psutil.process_iter(["cwd", "terminal"])
        return [each for each in marked if each.info["cwd"] == str(self.folder) and not each.info["terminal"]]


def _become_torchrun(arguments: list[str], folder: Path) -> None:
    gc.freeze()  # a search for garbage would copy all the server's memory
    os.setsid()
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they do for users
    printed = os.open("printed.txt", os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(printed, stream)
    sys.argv = ["torchrun", *arguments]
    runpy.run_module("torch.distributed.run", run_name="__main__")


def count_lines(folder: Path) -> int:
    """Of the log, from where the run has claimed its folder."""
    printed = (folder / "printed.txt").read_text(errors="replace")
    return len(re.findall(r"^\[[\d :-]{19}\] (?!WARNING)", printed.partition("Versions: ")[2], re.MULTILINE))


def strike(kill: Kill, job: Job, lines: int) -> bool:
    """Returns False if the run, of so many `lines`, was over first."""

    def is_time() -> bool:
        if kill.moment == "start-up":
            return len(job.members("rank")) == 2
        is_saving = kill.moment != "save" or any(job.folder.glob("run/checkpoint_*.partial"))
        return is_saving and count_lines(job.folder) > kill.place * lines

    while job.status is None and not is_time():
        time.sleep(0.002)
    time.sleep(kill.chance * LONGEST_DELAY_S[kill.moment])
    while job.status is None and count_lines(job.folder) <= lines:
        if victims := job.members(kill.target):  # workers come and go
            with contextlib.suppress(psutil.NoSuchProcess):
                victims[int(kill.chance * 1000) % len(victims)].send_signal(kill.number)
                return True
        time.sleep(0.005)
    return False


def differences(folder: Path, unbroken: Path) -> str:
    for pattern in ("checkpoint_*", "features_*", ".folds_*", "report*/*", "selfsight_*", "encoder*/*"):
        names = [{path.relative_to(own) for path in own.glob(pattern)} for own in (folder, unbroken)]
        if odd := names[0] ^ names[1]:
            return f"only one of the two has {min(odd)}"
    for file in unbroken.glob("checkpoint_*.pth"):
        ours, theirs = (torch.load(own / file.name, weights_only=True) for own in (folder, unbroken))
        for part in ("model", "ema", "optimizer"):
            try:
                torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
            except AssertionError:
                return f"the {part} of {file.name} differs"
        for part in ("step", "best", "calibration"):
            if ours[part] != theirs[part]:
                return f"the {part} of {file.name} differs"
    for pattern in ("scores.json", "*.csv", "report*/*.csv", "encoder*/model.safetensors"):
        for name in (file.relative_to(unbroken) for file in unbroken.glob(pattern)):
            if not (folder / name).exists() or (folder / name).read_bytes() != (unbroken / name).read_bytes():
                return f"{name} differs"
    lines = [[line | {"images_per_s": 0, "data_wait": 0} for line in read_metrics(own)] for own in (folder, unbroken)]
    return "" if lines[0] == lines[1] else "metrics.jsonl differs"


def try_kill(kill: Kill, command: str, folder: Path, unbroken: Path) -> str:
    """What went wrong, if anything."""
    patience = " --stall_minutes 0.2" if kill.number == signal.SIGSTOP else ""
    # torchrun signals forked ranks in another way than new interpreters, and they have no start-up to speak of.
    imports_afresh = kill.target == "launcher" or kill.moment == "start-up"
    for _ in range(6):
        job = Job(command + patience, folder, imports_afresh=imports_afresh)
        if strike(kill, job, count_lines(unbroken) - LAST_LINES):
            break
        if job.status:
            return "the run failed before it was killed"
        job.end(0)
        shutil.rmtree(folder)
        kill = replace(kill, place=kill.place / 4, chance=kill.chance / 2)
    else:
        return "the run always ended before it could be killed"
    if left := job.end(150):
        return f"{left} processes were left"
    is_finished = job.status == 0 and "Stopped by" not in (folder / "printed.txt").read_text(errors="replace")
    if not is_finished and not Job(command, folder).succeeds():
        return "the restart failed or hung"
    return differences(folder / "run", unbroken / "run")


def main() -> None:
    home = Path(tempfile.mkdtemp(prefix="soak-")).resolve()
    runs = every_run(home / "inputs")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--first", type=int, default=0, help="begin at this kill, to go on after an interruption")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=runs, default=list(runs), metavar="NAME", help=" ".join(runs))
    options = parser.parse_args()
    rng = random.Random(options.seed)
    kills = [Kill.draw(options.only[number % len(options.only)], rng) for number in range(options.kills)]
    kills = kills[options.first :]

    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "SELFSIGHT_CACHE": str(home / "cache")}
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "10"  # a frozen rank ends only by the launcher's SIGKILL
    SERVER.set_forkserver_preload(PRELOADED)
    write_inputs(home / "inputs")
    print(f"The runs are in {home}", flush=True)

    def fails(number: int, kill: Kill) -> bool:
        problem = try_kill(kill, runs[kill.run], home / str(number), home / kill.run)
        what = f"{kill.run:22}{kill.number.name} {kill.target:9}{kill.moment:9}"
        print(f"{number:3} {what}{problem or 'identical'}", flush=True)
        return bool(problem)

    with ThreadPoolExecutor(options.jobs) as pool:
        names = list(dict.fromkeys(kill.run for kill in kills))
        ends_well = pool.map(lambda name: Job(runs[name], home / name).succeeds(), names)
        if failed := [name for name, has_succeeded in zip(names, ends_well, strict=True) if not has_succeeded]:
            sys.exit(f"These unbroken runs failed, and their printed.txt says why: {' '.join(failed)}")
        failures = sum(pool.map(fails, range(options.first, options.kills), kills))
    for field in ("number", "target", "moment"):
        print(dict(Counter(getattr(value := getattr(kill, field), "name", value) for kill in kills)))
    print(f"{len(kills) - failures} of {len(kills)} ended bit-identical.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
