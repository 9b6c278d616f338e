"""Through real torchrun: more ranks change nothing, and one rank's trouble is everyone's."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from running import (
    METHODS,
    NANO,
    ROOT,
    assert_same_losses,
    assert_same_run,
    checkpoint,
    cold_torchrun,
    finish,
    free_port,
    metrics,
    plan,
    resumed_steps,
    run,
    torchrun,
    torchrun_command,
)


def test_ranks_passes_workers_and_sharding_give_the_same_losses(tiny, tmp_path):
    def job(name, flags="", **faults):
        return "pretrain", f"{tiny} {NANO} --base_lr 0.02 --output_dir {tmp_path}/{name} {flags}", faults

    torchrun(1, job("one"), job("halves", "--batch_size 8 -accu 2 --num_workers 1"))
    printed = torchrun(
        2,
        job("two", "--num_workers 2"),
        job("two-halves", "--batch_size 8 -accu 2"),
        job("sharded", "--fsdp --batch_size 8 -accu 2"),
        job("resumed", stop=6, rank=1),
        job("resumed", "--resume auto"),
        job("to-one", stop=6, rank=0),
        job("sharded-to-one", "--fsdp", stop=6),
        job("to-sharded", stop=6),
        job("to-sharded", "--resume auto --fsdp"),
    )
    for name in ("to-one", "sharded-to-one"):
        printed += run(*job(name, "--resume auto --batch_size 4 -accu 4")[:2])
    assert resumed_steps(printed) == [6] * 4
    assert_same_run(tmp_path / "two", tmp_path / "resumed")
    for folder in tmp_path.iterdir():
        assert_same_losses(tmp_path / "one", folder)
        assert metrics(folder)[0]["knn_acc1"] == metrics(tmp_path / "one")[0]["knn_acc1"]
        assert metrics(folder)[1]["grad_norm"] == pytest.approx(metrics(tmp_path / "one")[1]["grad_norm"], rel=1e-3)


def test_every_method_and_script_resumes_exactly_on_two_ranks(tiny, tmp_path):
    runs = {name: ("pretrain", f"{flags} --knn_images 10") for name, flags in METHODS.items()}
    for name in ("mae", "cross", "simmim", "fastmim"):  # Their ranks share only gradients, as in the test above.
        del runs[name]
    runs["finetune"] = ("finetune", f"{NANO} --ema 0.8 --base_lr 0.02 --max_grad_norm 0.5")
    runs["sharded"] = ("finetune", f"{runs['finetune'][1]} --fsdp")
    for name in ("dinov2", "distill"):
        # Adam would turn the rounding of a gradient near zero into a whole step, and hide a real difference.
        runs[name] = ("pretrain", f"{runs[name][1]} -opt sgd --base_lr 0.2")
        runs[f"{name}-sharded"] = ("pretrain", f"{runs[name][1]} --fsdp")
    runs["batch-norm"] = ("finetune", "-m test_resnet --ema 0.8")
    runs["probe"] = ("lincls", f"{NANO} --pretrained random --lr 0.1 1 --cache_features")
    jobs = []
    for name, (script, flags) in runs.items():
        broken = f"{tiny} {flags} --output_dir {tmp_path}/{name}-broken --resume auto"
        jobs += [
            (script, f"{tiny} {flags} --output_dir {tmp_path}/{name}"),
            (script, broken, {"stop": 6}),
            (script, broken),
        ]
    printed = cold_torchrun(2, *jobs)
    assert resumed_steps(printed) == [6] * len(runs)
    for name in runs:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-broken")

    assert_same_losses(tmp_path / "finetune", tmp_path / "sharded")
    for name in ("dinov2", "distill"):
        assert_same_losses(tmp_path / name, tmp_path / f"{name}-sharded")
        torch.testing.assert_close(
            *(checkpoint(tmp_path / one)["model"] for one in (name, f"{name}-sharded")), atol=1e-5, rtol=0
        )
    plain, sharded = (metrics(tmp_path / name)[-1] for name in ("finetune", "sharded"))
    assert sharded["ema_val_loss"] == pytest.approx(plain["ema_val_loss"], abs=1e-4)
    assert sharded["ema_val_loss"] != sharded["val_loss"]
    run("lincls", f"{tiny} {runs['probe'][1]} --output_dir {tmp_path}/probe-alone")
    assert_same_losses(tmp_path / "probe-alone", tmp_path / "probe")


def test_dinov2s_targets_do_not_depend_on_how_the_batch_is_split(tiny, tmp_path):
    """In one step, before KoLeo, which stays within a micro-batch, can move the weights apart."""
    flags = f"{tiny} {METHODS['dinov2']} --drop_path 0 --max_epoch 1 --knn_images 0 --output_dir {tmp_path}"
    kinds = {"centring": "", "sinkhorn": "--targets sinkhorn --separate_heads"}
    torchrun(
        2, *(("pretrain", f"{flags}/{name}-split {extra} --batch_size 20 -accu 3") for name, extra in kinds.items())
    )
    for name, extra in kinds.items():
        run("pretrain", f"{flags}/{name} {extra} --batch_size 60")
        whole, split = (metrics(tmp_path / folder)[0] for folder in (name, f"{name}-split"))
        assert [split[key] for key in ("global", "local", "patch")] == pytest.approx(
            [whole[key] for key in ("global", "local", "patch")], rel=1e-5
        )
        torch.testing.assert_close(
            *(checkpoint(tmp_path / one)["model"]["patch_centre"] for one in (name, f"{name}-split"))
        )


def test_three_ranks_count_each_image_once_and_resume_exactly(tiny, clothes, finetuned, tmp_path):
    for name in ("bag", "boot"):
        (tmp_path / "pair" / name).mkdir(parents=True)
        shutil.copy(min((clothes / "val" / name).iterdir()), tmp_path / "pair" / name)
    evaluation = f"--eval --pretrained {finetuned}/checkpoint_last.pth --num_workers 0 --output_dir {tmp_path}/scores"
    evaluations = [("finetune", f"{evaluation} --root {root}") for root in (clothes, tmp_path / "pair")]
    training = f"{tiny} {NANO} --batch_size 15 --output_dir {tmp_path}"
    torchrun(
        3,
        *evaluations,
        ("pretrain", f"{training}/whole"),
        ("pretrain", f"{training}/broken", {"stop": 3}),
        ("pretrain", f"{training}/broken --resume auto"),
    )
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    for job in evaluations:
        run(*job)
    lines = metrics(tmp_path / "scores")
    assert [line["val_images"] for line in lines] == [25, 2, 25, 2]
    assert lines[:2] == [pytest.approx(line, abs=1e-5) for line in lines[2:]]


def test_the_classic_command_line(clothes, tmp_path):
    flags = (
        f"--cuda -dist --dataset custom --root {clothes} -m vit_t --resume None --batch_size 16 -accu 1 --img_size 32 "
        "--patch_size 16 --max_epoch 2 --wp_epoch 1 --eval_epoch 1 -opt adamw -lrs cosine --base_lr 0.00015 "
        "--min_lr 0 -wd 0.05 --mask_ratio 0.75 --norm_pix_loss --tfboard"
    )
    env = os.environ | {"SELFSIGHT_CACHE": str(tmp_path)}
    printed = finish([*torchrun_command(2), ROOT / "main_pretrain.py", *flags.split()], cwd=tmp_path, env=env)
    assert printed.count("Listing") == 1 and printed.count("epoch 2/2") == 1
    assert printed.count("Using the CPU") == 1
    assert checkpoint(tmp_path / "weights" / "custom" / "vit_t")["step"] == 8


def test_a_mistake_is_named_once_for_all_ranks(tiny, tmp_path):
    printed = torchrun(2, ("pretrain", f"{tiny} {NANO} --batch_size 15 --output_dir {tmp_path}/run"), succeeds=False)
    assert printed.count("ERROR (rank") == printed.count("Use 14 or 16") == 1
    assert not (tmp_path / "run").exists()


def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(tiny, tmp_path):
    printed = torchrun(2, ("finetune", f"{tiny} -m test_resnet --output_dir {tmp_path}", {"nan": 2, "rank": 1}))
    assert printed.count("Step 3 skipped in every process") == 1
    assert [line.get("skipped_steps") for line in metrics(tmp_path)] == [1, None]
    assert checkpoint(tmp_path)["model"]["encoder.bn1.num_batches_tracked"] == 7


def test_one_ranks_failure_ends_a_job_whose_other_rank_hangs(tiny, tmp_path):
    """No launcher is there to kill it: the two are started by hand."""
    job = plan(("pretrain", f"{tiny} {NANO} --output_dir {tmp_path}", {"crash": 2, "rank": 1, "hang": 2}))
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    hanging = subprocess.Popen([sys.executable, *job], env=env | {"RANK": "0"}, stdout=subprocess.DEVNULL)
    try:
        printed = finish([sys.executable, *job], env=env | {"RANK": "1"}, succeeds=False)
        assert hanging.wait(60) == 1
    finally:
        hanging.kill()
    assert "ERROR (rank 1, faults.py:" in printed and "planted in a test" in (tmp_path / "log.txt").read_text()


def test_max_restarts_continues_after_a_kill(tiny, tmp_path):
    flags = f"{tiny} {NANO} --num_workers 1 --save_steps 3 --resume auto --output_dir {tmp_path}"
    jobs = [("pretrain", f"{flags}/whole"), ("pretrain", f"{flags}/killed", {"kill": 7, "rank": 1})]
    assert resumed_steps(cold_torchrun(2, *jobs, options=["--max-restarts=1"])) == [8, 6]
    assert_same_run(tmp_path / "whole", tmp_path / "killed")
