"""The printed log: whole, flushed, time-stamped lines, on the terminal and in log.txt."""

import contextlib
import logging
import sys
from datetime import datetime, tzinfo
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("selfsight")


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
        # Most warnings are about the whole job, and would stand once per rank.
        if self.rank != 0 and record.levelno < logging.ERROR:
            return
        prefix = datetime.fromtimestamp(record.created, self.zone).strftime("[%Y-%m-%d %H:%M:%S] ")
        source = getattr(record, "source", f"{record.filename}:{record.lineno}")
        heading = f"{record.levelname} (rank {self.rank}, {source}): " if is_problem else ""
        lines = (heading + self.format(record)).encode(errors="backslashreplace").decode().splitlines()
        text = "".join(f"{prefix}{line}\n" for line in lines)
        self.unwritten.append(text)
        stream = sys.stderr if is_problem else sys.stdout
        # Neither a full disk nor a closed terminal may keep the run from saving, or from saying why it cannot.
        with contextlib.suppress(OSError):
            self.write_file()
        with contextlib.suppress(OSError), tqdm.external_write_mode(stream, nolock=True):
            encoding = stream.encoding or "utf-8"  # a job's locale may lack the characters of a name
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def write_file(self) -> None:
        if self.file:
            with self.file.open("a", encoding="utf-8") as file:
                file.writelines(self.unwritten)
            self.unwritten.clear()


def start_log(rank: int = 0, timezone: str | None = None) -> None:
    log.handlers = [_Printer(rank, timezone)]
    log.setLevel(logging.INFO)
    log.propagate = False


def copy_log_to(file: Path) -> None:
    """Append everything printed so far, and from now on, to `file`."""
    for handler in log.handlers:
        if isinstance(handler, _Printer):
            handler.file = file
            handler.write_file()


def progress_bar(total: int, label: str, *, shown: bool = True, done: int = 0) -> tqdm:
    """Appears on a terminal only."""
    return tqdm(total=total, initial=done, desc=label, leave=False, disable=None if shown else True)
