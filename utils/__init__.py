"""Running a job: flags, the loop, optimisers, checkpoints, ranks, stops and the log."""
