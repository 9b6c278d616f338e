"""Measures the memory that a piece of work asks for."""

import contextlib
import tracemalloc
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class LargestTensor(TorchDispatchMode):
    """The `bytes` of the largest tensor that any operation makes."""

    bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@contextlib.contextmanager
def python_peak():
    """Afterwards, its `bytes` are the most that Python and NumPy held at once."""
    peak = SimpleNamespace(bytes=0)
    tracemalloc.start()
    try:
        yield peak
        peak.bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
