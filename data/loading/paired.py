"""Training batches from two sets at once."""

import contextlib
from collections.abc import Iterator

from selfsight.data.loading.loader import TrainingBatches
from selfsight.utils.batch import Batch


class PairedBatches:
    """An epoch is a pass over the larger set. The other comes round again, each time in a new order."""

    def __init__(self, labelled: TrainingBatches, unlabelled: TrainingBatches) -> None:
        self.labelled, self.unlabelled = labelled, unlabelled
        self.steps_per_epoch = max(labelled.steps_per_epoch, unlabelled.steps_per_epoch)
        self.images, self.in_flight = labelled.images + unlabelled.images, labelled.in_flight
        self.unreadable = unlabelled.unreadable = labelled.unreadable

    @contextlib.contextmanager
    def open(self, steps: range) -> Iterator[Iterator[Batch]]:
        with self.labelled.open(steps) as labelled, self.unlabelled.open(steps) as unlabelled:
            yield (second | first for first, second in zip(labelled, unlabelled, strict=True))
