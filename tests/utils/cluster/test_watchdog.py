"""Every wait has a voice and an end."""

import os
import shutil
import signal
import sys
import time

import pytest
from running import NANO, ROOT, alive, assert_same_run, checkpoint, finish, refused, run, started, torchrun_command

from selfsight.data.readers import folders
from selfsight.data.sets.image_set import ImageSet

pytestmark = pytest.mark.xdist_group("waiting")  # with SLURM's, so that the other workers keep the cores busy


def endless(tiny, folder, extra):
    flags = f"{tiny} {NANO} --max_epoch 5000 --eval_epoch 5000 --knn_images 0 --num_workers 1 --output_dir {folder}/run"
    return [ROOT / "main_pretrain.py", *flags.split(), "--stop_file", folder / "stop", *extra.split()]


def stall_at(monkeypatch, call):
    decode, calls = ImageSet.decode, []

    def slow_decode(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            time.sleep(600)
        return decode(*arguments, **options)

    monkeypatch.setattr(ImageSet, "decode", slow_decode)


@pytest.mark.parametrize(("call", "awaited"), [(278, "training data"), (318, "images for monitor")])
def test_a_stalled_read_is_named_and_the_run_saves_and_resumes_exactly(
    call, awaited, tiny, pretrained, tmp_path, monkeypatch
):
    flags = f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}/run --stop_file {tmp_path}/stop --resume auto"
    with monkeypatch.context() as patch:
        stall_at(patch, call)
        message = refused("pretrain", f"{flags} --stall_minutes 0.1")
    assert "has stalled" in message and f"s for {awaited}" in message and "The run is saved" in message
    assert "Still waiting: rank 0 has waited" in (tmp_path / "run" / "log.txt").read_text()
    assert (tmp_path / "stop.stalled").exists() and 0 < checkpoint(tmp_path / "run")["step"] <= 4
    run("pretrain", flags)
    assert_same_run(pretrained, tmp_path / "run")


def test_a_long_listing_is_no_stall(tiny, clothes, tmp_path, monkeypatch):
    entries = folders._entries
    monkeypatch.setattr(folders, "_entries", lambda folder: time.sleep(0.6) or entries(folder))
    root = shutil.copytree(clothes, tmp_path / "data")  # 13 folders: eight seconds
    run("pretrain", f"{tiny} {NANO} --root {root} --stall_minutes 0.1 --output_dir {tmp_path}/run")


def test_a_named_pipe_is_an_unreadable_image(clothes, tmp_path):
    root = shutil.copytree(clothes / "val", tmp_path / "data")
    os.mkfifo(root / "bag" / "x.jpg")
    assert "Unreadable images: 1" in refused("check_data", f"--root {root} --num_workers 0")


def test_a_stop_of_one_rank_is_honoured_while_another_waits_for_data(tiny, tmp_path):
    with started([*torchrun_command(2), *endless(tiny, tmp_path, "")], "epoch 2/") as (process, family):
        ranks = sorted(
            (member for member in family if member.ppid() == process.pid), key=lambda rank: rank.environ()["RANK"]
        )
        ranks[1].children()[0].send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        ranks[0].terminate()
        printed = process.communicate(timeout=120)[0]
        assert not alive(family)
    assert f"Saved step {checkpoint(tmp_path / 'run')['step']} " in printed and (tmp_path / "stop.saved").exists(), (
        printed
    )


def test_a_frozen_rank_is_named_and_the_job_ends(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    with started([*torchrun_command(2), *endless(tiny, tmp_path, "--stall_minutes 0.25")], "epoch 2/") as (
        process,
        family,
    ):
        next(
            member for member in family if member.ppid() == process.pid and member.environ()["RANK"] == "0"
        ).send_signal(signal.SIGSTOP)
        printed = process.communicate(timeout=180)[0]
        assert process.returncode and not alive(family)
    assert "Still waiting: rank 0 does not answer; rank 1 has waited" in printed and "has stalled" in printed, printed
    assert (tmp_path / "stop.stalled").exists()


@pytest.mark.parametrize("redirection", ["| head -n 1", "> /dev/full"])
def test_a_lost_stdout_loses_no_run(redirection, tiny, tmp_path):
    flags = f"{tiny} {NANO} --num_workers 1 --output_dir {tmp_path}"
    command = f"set -o pipefail; {sys.executable} {ROOT}/main_pretrain.py {flags} {redirection}"
    with started(["bash", "-c", command], None) as (process, _):
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 0, printed
    text = (tmp_path / "log.txt").read_text()
    assert "can no longer be written" in text
    assert "Data: " in text and "Encoder: " in text and checkpoint(tmp_path)["epoch"] == 2


def test_a_run_that_starts_without_stdout_and_stderr_has_its_log(tiny, tmp_path):
    command = f"{sys.executable} {ROOT}/main_pretrain.py {tiny} {NANO} --knn_images 0 --output_dir {tmp_path} >&- 2>&-"
    finish(["bash", "-c", command])
    assert "Encoder: " in (tmp_path / "log.txt").read_text() and checkpoint(tmp_path)["epoch"] == 2
