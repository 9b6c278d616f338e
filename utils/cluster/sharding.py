"""FSDP2, and helpers that treat sharded and plain tensors alike."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from selfsight.utils.blocks import find_blocks
from selfsight.utils.cluster.sync_batch_norm import has_batch_norm


def shard(
    module: nn.Module, device: torch.device, precision: str = "fp32", forward_methods: Sequence[str] = ()
) -> None:
    """Each block becomes a unit that is gathered only while it runs, and in bf16 if that is what it computes in."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    # CUDA's autocast keeps the residual stream in fp32, as under DDP. The CPU's cannot mix that with bf16 norms.
    half = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=device.type != "cuda")
    for block in find_blocks(module):
        is_half = precision == "bf16" and not has_batch_norm(block)  # whose weights must match its fp32 statistics
        fully_shard(block, mesh=mesh, mp_policy=half if is_half else MixedPrecisionPolicy())
    fully_shard(module, mesh=mesh)
    for name in forward_methods:
        register_fsdp_forward_method(module, name)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it, on the CPU. For a sharded tensor every rank must call this."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """`value` with the parameter's device, shards and strides. Fused optimisers walk memory and assume these."""
    if is_sharded(parameter):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
        return distribute_tensor(value.contiguous(), mesh, placements, src_data_rank=None)
    return torch.empty_like(parameter).copy_(value)
