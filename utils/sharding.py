"""FSDP2, and helpers that treat sharded and plain tensors alike."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def shard(module: nn.Module, device: torch.device) -> None:
    """Each residual block becomes a unit that is gathered only while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in reversed(list(module.modules())):  # children before their parents
        if type(part).__name__.endswith(("Block", "Bottleneck")):
            fully_shard(part, mesh=mesh)
    fully_shard(module, mesh=mesh)


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it, on the CPU. For a sharded tensor every rank must call this."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """`value` with the parameter's device, shards and strides. Fused optimisers walk memory and assume these."""
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        placements = parameter.placements  # type: ignore[attr-defined]
        return distribute_tensor(value.contiguous(), parameter.device_mesh, placements, src_data_rank=None)
    return torch.empty_like(parameter).copy_(value)
