"""Runs a script or tool, and turns what goes wrong into one message and an exit status."""

import atexit
import contextlib
import errno
import gc
import os
import re
import resource
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlparse

from selfsight.utils.cluster import rendezvous
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.cluster.ranks import find_rank, under_torchrun
from selfsight.utils.cluster.watchdog import Watchdog
from selfsight.utils.errors import Stopped, UserError
from selfsight.utils.log import log, start_log
from selfsight.utils.memory import is_out_of_memory
from selfsight.utils.runs.write_checks import require_writable
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.plugins import import_plugin

LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe.*gloo|gloo.*Broken pipe|remote process exited")


def run_script(parser: Parser, run: Callable[[Settings, StopRequest], None], argv: Sequence[str] | None) -> None:
    """Parse the flags, then call `run` with clean stops armed."""
    settings = _parse(parser, argv)
    try:
        if getattr(settings, "multiprocessing_distributed", False) and not under_torchrun():
            return _start_ranks(run.__code__.co_filename, settings)
        rank = find_rank(world_size=settings.world_size, rank=settings.rank).rank
        start_log(rank, settings.timezone)
        stop_file = None if getattr(settings, "dry_run", False) else settings.stop_file  # a stop would write beside it
        if settings.stop_file:
            require_writable(Path(settings.stop_file).parent, "--stop_file")
        with (
            StopRequest(rank=rank, stop_file=stop_file, max_hours=settings.max_hours) as stop,
            Watchdog(stop, rank, getattr(settings, "stall_minutes", 0)),
        ):
            try:
                _import_plugins(settings)
                run(settings, stop)
            except Stopped:
                if settings.eval or getattr(settings, "dry_run", False):
                    what = "Evaluation" if settings.eval else "The dry run"
                    raise UserError(f"{what} was stopped by {stop.reason or 'another rank'}. Run it again.") from None
                stop.confirm()
            except Exception as error:
                stop.mark_stalled()
                # While signals are still caught: the launcher's SIGTERM must not cut the message.
                _fail(error, settings)
            rendezvous.leave()
    except UserError as error:
        _fail(error, settings)


def run_tool(parser: Parser, run: Callable[[Settings], None], argv: Sequence[str] | None) -> None:
    settings = _parse(parser, argv)
    try:
        _import_plugins(settings)
        run(settings)
    except KeyboardInterrupt:
        log.error("Interrupted before the result was complete. Run the same command again.")
        raise SystemExit(130) from None
    except Exception as error:
        _fail(error, settings)


def _import_plugins(settings: Settings) -> None:
    for path in getattr(settings, "plugin", None) or ():
        import_plugin(path)


def _parse(parser: Parser, argv: Sequence[str] | None) -> Settings:
    # torch's import makes millions of lasting objects. Searching them for garbage costs seconds, at start and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with contextlib.suppress(ValueError, OSError):  # each batch in flight holds file descriptors
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    rank = find_rank().rank
    start_log(rank)
    try:
        settings = parser.parse(argv)
    except (UserError, OSError) as error:
        if rank == 0:
            _report(error)
        else:
            time.sleep(2)  # all ranks read the same flags: let rank 0 speak before the launcher ends the job
        raise SystemExit(2) from None
    if "num_workers" in settings:
        import joblib

        settings.adjust(num_workers=min(settings.num_workers, joblib.cpu_count()))
    return settings


def _fail(error: Exception, settings: Settings) -> NoReturn:
    if not rendezvous.joined():
        _report(error, settings)
        raise SystemExit(1)
    if rendezvous.announce_failure():
        _report(error, settings)
    else:
        time.sleep(1)  # the first rank to fail is printing the cause
    if not LOST_PEER.search(str(error)):  # the lost one may be the writer
        rendezvous.await_write()
    os._exit(1)  # an orderly exit would wait for collectives that the others will never join


def _report(error: Exception, settings: Settings | None = None) -> None:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    source = {"source": f"{Path(frame.filename).name}:{frame.lineno}"}
    if isinstance(error, UserError):
        log.error(settings.blame(str(error)) if settings else str(error), extra=source)
    elif shortage := _shortage(error):
        log.error(shortage, extra=source)
    elif isinstance(error, OSError) and error.filename:
        log.error(f"{error.filename}: {error.strerror}. Check the path, its permissions and the disk.", extra=source)
    elif isinstance(error, RuntimeError) and LOST_PEER.search(str(error)):
        log.error("Another rank has died; its own error, or the launcher's, says why.", extra=source)
    else:
        log.error(f"{type(error).__name__}: {error}", exc_info=error, extra=source)


def _shortage(error: Exception) -> str:
    """Libraries wrap these in errors of their own, so the text tells."""
    text = f"{error} {error.__context__}"
    where = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
    if any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return f"The disk or its quota is full{where}. Free some space and start again, a run with --resume auto."
    if os.strerror(errno.EMFILE) in text:
        return "This process has run out of file descriptors. Raise ulimit -n, or lower --num_workers."
    if is_out_of_memory(error):
        return "Out of memory. Give the job more, or use a smaller model, image size or batch."
    return ""


def _start_ranks(script: str, settings: Settings) -> None:
    """--multiprocessing-distributed: run this same command once per GPU, through torch's launcher."""
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    nodes, node = max(settings.world_size or 1, 1), max(settings.rank or 0, 0)
    url = urlparse(settings.dist_url)
    host = url.hostname or os.environ.get("MASTER_ADDR", "127.0.0.1" if nodes == 1 else None)
    if url.scheme not in ("tcp", "env") or host is None or node >= nodes:
        raise UserError(
            "--multiprocessing-distributed needs --dist-url tcp://HOST:PORT, --world-size NODES and a --rank below it."
        )
    gpus = 0 if settings.device in ("cpu", "mps") else len(settings.gpu or range(torch.cuda.device_count()))
    options = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={max(gpus, 1)}"]
    options += [f"--master-addr={host}", f"--master-port={url.port or os.environ.get('MASTER_PORT', 29500)}"]
    try:
        torchrun.run(torchrun.parse_args([*options, "--", script, *settings.command[1:]]))
    except (ChildFailedError, SignalException):
        raise SystemExit(1) from None  # the ranks have said why
    except torch.distributed.DistError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"The nodes' rendezvous failed at {settings.dist_url}: {reason}. Try another port.") from None
