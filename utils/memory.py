"""Recognises that memory has run out, and says how to need less."""

import contextlib
import errno
import os
from collections.abc import Iterator

from selfsight.utils.errors import UserError


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for a GPU's memory, and says it in words for the host's."""
    words = ("can't allocate memory", "bad_alloc", os.strerror(errno.ENOMEM))
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(word in str(error) for word in words)


@contextlib.contextmanager
def naming_shortage(message: str) -> Iterator[None]:
    """Around work for which `message` is the right advice if memory runs out."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(message) from None


def memory_advice(batch_size: int, grad_accumulate: int, ranks: int) -> str:
    per_rank, savers = batch_size // ranks, "--grad_checkpoint and --fsdp save memory too."
    factor = next((n for n in range(2, per_rank + 1) if per_rank % n == 0), None)
    if factor is None:
        return savers
    return (
        f"Try --max_batch_per_gpu {per_rank // factor}, which keeps the effective batch of "
        f"{batch_size * grad_accumulate}. That is the same as --batch_size {batch_size // factor} --grad_accumulate "
        f"{grad_accumulate * factor}. {savers}"
    )
