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
from selfsight.utils.settings.input_flags import PluginFlags
from selfsight.utils.settings.sources import Sources, naming_origins
from selfsight.utils.settings.training_flags import HardwareFlags, RankFlags, RunFlags
from selfsight.utils.setup.plugins import import_plugin

PATIENCE_S = 5  # by which one rank's import of torch may outlast another's
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe.*gloo|gloo.*Broken pipe|remote process exited")


def run_script(parser: Parser, run: Callable[[Sources, StopRequest], None], argv: Sequence[str] | None) -> None:
    """Arms the clean stops before torch is imported, then parses the flags and calls `run`."""
    _prepare_process()
    early = _parse(parser.parse_early, argv)
    flags, ranks = early.resolve(RunFlags), early.resolve(RankFlags)
    try:
        if ranks.multiprocessing_distributed and not under_torchrun():
            return _start_ranks(run.__code__.co_filename, early)
        rank = find_rank(world_size=ranks.world_size, rank=ranks.rank).rank
        start_log(rank, flags.timezone)
        stop_file = None if flags.dry_run else flags.stop_file  # a stop would write beside it
        if flags.stop_file:
            require_writable(Path(flags.stop_file).parent, "--stop_file")
        with (
            StopRequest(rank=rank, stop_file=stop_file, max_hours=flags.max_hours) as stop,
            Watchdog(stop, rank, flags.stall_minutes),
        ):
            try:
                sources = _parse_with_plugins(parser, early, argv)
                with naming_origins(lambda: sources):
                    run(sources, stop)
            except Stopped:
                if flags.eval or flags.dry_run:
                    what = "Evaluation" if flags.eval else "The dry run"
                    raise UserError(
                        f"{what} was stopped by {stop.reason or 'another process'}. Run it again."
                    ) from None
                stop.confirm()
            except Exception as error:
                stop.mark_stalled()
                _fail(error)  # while signals are still caught: the launcher's SIGTERM must not cut the message
            rendezvous.leave()
    except UserError as error:
        _fail(error)


def run_tool(parser: Parser, run: Callable[[Sources], None], argv: Sequence[str] | None = None) -> None:
    _prepare_process()
    early = _parse(parser.parse_early, argv)
    try:
        run(_parse_with_plugins(parser, early, argv))
    except KeyboardInterrupt:
        log.error("Interrupted before the result was complete. Run the same command again.")
        raise SystemExit(130) from None
    except Exception as error:
        _fail(error)


def _prepare_process() -> None:
    # torch's import makes millions of lasting objects. Searching them for garbage costs seconds, at start and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with contextlib.suppress(ValueError, OSError):  # each batch in flight holds file descriptors
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    start_log(find_rank().rank)


def _parse_with_plugins(parser: Parser, early: Sources, argv: Sequence[str] | None) -> Sources:
    for path in early.resolve(PluginFlags).plugin:
        import_plugin(path)
    return _parse(parser.parse, argv)


def _parse(parse: Callable[[Sequence[str] | None], Sources], argv: Sequence[str] | None) -> Sources:
    try:
        return parse(argv)
    except (UserError, OSError) as error:
        if find_rank().rank == 0:
            _report(error)
        else:
            time.sleep(PATIENCE_S)  # all ranks read the same flags: let rank 0 speak before the launcher ends the job
        raise SystemExit(2) from None


def _fail(error: Exception) -> NoReturn:
    if not rendezvous.joined():
        _report(error)
        raise SystemExit(1)
    if rendezvous.announce_failure():
        _report(error)
    else:
        time.sleep(1)  # the first rank to fail is printing the cause
    if not LOST_PEER.search(str(error)):  # the lost one may be the writer
        rendezvous.await_write()
    os._exit(1)  # an orderly exit would wait for collectives that the others will never join


def _report(error: Exception) -> None:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    source = {"source": f"{Path(frame.filename).name}:{frame.lineno}"}
    if isinstance(error, UserError):
        log.error(f"{error}{error.origins}", extra=source)
    elif shortage := _shortage(error):
        log.error(shortage, extra=source)
    elif isinstance(error, OSError) and error.filename:
        log.error(f"{error.filename}: {error.strerror}. Check the path, its permissions and the disk.", extra=source)
    elif isinstance(error, RuntimeError) and LOST_PEER.search(str(error)):
        log.error("Another process of this job has died. Its own error, or the launcher's, says why.", extra=source)
    else:
        log.error(f"{type(error).__name__}: {error}", exc_info=error, extra=source)


def _shortage(error: Exception) -> str:
    """Libraries wrap these in errors of their own, so the text tells."""
    text = f"{error} {error.__context__}"
    where = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
    if any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return (
            f"The disk or its quota is full{where}. Free some space and start again. To continue a training run, add "
            "--resume auto."
        )
    if os.strerror(errno.EMFILE) in text:
        return "This process has run out of file descriptors. Raise ulimit -n, or lower --num_workers."
    if is_out_of_memory(error):
        return "Out of memory. Give the job more memory, or use a smaller model, image size or batch."
    return ""


def _start_ranks(script: str, sources: Sources) -> None:
    """--multiprocessing-distributed: run this same command once per GPU, through torch's launcher."""
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    ranks, hardware = sources.resolve(RankFlags), sources.resolve(HardwareFlags)
    nodes, node = max(ranks.world_size or 1, 1), max(ranks.rank or 0, 0)
    url = urlparse(ranks.dist_url)
    host = url.hostname or os.environ.get("MASTER_ADDR", "127.0.0.1" if nodes == 1 else None)
    if url.scheme not in ("tcp", "env") or host is None or node >= nodes:
        raise UserError(
            "--multiprocessing-distributed needs --dist-url tcp://HOST:PORT, --world-size NODES and a --rank below "
            "NODES."
        )
    gpus = 0 if hardware.device in ("cpu", "mps") else len(hardware.gpu or range(torch.cuda.device_count()))
    options = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={max(gpus, 1)}"]
    options += [f"--master-addr={host}", f"--master-port={url.port or os.environ.get('MASTER_PORT', 29500)}"]
    try:
        torchrun.run(torchrun.parse_args([*options, "--", script, *sources.command[1:]]))
    except (ChildFailedError, SignalException):
        raise SystemExit(1) from None  # the ranks have said why
    except torch.distributed.DistError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"The nodes' rendezvous failed at {ranks.dist_url}: {reason}. Try another port.") from None
