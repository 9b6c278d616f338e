"""Gives every wait a voice and an end. A job has stalled once none of its ranks gets any further."""

import contextlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from types import FrameType
from typing import Any, NamedTuple

from selfsight.utils import activity
from selfsight.utils.atomic import finish_writes
from selfsight.utils.cluster import rendezvous
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.log import log

INTERRUPT = signal.SIGVTALRM  # no launcher or scheduler sends this one
VOICE_S, REPEAT_S = 60, 300
STOP_PATIENCE_S = 2  # how long a requested stop waits for data
GRACE_S, LAST_WRITE_S = 15, 150  # after a stall: for the run to save, and for a write in flight
SILENT = "does not answer"


class Status(NamedTuple):
    awaited: str
    idle: float  # seconds without progress
    has_own_end: bool = False


class Watchdog:
    """One on each rank. They exchange their status through the rendezvous store; the lowest that answers speaks."""

    def __init__(self, stop: StopRequest, rank: int, stall_minutes: float) -> None:
        self._stop, self._rank, self._size = stop, rank, 1
        self._minutes, self._limit = stall_minutes, stall_minutes * 60 or float("inf")
        self._interval = min(5.0, self._limit / 10)
        self._heard: dict[int, tuple[bytes, float]] = {}  # each other rank's latest status, and when it came
        self._is_stop_asked = False  # of any rank
        self._stalled_at = 0.0
        self._closed = threading.Event()

    def __enter__(self) -> "Watchdog":
        activity.beat()
        signal.signal(INTERRUPT, _interrupt)
        self._threads = [_in_background(self._watch)]
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for thread in self._threads:  # one that is inside the store when Python exits aborts the process
            thread.join(10)

    def _watch(self) -> None:
        next_voice, modules = 0.0, 0
        while not self._closed.wait(min(0.5, self._interval)):
            if modules != (modules := len(sys.modules)):  # importing torch from a slow file system is no stall
                activity.beat()
            if not self._heard:
                self._connect()
            self._is_stop_asked |= self._stop.requested()
            if self._is_stop_asked and activity.current.is_interruptible and _own_status().idle > STOP_PATIENCE_S:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            if self._stop.has_stalled:
                self._end_if_stuck()
            elif self._speaks():
                statuses = self._statuses()
                if self._has_stalled(statuses):
                    limit = "after a request to stop" if self._stop.reason else f"(--stall_minutes {self._minutes:g})"
                    self._stop.stall(f"The job has stalled {limit}: {describe(statuses)}.")
                elif max(status.idle for status in statuses.values()) < min(VOICE_S, self._limit / 2):
                    next_voice = 0.0
                elif time.monotonic() > next_voice:
                    next_voice = time.monotonic() + REPEAT_S
                    # In a thread, since the log may be the very thing that is blocked.
                    _in_background(_say, logging.WARNING, f"Still waiting: {describe(statuses)}.")

    def _has_stalled(self, statuses: dict[int, Status]) -> bool:
        if any(status.has_own_end for status in statuses.values()):
            return False
        is_stop_in_vain = self._is_stop_asked and any(status.awaited == SILENT for status in statuses.values())
        return min(status.idle for status in statuses.values()) > min(
            self._limit, VOICE_S if is_stop_in_vain else self._limit
        )

    def _end_if_stuck(self) -> None:
        """A rank that waits for data saves and ends by itself. One inside a collective cannot."""
        self._stalled_at = self._stalled_at or time.monotonic()
        if time.monotonic() - max(self._stalled_at, activity.current.since) < GRACE_S + (0 if self._speaks() else 2):
            return
        threading.Timer(LAST_WRITE_S, os._exit, [1]).start()
        self._stop.mark_stalled()
        finish_writes()
        if self._speaks():
            message = f"{self._stop.failure} It cannot save now. Resume from its last checkpoint with --resume auto."
            _in_background(_say, logging.ERROR, message).join(5)
        if self._size > 1:
            _in_background(rendezvous.await_write).join(0 if self._rank == 0 or self._speaks() else LAST_WRITE_S)
            _in_background(rendezvous.announce_failure).join(2)
        os._exit(1)

    def _connect(self) -> None:
        if joined := rendezvous.joined():
            store, size = joined.store, joined.size
            self._heard = dict.fromkeys(range(size), (b"", time.monotonic()))
            self._size = size
            self._threads.append(_in_background(self._exchange, store))  # a frozen host blocks the store's callers

    def _exchange(self, store: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host is gone, which the collectives will notice
            while not self._closed.wait(self._interval):
                store.set(f"status/{self._rank}", json.dumps([*_own_status(), time.monotonic()]))
                if self._stop.has_stalled:
                    store.set("stalled", self._stop.failure)
                elif store.check(["stalled"]):
                    self._stop.stall(store.get("stalled").decode())
                self._is_stop_asked |= store.add("stops", int(self._stop.requested())) > 0
                for rank in range(self._size):
                    if rank != self._rank and store.check([f"status/{rank}"]):
                        if (status := store.get(f"status/{rank}")) != self._heard[rank][0]:
                            self._heard[rank] = status, time.monotonic()
                        if rank < self._rank and self._answers(rank):
                            break  # it speaks for the job, so only it reads every status

    def _answers(self, rank: int) -> bool:
        return time.monotonic() - self._heard[rank][1] < 4 * self._interval

    def _speaks(self) -> bool:
        return self._size == 1 or not any(map(self._answers, range(self._rank)))

    def _statuses(self) -> dict[int, Status]:
        statuses = {}
        for rank, (text, heard_at) in self._heard.items():
            awaited, idle, has_own_end, _ = json.loads(text) if text else (SILENT, 0, False, 0)
            age = time.monotonic() - heard_at
            statuses[rank] = Status(awaited, idle + age, has_own_end) if self._answers(rank) else Status(SILENT, age)
        return statuses | {self._rank: _own_status()}


def _own_status() -> Status:
    current = activity.current
    return Status(current.awaited, time.monotonic() - current.since, current.has_own_end)


def _interrupt(_number: int, _frame: FrameType | None) -> None:
    if activity.current.is_interruptible:
        activity.current.is_interruptible = False
        raise activity.Interrupted


def _say(level: int, message: str) -> None:
    log.log(level, message, extra={"any_rank": True})


def _in_background(work: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def describe(statuses: dict[int, Status]) -> str:
    groups = defaultdict(list)
    for rank, status in sorted(statuses.items()):
        groups[status.awaited].append(rank)
    parts = []
    for awaited, ranks in sorted(groups.items(), key=lambda group: len(group[1])):  # the odd one out is the cause
        who = f"rank {ranks[0]}" + (f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else "")
        seconds = statuses[ranks[0]].idle
        parts.append(f"{who} {SILENT}" if awaited == SILENT else f"{who} has waited {seconds:.0f} s for {awaited}")
    return "; ".join(parts)
