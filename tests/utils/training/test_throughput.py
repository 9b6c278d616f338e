"""What keeps a GPU busy without a flag: workers, micro-batches, compilation, and the reports about them."""

import itertools
import multiprocessing
import os
import re
import time
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import yaml
from building import ALL, build_method, make_batch
from hypothesis import given
from hypothesis import strategies as st
from running import METHODS, NANO, ROOT, assert_same_run, checkpoint, metrics, refused, run, torchrun
from torch._dynamo.testing import CompileCounter

from selfsight.data.loading.loader import BatchMaker
from selfsight.models.encoders.build import EncoderSpec
from selfsight.utils.cluster.cores import default_workers
from selfsight.utils.cluster.device import Compute
from selfsight.utils.settings.micro_batches import fewest_micro_batches
from selfsight.utils.training.compiling import compile_objective, keep_compiled_code_in
from selfsight.utils.training.flops import flop_counter, peak_flops


@pytest.fixture
def machine(monkeypatch):
    """Sets what the system says about this process's cores."""

    def describe(cores, *, slurm=None, quota=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores))
        monkeypatch.setenv("SLURMD_NODENAME", "a")
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(slurm or ""))
        monkeypatch.setattr("joblib.cpu_count", lambda: quota or len(cores))

    return describe


@pytest.mark.parametrize(
    ("ranks", "limits", "workers"),
    [
        ([("a", range(96))] * 8 + [("b", range(96))] * 8, {}, 11),  # the README's job
        ([("a", range(12 * rank, 12 * rank + 12)) for rank in range(8)], {}, 11),  # srun binds each task
        ([("a", range(192))] * 8, {"slurm": 48}, 5),  # nothing holds the job to its cores
        ([("a", range(64))], {"quota": 6}, 5),  # docker run --cpus 6
        ([("a", range(2))] * 4, {}, 1),
        ([("a", range(256))], {}, 24),
    ],
)
def test_workers_follow_the_cores_of_a_rank(ranks, limits, workers, machine):
    machine(ranks[0][1], **limits)
    assert default_workers(SimpleNamespace(gather=lambda own: [(node, set(cores)) for node, cores in ranks])) == workers


def test_default_workers_fit_into_shared_memory(tiny, machine, tmp_path, monkeypatch):
    machine(range(12))
    flags = f"{tiny.replace(' --num_workers 0', '')} {NANO} --knn_images 0 --output_dir {tmp_path}"
    batch = 16 * (32 * 32 + 16 * 8)  # bytes: pixels and shuffles
    for workers, batches in ((2, 2 * 5), (0, 5)):
        monkeypatch.setattr("shutil.disk_usage", lambda _, free=batches * batch: namedtuple("Usage", "free")(free))
        printed = run("pretrain", f"{flags}/{workers}")
        assert f"room for {workers} loader workers for each process, though there are cores for 11" in printed
        assert f"loader workers on each: {workers}" in printed
    assert "num_workers" not in yaml.safe_load((tmp_path / "2" / "config.yaml").read_text())


def test_a_starved_run_says_so_once_and_a_fed_one_never(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.utils.training.meter.WINDOW_STEPS", 2)
    monkeypatch.setattr("selfsight.utils.training.meter.WINDOW_SECONDS", 0)
    flags, load = f"{tiny} {NANO} --knn_images 0 --output_dir {tmp_path}", BatchMaker.__getitem__
    clock, now = itertools.count(), [0.0]

    def slow_load(self, request):
        now[0] += seconds
        return load(self, request)

    monkeypatch.setattr(
        "selfsight.utils.training.loop.time",
        SimpleNamespace(monotonic=time.monotonic, perf_counter=lambda: now[0] + next(clock) / 1e6),
    )
    monkeypatch.setattr(BatchMaker, "__getitem__", slow_load)
    monkeypatch.setattr(
        "selfsight.utils.training.trainer.set_lr_and_decay", lambda *_: now.__setitem__(0, now[0] + 1)
    )  # a step takes a second
    seconds = 1
    printed = run("pretrain", f"{flags}/starved")
    assert printed.count("Rank 0 waits for data 50% of the time") == 1 and "tools.pack" in printed
    seconds = 0.1
    assert "waits for data" not in run("pretrain", f"{flags}/fed")


def test_evaluation_keeps_its_workers(tiny, tmp_path, monkeypatch):
    flags = f"{tiny} {NANO} --max_epoch 4 --eval_epoch 1 --output_dir {tmp_path}"
    run("finetune", f"{flags}/alone")
    fork, forks = os.fork, []
    monkeypatch.setattr("multiprocessing.context._default_context._actual_context", multiprocessing.get_context("fork"))
    monkeypatch.setattr("os.fork", lambda: forks.append(None) or fork())
    run("finetune", f"{flags}/workers --num_workers 1")
    # The search for copies, training, the first evaluation, all the others, and the training images' features.
    assert len(forks) == 5 and not multiprocessing.active_children()
    assert_same_run(tmp_path / "alone", tmp_path / "workers")


@given(per_rank=st.integers(1, 600), ranks=st.integers(1, 64), limit=st.integers(1, 300))
def test_micro_batches_are_the_largest_that_fit_and_divide(per_rank, ranks, limit):
    largest = max(size for size in range(1, limit + 1) if per_rank % size == 0)
    assert fewest_micro_batches(per_rank * ranks, ranks, limit) * largest == per_rank


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*ep.yaml")), ids=lambda path: path.stem)
def test_published_recipes_keep_their_split_on_eight_gpus_and_take_fewer_micro_batches_on_more(path):
    recipe = yaml.safe_load(path.read_text())
    effective, limit = recipe["batch_size"] * recipe["grad_accumulate"], recipe["max_batch_per_gpu"]
    counts = [fewest_micro_batches(effective, ranks, limit) for ranks in (8, 16)]
    assert counts == [recipe["grad_accumulate"], max(recipe["grad_accumulate"] // 2, 1)]


def split(folder):
    settings = checkpoint(folder)["settings"]
    return settings["batch_size"], settings["grad_accumulate"]


def test_the_limit_gives_way_to_a_typed_split_and_follows_the_ranks_on_resume(clothes, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("batch_size: 16\ngrad_accumulate: 2\nmax_batch_per_gpu: 10\nmax_epoch: 2\nknn_images: 0")
    flags = f"--config {recipe} --root {clothes} {NANO} --img_size 32 --num_workers 0 --output_dir {tmp_path}"
    for number, (typed, expected) in enumerate(
        [("", (8, 4)), ("--batch_size 24", (24, 2)), ("-accu 1", (16, 1)), ("-accu 3 --max_batch_per_gpu 12", (12, 4))]
    ):
        run("pretrain", f"{flags}/{number} {typed}", stop=2)
        assert split(tmp_path / str(number)) == expected
    torchrun(2, ("pretrain", f"--output_dir {tmp_path}/0 --resume auto --num_workers 0"))
    assert split(tmp_path / "0") == (16, 2)


def test_messages_about_a_split_name_the_limit(tiny, tmp_path):
    flags = f"{tiny} {METHODS['moco']} --max_batch_per_gpu 16 --output_dir {tmp_path}/run"
    assert "batch of 17 into single images" in refused("pretrain", f"{flags} --batch_size 17")
    assert "--batch_size 64 --grad_accumulate 1 --max_batch_per_gpu 16" in refused("pretrain", f"{flags} -accu 8")
    assert "into 17 micro-batches of 2, which is slow" in run("pretrain", f"{flags} --batch_size 34", stop=2)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("pretrain", f"{METHODS['moco']} --ema 0.9 --eval_epoch 1 --num_workers 1"),
        ("finetune", f"{NANO} --max_batch_per_gpu 4"),
        ("lincls", f"{NANO} --pretrained random --cache_features --knn --eval_epoch 1"),
    ],
)
def test_a_dry_run_writes_nothing_and_foretells_the_disk(script, flags, tiny, tmp_path):
    flags = f"{tiny} {flags} --output_dir {tmp_path}/run --tfboard --stop_file {tmp_path}/stop"
    printed = run(script, f"{flags} --dry_run")
    assert not files_in(tmp_path)
    assert (
        f"16 = 1 processes × {'4 micro-batches × 4' if script == 'finetune' else '1 micro-batches × 16'} images"
        in printed
    )
    assert re.search(
        r"Peak memory: \d.*\n.*Speed: \d+ images/s.*\n.*about 0:\S+ for 8 steps and 2 evaluations", printed
    )

    run(script, flags)
    count, size = re.search(r"with (\d+) checkpoints of (\S+) MB", printed).groups()
    assert int(count) == len(list(tmp_path.glob("run/*.pth")))
    assert float(size) == pytest.approx((tmp_path / "run" / "checkpoint_last.pth").stat().st_size / 2**20, rel=0.06)
    before = files_in(tmp_path)
    assert "already holds a run" in refused(script, f"{flags} --dry_run")
    assert "for 4 steps and 1 evaluations" in run(script, f"{flags} --dry_run --resume auto --max_epoch 3")
    run(script, f"{flags} --dry_run --overwrite")
    assert files_in(tmp_path) == before


def test_a_dry_run_finds_what_would_end_the_run(tiny, tmp_path):
    flags = f"{tiny} {NANO} --dry_run --output_dir {tmp_path}/run"
    assert "--max_batch_per_gpu 8" in refused("pretrain", flags, out_of_memory=0)
    assert "not finite" in refused("pretrain", flags, nan=0)
    assert "Keep one" in refused("pretrain", f"{flags} --eval")
    (tmp_path / "run").touch()
    assert "not a folder that this job may write to" in refused("pretrain", f"{flags}/inside")


def test_the_counted_arithmetic_of_a_step_is_the_textbooks():
    with torch.device("meta"):
        method = build_method("simmim", EncoderSpec("vit_b"), {})
        batch = make_batch(method, EncoderSpec("vit_b"))
    blocks = 12 * 197 * (12 * 768**2 + 2 * 197 * 768)  # multiply-adds: the linear layers, and attention
    embedding, head = 196 * 768 * 768, 120 * 768 * 768
    # Backward takes twice the forward pass, but the images need no gradient.
    assert flop_counter(method)(batch) == pytest.approx(2 * (3 * (blocks + head) + 2 * embedding), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", 0),
        ("NVIDIA RTX A1000", "bf16", 0),
        ("NVIDIA A100-SXM4-80GB", "fp32", 0),
    ],
)
def test_only_a_known_whole_gpu_has_a_peak(name, precision, tflops, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: name)
    assert peak_flops(Compute(torch.device("cuda", 0), precision)) == (tflops * 1e12 or None)


@pytest.mark.parametrize(
    ("case", "graphs"), [("mae", 3), ("moco-vit", 4), ("fastmim-resnet", 5), ("spark-convnext", 1)]
)
def test_equal_blocks_share_one_compiled_graph(case, graphs, monkeypatch):
    torch.compiler.reset()
    counter, compile_module = CompileCounter(), torch.nn.Module.compile
    monkeypatch.setattr(
        "torch.nn.Module.compile", lambda self, **kw: compile_module(self, backend=counter, fullgraph=True, **kw)
    )
    method = build_method(*ALL[case])
    compile_objective(method)
    for _ in range(2):
        batch = make_batch(method, ALL[case][1])
        method.before_step([batch], 0.5)
        method(batch)["loss"].backward()
    assert counter.frame_count == graphs


def test_compiled_code_outlives_the_job_unless_its_place_was_chosen(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    for before, after in ((default_cache_dir(), tmp_path / "kept"), (tmp_path / "chosen", tmp_path / "chosen")):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(before))
        keep_compiled_code_in(tmp_path / "kept")
        assert cache_dir() == str(after)


def test_sharded_bf16_follows_replicated_bf16(tiny, tmp_path):
    flags = f"{tiny} {NANO} --precision bf16 --max_epoch 1 --knn_images 0 --output_dir {tmp_path}"
    torchrun(2, ("pretrain", f"{flags}/replicated"), ("pretrain", f"{flags}/sharded --fsdp"))
    replicated, sharded = (metrics(tmp_path / name)[-1] for name in ("replicated", "sharded"))
    assert sharded["loss"] == pytest.approx(replicated["loss"], rel=0.01) and sharded["loss"] != replicated["loss"]
    assert sharded["grad_norm"] == pytest.approx(replicated["grad_norm"], rel=0.02)
    assert {tensor.dtype for tensor in checkpoint(tmp_path / "sharded")["model"].values()} == {torch.float32}
