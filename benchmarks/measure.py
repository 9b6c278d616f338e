"""Times two pieces of work in turn, and measures arithmetic and memory."""

import contextlib
import itertools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from selfsight.utils.cluster.device import Compute

Work = Callable[[], Any]
Result = dict[str, Any]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Bench:
    photos: Path  # a folder of JPEG files
    scratch: Path
    compute: Compute
    rounds: int = 5
    batch_size: int = 8  # of the training steps

    def seconds(self, work: Work) -> float:
        self._wait()
        began = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - began

    def _wait(self) -> None:
        if self.compute.device.type == "cuda":
            torch.cuda.synchronize()

    def alone(self, work: Work, images: int) -> float:
        """Images per second."""
        work()
        return images / statistics.median(self.seconds(work) for _ in range(self.rounds))

    def compare(
        self, ours: Work, reference: Work, images: int, *, reference_repeats: int = 1, warm_ups: int = 1
    ) -> Result:
        """Images per second, and the median and range of the ratios. Who goes first alternates from round to round."""
        for work in (ours, reference) * warm_ups:
            work()
        times = []
        for number in range(self.rounds):
            taken = {work: self.seconds(work) for work in ((reference, ours) if number % 2 else (ours, reference))}
            times.append((taken[ours], taken[reference] * reference_repeats))
        ratios = [theirs / own for own, theirs in times]
        rates = [images / statistics.median(side) for side in zip(*times, strict=True)]
        return {
            "ours": rates[0],
            "reference": rates[1],
            "ratio": statistics.median(ratios),
            "spread": [min(ratios), max(ratios)],
        }

    def matrix_rate(self) -> float:
        """The most floating-point operations per second in a large product, at the precision of the steps."""
        side = 8192 if self.compute.device.type == "cuda" else 2048
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.compute.precision, torch.float32)
        matrix = torch.randn(side, side, device=self.compute.device, dtype=dtype)
        return 2 * side**3 / min(self.seconds(lambda: matrix @ matrix) for _ in range(31))

    def peak_memory(self, work: Work) -> int:
        """The most bytes that `work` holds at once, beyond what was held before."""
        if self.compute.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            work()
            return torch.cuda.max_memory_allocated() - before
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        events = profile.profiler.kineto_results.events()
        changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
        return max(itertools.accumulate(size for _, size in changes))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Holds the data and its listings. Meanwhile the log is quiet, so that the table stays whole."""
    logging.disable(logging.INFO)
    try:
        with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, SELFSIGHT_CACHE=scratch):
            yield Path(scratch)
    finally:
        logging.disable(logging.NOTSET)
