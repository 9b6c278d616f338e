"""Signals, full disks, damaged files, twin jobs and steps that are not finite."""

import os
import resource
import shutil
import signal
import sys
import time

import psutil
import pytest
import torch
from running import (
    NANO,
    ROOT,
    alive,
    assert_same_run,
    checkpoint,
    flip_a_bit,
    metrics,
    refused,
    resumed_steps,
    run,
    started,
    torchrun_command,
)


def endless(tiny, folder):
    return f"{tiny} {NANO} --max_epoch 5000 --eval_epoch 5000 --num_workers 2 --output_dir {folder}".split()


@pytest.mark.parametrize(
    ("script", "number", "start_method"),
    [
        ("pretrain", signal.SIGTERM, "fork"),
        ("finetune", signal.SIGINT, "spawn"),
        ("lincls", signal.SIGTERM, "forkserver"),
    ],
)
def test_a_signal_to_the_whole_group_saves(script, number, start_method, tiny, tmp_path):
    code = f"import multiprocessing as m, main_{script} as s; m.set_start_method('{start_method}'); s.main()"
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, '{ROOT}'); {code}", "--pretrained", "random"]
    with started([*command, *endless(tiny, tmp_path)], "epoch 2/") as (process, family):
        for _ in range(3):  # launchers repeat themselves
            os.killpg(process.pid, number)
        printed = process.communicate(timeout=120)[0]
        assert process.returncode == 0 and "Traceback" not in printed and not alive(family), printed
    assert f"Saved step {checkpoint(tmp_path)['step']} " in printed and f"Stopped by {number.name}" in printed
    assert checkpoint(tmp_path)["step"] >= 8


def test_a_signal_during_start_up_is_a_clean_stop(tiny, tmp_path):
    with started([sys.executable, ROOT / "main_pretrain.py", *endless(tiny, tmp_path)], None) as (process, _):
        while not any("libtorch" in mapped.path for mapped in psutil.Process(process.pid).memory_maps()):
            time.sleep(0.01)
        process.terminate()
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and "--resume auto" in printed and checkpoint(tmp_path)["step"] == 0, printed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_save_when_torchrun_is_stopped_or_killed(number, tiny, tmp_path):
    with started([*torchrun_command(2), ROOT / "main_pretrain.py", *endless(tiny, tmp_path)], "epoch 2/") as (
        process,
        family,
    ):
        process.send_signal(number)
        printed = process.communicate(timeout=120)[0]
        assert len(family) == 6 and not alive(family)
    assert f"Saved step {checkpoint(tmp_path)['step']} " in printed


def test_a_live_job_blocks_its_folder_and_a_dead_one_does_not(tiny, tmp_path):
    flags = " ".join(endless(tiny, tmp_path))
    # The first epoch's checkpoint is written beside the second, and is sure to be on disk only when the third begins.
    with started([sys.executable, ROOT / "main_pretrain.py", *flags.split()], "epoch 3/") as (process, family):
        process.send_signal(signal.SIGSTOP)
        assert "Another job is writing" in refused("pretrain", f"{flags} --resume auto")
        process.kill()
        assert not alive(family)
    printed = run("pretrain", f"{flags} --resume auto --max_hours 1e-9")
    assert resumed_steps(printed)[0] >= 4 and "Stopped by --max_hours" in printed


def test_the_stop_file_is_answered_only_after_the_save(tiny, pretrained, tmp_path):
    flags = f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}/run --stop_file {tmp_path}/stop --resume auto"
    (tmp_path / "stop").touch()
    assert f"remove {tmp_path}/stop" in run("pretrain", flags)
    assert (tmp_path / "stop.saved").stat().st_mtime >= (tmp_path / "run" / "checkpoint_last.pth").stat().st_mtime
    for file in tmp_path.glob("stop*"):
        file.unlink()
    run("pretrain", flags)
    assert not (tmp_path / "stop.saved").exists()
    assert_same_run(pretrained, tmp_path / "run")


def test_timed_saves(tiny, tmp_path):
    refused("pretrain", f"{tiny} {NANO} --output_dir {tmp_path} --save_minutes 1e-9", out_of_memory=3)
    assert checkpoint(tmp_path)["step"] == 3


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [cut, flip_a_bit])
def test_resume_auto_passes_over_damaged_files(damage, pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    damage(folder / "checkpoint_last.pth")
    damage(folder / "checkpoint_0002.pth")
    assert "damaged" in refused("pretrain", f"--resume {folder}/checkpoint_last.pth")
    printed = run("pretrain", f"--output_dir {folder} --resume auto --num_workers 0")
    assert resumed_steps(printed) == [4] and "checkpoint_last.pth is damaged" in printed
    assert_same_run(pretrained, folder)
    for path in folder.glob("*.pth"):
        damage(path)
    assert "Every checkpoint" in refused("pretrain", f"--output_dir {folder} --resume auto")


def test_a_full_disk_leaves_the_last_checkpoint(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, limits[1]))  # writes past this fail, as on a full disk
    try:
        message = refused("pretrain", f"--output_dir {folder} --resume auto --max_epoch 3 --num_workers 0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some disk space" in message and not list(folder.glob("*.partial"))
    assert (folder / "checkpoint_last.pth").read_bytes() == (pretrained / "checkpoint_last.pth").read_bytes()
    run("pretrain", f"--output_dir {folder} --resume auto --max_epoch 3 --num_workers 0")
    assert [line["epoch"] for line in metrics(folder)] == [0, 1, 2, 3]


def test_five_bad_steps_in_a_row_stop_the_run_and_spoil_nothing(tiny, tmp_path):
    flags = f"{tiny} -m test_resnet --output_dir {tmp_path} --max_epoch 3"
    message = refused("finetune", flags, nan=[1, 2, 4, 5, 6, 7, 8])
    assert "up to step 9" in message and "--base_lr" in message
    saved = checkpoint(tmp_path)
    torch.testing.assert_close(saved["model"], checkpoint(tmp_path, "0001")["model"], rtol=0, atol=0)
    assert saved["step"] == 8 and metrics(tmp_path)[-1]["loss"] is None


@pytest.mark.parametrize("script", ["pretrain", "finetune"])
def test_weights_that_are_not_finite_are_never_saved(script, tiny, tmp_path):
    assert "not finite" in refused(script, f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}", spoil_weights=7)
    assert checkpoint(tmp_path)["step"] == 4
    if script == "pretrain":
        run("export", f"--pretrained {tmp_path}/encoder --output {tmp_path}/still-good")


def test_out_of_memory_suggests_flags_that_keep_the_effective_batch(tiny, tmp_path):
    message = refused("pretrain", f"{tiny} {NANO} --batch_size 15 -accu 2 --output_dir {tmp_path}", out_of_memory=1)
    assert "--batch_size 5 --grad_accumulate 6" in message


def test_resume_in_another_precision_and_with_other_micro_batches(tiny, pretrained, tmp_path):
    flags = f"--resume {pretrained}/checkpoint_0001.pth --output_dir {tmp_path} --num_workers 0"
    assert "16 (8 × 2 micro-batches)" in run("pretrain", f"{flags} --precision fp16 --batch_size 8")
    assert metrics(tmp_path)[-1]["loss"] == pytest.approx(metrics(pretrained)[-1]["loss"], rel=5e-3)
    assert resumed_steps(run("pretrain", f"--output_dir {tmp_path} --resume auto --max_epoch 3 --num_workers 0")) == [8]
