"""What this rank's main thread is waiting for, and since when it has got no further. utils.watchdog reads it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass


class Interrupted(BaseException):
    """Ends a wait for data. It is no Exception, which a decoder would take for a damaged file."""


@dataclass
class Activity:
    awaited: str = "its own work"
    since: float = 0.0
    is_interruptible: bool = False
    has_own_end: bool = False  # whatever it waits for has a timeout of its own


current = Activity()


def beat() -> None:
    """The run has got further."""
    current.since = time.monotonic()


@contextlib.contextmanager
def waiting_for(awaited: str, *, is_interruptible: bool = False, has_own_end: bool = False) -> Iterator[None]:
    before = current.awaited, current.has_own_end
    beat()
    try:
        current.awaited, current.is_interruptible, current.has_own_end = awaited, is_interruptible, has_own_end
        yield
    finally:
        current.is_interruptible = False
        current.awaited, current.has_own_end = before
        beat()
