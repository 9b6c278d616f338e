"""The order of the samples. It follows from the seed and the epoch alone, however the batch is split."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from selfsight.utils.errors import UserError


class Request(NamedTuple):
    """One rank's shard of one micro-batch."""

    items: np.ndarray
    epoch: int
    first_position: int  # of items[0] in the epoch's order over all ranks


def sample_rng(seed: int, epoch: int, position: int) -> np.random.Generator:
    """The source of one sample's crop, augmentation and mask."""
    return np.random.Generator(np.random.PCG64((seed, epoch, position, 1)))


def require_divisible(batch_size: int, ranks: int) -> None:
    if batch_size % ranks:
        sizes = [size for size in (batch_size // ranks * ranks, (batch_size // ranks + 1) * ranks) if size]
        raise UserError(
            f"--batch_size {batch_size} counts the images of all processes, and {ranks} processes cannot split it "
            f"evenly. Use {' or '.join(map(str, sizes))}."
        )


@dataclass(frozen=True)
class Sampler:
    images: int
    batch_size: int
    grad_accumulate: int = 1
    seed: int = 42
    rep_aug: int = 1  # times that an image stands in a row, each with its own augmentation
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        require_divisible(self.batch_size, self.ranks)
        if self.steps_per_epoch == 0:
            fitting = min(self.batch_size, self.images // self.ranks * self.ranks)
            raise UserError(
                f"One step needs {self.batch_size * self.grad_accumulate} images (--batch_size {self.batch_size} × "
                f"--grad_accumulate {self.grad_accumulate}), and the training set has {self.images}. "
                + (f"Use --batch_size {fitting} --grad_accumulate 1." if fitting else "Use fewer processes.")
            )

    @property
    def steps_per_epoch(self) -> int:
        """What does not fill a step is left out; it is other images in each epoch."""
        return self.images // (self.batch_size * self.grad_accumulate)

    def order(self, epoch: int) -> np.ndarray:
        # RandomState's stream is the same in every NumPy release, so an upgrade in mid-run keeps the order.
        state = np.random.SeedSequence((self.seed, epoch)).generate_state(4)
        order = np.random.RandomState(state).permutation(self.images)
        return order if self.rep_aug == 1 else order[np.arange(self.images) // self.rep_aug]

    def requests(self, start_step: int, end_step: int) -> Iterator[Request]:
        per_rank, batches_per_epoch = self.batch_size // self.ranks, self.steps_per_epoch * self.grad_accumulate
        order = None
        for number in range(start_step * self.grad_accumulate, end_step * self.grad_accumulate):
            epoch, within = divmod(number, batches_per_epoch)
            if order is None or within == 0:
                order = self.order(epoch)
            first = within * self.batch_size + self.rank * per_rank
            yield Request(order[first : first + per_rank], epoch, first)
