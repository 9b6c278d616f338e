"""Run by torchrun on two ranks: MoCo's gradients, split in several ways, against those of one whole batch."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from building import ALL, build_method, make_batch, shake


def gradients(method, batch, parts, wrap=lambda module: module):
    method = copy.deepcopy(method)
    micro_batches = [{name: tensor[part] for name, tensor in batch.items()} for part in parts]
    method.before_step(micro_batches, 0.0)
    replica = wrap(method)
    for micro_batch in micro_batches:
        outputs = replica(micro_batch)
        assert outputs["negatives"] == 7
        (outputs["loss"] / len(parts)).backward()
    return {name: parameter.grad for name, parameter in method.named_parameters() if parameter.requires_grad}


def main():
    torch.manual_seed(0)
    method = shake(build_method(*ALL["moco-vit"])).eval()
    batch = make_batch(method, ALL["moco-vit"][1], 8)
    whole = gradients(method, batch, [slice(0, 8)])
    splits = [gradients(method, batch, [slice(0, 4), slice(4, 8)])]
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for parts in ([slice(rank, 8, 2)], [slice(rank, 4, 2), slice(4 + rank, 8, 2)]):
        splits.append(gradients(method, batch, parts, torch.nn.parallel.DistributedDataParallel))
    for found in splits:
        torch.testing.assert_close(found, whole, rtol=1e-3, atol=1e-6)
    assert max(gradient.abs().max() for gradient in whole.values()) > 1e-3
    print("gradients agree", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
