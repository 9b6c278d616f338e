"""The process group: joining it, and small collectives."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from selfsight.utils.activity import waiting_for
from selfsight.utils.cluster import rendezvous
from selfsight.utils.cluster.ranks import RankInfo, export_srun_rendezvous, under_torchrun
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

T = TypeVar("T")
RENDEZVOUS_TIMEOUT = timedelta(minutes=15)
COLLECTIVE_TIMEOUT = timedelta(hours=24)  # a stall is the watchdog's business, and a long listing is none


@dataclass(frozen=True)
class World(RankInfo):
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

    def broadcast_buffers(self, module: nn.Module) -> None:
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

    def shard_of(self, total: int) -> range:
        """This rank's part of `total` items. The parts cover each item exactly once, and may be empty."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)


def join(rank_info: RankInfo, device: torch.device, *, url: str, backend: str | None) -> World:
    if rank_info.launcher is None:
        return World()
    if backend == "nccl" and device.type != "cuda":
        log.warning("NCCL needs GPUs. Using gloo.")
        backend = None
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if under_torchrun():
        url = "env://"
    elif rank_info.launcher == "srun" and url == "env://":
        export_srun_rendezvous()
    try:
        with waiting_for(f"the rendezvous of {rank_info.size} ranks", has_own_end=True):
            store, _, _ = next(dist.rendezvous(url, rank_info.rank, rank_info.size, timeout=RENDEZVOUS_TIMEOUT))
            store = dist.PrefixStore(_agree_on_attempt(store, rank_info), store)
    except (ValueError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"The processes' rendezvous failed at {url}: {reason}. Check the address and the port."
        ) from None
    try:
        dist.init_process_group(
            backend,
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=device if backend == "nccl" else None,
        )
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())  # NCCL gives its own cause in the last line
        cure = "NCCL_DEBUG=INFO shows more" if backend == "nccl" else "GLOO_SOCKET_IFNAME names the network to use"
        raise UserError(f"The processes have connected, but {backend} failed to start: {reason} ({cure}.)") from None
    rendezvous.enter(rendezvous.Rendezvous(store, rank_info.size, _wait_for_all, dist.destroy_process_group))
    return World(**vars(rank_info))


def _agree_on_attempt(store: dist.Store, rank_info: RankInfo) -> str:
    """A fresh key prefix. torchrun's store outlives a restart, and still holds the dead ranks' addresses."""
    mine = uuid.uuid4().hex
    if rank_info.rank != 0:
        store.set(f"hello/{rank_info.rank}", mine)
        attempt = store.get(f"answer/{mine}").decode()
        store.set(f"{attempt}/joined/{rank_info.rank}", "")
        return attempt
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    waiting = list(range(1, rank_info.size))
    while waiting := [rank for rank in waiting if not store.check([f"{mine}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} did not arrive")
        for rank in waiting:
            store.set(f"answer/{store.get(f'hello/{rank}').decode()}", mine)
        time.sleep(0.02)
    return mine


def _wait_for_all() -> None:
    with waiting_for("the other ranks to finish"):  # rank 0 may still be writing
        dist.all_gather_object([None] * dist.get_world_size(), None)
