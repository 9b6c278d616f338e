import pytest
import torch
from running import NANO, TEACHER, refused

import selfsight
from selfsight.utils.errors import UserError


def test_gpus_that_are_counted_but_unusable_are_refused(tiny, tmp_path, monkeypatch):
    """As under a driver that is older than the wheel's CUDA."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    error = refused("pretrain", f"{tiny} {NANO} --output_dir {tmp_path}")
    assert "8 GPUs" in error and "driver" in error and "cu126" in error and "--device cpu" in error
    with pytest.raises(UserError, match="8 GPUs"):
        selfsight.load(TEACHER)
    assert selfsight.load(TEACHER, device="cpu").compute.device.type == "cpu"
