"""Recognises that memory has run out, and says how to need less."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def memory_advice(batch_size: int, grad_accumulate: int, ranks: int) -> str:
    per_rank, savers = batch_size // ranks, "--grad_checkpoint and --fsdp save memory too."
    factor = next((n for n in range(2, per_rank + 1) if per_rank % n == 0), None)
    if factor is None:
        return savers
    return (
        f"--max_batch_per_gpu {per_rank // factor} keeps the effective batch of {batch_size * grad_accumulate}, as "
        f"--batch_size {batch_size // factor} --grad_accumulate {grad_accumulate * factor}; {savers}"
    )
