"""What the ranks tell each other outside their collectives: that one has failed, or that a checkpoint is being written.

It does not import torch, so that the code which handles failures can import it before torch has loaded.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from selfsight.utils.atomic import finish_writes

if TYPE_CHECKING:
    from torch.distributed import Store

WRITE_TIMEOUT_S = 120


class Rendezvous(NamedTuple):
    store: "Store"
    size: int
    wait_for_all: Callable[[], None]
    close: Callable[[], None]


_joined: Rendezvous | None = None
_leaving = threading.Event()


def enter(rendezvous: Rendezvous) -> None:
    global _joined
    _joined = rendezvous
    _leaving.clear()
    threading.Thread(target=_exit_when_a_rank_fails, args=(rendezvous.store,), daemon=True).start()


def joined() -> Rendezvous | None:
    """None in a lone process, and until the ranks have met."""
    return _joined


def leave() -> None:
    global _joined
    if _joined:
        _joined.wait_for_all()
        _leaving.set()
        _joined.close()
        _joined = None


def _exit_when_a_rank_fails(store: "Store") -> None:
    """An NCCL collective waits for a failed rank until it times out, so each rank watches for one."""
    while not _leaving.wait(1):
        try:
            if store.check(["failures"]) and not _leaving.wait(2):
                finish_writes()
                os._exit(1)
        except RuntimeError:  # the store's host is gone, which the collectives or the stop request will notice
            return


def announce_failure() -> bool:
    """Tell the other ranks to exit. True on the first rank to fail, whose error is the cause."""
    _leaving.set()
    try:
        return _joined is None or _joined.store.add("failures", 1) == 1
    except RuntimeError:
        return True


def announce_write(*, in_flight: bool) -> None:
    """Rank 0 tells the others that it is writing a checkpoint, or that it has done so."""
    if _joined:
        with contextlib.suppress(RuntimeError):  # the store's host is gone; the checkpoint matters all the more
            _joined.store.add("writes", 1 if in_flight else -1)


def await_write() -> None:
    """For a rank that has failed: once it exits, the launcher ends rank 0 too, and the write in flight with it."""
    deadline = time.monotonic() + WRITE_TIMEOUT_S
    with contextlib.suppress(RuntimeError):
        while _joined and _joined.store.add("writes", 0) > 0 and time.monotonic() < deadline:
            time.sleep(0.1)
