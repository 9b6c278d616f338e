"""Batches for evaluation, in which each image of a set counts exactly once, on any number of ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.loading.loader import BatchMaker, Loaded, repeated_passes, require_batch, single_pass
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.transforms import Transform
from selfsight.utils.batch import Batch
from selfsight.utils.log import log, progress_bar
from selfsight.utils.training.job import Job
from selfsight.utils.training.supply import until_stopped


@dataclass
class EvaluationLoader:
    job: Job
    pixel_format: PixelFormat
    view: Transform
    batch_size: int  # on each rank
    workers: int
    seed: int = 0
    fixed_views: Sequence[int] = ()  # for a random `view`, as in training

    def __post_init__(self) -> None:
        self.unreadable: set[str] = set()  # named so far
        self._seen: dict[tuple[int, bool], ImageSet] = {}  # holding the sets keeps their ids from being reused
        self._lasting: dict[tuple[int, bool], Callable[[], Iterator[Loaded]]] = {}

    def _load(self, maker: BatchMaker, items: range) -> AbstractContextManager[Iterator[Loaded]]:
        """A set that comes a second time will come at every evaluation, so from then on its workers stay."""
        key = (id(maker.images), maker.replaces_unreadable)
        options: dict[str, Any] = {
            "batch_size": self.batch_size,
            "workers": self.workers,
            "device": self.job.compute.device,
        }
        if key not in self._seen:
            self._seen[key] = maker.images
            return single_pass(maker, items, **options)
        if key not in self._lasting:
            self._lasting[key] = self.job.resources.enter_context(repeated_passes(maker, items, **options))
        return nullcontext(self._lasting[key]())

    def batches(self, images: ImageSet, label: str, *, replaces_unreadable: bool = False) -> Iterator[Batch]:
        """This rank's shard of the batches. Every rank must run it to its end, where they may agree to stop."""
        job, items = self.job, self.job.world.shard_of(len(images))
        maker = BatchMaker(images, self.pixel_format, self.view, self.seed, replaces_unreadable, self.fixed_views)
        unreadable: dict[str, str] = {}
        with (
            self._load(maker, items) as results,
            progress_bar(len(images), label, shown=job.world.is_main) as bar,
        ):
            for loaded in until_stopped(results, job.stop, f"images for {label}"):
                if job.stop.requested():
                    break
                if replaces_unreadable:
                    require_batch(loaded)
                unreadable |= loaded.unreadable
                if loaded.batch:
                    yield loaded.batch
                    bar.update(len(loaded.batch["items"]) * job.world.size)  # the other ranks are as far
        job.stop_if_asked()
        for found in job.world.gather(unreadable):
            for name in sorted(found.keys() - self.unreadable):
                self.unreadable.add(name)
                outcome = "replaced by another" if replaces_unreadable else "left out"
                log.warning(f"Unreadable image, {outcome}: {name}: {found[name]}")
