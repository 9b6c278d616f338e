"""Run by torchrun on two ranks: SyncBatchNorm on halves of a batch, against torch's BatchNorm on all of it."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from building import shake

from selfsight.utils.cluster.sync_batch_norm import synchronise_batch_norms

LAYERS = [  # with the shape of the input, its mean, its type, and the bound on errors
    (nn.BatchNorm2d(5), (6, 5, 3, 4), 0, torch.float64, 1e-10),
    (nn.BatchNorm1d(5, affine=False, momentum=None), (2, 5), 1, torch.float64, 1e-10),  # one image on each rank
    (BatchNormAct2d(5, act_layer=nn.SiLU), (6, 5, 3, 4), 0, torch.float32, 1e-5),
    (nn.BatchNorm2d(5), (6, 5, 3, 4), 1000, torch.float32, 2e-3),
    (nn.BatchNorm2d(5), (6, 5, 3, 4), 3, torch.bfloat16, 5e-2),
]


def check(layer, shape, mean, dtype, bound, *, compiled):
    own = slice(dist.get_rank(), None, 2)
    whole = shake(nn.Sequential(copy.deepcopy(layer))).double()
    ours = copy.deepcopy(whole).to(torch.promote_types(dtype, torch.float32))
    synchronise_batch_norms(ours, 2)
    counter = CompileCounterWithBackend("aot_eager")
    if compiled:
        torch.compiler.reset()
        ours.compile(backend=counter, fullgraph=True)
    for _ in range(2):
        inputs, weights = (mean + torch.randn(shape)).to(dtype).double().requires_grad_(), torch.randn(shape).to(dtype)
        part = inputs[own].detach().to(dtype).requires_grad_()
        expected, found = whole(inputs), ours(part)
        assert found.dtype == dtype
        (expected * weights).sum().backward()
        (found * weights[own]).sum().backward()
        torch.testing.assert_close((found, part.grad), (expected[own], inputs.grad[own]), **within(bound))
    for own_parameter, parameter in zip(ours.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(own_parameter.grad)
        torch.testing.assert_close(own_parameter.grad, parameter.grad, **within(bound))
    torch.testing.assert_close(ours.state_dict(), whole.state_dict(), **within(bound))
    assert counter.frame_count == compiled
    if mean == 0 and not compiled:
        torch.testing.assert_close(ours.eval()(part), whole.eval()(inputs)[own], **within(bound))


def within(bound):
    return {"rtol": bound, "atol": bound, "check_dtype": False}


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for case in LAYERS:
        for compiled in (False, True):
            check(*case, compiled=compiled)
    print("statistics agree", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
