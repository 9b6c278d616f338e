"""Runs main_pretrain.py on a pretend GPU, and prints how many 8-bit batches lie there during each micro-batch."""

import sys
import weakref
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import pretend_cuda
from faults import perform

from selfsight.utils.training.trainer import Trainer

held, create = weakref.WeakValueDictionary(), pretend_cuda.OnGpu.__new__


def remembered(cls, host):
    tensor = create(cls, host)
    if host.dtype == torch.uint8 and host.ndim == 4:
        held[id(tensor)] = tensor
    return tensor


def count(trainer, batch, weight):
    print(f"held: {len(held)}, {batch['images'].device}")
    pretend_cuda.constant_gradients(trainer)
    return {"loss": batch["images"].float().mean()}


if __name__ == "__main__":
    with (
        pretend_cuda.pretend_device(),
        mock.patch.object(pretend_cuda.OnGpu, "__new__", remembered),
        mock.patch.object(Trainer, "_backward", count),
    ):
        perform("pretrain", sys.argv[1:], {})
