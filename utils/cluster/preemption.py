"""Notices that this process should stop. The ranks agree on the step elsewhere; here it is only a flag."""

import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from selfsight.utils.atomic import finish_writes
from selfsight.utils.cluster.ranks import under_torchrun
from selfsight.utils.log import log

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
START_UP_GRACE_S = 20  # inside the 30 s that torchrun waits before it kills
ORPHAN_GRACE_S = 120  # time for a rank whose launcher died to reach a step's end and save
OTHER_RANKS_POLL_S = 2  # thousands of ranks must not ask a shared file system at every step
JOB_SCRIPT_STOP_FILE = ".selfsight-stop-"  # as scripts/slurm.sbatch names the one that it makes and removes itself


class StopRequest:
    """A context in which signals, a stop file, a deadline or the launcher's death ask for a clean stop."""

    def __init__(self, *, rank: int = 0, stop_file: str | None = None, max_hours: float | None = None) -> None:
        self.reason: str | None = None
        self.failure: str | None = None  # why the run must save, and then end with an error
        self.has_stalled = False
        self.starting_up = True
        self.has_advanced = False  # this process has saved more than it started from
        self._rank = rank
        self._file = Path(stop_file) if stop_file else None
        self._deadline = time.monotonic() + max_hours * 3600 if max_hours else None
        self._next_look = 0.0
        self._closed = threading.Event()
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequest":
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means what it says
                self._previous[number] = signal.signal(number, self._on_signal)
        # Python runs a handler only once the main thread is back from C, which a rank in a collective may never be.
        self._signals, self._wake_up = socket.socketpair()
        for end in (self._signals, self._wake_up):
            end.setblocking(False)
        self._previous_wake_up = signal.set_wakeup_fd(self._wake_up.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        signal.set_wakeup_fd(self._previous_wake_up)
        self._signals.close()
        self._wake_up.close()
        for number, handler in self._previous.items():
            # A launcher repeats its signal; that must not kill a rank that is already on its way out.
            signal.signal(number, signal.SIG_IGN if self.reason in signal.Signals.__members__ else handler)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self.reason = self.reason or signal.Signals(number).name

    def fail(self, message: str) -> None:
        self.failure = self.failure or message
        self.reason = self.reason or "an error"

    def stall(self, message: str) -> None:
        self.fail(message)
        self.has_stalled = True

    def mark_stalled(self) -> None:
        """Tells a job script that a restart may help."""
        if self._file and self.has_stalled:
            with contextlib.suppress(OSError):
                Path(f"{self._file}.stalled").touch()

    def requested(self) -> bool:
        now = time.monotonic()
        if self._deadline and now >= self._deadline:
            self.reason = self.reason or "--max_hours"
        if self._file and now >= self._next_look:
            self._next_look = now + (OTHER_RANKS_POLL_S if self._rank else 0)
            if self._file.exists():
                self.reason = self.reason or f"the stop file {self._file}"
        return self.reason is not None

    def confirm(self) -> None:
        """Tell the user, and a job script, that nothing is lost and the run can go on."""
        remove = f"remove {self._file} and " if self._file and self._file.exists() else ""
        advice = f"To continue, {remove}run the same command with --resume auto"
        if self._file and self._file.name.startswith(JOB_SCRIPT_STOP_FILE):
            advice = "When the job is requeued or submitted again, it goes on from here."
        log.info(f"Stopped by {self.reason or 'another process'}. {advice}")
        if self._file and self._rank == 0:
            Path(f"{self._file}.saved").write_text("advanced\n" if self.has_advanced else "")

    def _watch(self, launcher: int) -> None:
        """Ends a process that cannot reach its next step: one still starting up, or one that nobody waits for."""
        asked_at = None
        while not self._closed.wait(0.5):
            with contextlib.suppress(OSError):
                for number in self._signals.recv(4096):
                    if number in self._previous:
                        self._on_signal(number, None)
            orphaned = under_torchrun() and os.getppid() != launcher
            if orphaned:
                self.reason = self.reason or "the launcher's death"
            if not (self.requested() if self.starting_up else orphaned):
                continue
            asked_at = asked_at or time.monotonic()
            waited = time.monotonic() - asked_at
            if self.starting_up and waited > START_UP_GRACE_S and not self.failure:
                self.confirm()  # no step has been taken, so there is nothing to save
                os._exit(0)
            if waited > ORPHAN_GRACE_S:
                finish_writes()
                os._exit(1)
