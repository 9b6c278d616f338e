"""Loader processes that outlast a stop signal, but never their rank."""

import contextlib
import ctypes
import multiprocessing.resource_tracker
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from .errors import DataError

# Launchers signal the whole process group. The rank still needs its workers to finish the step.
HELD_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
SHARED_MEMORY = Path("/dev/shm")
PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def map_in_workers(
    task: Any, requests: Iterable[Any], *, workers: int, prefetch: int = 2, pin: bool = False
) -> Iterator[Iterator[Any]]:
    """Yields task[request] for each request, in order."""
    if workers == 0:
        yield (task[request] for request in requests)
        return
    loader = DataLoader(
        task,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=prefetch,
        pin_memory=pin,
        worker_init_fn=_set_up_worker,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    if multiprocessing.get_start_method() != "fork":
        multiprocessing.resource_tracker.ensure_running()  # its start unblocks signals, so it must come first
    # Blocked, not ignored: workers inherit the mask, and this process gets the signal once it is lifted.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    try:
        results: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield results
    except (RuntimeError, OSError, EOFError) as error:
        for worker in results._workers:
            worker.join(0.2)
        if all(worker.is_alive() for worker in results._workers):
            raise
        raise DataError(
            "A loader worker died, most often for lack of memory or of shared memory. Lower --num_workers or give "
            "the job more memory, then continue with --resume auto."
        ) from error
    finally:
        _end_workers(results)


def _end_workers(results: Any) -> None:
    """DataLoader's last resort is SIGTERM, which these workers hold back."""
    with contextlib.suppress(RuntimeError):  # raised once more for a worker that has died
        results._shutdown_workers()
    for worker in results._workers:
        worker.kill()
        worker.join()


def _unchanged(result: Any) -> Any:
    return result


def _set_up_worker(_: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    if sys.platform == "linux":  # an orphan would hold the dead rank's sockets open, and keep its peers waiting
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def require_shared_memory(needed: int) -> None:
    """Workers hand over their batches through shared memory, and a container has only 64 MB by default."""
    if SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(SHARED_MEMORY).free) < needed:
        raise DataError(
            f"The loader workers need {needed / 2**20:.0f} MB of shared memory, and {SHARED_MEMORY} has "
            f"{free / 2**20:.0f} MB free. Enlarge it (docker run --shm-size=16g, or --ipc=host), or lower "
            "--num_workers; 0 needs none."
        )
