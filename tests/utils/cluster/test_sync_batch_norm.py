"""SyncBatchNorm makes several ranks compute what one large batch does, without waiting for the device."""

import pytest
import torch
from building import ALL, build_method, make_batch
from running import ROOT, SMALL_MOCO, SMALL_RESNET, checkpoint, losses, metrics, on_ranks, run, torchrun
from torch._dynamo.testing import CompileCounter

from selfsight.utils.cluster.sync_batch_norm import SyncBatchNorm, synchronise_batch_norms

WITH_BATCH_NORM = [case for case in ALL if case.startswith(("moco", "spark")) or "net" in case]


def test_layers_on_two_ranks_are_batch_norm_on_the_whole_batch():
    assert on_ranks(2, ROOT / "tests" / "support" / "sync_batch_norm_on_ranks.py").count("statistics agree") == 2


def synchronised_on_meta(case):
    with torch.device("meta"):
        method = build_method(*ALL[case])
        synchronise_batch_norms(method, 2)
        batch = make_batch(method, ALL[case][1])
    assert any(isinstance(part, SyncBatchNorm) for part in method.modules())
    return method, batch


@pytest.mark.parametrize("case", WITH_BATCH_NORM)
def test_neither_forward_nor_backward_reads_a_value(case):
    method, batch = synchronised_on_meta(case)
    method.before_step([batch], 0.5)
    method(batch)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in method.parameters() if parameter.requires_grad)


def test_moco_compiles_into_its_two_graphs():
    torch.compiler.reset()
    (method, batch), counter = synchronised_on_meta("moco-resnet"), CompileCounter()
    method.compile(backend=counter, fullgraph=True, dynamic=False)
    method.before_step([batch], 0.5)
    method(batch)["loss"].backward()
    assert counter.frame_count == 2


def test_runs_on_two_ranks_are_the_run_on_one_and_older_runs_go_on_as_they_began(tiny, tmp_path):
    shared = f"{tiny} --knn_images 0 --max_epoch 1 -opt sgd --base_lr 0.01"
    methods = {"moco": f"-m test_resnet {SMALL_MOCO}", "spark": f"{SMALL_RESNET} --img_size 64 --decoder_dim 32"}
    for name, flags in methods.items():
        run("pretrain", f"{shared} {flags} --output_dir {tmp_path}/{name}-one")
    moco = f"{shared} {methods['moco']} --output_dir {tmp_path}"
    # A checkpoint of the first release: it asks for --sbn, which then had no effect on the CPU.
    run("pretrain", f"{moco}/old --max_hours 1e-9")
    old = checkpoint(tmp_path / "old")
    assert old.pop("syncs_on_cpu") and old["settings"]["sbn"] and old["step"] == 0
    torch.save(old, tmp_path / "old" / "checkpoint_last.pth")

    jobs = [("pretrain", f"{shared} {flags} --output_dir {tmp_path}/{name}-two") for name, flags in methods.items()]
    resume = ("pretrain", f"{moco}/old --resume auto --sbn")
    printed = torchrun(2, *jobs, ("pretrain", f"{moco}/apart --no_sbn"), (*resume, {"stop": 2}), resume)
    for name in methods:
        one, two = (metrics(tmp_path / f"{name}-{ranks}")[-1] for ranks in ("one", "two"))
        assert two["loss"] == pytest.approx(one["loss"], rel=1e-4)
        assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=5e-3)
    assert losses(tmp_path / "apart") != pytest.approx(losses(tmp_path / "moco-one"), rel=1e-3)
    assert losses(tmp_path / "old") == losses(tmp_path / "apart") and printed.count("began without SyncBatchNorm") == 2
