"""Run by torchrun on two ranks: the losses that couple a batch's images, against one rank with all of them."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from building import ALL, build_method, make_batch, shake
from reference import assert_matches, lejepa_parts

from selfsight.models.methods.lejepa import sigreg


def loss_and_gradients(method, batch, rows, wrap=lambda module: module):
    method, batch = copy.deepcopy(method), {name: tensor[rows] for name, tensor in batch.items()}
    method.before_step([batch], 0.0)
    replica = wrap(method)
    loss = replica(batch)["loss"]
    loss.backward()
    if dist.is_initialized():
        dist.all_reduce(loss := loss.detach() / 2)
    return {name: weight.grad for name, weight in method.named_parameters() if weight.requires_grad} | {"loss": loss}


def main():
    torch.manual_seed(0)
    cases = [(shake(build_method(*ALL[name])).eval(), ALL[name][1]) for name in ("lejepa-vit", "infonce-vit")]
    cases = [(method, make_batch(method, spec, 8)) for method, spec in cases]
    alone = [loss_and_gradients(*case, slice(8)) for case in cases]
    dist.init_process_group("gloo")
    own = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    for case, expected in zip(cases, alone, strict=True):
        found = loss_and_gradients(*case, own, torch.nn.parallel.DistributedDataParallel)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)

    known, z, directions = lejepa_parts()
    value = sigreg(z[:, own], directions).mean()
    value.backward()
    dist.all_reduce(z.grad)
    assert abs(value.item() / known["sigreg"] - 1) < 1e-4
    assert_matches(z.grad / 2, known["sigreg_grad"])
    print("gradients agree", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
