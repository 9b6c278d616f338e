"""Chooses the device and the precision."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from selfsight.utils.cluster.ranks import RankInfo
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.training_flags import HardwareFlags

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str = "fp32"

    def autocast(self) -> torch.autocast:
        if self.precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return f"{name}, {self.precision}"


def choose_compute(options: HardwareFlags, rank_info: RankInfo) -> Compute:
    device = _choose_device(options, rank_info)
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(options.deterministic)
    if device.type != "cuda":
        fastest = "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"
        return Compute(device, fastest if options.precision == "auto" else options.precision)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = not options.deterministic
    torch.backends.cuda.matmul.allow_tf32 = True  # as torch already allows it for convolutions
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if options.precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use --precision fp16.")
    return Compute(device, ("bf16" if has_bf16 else "fp16") if options.precision == "auto" else options.precision)


def cpu_has_bf16() -> bool:
    """In hardware. oneDNN's own answer is also true where it would emulate bf16, which is slower than fp32."""
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch cannot tell
    return any(map(capabilities.get, BF16_INSTRUCTIONS)) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def require_usable_gpus() -> None:
    """torch counts GPUs without starting CUDA, so it counts those too whose driver is too old for its wheel."""
    if torch.cuda.is_available() or not (count := torch.cuda.device_count()):
        return
    raise UserError(
        f"This machine has {count} GPUs, and PyTorch cannot use them. The usual cause is a driver that is older than "
        f"this wheel's CUDA {torch.version.cuda}; nvidia-smi shows the driver's version. Update it, or install torch "
        "and torchvision from PyTorch's cu126 wheels, which run on any driver for CUDA 12. Or give --device cpu."
    )


def _choose_device(options: HardwareFlags, rank_info: RankInfo) -> torch.device:
    if options.device in ("auto", "cuda"):
        require_usable_gpus()
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = options.device
    if kind == "auto":
        kind = "cuda" if present["cuda"] else "mps" if present["mps"] and rank_info.size == 1 else "cpu"
        if (options.cuda or options.gpu) and kind != "cuda":
            log.warning(f"{'--cuda' if options.cuda else '--gpu'} was given, but PyTorch sees no GPU. Using the CPU.")
            kind = "cpu"
    elif options.cuda and kind != "cuda":
        raise UserError(f"--cuda contradicts --device {kind}. Keep one of the two.")
    elif not present[kind]:
        raise UserError(
            f"--device {kind}: PyTorch sees no such device. Check the driver and the job, or use --device cpu."
        )
    if kind != "cuda":
        return torch.device(kind)
    visible = torch.cuda.device_count()
    if rank_info.launcher == "srun" and visible == 1 and not options.gpu:  # --gpus-per-task shows each task its own
        return torch.device("cuda", 0)
    ids = list(options.gpu or range(visible))
    if max(ids) >= visible:
        raise UserError(f"--gpu {max(ids)} does not exist: this node shows GPUs 0 to {visible - 1}.")
    if rank_info.local_rank >= len(ids):
        raise UserError(
            f"This node has more processes than its {len(ids)} usable GPUs. Use --nproc_per_node={len(ids)}."
        )
    return torch.device("cuda", ids[rank_info.local_rank])
