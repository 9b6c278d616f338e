import pytest
import torch
from running import NANO, TEACHER, refused

import selfsight
from selfsight.utils.cluster.device import choose_compute
from selfsight.utils.cluster.ranks import RankInfo
from selfsight.utils.errors import UserError
from selfsight.utils.settings.training_flags import HardwareFlags


def test_gpus_that_are_counted_but_unusable_are_refused(tiny, tmp_path, monkeypatch):
    """As under a driver that is older than the wheel's CUDA."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    error = refused("pretrain", f"{tiny} {NANO} --output_dir {tmp_path}")
    assert "8 GPUs" in error and "driver" in error and "cu126" in error and "--device cpu" in error
    with pytest.raises(UserError, match="8 GPUs"):
        selfsight.load(TEACHER)
    assert selfsight.load(TEACHER, device="cpu").compute.device.type == "cpu"


@pytest.mark.parametrize(
    ("instruction", "onednn_has_it", "expected"),
    [
        ("avx512_bf16", True, "bf16"),
        ("amx_bf16", True, "bf16"),
        ("bf16", True, "bf16"),
        ("avx512_f", True, "fp32"),
        ("avx512_bf16", False, "fp32"),
    ],
)
def test_a_cpu_takes_bf16_only_in_hardware(instruction, onednn_has_it, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": False, instruction: True}, raising=False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn_has_it)
    assert choose_compute(HardwareFlags(), RankInfo()).precision == expected
    assert choose_compute(HardwareFlags(precision="fp32"), RankInfo()).precision == "fp32"
