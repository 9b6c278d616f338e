"""The line that is printed while training, and the watch on a loader that is too slow."""

import resource
import sys
from collections.abc import Callable
from datetime import timedelta

import torch

from selfsight.utils.batch import Batch
from selfsight.utils.cluster.distributed import World
from selfsight.utils.log import log
from selfsight.utils.runs.progress import Meter

START_UP_STEPS = 2  # these wait for the workers to start
WINDOW_STEPS, WINDOW_SECONDS, STARVED_FRACTION = 10, 5.0, 0.2
STARVING_CURE = (
    "Give each process more cores (--cpus-per-task) and leave out --num_workers, or make the images quicker to read: "
    "python -m tools.pack --short_side 256, and --encoding raw if that is not enough."
)


class DataWatch:
    """Notices, once, that this rank spends its time waiting for data."""

    def __init__(self) -> None:
        self.is_starved = False
        self._has_warned = False
        self._steps = 0
        self._window = Meter()
        self._fraction = 0.0

    def add(self, seconds: float, waiting_seconds: float) -> None:
        self._steps += 1
        if self._has_warned or self.is_starved or self._steps <= START_UP_STEPS:
            return
        self._window.add(None, seconds, waiting_seconds)
        if self._window.steps >= WINDOW_STEPS and self._window.seconds >= WINDOW_SECONDS:
            self._fraction, self._window = self._window.waiting_seconds / self._window.seconds, Meter()
            self.is_starved = self._fraction > STARVED_FRACTION

    def warn(self, world: World, workers: int) -> None:
        """A collective."""
        fractions = world.gather(self._fraction)
        self.is_starved, self._has_warned = False, True
        log.warning(
            f"Rank {fractions.index(max(fractions))} waits for data {max(fractions):.0%} of the time, with {workers} "
            f"loader workers. {STARVING_CURE}"
        )


class Utilisation:
    """Model FLOPs utilisation: the arithmetic of forward and backward, as a fraction of the GPUs' peak rate."""

    def __init__(self, flops_per_image: Callable[[Batch], float], peak_flops: float) -> None:
        self._count, self._peak = flops_per_image, peak_flops
        self._flops: float | None = None

    def see(self, batch: Batch) -> None:
        if self._flops is None:
            try:
                self._flops = self._count(batch)
            except (RuntimeError, NotImplementedError):  # some layer cannot run without values: the log goes without
                self._flops = 0.0

    def at(self, images_per_s: float) -> float | None:
        return images_per_s * self._flops / self._peak if self._flops else None


def describe_steps(
    averages: dict[str, float], rate: float, seconds_left: float, device: torch.device, mfu: float | None = None
) -> str:
    utilisation = "" if mfu is None else f"MFU {mfu:.0%}  "
    fixed = ("loss", "grad_norm", "images_per_s", "data_wait")
    extras = "".join(f"  {name} {value:.5g}" for name, value in averages.items() if name not in fixed)
    return (
        f"loss {averages['loss']:.4f}{extras}  lr {rate:.2e}  grad {averages['grad_norm']:.3g}  "
        f"{averages['images_per_s']:.0f} images/s  {utilisation}data wait {averages['data_wait']:.0%}  "
        f"memory {peak_memory(device) / 2**30:.1f} GB  eta {timedelta(seconds=round(seconds_left))}"
    )


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
