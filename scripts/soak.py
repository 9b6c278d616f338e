"""Kill runs at seeded random moments, and check that each still ends as the unbroken run does.

python -m scripts.soak [--kills 100] [--jobs 1] [--seed 0]
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from PIL import Image

from selfsight.data.readers.builtin import open_built_in
from selfsight.utils.runs.metrics_file import read_metrics

ROOT = Path(__file__).resolve().parents[1]
NANO = "-m vit_nano --patch_size 8 --img_size 32"
RUNS = {
    "mae": f"main_pretrain.py {NANO} --ema 0.9",
    "cross": f"main_pretrain.py {NANO} --decoder cross --fsdp",
    "simmim": f"main_pretrain.py {NANO} --method simmim",
    "spark": "main_pretrain.py -m convnext_atto --img_size 64 --decoder_dim 32 --drop_path 0.1",
    "moco": f"main_pretrain.py {NANO} --method moco --moco_mlp_dim 64",
    "fastmim": f"main_pretrain.py {NANO} --method fastmim --decoder_dim 32 -opt muon",
    "finetune": f"main_finetune.py {NANO} --ema 0.9",
    "lincls": f"main_lincls.py {NANO} --pretrained random --lr 0.1 1",
}
SHARED = "--img_dim 1 --batch_size 8 -accu 2 --max_epoch 3 --eval_epoch 1 --save_steps 3 --print_freq 1 --num_workers 1"
IMAGES, STEPS = 72, 12


@dataclass(frozen=True)
class Kill:
    run: str
    number: signal.Signals
    target: str  # launcher, rank or worker
    moment: str  # start-up, step or save
    step: int  # that has been printed before the kill
    fraction: float  # sets the delay, and which of the ranks or workers is hit

    @classmethod
    def draw(cls, run: str, rng: random.Random) -> "Kill":
        target = rng.choice(["launcher", "rank", "worker"])
        moment = rng.choice(["step", "step", "save", "save"] + ["start-up"] * (target != "worker"))
        number = rng.choice([signal.SIGTERM, signal.SIGKILL])
        if target != "launcher" and moment != "start-up" and rng.random() < 0.3:
            number = signal.SIGSTOP
        return cls(run, number, target, moment, rng.randint(1, STEPS - 3), rng.random())


def launch(run: str, data: Path, folder: Path, extra: str = "") -> subprocess.Popen[bytes]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    flags = [*f"{RUNS[run]} {SHARED} {extra} --resume auto".split(), "--root", str(data), "--output_dir", str(folder)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "SELFSIGHT_CACHE": str(data.parent)}
    env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "10"  # a frozen rank ends only by the launcher's SIGKILL
    with folder.with_suffix(".out").open("ab") as output:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *rendezvous, *flags]
        return subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)


def strike(kill: Kill, job: subprocess.Popen[bytes], folder: Path) -> None:
    launcher = psutil.Process(job.pid)

    def is_time() -> bool:
        if kill.moment == "start-up":
            return len(launcher.children()) == 2
        has_stepped = f"step {kill.step}/" in folder.with_suffix(".out").read_text()
        return has_stepped and (kill.moment == "step" or any(folder.glob("checkpoint_*.partial")))

    while not is_time():
        if job.poll() is not None:
            raise RuntimeError(f"the run ended before it could be killed: see {folder}.out")
        time.sleep(0.002)
    time.sleep(kill.fraction * {"start-up": 4, "step": 0.05, "save": 0}[kill.moment])
    ranks = launcher.children()
    # A rank's oldest child serves training; evaluation starts others, and keeps them from its second time on.
    workers = [min(rank.children(), key=psutil.Process.create_time) for rank in ranks if kill.target == "worker"]
    victims = {"launcher": [launcher], "rank": ranks, "worker": workers}[kill.target]
    victims[int(kill.fraction * 1000) % len(victims)].send_signal(kill.number)


def survivors(folder: Path, seconds: float = 60) -> list[psutil.Process]:
    """Processes that still name this run's folder after a while."""
    deadline = time.monotonic() + seconds
    while True:
        found = [
            process for process in psutil.process_iter(["cmdline"]) if str(folder) in (process.info["cmdline"] or ())
        ]
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def differences(folder: Path, unbroken: Path) -> str:
    ours, theirs = (torch.load(path / "checkpoint_last.pth") for path in (folder, unbroken))
    try:
        for part in ("model", "ema", "optimizer", "step"):
            torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
    except AssertionError:
        return f"the {part} differs"
    lines = [[line | {"images_per_s": 0, "data_wait": 0} for line in read_metrics(path)] for path in (folder, unbroken)]
    return "" if lines[0] == lines[1] and ours["best"] == theirs["best"] else "metrics.jsonl differs"


def succeeds(job: subprocess.Popen[bytes]) -> bool:
    try:
        return job.wait(300) == 0
    except subprocess.TimeoutExpired:
        for process in psutil.Process(job.pid).children(recursive=True):
            process.kill()
        job.wait()
        return False


def try_kill(kill: Kill, data: Path, folder: Path, unbroken: Path) -> str:
    """What went wrong, if anything."""
    job = launch(kill.run, data, folder, "--stall_minutes 0.2" if kill.number == signal.SIGSTOP else "")
    strike(kill, job, folder)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(90)
    if left := survivors(folder):
        for process in left:
            process.kill()
        return f"{len(left)} processes were left"
    is_finished = job.returncode == 0 and "Stopped by" not in folder.with_suffix(".out").read_text()
    if not is_finished and not succeeds(launch(kill.run, data, folder)):
        return "the restart failed or hung"
    return differences(folder, unbroken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--first", type=int, default=0, help="begin at this kill, to go on after an interruption")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    kills = [Kill.draw(list(RUNS)[number % len(RUNS)], rng) for number in range(options.kills)]
    kills = kills[options.first :]

    home, images = Path(tempfile.mkdtemp(prefix="soak-")), open_built_in("sample").train
    for item in range(IMAGES):
        (home / "data" / str(item % 4)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images.decode(item).pixels[..., 0]).save(home / "data" / str(item % 4) / f"{item}.png")
    with ThreadPoolExecutor(options.jobs) as pool:
        if not all(
            pool.map(lambda run: succeeds(launch(run, home / "data", home / run)), {kill.run for kill in kills})
        ):
            raise RuntimeError(f"an unbroken run failed: see {home}/*.out")

    def fails(number: int, kill: Kill) -> bool:
        try:
            problem = try_kill(kill, home / "data", home / str(number), home / kill.run)
        except (RuntimeError, psutil.Error) as error:
            problem = str(error)
        what = f"{kill.run:9}{kill.number.name} {kill.target:9}{kill.moment:9}"
        print(f"{number:3} {what}{problem or 'identical'}", flush=True)
        return bool(problem)

    with ThreadPoolExecutor(options.jobs) as pool:
        failures = sum(pool.map(fails, range(options.first, options.kills), kills))
    for field in ("number", "target", "moment"):
        print(dict(Counter(getattr(value := getattr(kill, field), "name", value) for kill in kills)))
    print(f"{len(kills) - failures} of {len(kills)} ended bit-identical. The runs are in {home}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
