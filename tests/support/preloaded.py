"""Runs a Python program in a fresh process, forked from a server that has imported torch and timm once.

Importing them takes longer than most of the tests' runs. Forks share one hash seed and skip the interpreter's start and
exit, so tests of those, and of signals, launch in the ordinary way.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

LIBRARIES = ["timm", "cv2", "torch.distributed.run", "torch.distributed.fsdp", "scipy.stats", "sklearn.decomposition"]


def _become(arguments, environment, output):
    gc.freeze()  # a search for garbage would copy all the server's memory
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they do for users
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


def python(*arguments, succeeds=True, timeout=600):
    """What `python ARGUMENTS` prints."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(LIBRARIES)
    with tempfile.NamedTemporaryFile() as output:
        process = server.Process(target=_become, args=(list(map(str, arguments)), dict(os.environ), output.name))
        process.start()
        try:
            process.join(timeout)
            status = process.exitcode
        finally:
            process.terminate()  # which torchrun passes on to its ranks
            process.join()
        printed = Path(output.name).read_text()
    assert status is not None and (status == 0) == succeeds, printed
    return printed
