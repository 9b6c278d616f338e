"""What only a GPU can show. Run with: bash scripts/test.sh -m gpu"""

import pytest
import torch
from running import METHODS, NANO, assert_same_losses, assert_same_run, checkpoint, cold_torchrun, losses, metrics, run

from selfsight.utils.training.trainer import Trainer

pytestmark = pytest.mark.gpu
TWO_RANKS = "" if torch.cuda.device_count() > 1 else "--gpu 0 0 --dist_backend gloo"  # NCCL wants a GPU for each


@pytest.mark.parametrize("method", METHODS)
def test_half_precision_follows_the_cpu(method, tiny, tmp_path):
    flags = f"{tiny} {METHODS[method]} --drop_path 0 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/cpu --device cpu")
    for precision in ("auto", "fp16"):
        run("pretrain", f"{flags}/{precision} --device cuda --precision {precision} --num_workers 2")
        assert losses(tmp_path / precision)[0] == pytest.approx(losses(tmp_path / "cpu")[0], rel=0.1)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("pretrain", "--precision fp16"),
        ("pretrain", "-opt muon"),
        ("pretrain", METHODS["data2vec"]),
        ("finetune", "--ema 0.9"),
        ("lincls", "--pretrained random --cache_features --knn"),
    ],
)
def test_resume_is_exact_with_deterministic_kernels(script, flags, tiny, tmp_path):
    flags = f"{tiny} {NANO} {flags} --device cuda --deterministic --num_workers 2 --output_dir {tmp_path}"
    run(script, f"{flags}/whole")
    run(script, f"{flags}/broken", stop=3)
    run(script, f"{flags}/broken --resume auto")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_compiled_steps_follow_eager_ones(tiny, tmp_path):
    flags = f"{tiny} {NANO} --device cuda --output_dir {tmp_path}"
    run("pretrain", f"{flags}/eager")
    run("pretrain", f"{flags}/compiled --compile")
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), rel=0.01)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb", "lars", "muon"])
def test_a_skipped_step_changes_no_weight(optimizer, tiny, tmp_path):
    flags = f"{tiny} -m test_resnet --device cuda -opt {optimizer} --batch_size 32 --eval_epoch 1 --ema 0.9"
    run("finetune", f"{flags} --output_dir {tmp_path}", nan=[0, 2, 3])
    for part in ("model", "ema"):
        torch.testing.assert_close(checkpoint(tmp_path)[part], checkpoint(tmp_path, "0001")[part], rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_cuda_itself_finds_no_wait_in_a_step(method, tiny, tmp_path, monkeypatch):
    step = Trainer.step

    def watched_step(self, micro_batches, number, flags):
        torch.cuda.set_sync_debug_mode("error" if number else "default")  # the first step tries out cuDNN's kernels
        try:
            return step(self, micro_batches, number, flags)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", watched_step)
    run("pretrain", f"{tiny} {METHODS[method]} --device cuda --knn_images 0 --output_dir {tmp_path}")
    assert checkpoint(tmp_path)["step"] == 8


def test_nccl_and_fsdp(tiny, tmp_path):
    flags = f"{tiny} {NANO} --device cuda --precision fp32 --output_dir {tmp_path}"
    jobs = [
        ("pretrain", f"{flags}/plain", {"force_ddp": [] if torch.cuda.device_count() > 1 else 0}),
        ("pretrain", f"{flags}/sharded --fsdp", {"stop": 5}),
    ]
    cold_torchrun(min(torch.cuda.device_count(), 2), *jobs, ("pretrain", f"{flags}/sharded --fsdp --resume auto"))
    assert_same_losses(tmp_path / "plain", tmp_path / "sharded")


def test_sync_batch_norm_gives_spark_the_statistics_of_the_whole_batch(tiny, tmp_path):
    flags = f"{tiny} -m resnet18 --img_size 64 --decoder_dim 32 --device cuda --precision fp32 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/one")
    cold_torchrun(2, ("pretrain", f"{flags}/two {TWO_RANKS}"))
    assert metrics(tmp_path / "two")[1]["loss"] == pytest.approx(metrics(tmp_path / "one")[1]["loss"], rel=2e-3)
    one, two = (checkpoint(tmp_path / name)["model"]["densify_norms.0.running_var"] for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0.01, atol=1e-3)
