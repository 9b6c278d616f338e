"""The printed log: whole, flushed, time-stamped lines, on the terminal and in log.txt."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from pathlib import Path

from tqdm import tqdm

from selfsight.utils.activity import beat

PROGRESS_S = 30  # between the lines that tell how far a long pass has got

log = logging.getLogger("selfsight")


def printable(text: str) -> str:
    """Escape characters in a user's names stay text, and do not drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _Printer(logging.Handler):
    """Holds its lines back from log.txt until the run folder is known to be this job's."""

    def __init__(self, rank: int, timezone: str | None) -> None:
        super().__init__()
        self.rank = rank
        self.zone: tzinfo | None = None
        if timezone:
            import pytz

            self.zone = pytz.timezone(timezone)
        self.file: Path | None = None
        self.unwritten: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        if not is_problem:
            beat()  # long work logs at the debug level, only to show that it has not stalled
        # Most warnings are about the whole job, and would stand once per rank.
        is_of_any_rank = record.levelno >= logging.ERROR or hasattr(record, "any_rank")
        if record.levelno < logging.INFO or (self.rank != 0 and not is_of_any_rank):
            return
        prefix = datetime.fromtimestamp(record.created, self.zone).strftime("[%Y-%m-%d %H:%M:%S] ")
        source = getattr(record, "source", f"{record.filename}:{record.lineno}")
        heading = f"{record.levelname} (rank {self.rank}, {source}): " if is_problem else ""
        message = heading + self.format(record)
        # A line break is part of some name. Only an error may have more lines, whose mark sets them apart from records.
        first, *more = message.split("\n") if record.levelno >= logging.ERROR else [message]
        text = "".join(f"{prefix}{printable(line)}\n" for line in (first, *(f"| {line}" for line in more)))
        self.unwritten.append(text)
        stream = sys.stderr if is_problem else sys.stdout
        # Neither a full disk nor a closed terminal may keep the run from saving, or from saying why it cannot.
        with contextlib.suppress(OSError):
            self.write_file()
        try:
            with tqdm.external_write_mode(stream, nolock=True):
                encoding = stream.encoding or "utf-8"  # a job's locale may lack the characters of a name
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()
        except OSError as error:
            # What is left in the stream's buffer would fail again at every fork, and at the exit.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            self.unwritten.append(
                f"{prefix}{stream.name} can no longer be written ({error.strerror}). The log goes on here.\n"
            )

    def write_file(self) -> None:
        if self.file:
            with self.file.open("a", encoding="utf-8") as file:
                file.writelines(self.unwritten)
            self.unwritten.clear()


def start_log(rank: int = 0, timezone: str | None = None) -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed at the start, as by >&-. The next file would get its descriptor
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    log.handlers = [_Printer(rank, timezone)]
    log.setLevel(logging.DEBUG)
    log.propagate = False


def copy_log_to(file: Path) -> None:
    """Append everything printed so far, and from now on, to `file`."""
    for handler in log.handlers:
        if isinstance(handler, _Printer):
            handler.file = file
            handler.write_file()


def terminal_bar(total: int, label: str, *, shown: bool = True, done: int = 0) -> tqdm:
    """Appears on a terminal only."""
    return tqdm(total=total, initial=done, desc=label, leave=False, disable=None if shown else True)


class ProgressLines:
    """Of a pass over images. A pass that is soon over prints none."""

    def __init__(self, total: int, label: str, bar: tqdm, *, shown: bool) -> None:
        self._total, self._label, self._bar, self._shown = total, label, bar, shown
        self._done = 0
        self._began = self._printed = time.monotonic()

    def update(self, images: int = 1) -> None:
        images = min(images, self._total - self._done)
        self._done += images
        self._bar.update(images)
        if self._shown and (now := time.monotonic()) - self._printed > PROGRESS_S and 0 < self._done < self._total:
            self._printed, rate = now, self._done / (now - self._began)
            left = timedelta(seconds=round((self._total - self._done) / rate))
            log.info(
                f"{self._label}  {self._done}/{self._total}  {rate:.{0 if rate >= 10 else 2}f} images/s  eta {left}"
            )


@contextlib.contextmanager
def progress_bar(total: int, label: str, *, shown: bool = True) -> Iterator[ProgressLines]:
    """A bar on a terminal, and lines in the log, which is all that a job's output file gets."""
    with terminal_bar(total, label, shown=shown) as bar:
        yield ProgressLines(total, label, bar, shown=shown)


@contextlib.contextmanager
def optional_output(what: str) -> Iterator[None]:
    """Around the writing of something that a run can do without."""
    try:
        yield
    except OSError as error:
        log.warning(f"{what} could not be written: {error.strerror or error}. The run goes on without it.")
