"""What costs a GPU memory or kernels, counted on the CPU. None of this is a run on a GPU."""

import os
import re
import tempfile
from itertools import accumulate, chain
from pathlib import Path

import preloaded
import pytest
import torch
from running import NANO, ROOT, run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from selfsight.models.methods.teachers import EmaTeacher
from selfsight.utils.cluster.sync_batch_norm import SyncBatchNorm
from selfsight.utils.optim.averaging import move_towards
from selfsight.utils.training.compiling import keep_compiled_code_in
from selfsight.utils.training.trainer import Trainer


@pytest.mark.parametrize("chosen", [None, "/scratch/triton"])
def test_tritons_cache_stays_on_the_node_unless_it_is_set(chosen, tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": chosen} if chosen else {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "node"))
    keep_compiled_code_in(tmp_path / "home")
    assert Path(triton_cache_dir(0)).is_relative_to(chosen or tmp_path / "node")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch was built without CUDA")
def test_the_host_holds_only_the_batches_of_one_step_on_the_gpu(tiny, tmp_path):
    flags = f"{tiny} {NANO} --device cuda --batch_size 4 -accu 2 --max_epoch 1 --knn_images 0 --output_dir {tmp_path}"
    printed = preloaded.python(ROOT / "tests" / "support" / "held_batches.py", *flags.split())
    assert re.findall(r"held: (.*)", printed) == ["2, cuda:0"] * 16


class Kernels(TorchDispatchMode):
    """Counts as CUDA does. It fuses a foreach operator only if its lists agree in type, shapes and strides."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "_foreach_" in str(operator):
            lists = [value for value in args if isinstance(value, list)]
            tensors = [*chain(*lists), *(value for value in args if isinstance(value, torch.Tensor))]
            layouts = {tuple((tensor.shape, tensor.squeeze().stride()) for tensor in own) for own in lists}
            self.count += 1 if len(layouts) == len({tensor.dtype for tensor in tensors}) == 1 else len(lists[0])
        return operator(*args, **(kwargs or {}))


def test_averages_take_the_fused_kernels(tiny, tmp_path, monkeypatch):
    student = nn.Sequential(*(nn.Linear(2, 3) for _ in range(32)))
    teacher = EmaTeacher(dict(student.named_children()))
    with Kernels() as kernels:
        teacher.follow(student, torch.tensor(0.1))
    assert kernels.count == 3

    update, counts = Trainer._update_ema, []

    def counted(trainer, skip):
        with Kernels() as kernels:
            update(trainer, skip)
        counts.append(kernels.count)

    monkeypatch.setattr(Trainer, "_update_ema", counted)
    run("finetune", f"{tiny} -m test_resnet --ema 0.9 --output_dir {tmp_path}", stop=2)
    assert counts == [6, 6]  # for two lists of at most 64 tensors


@pytest.mark.parametrize("weight", [0.0, 1e-4, 0.7])
def test_averages_move_as_lerp_does(weight):
    torch.manual_seed(0)
    averages, targets = (
        [torch.randn(size, dtype=torch.float32 if size % 9 else torch.float64) for size in range(150)] for _ in range(2)
    )
    expected = [own.double().lerp(other.double(), weight) for own, other in zip(averages, targets, strict=True)]
    move_towards(averages, targets, torch.tensor(weight))
    torch.testing.assert_close(averages, expected, rtol=0, atol=1e-6 * bool(weight), check_dtype=False)


def peak_bytes(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sync_batch_norm_needs_its_input_once_forward_and_twice_backward(dtype, request):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    x = torch.randn(8, 16, 32, 32).to(dtype, memory_format=torch.channels_last).requires_grad_()
    norm, gradient = SyncBatchNorm(nn.BatchNorm2d(16), 1), torch.randn_like(x)
    y = norm(x)
    forward, backward = peak_bytes(lambda: norm(x)), peak_bytes(lambda: torch.autograd.grad(y, x, gradient))
    assert (forward / x.nbytes, backward / x.nbytes) == pytest.approx((1, 2), abs=0.05)
