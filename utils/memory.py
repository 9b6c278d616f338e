"""Recognises that memory has run out, and says how to need less."""

import errno
import os


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for a GPU's memory, and says it in words for the host's."""
    words = ("can't allocate memory", "bad_alloc", os.strerror(errno.ENOMEM))
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(word in str(error) for word in words)


def memory_advice(batch_size: int, grad_accumulate: int, ranks: int) -> str:
    per_rank, savers = batch_size // ranks, "--grad_checkpoint and --fsdp save memory too."
    factor = next((n for n in range(2, per_rank + 1) if per_rank % n == 0), None)
    if factor is None:
        return savers
    return (
        f"--max_batch_per_gpu {per_rank // factor} keeps the effective batch of {batch_size * grad_accumulate}, as "
        f"--batch_size {batch_size // factor} --grad_accumulate {grad_accumulate * factor}; {savers}"
    )
