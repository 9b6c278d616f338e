"""--max_batch_per_gpu: how an effective batch is split into micro-batches."""

from selfsight.utils.errors import UserError


def fewest_micro_batches(effective_batch: int, ranks: int, max_batch_per_gpu: int) -> int:
    """They are equal, so that every image has the same weight in the step."""
    per_rank, left_over = divmod(effective_batch, ranks)
    if left_over:
        nearest = " or ".join(f"--batch_size {size * ranks}" for size in (per_rank, per_rank + 1) if size)
        raise UserError(
            f"{ranks} processes cannot split the effective batch of {effective_batch} evenly. Use another number of "
            f"processes, or --max_batch_per_gpu {max_batch_per_gpu} --grad_accumulate 1 with {nearest}."
        )
    return next(n for n in range(1, per_rank + 1) if per_rank % n == 0 and per_rank // n <= max_batch_per_gpu)
