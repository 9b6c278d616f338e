"""Shortages are named for what they are, by-products cost no run, and inputs have limits."""

import errno
import os
import pwd
import resource
import shutil
import sys
import tracemalloc
from unittest import mock

import pytest
import torch
from running import NANO, ROOT, assert_same_run, checkpoint, finish, metrics, refused, run
from torch.utils.tensorboard import SummaryWriter

from selfsight import main_finetune, main_pretrain
from selfsight.data.readers.layouts import open_splits
from selfsight.utils.cache import cache_folder
from selfsight.utils.cluster.distributed import join
from selfsight.utils.cluster.ranks import RankInfo, find_rank
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation import features


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_by_products_cost_no_checkpoint(tiny, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.utils.runs.run_folder.cv2.imencode", full_disk)
    monkeypatch.setattr(SummaryWriter, "add_scalar", full_disk)
    printed = run("pretrain", f"{tiny} {NANO} --output_dir {tmp_path} --tfboard --eval_epoch 1")
    assert (
        "A picture could not be written: No space" in printed and printed.count("TensorBoard's events could not") == 1
    )
    assert_same_run(pretrained, tmp_path)


@pytest.mark.parametrize(
    "target", ["selfsight.utils.evaluation.monitor.write_timm", "selfsight.utils.runs.run_folder.RunFolder.add_metrics"]
)
def test_a_result_that_does_not_fit_the_disk_ends_the_run_after_a_save(target, tiny, pretrained, tmp_path):
    flags = f"{tiny} {NANO} --output_dir {tmp_path} --eval_epoch 1 --resume auto"
    run("pretrain", flags, stop=2)
    with mock.patch(target, full_disk):
        assert "No space left" in refused("pretrain", flags)
    assert checkpoint(tmp_path)["step"] == 4
    run("pretrain", flags)
    assert_same_run(pretrained, tmp_path)


def test_a_full_disk_in_a_tool_is_named(pretrained, tmp_path):
    with mock.patch("pathlib.Path.write_bytes", full_disk):
        assert "disk or its quota is full" in refused(
            "export", f"--pretrained {pretrained}/encoder --output {tmp_path}/a"
        )


def test_too_little_memory_is_not_called_damage(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "run")
    with mock.patch("torch.load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)):
        message = refused("pretrain", f"--output_dir {folder} --resume auto")
    assert "Out of memory" in message and "damaged" not in message and "--overwrite" not in message


def test_a_checkpoint_is_mapped_and_not_read_whole(pretrained):
    from selfsight.utils.runs.checkpoint_files import load_checkpoint

    saved = load_checkpoint(pretrained / "checkpoint_last.pth")
    with open("/proc/self/maps") as maps:
        spans = [
            line.split()[0].split("-") for line in maps if line.rstrip().endswith(f"{pretrained}/checkpoint_last.pth")
        ]
    assert any(int(low, 16) <= saved.state.model["encoder.cls_token"].data_ptr() < int(high, 16) for low, high in spans)


def test_few_file_descriptors_are_named(tiny, tmp_path):
    command = [
        sys.executable,
        ROOT / "main_pretrain.py",
        *f"{tiny} {NANO} --num_workers 2 --output_dir {tmp_path}".split(),
    ]
    printed = finish(command, succeeds=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16)))
    assert printed.count("ERROR") == 1 and "ulimit -n" in printed, printed


def test_a_user_without_a_home_gets_a_cache(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "SELFSIGHT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    assert cache_folder().is_absolute()


def test_features_do_not_keep_their_images_tokens(tiny, pretrained, tmp_path, monkeypatch):
    encode, sizes = features.extract_features, []

    def measured(*arguments, **options):
        for batch in encode(*arguments, **options):
            sizes.append(batch["features"].untyped_storage().nbytes() / len(batch["features"]))
            yield batch

    monkeypatch.setattr(features, "extract_features", measured)
    run("lincls", f"{tiny} --pretrained {pretrained}/encoder --eval --knn --output_dir {tmp_path}")
    assert set(sizes) == {96 * 4} and metrics(tmp_path)[0]["knn_acc1"] > 20


@pytest.mark.parametrize(
    "flag",
    [
        "num_classes",
        "img_size",
        "img_dim",
        "decoder_dim",
        "decoder_depth",
        "moco_mlp_dim",
        "seed",
        "max_epoch",
        "batch_size",
        "rep_aug",
    ],
)
def test_a_count_past_its_limit_is_refused_by_the_parser(flag):
    with pytest.raises(UserError, match="above the limit"):
        (main_finetune if flag == "rep_aug" else main_pretrain).build_parser().parse([f"--{flag}", "9" * 21])


def test_too_many_patches_are_refused(tiny, tmp_path):
    assert "limit of 65,536" in refused("pretrain", f"{tiny} {NANO} --img_size 16000 --output_dir {tmp_path}")


def test_an_endless_line_and_a_huge_file_are_not_read(clothes, tmp_path):
    shutil.copy(next(clothes.glob("val/*/*")), tmp_path / "huge.png")
    (tmp_path / "list.csv").write_text("huge.png,a\n" + "x" * 2**18)
    for name in ("list.csv", "huge.png"):
        os.truncate(tmp_path / name, 2**32)
    tracemalloc.start()
    with pytest.raises(UserError, match="line 2 is longer than the limit"):
        open_splits(f"{tmp_path}/list.csv")
    with pytest.raises(UserError, match="limit of 1 GB"):
        open_splits(f"{tmp_path}/huge.png").train.decode(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_codes_taken_for_class_indices_are_refused(tiny, clothes, tmp_path):
    paths = sorted(clothes.glob("train/*/*"))
    (tmp_path / "list.csv").write_text("".join(f"{path},{(1234, 1871)[n % 2]}\n" for n, path in enumerate(paths)))
    assert "a head of 1,872 classes" in refused(
        "finetune", f"{tiny} {NANO} --root {tmp_path}/list.csv --output_dir {tmp_path}/run --max_epoch 1"
    )


def test_a_files_name_stays_text_in_the_log(pretrained, clothes, tmp_path):
    root = shutil.copytree(clothes / "val" / "bag", tmp_path / "data")
    (root / "\x1b[2J\r\u202e\nERROR.png").write_bytes(b"x")
    printed = run(
        "predict", f"--pretrained {pretrained}/encoder --root {root} --output {tmp_path}/a.npz --num_workers 0"
    )
    assert r"\x1b[2J\r\u202e\nERROR.png" in printed and all(line.isprintable() for line in printed.split("\n"))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("predict", "--output /proc/a.csv"),
        ("export", "--output /proc/a"),
        ("pack", "--output /proc/a"),
        ("pretrain", "--stop_file /proc/stop"),
        ("pretrain", "--output_dir /proc/run"),
    ],
)
def test_a_place_that_cannot_be_written_is_found_at_the_start(script, flags):
    assert "may write to" in refused(script, f"{flags} {'' if script == 'export' else '--root nowhere'}")


def test_a_backend_that_fails_to_start_gives_its_own_cause():
    error = RuntimeError("NCCL error in: utils.cpp\nLast error:\nDuplicate GPU detected")
    with (
        mock.patch("torch.distributed.rendezvous", lambda *_, **__: iter([(torch.distributed.HashStore(), 0, 1)])),
        mock.patch("torch.distributed.init_process_group", side_effect=error),
        pytest.raises(UserError, match=r"nccl failed to start: .*Duplicate GPU detected"),
    ):
        join(RankInfo(launcher="flags"), torch.device("cuda"), url="env://", backend=None)


def test_srun_tells_the_local_rank_where_a_script_exports_only_the_rank(monkeypatch):
    slurm = {"STEP_NUM_TASKS": "20", "LOCALID": "3", "NODEID": "2", "STEP_TASKS_PER_NODE": "8(x2),4"}
    for name, value in ({"RANK": "19", "WORLD_SIZE": "20"} | {f"SLURM_{k}": v for k, v in slurm.items()}).items():
        monkeypatch.setenv(name, value)
    assert find_rank() == RankInfo(19, 20, 3, 4, "srun")
