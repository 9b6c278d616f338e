"""The process group: joining it, small collectives, and leaving it together, in success or in failure."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .activity import waiting_for
from .atomic import finish_writes
from .errors import JobError
from .log import log
from .ranks import Place, export_srun_meeting_point, under_torchrun

T = TypeVar("T")
RENDEZVOUS_TIMEOUT = timedelta(minutes=15)
COLLECTIVE_TIMEOUT = timedelta(hours=24)  # a stall is the watchdog's business, and a long listing is none
WRITE_TIMEOUT = timedelta(minutes=2)

_store: dist.Store | None = None
_size = 1
_leaving = threading.Event()


@dataclass(frozen=True)
class World(Place):
    """This rank among the others. With one rank, each collective is a no-op."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with waiting_for("the other ranks"):
            dist.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        return self.gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        self.gather(None)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def share_buffers(self, module: nn.Module) -> None:
        """Give every rank the BatchNorm statistics of rank 0, which are the ones that a checkpoint holds."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def in_turn(self, work: Callable[[], T]) -> T:
        """Rank 0 first, then one rank per node, then the rest: whoever comes later finds a filled cache."""
        my_turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        for turn in range(3):
            if turn == my_turn:
                result = work()
            self.barrier()
        return result

    def share_of(self, total: int) -> range:
        """This rank's part of `total` items. The parts cover each item exactly once, and may be empty."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)


def join(place: Place, device: torch.device, *, url: str, backend: str | None) -> World:
    global _store, _size
    if place.launcher is None:
        return World()
    if backend == "nccl" and device.type != "cuda":
        log.warning("NCCL needs GPUs. Using gloo.")
        backend = None
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if under_torchrun():
        url = "env://"
    elif place.launcher == "srun" and url == "env://":
        export_srun_meeting_point()
    try:
        with waiting_for(f"the rendezvous of {place.size} ranks", has_own_end=True):
            store, _, _ = next(dist.rendezvous(url, place.rank, place.size, timeout=RENDEZVOUS_TIMEOUT))
            store = dist.PrefixStore(_agree_on_attempt(store, place), store)
    except (ValueError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise JobError(f"The ranks' rendezvous failed at {url}: {reason}. Check the address and the port.") from None
    try:
        dist.init_process_group(
            backend,
            store=store,
            rank=place.rank,
            world_size=place.size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=device if backend == "nccl" else None,
        )
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())  # NCCL gives its own cause in the last line
        cure = "NCCL_DEBUG=INFO shows more" if backend == "nccl" else "GLOO_SOCKET_IFNAME names the network to use"
        raise JobError(f"The ranks have met, but {backend} failed to start: {reason} ({cure}.)") from None
    _size, _store = place.size, store
    _leaving.clear()
    threading.Thread(target=_exit_when_a_rank_fails, args=(store,), daemon=True).start()
    return World(**vars(place))


def _agree_on_attempt(store: dist.Store, place: Place) -> str:
    """A fresh key prefix. torchrun's store outlives a restart, and still holds the dead ranks' addresses."""
    mine = uuid.uuid4().hex
    if place.rank != 0:
        store.set(f"hello/{place.rank}", mine)
        attempt = store.get(f"answer/{mine}").decode()
        store.set(f"{attempt}/joined/{place.rank}", "")
        return attempt
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    waiting = list(range(1, place.size))
    while waiting := [rank for rank in waiting if not store.check([f"{mine}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} did not arrive")
        for rank in waiting:
            store.set(f"answer/{store.get(f'hello/{rank}').decode()}", mine)
        time.sleep(0.02)
    return mine


def _exit_when_a_rank_fails(store: dist.Store) -> None:
    """An NCCL collective waits for a failed rank until it times out, so each rank watches for one."""
    while not _leaving.wait(1):
        try:
            if store.check(["failures"]) and not _leaving.wait(2):
                finish_writes()
                os._exit(1)
        except RuntimeError:  # the store's host is gone, which the collectives or the stop request will notice
            return


def rendezvous_store() -> tuple[dist.Store, int] | None:
    """With the number of ranks, once they have joined."""
    return None if _store is None else (_store, _size)


def is_joined() -> bool:
    return _store is not None


def announce_failure() -> bool:
    """Tell the other ranks to exit. True on the first rank to fail, whose error is the cause."""
    _leaving.set()
    try:
        return _store is None or _store.add("failures", 1) == 1
    except RuntimeError:
        return True


def announce_write(*, in_flight: bool) -> None:
    """Rank 0 tells the others that it is writing a checkpoint, or that it has done so."""
    if _store is not None:
        with contextlib.suppress(RuntimeError):  # the store's host is gone; the checkpoint matters all the more
            _store.add("writes", 1 if in_flight else -1)


def await_write() -> None:
    """For a rank that has failed: once it exits, the launcher ends rank 0 too, and the write in flight with it."""
    deadline = time.monotonic() + WRITE_TIMEOUT.total_seconds()
    with contextlib.suppress(RuntimeError):
        while _store is not None and _store.add("writes", 0) > 0 and time.monotonic() < deadline:
            time.sleep(0.1)


def leave() -> None:
    global _store
    if _store is not None:
        with waiting_for("the other ranks to finish"):  # rank 0 may still be writing
            dist.all_gather_object([None] * dist.get_world_size(), None)
        _leaving.set()
        dist.destroy_process_group()
        _store = None
