"""Running a job: flags, the loop, optimisers, checkpoints, ranks, stops and the log."""

if __name__ != "selfsight.utils":  # a bare clone is on the path, and a second copy would have tables of its own
    raise ImportError("Import this package as selfsight.utils.", name=__name__)
