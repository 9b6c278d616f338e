"""The code that only runs on CUDA, under the mocks of pretend_cuda.py. None of this is a run on a GPU."""

import json
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import preloaded
import pytest
import torch
from PIL import Image
from running import (
    METHODS,
    NANO,
    ROOT,
    SMALL_MOCO,
    SMALL_RESNET,
    TEACHER,
    checkpoint,
    losses,
    metrics,
    on_ranks,
    run,
)

from selfsight.utils.cluster.sharding import shard, whole
from selfsight.utils.optim import OptimizerOptions
from selfsight.utils.optim.optimizer import build_optimizer, set_lr_and_decay
from selfsight.utils.optim.skipping import step_and_undo

pytestmark = pytest.mark.xdist_group("cuda_path")
RUNS = {name: ("pretrain", f"{flags} --knn_images 8") for name, flags in METHODS.items()} | {
    "muon": ("pretrain", f"{NANO} -opt muon --decorrelation 0.3 --ema 0.9 --max_grad_norm 1 --knn_images 0"),
    "spark-resnet": ("pretrain", f"{SMALL_RESNET} --img_size 64 --decoder_dim 32 --knn_images 0"),
    "moco-resnet": ("pretrain", f"-m test_resnet {SMALL_MOCO} --base_lr 0.1 --knn_images 0"),
    "finetune": ("finetune", f"{NANO} --ema 0.9"),
    "finetune-partial": ("finetune", f"--config few_labels --no_closed_form --pretrained {TEACHER}"),
    "finetune-convnet": ("finetune", "-m test_efficientnet -opt sgd"),
    "lincls": ("lincls", f"{NANO} --pretrained random --head bn_linear --knn"),
    "lincls-attentive": ("lincls", f"{NANO} --pretrained random --head attentive --balance_classes"),
    "lincls-cached": ("lincls", f"{NANO} --pretrained random --cache_features --lr 0.1 1"),
}
PRECISIONS = ("bf16", "fp16")
# Precision changes the training loop's waits, not a method's: every run meets fp16's loss scaler, and each script bf16.
CASES = [f"{name}-fp16" for name in RUNS] + [f"{name}-bf16" for name in ("muon", "finetune", "lincls")]


def launch(python, mock_name, folder, runs):
    (folder / "runs.json").write_text(json.dumps(runs))
    python(ROOT / "tests" / "support" / "cuda_path.py", mock_name, folder / "runs.json", folder / "results.json")
    results = json.loads((folder / "results.json").read_text())
    if isinstance(results, str):
        pytest.skip(results)
    return results


def every_run(flags, folder):
    return {
        f"{name}-{precision}": [
            script,
            f"{flags} {own} --precision {precision} --output_dir {folder}/{name}-{precision}",
            {},
        ]
        for name, (script, own) in RUNS.items()
        for precision in PRECISIONS
    }


@pytest.fixture(scope="module")
def on_two_gpus(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_gpus")
    flags = f"{tiny} --device cuda --gpu 0 0 --dist_backend gloo --sbn --max_epoch 1 -accu 2"
    runs = every_run(flags, folder)
    return launch(partial(on_ranks, 2), "pretend_device", folder, {case: runs[case] for case in CASES})


@pytest.fixture(scope="module")
def on_one_gpu(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_gpu")
    flags = f"{tiny} --device cuda --knn_images 0"
    runs = {fault: ["pretrain", f"{flags} {NANO}", {"plant": fault}] for fault in ("read", "upload", "mix")}
    runs["whole"] = ["pretrain", f"{flags} {NANO}", {}]
    runs["stopped"] = ["pretrain", f"{flags} {NANO}", {"stop": 2}]
    runs["dry"] = ["pretrain", f"{flags} {NANO} --dry_run", {}]
    for optimizer in ("adamw", "sgd", "lamb", "lars", "muon"):
        convnet = f"{flags} -m test_resnet --method simmim -opt {optimizer} --ema 0.9 --eval_epoch 1 --batch_size 32"
        runs[f"skip-{optimizer}"] = ["pretrain", convnet, {"nan": [0, 2, 3]}]
    few, images = f"--config few_labels --pretrained {TEACHER}", tiny.split()[1]
    Image.fromarray(np.eye(28, dtype=np.uint8)).save(folder / "mask.png")
    (folder / "masks.csv").write_text(
        "path,mask\n" + "".join(f"{path},mask.png\n" for path in sorted(Path(images).glob("val/*/*")))
    )
    runs["spread"] = ["finetune", f"{tiny} --device cuda {few} --root {images}/val --unlabelled {images} --folds 2", {}]
    masks = f"--task segment --root {folder}/masks.csv --unlabelled {images} --folds 0 --max_epoch 1"
    runs["unimatch"] = ["finetune", f"{tiny} --device cuda {NANO} --img_size 16 {masks}", {}]
    for name, job in runs.items():
        job[1] += f" --output_dir {folder}/{name}"
    runs["resumed"] = ["pretrain", f"{runs['stopped'][1]} --resume auto", {}]
    weights = f"--pretrained {folder}/whole/encoder {' '.join(tiny.split()[:2])} --num_workers 0"
    runs["predict"] = ["predict", f"{weights} --device cuda --output {folder}/features.npz", {}]
    runs["pick"] = ["pick", f"{weights} --device cuda --count 3 --output {folder}/picked.csv", {}]
    return folder, launch(preloaded.python, "pretend_device", folder, runs)


def first_epoch(result):
    assert result["status"] == 0, result["printed"]
    timeline = result["timeline"]
    return timeline[timeline.index("begin epoch") + 1 : timeline.index("end epoch")]


def busy_gpu(steps):
    """Each step is queued before the host waits for the one before, and nothing else ever waits."""
    step, wait = ["begin step", "end step"], ["wait: an event"]
    return step + (steps - 1) * (step + wait) + wait


@pytest.mark.parametrize("case", CASES)
def test_the_only_wait_of_a_step_comes_after_the_next_is_queued(case, on_two_gpus):
    assert first_epoch(on_two_gpus[case]) == busy_gpu(2)
    assert re.search(r"images/s  MFU \d+%", on_two_gpus[case]["printed"])


def test_planted_waits_and_mixed_devices_are_found(on_one_gpu):
    _, results = on_one_gpu
    assert first_epoch(results["whole"]) == busy_gpu(4)
    assert first_epoch(results["read"]).count("wait: aten._local_scalar_dense.default") == 4
    assert first_epoch(results["upload"]).count("wait: a blocking copy to the GPU") == 4
    assert results["mix"]["status"] == 1 and "on the same device" in results["mix"]["printed"]


def test_a_stop_saves_the_step_that_was_queued_ahead_too(on_one_gpu):
    folder, results = on_one_gpu
    assert "Saved step 3 " in results["stopped"]["printed"] and "at step 3" in results["resumed"]["printed"]
    assert losses(folder / "stopped") == losses(folder / "whole")
    for part in ("model", "optimizer"):
        torch.testing.assert_close(*(checkpoint(folder / name)[part] for name in ("stopped", "whole")), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb", "lars", "muon"])
def test_a_step_that_the_device_skips_changes_nothing(optimizer, on_one_gpu):
    folder, results = on_one_gpu
    assert "The run ended in 2 steps" in results[f"skip-{optimizer}"]["printed"]
    assert [line["skipped_steps"] for line in metrics(folder / f"skip-{optimizer}")] == [1, 2]
    before, after = (checkpoint(folder / f"skip-{optimizer}", epoch) for epoch in ("0001", "0002"))
    for state in (*before["optimizer"].values(), *after["optimizer"].values()):
        state.pop("group_step", None)
    for part in ("model", "ema", "optimizer"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
    assert not torch.equal(after["model"]["pred.weight"], after["ema"]["pred.weight"])  # the good step was taken


def test_the_dry_run_and_predict(on_one_gpu):
    _, results = on_one_gpu
    assert "GPU-hours" in results["dry"]["printed"] and "1.0 GB on a GPU" in results["dry"]["printed"]
    assert "Wrote 90 images" in results["predict"]["printed"]


def test_picking_and_learning_from_unlabelled_images(on_one_gpu):
    _, results = on_one_gpu
    assert "Wrote 3 images" in results["pick"]["printed"] and "predicted classes" in results["spread"]["printed"]
    assert first_epoch(results["unimatch"]) == busy_gpu(4)


@pytest.fixture(scope="module")
def under_cuda_autocast(clothes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("autocast")
    (folder / "few.csv").write_text(
        "".join(f"{file},{file.parent.name}\n" for file in sorted(clothes.glob("val/b*/*")))
    )
    flags = f"--root {folder}/few.csv --img_dim 1 --img_size 32 --batch_size 8 -accu 1 --max_epoch 1 --num_workers 0"
    runs = every_run(flags, folder)
    runs["dtype"] = ["pretrain", f"{flags} {NANO} --precision bf16 --output_dir {folder}/dtype", {"plant": "dtype"}]
    return folder, flags, launch(preloaded.python, "cuda_autocast_on_cpu", folder, runs)


@pytest.mark.parametrize("name", RUNS)
def test_forward_and_backward_under_cudas_autocast_follow_fp32(name, under_cuda_autocast):
    folder, flags, results = under_cuda_autocast
    run(RUNS[name][0], f"{flags} {RUNS[name][1]} --output_dir {folder}/{name}")
    for precision in PRECISIONS:
        result = results[f"{name}-{precision}"]
        assert result["status"] == 0, result["printed"]
        if precision == "fp16" and "overflowed" in result["printed"]:  # routine while the loss scale is at its start
            continue
        found, expected = metrics(folder / f"{name}-{precision}")[-1], metrics(folder / name)[-1]
        assert found["loss"] == pytest.approx(expected["loss"], rel=0.05)
        assert 0 < abs(math.log(found["grad_norm"] / expected["grad_norm"])) < 0.3


def test_a_planted_dtype_fault_is_found(under_cuda_autocast):
    result = under_cuda_autocast[2]["dtype"]
    assert result["status"] == 1 and "index_copy" in result["printed"]


def test_a_skipped_step_of_sgd_is_undone_on_shards(request):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    layer = torch.nn.Linear(3, 2)
    shard(layer, torch.device("cpu"))
    optimizer, start = build_optimizer(layer, OptimizerOptions("sgd")), whole(layer.weight).clone()
    set_lr_and_decay(optimizer, 0.5, 0)
    for value in (math.nan, 1.0):
        optimizer.zero_grad()
        layer(torch.full((1, 3), value)).sum().backward()
        step_and_undo(optimizer, torch.tensor(math.isnan(value)))
    assert torch.equal(whole(layer.weight), start - 0.5)
