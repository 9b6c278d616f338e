"""Takes batches from a loader in a way that a stop or a stall can interrupt, and that leaves the ranks able to save."""

from collections import deque
from collections.abc import Iterator
from typing import TypeVar

from selfsight.utils.activity import Interrupted, waiting_for
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.errors import UserError

T = TypeVar("T")


def until_stopped(loader: Iterator[T], stop: StopRequest, awaited: str) -> Iterator[T]:
    """Ends early, with a request to stop, if the wait is interrupted or the data turns out to be unusable."""
    while True:
        try:
            with waiting_for(awaited, is_interruptible=True):
                item = next(loader)
        except StopIteration:
            return
        except Interrupted:
            stop.reason = stop.reason or "another rank"
            return
        except UserError as error:
            stop.fail(str(error))
            return
        yield item


class StepSupply:
    """Holds the batches of `reserve` steps beyond the current one. They reach the device only with their step.

    A rank whose data fails can thus still join the steps that it takes for all ranks to learn of it, and to save.
    """

    def __init__(self, loader: Iterator[Batch], stop: StopRequest, *, per_step: int, steps: int, reserve: int) -> None:
        self._batches = until_stopped(loader, stop, "training data")
        self._per_step, self._left, self._wanted = per_step, steps * per_step, (1 + reserve) * per_step
        self._in_hand: deque[Batch] = deque()

    def fill(self) -> None:
        while self._left and len(self._in_hand) < self._wanted and (batch := next(self._batches, None)) is not None:
            self._in_hand.append(batch)
            self._left -= 1

    def take(self) -> list[Batch]:
        self.fill()
        return [self._in_hand.popleft() for _ in range(self._per_step)]
