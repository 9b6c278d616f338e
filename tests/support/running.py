"""Runs the scripts, in this process or under a real launcher, and reads what they leave."""

import contextlib
import hashlib
import io
import json
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import preloaded
import pytest
import torch
from faults import perform

from selfsight.models.encoders.build import count_gflops, is_vit

ROOT = Path(__file__).resolve().parents[2]
NANO = "-m vit_nano --patch_size 8"
SMALL_CONVNEXT = """-m convnext_atto --model_args '{"depths": [1, 1, 2, 1], "dims": [16, 24, 32, 48]}'"""
SMALL_RESNET = """-m resnet18 --model_args '{"layers": [1, 2, 1, 1], "channels": [16, 24, 32, 48]}'"""
SMALL_MOCO = "--method moco --moco_dim 16 --moco_mlp_dim 32"
TEACHER = ROOT / "tests" / "format_1" / "export"  # a small trained ConvNet
METHODS = {
    "mae": NANO,
    "cross": f"{NANO} --decoder cross",
    "simmim": f"{NANO} --method simmim",
    "spark": f"{SMALL_CONVNEXT} --img_size 64 --decoder_dim 32 --drop_path 0.1",
    "moco": f"{NANO} {SMALL_MOCO}",
    "fastmim": f"{NANO} --method fastmim --decoder_dim 32",
    "dinov2": f"{NANO} --method dinov2 --prototypes 32 --head_dim 32 --bottleneck_dim 16 --local_crops 2",
    "distill": f"{NANO} --teacher {TEACHER} --teacher_size 64",
    "lejepa": f"{NANO} --method lejepa --head_dim 32 --projection_dim 8 --local_crops 2",
    "infonce": f"{NANO} --method infonce --hold_features 0.3 --hold_patches 1 --keep_checkpoints 5",
    "data2vec": "-m data2vec_vit_nano --patch_size 8 --masks_per_image 2 --mask_block 2 --decoder_depth 2",
}


_GFLOPS = {}


def _count_each_vit_once(encoder, spec):
    """Counting on the meta device takes as long as a small run's steps."""
    key = repr((encoder, spec))
    if key not in _GFLOPS or not is_vit(encoder):
        _GFLOPS[key] = count_gflops(encoder, spec)
    return _GFLOPS[key]


def _capture(script, flags, faults):
    output, status = io.StringIO(), 0
    counting = mock.patch("selfsight.utils.setup.checks.count_gflops", _count_each_vit_once)
    with counting, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            perform(script, shlex.split(flags), faults)
        except SystemExit as error:
            status = error.code
    return status, output.getvalue()


def attempt(script, flags, **faults):
    """The exit status, and what was printed."""
    return _capture(script, flags, faults)


def run(script, flags, **faults):
    """What the script printed. It must succeed."""
    status, output = _capture(script, flags, faults)
    assert status == 0, output
    return output


def refused(script, flags, **faults):
    """The one error that the script must end in."""
    status, output = _capture(script, flags, faults)
    assert status != 0, output
    assert output.count("ERROR") == 1 and "Traceback" not in output, output
    return output[output.index("ERROR") :]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_command(ranks, *options):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *meeting, *options]


def finish(command, *, succeeds=True, **options):
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600, **options
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def plan(*jobs):
    """Arguments that run several (script, flags, faults) in one launch, which saves importing torch for each."""
    steps = [[script, shlex.split(flags), faults[0] if faults else {}] for script, flags, *faults in jobs]
    return [str(ROOT / "tests" / "support" / "faults.py"), json.dumps(steps)]


def on_ranks(ranks, script, *arguments, succeeds=True):
    """Under torchrun, whose ranks are forks that have torch already."""
    launcher = torchrun_command(ranks, "--run-path", "--start-method=fork")[1:]
    return preloaded.python(*launcher, script, *arguments, succeeds=succeeds)


def torchrun(ranks, *jobs, succeeds=True):
    return on_ranks(ranks, *plan(*jobs), succeeds=succeeds)


def cold_torchrun(ranks, *jobs, options=(), succeeds=True):
    """As users launch it: each rank is a new interpreter, with a hash seed and an exit status of its own."""
    return finish([*torchrun_command(ranks, *options), *plan(*jobs)], succeeds=succeeds)


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [line["loss"] for line in metrics(folder) if "loss" in line]


def checkpoint(folder, name="last"):
    return torch.load(Path(folder) / f"checkpoint_{name}.pth", weights_only=True)


def resumed_steps(text):
    return [int(step) for step in re.findall(r"Resuming \S+ at step (\d+)", text)]


def assert_same_run(first, second):
    """Bit for bit: weights, averages, optimiser, best score, and every metric that is not a timing."""
    ours, theirs = checkpoint(first), checkpoint(second)
    for part in ("model", "ema", "optimizer"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
    assert (ours["step"], ours["best"]) == (theirs["step"], theirs["best"])
    timeless = [[line | {"images_per_s": 0, "data_wait": 0} for line in metrics(folder)] for folder in (first, second)]
    assert timeless[0] == timeless[1]


def assert_same_losses(first, second):
    assert len(losses(first)) > 1
    assert losses(second) == pytest.approx(losses(first), abs=1e-4)


@contextlib.contextmanager
def started(command, until):
    """A process in a group of its own that has printed `until`."""
    import psutil  # here, since the GPU's tests run without it

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        family = []
        try:
            assert until is None or any(until in line for line in process.stdout)
            family = psutil.Process(process.pid).children(recursive=True)
            yield process, family
        finally:
            for member in [process, *family]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def alive(processes):
    import psutil

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(is_alive, processes))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def digest(folder):
    return {
        path: hashlib.sha256(path.read_bytes()).digest()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }
