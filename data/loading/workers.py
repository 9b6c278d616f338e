"""Loader processes that outlast a stop signal, but never their rank."""

import contextlib
import ctypes
import errno
import itertools
import math
import multiprocessing.resource_tracker
import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from selfsight.utils.errors import UserError

# Launchers signal the whole process group. The rank still needs its workers to finish the step.
HELD_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
SHARED_MEMORY = Path("/dev/shm")
PR_SET_PDEATHSIG = 1
START_ATTEMPTS, START_WAIT_S = 4, 10
Request = TypeVar("Request", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Work(Protocol[Request, Result]):
    def __getitem__(self, request: Request, /) -> Result: ...


@contextlib.contextmanager
def map_in_workers(
    task: Work[Request, Result], requests: Iterable[Request], *, workers: int, prefetch: int = 2, pin: bool = False
) -> Iterator[Iterator[Result]]:
    """Yields task[request] for each request, in order."""
    if workers == 0:
        yield (task[request] for request in requests)
        return
    _, results = _start_workers(task, requests, num_workers=workers, prefetch_factor=prefetch, pin_memory=pin)
    with _supervised(results):
        yield map(_raise_error, results)


@contextlib.contextmanager
def lasting_workers(
    task: Work[Request, Result], requests: Sequence[Request], *, workers: int, pin: bool = False
) -> Iterator[Callable[[], Iterator[Result]]]:
    """As `map_in_workers`, for each call of what it yields. Between two calls the workers wait, and hold nothing."""
    if workers == 0:
        yield lambda: (task[request] for request in requests)
        return
    loader, results = _start_workers(task, requests, num_workers=workers, pin_memory=pin, persistent_workers=True)
    rounds = itertools.chain([results], map(iter, itertools.repeat(loader)))
    with _supervised(results):
        yield lambda: map(_raise_error, next(rounds))


@contextlib.contextmanager
def _supervised(results: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, EOFError) as error:
        for worker in results._workers:
            worker.join(0.2)
        if all(worker.is_alive() for worker in results._workers) or os.strerror(errno.EMFILE) in str(error):
            raise
        raise UserError(
            "A loader worker died, most often for lack of memory or of shared memory. Lower --num_workers or give "
            "the job more memory, then continue with --resume auto."
        ) from error
    finally:
        _end_workers(results)


def _start_workers(task: Work[Request, Result], requests: Iterable[Request], **options: Any) -> tuple[DataLoader, Any]:
    """A child hangs for good if it is forked while another thread, such as gloo's, holds one of Python's locks.

    So each forked worker must report in, or all are started again.
    """
    _require_file_descriptors(options["num_workers"], options.get("prefetch_factor", 2))
    forks = multiprocessing.get_start_method() == "fork"
    if not forks:
        multiprocessing.resource_tracker.ensure_running()  # its start unblocks signals, so it must come first
    for _ in range(START_ATTEMPTS):
        requests, attempt = (requests, requests) if isinstance(requests, Sequence) else itertools.tee(requests)
        started = multiprocessing.Semaphore(0) if forks else None
        loader = DataLoader(
            _ReturnsErrors(task),
            batch_size=None,
            sampler=attempt,
            collate_fn=_unchanged,
            worker_init_fn=partial(_set_up_worker, started),
            generator=torch.Generator(),  # or it would draw from the global one
            **options,
        )
        # Blocked, not ignored: workers inherit the mask, and this process gets the signal once it is lifted.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        try:
            results = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with contextlib.suppress(RuntimeError):  # DataLoader's way to say that a worker has died
            if started is None or all(started.acquire(timeout=START_WAIT_S) for _ in range(loader.num_workers)):
                return loader, results
        _end_workers(results)
    raise UserError("The loader workers do not start. Give the job more memory, or use --num_workers 0.")


def _require_file_descriptors(workers: int, prefetch: int) -> None:
    """A worker that runs out of them drops its batch without a word, and the run waits for it."""
    needed = 32 + workers * (6 + 4 * prefetch)  # its pipes, and each tensor in flight
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        raise UserError(
            f"{workers} loader workers need about {needed} file descriptors, and this job may have {limit}. Raise "
            "ulimit -n, or lower --num_workers."
        )


def _end_workers(results: Any) -> None:
    """DataLoader's last resort is SIGTERM, which these workers hold back."""
    with contextlib.suppress(RuntimeError):  # raised once more for a worker that has died
        results._shutdown_workers()
    for worker in results._workers:
        worker.kill()
        worker.join()


@dataclass(frozen=True)
class _ReturnsErrors(Dataset):
    """DataLoader would put a worker's whole traceback into the message."""

    task: Work

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.task[request]
        except UserError as error:
            return error


def _raise_error(result: Any) -> Any:
    if isinstance(result, UserError):
        raise result
    return result


def _unchanged(result: Any) -> Any:
    return result


def _set_up_worker(started: Any, _: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    if sys.platform == "linux":  # an orphan would hold the dead rank's sockets open, and keep its peers waiting
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if started is not None:
        started.release()


def free_shared_memory() -> float:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf


def require_shared_memory(needed: int) -> None:
    """Workers hand over their batches through shared memory, and a container has only 64 MB by default."""
    if (free := free_shared_memory()) < needed:
        raise UserError(
            f"The loader workers need {needed / 2**20:.0f} MB of shared memory, and {SHARED_MEMORY} has "
            f"{free / 2**20:.0f} MB free. Enlarge it (docker run --shm-size=16g, or --ipc=host), or lower "
            "--num_workers; 0 needs none."
        )
