"""Partial training's cache: the frozen trunk runs once on each fixed view, however many epochs and folds follow."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from selfsight.data.loading.sampler import Request, Sampler, sample_rng
from selfsight.data.loading.trunk_file import TrunkBatches, TrunkFile, read_batch
from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.utils.batch import Batch
from selfsight.utils.evaluation.cache_files import CacheFiles, tensor_digests
from selfsight.utils.evaluation.feature_cache import require_readable
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.log import log


@dataclass(frozen=True)
class _Pass:
    """One run of the trunk over the set, which makes one file."""

    loader: EvaluationLoader
    views: Sequence[str]  # the entries of its batches that are kept


@dataclass
class TrunkCache:
    model: Objective  # whose trunk is frozen
    images: ImageSet  # all that the run trains on. A fold reads its own among them.
    training: EvaluationLoader  # with the training's view, seed and fixed views
    evaluation: EvaluationLoader | None  # if folds are scored on these images
    is_dry_run: bool = False

    def __post_init__(self) -> None:
        self.job = self.training.job
        self.files = CacheFiles(self.job)

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return sum(self._layout(own, Path()).size for own in self._passes)

    def fits(self, most_bytes: float) -> bool:
        """A collective. It leaves half of the free disk to the checkpoints and to others."""
        folder = next(filter(Path.exists, (path := self.job.folder.path.absolute(), *path.parents)))
        room = shutil.disk_usage(folder).free + sum(own.stat().st_size for own in self.files.listed())
        return self.job.world.from_main(self.size <= min(most_bytes, room / 2))

    def training_batches(self, images: ImageSet, sampler: Sampler) -> TrunkBatches:
        prepare = partial(self._sample_reader if self.is_dry_run else self._reader, images)
        return TrunkBatches(prepare, sampler, device=self.job.compute.device)

    def evaluation_batches(self, images: ImageSet) -> Iterator[Batch]:
        """This rank's shard of some of the training images."""
        assert self.evaluation
        own, size = np.array(self.job.world.shard_of(len(images))), self.evaluation.batch_size
        files = self._filled[-1:]
        for start in range(0, len(own), size):
            batch = read_batch(files, self.images, images, own[start : start + size])
            if len(batch["items"]):
                yield {name: tensor.to(self.job.compute.device) for name, tensor in batch.items()}

    def seconds_to_fill(self) -> float:
        """For --dry_run, from the time that some images take."""
        some = self.images.select(self.images.spread(2 * self.training.batch_size * self.job.world.size))
        began = time.perf_counter()
        for own in self._passes:
            for batch in self._encode(own, some):
                batch["items"].cpu()  # waits for the device
        return (time.perf_counter() - began) * len(self.images) / len(some)

    @cached_property
    def _passes(self) -> list[_Pass]:
        """One for each fixed view, then one for what is the same in all of them, then one for evaluation."""
        loader, views = self.training, self.model.cacheable_views
        constant = [view for view in views if view in loader.view.constant_views]
        varying = [view for view in views if view not in constant]
        passes = [_Pass(replace(loader, fixed_views=[number]), varying) for number in loader.fixed_views]
        passes += [_Pass(replace(loader), constant)] if constant else []
        for own in passes:
            own.loader.unreadable = loader.unreadable  # so that each is named once
        return passes + ([_Pass(self.evaluation, ["images"])] if self.evaluation else [])

    @cached_property
    def _filled(self) -> list[TrunkFile]:
        """A collective."""
        encoder, normalise = self.model.encoder, self.model.normalise
        trained = {name for name, parameter in encoder.named_parameters() if parameter.requires_grad}
        modules = tuple(name.rpartition(".")[0] + "." for name in trained)  # whose buffers change too
        frozen = {name: digest for name, digest in tensor_digests(encoder).items() if not name.startswith(modules)}
        model = (frozen, repr(encoder), self.model.split, normalise.mean.tolist(), normalise.std.tolist())
        shared = (model, self.images.cache_key() if self.job.world.is_main else None, self.job.compute.precision)
        files = []
        for own in self._passes:
            view = (own.loader.view, own.loader.pixel_format, own.loader.seed, own.loader.fixed_views, own.views)
            files.append(self._layout(own, self.files.path_for(shared, view)))
        for own, file in zip(self._passes, files, strict=True):
            self.files.provide(file.path, file.size, partial(self._fill, own))
        return files

    def _fill(self, own: _Pass, path: Path) -> None:
        number = next(number for number, other in enumerate(self._passes, 1) if other is own)
        log.info(f"Caching the frozen blocks' outputs: pass {number} of {len(self._passes)}")
        self._layout(own, path).write(self._encode(own, self.images))
        require_readable(len(self.training.unreadable), len(self.images))

    def _encode(self, own: _Pass, images: ImageSet) -> Iterator[Batch]:
        for batch in own.loader.batches(images, "caching"):
            yield {"items": batch["items"]} | self._trunk_outputs(batch, own.views)

    @torch.no_grad()
    def _trunk_outputs(self, batch: Batch, views: Sequence[str]) -> Batch:
        self.model.train(self.model.training)  # which leaves the trunk in eval mode
        with self.job.compute.autocast():
            return self.model.trunk_entries(batch, views)

    def _layout(self, own: _Pass, path: Path) -> TrunkFile:
        view, device = own.loader.view, self.model.normalise.mean.device
        sample = view(np.zeros((*view.size, own.loader.pixel_format.channels), np.uint8), sample_rng(0, 0, 0))
        batch = {name: torch.zeros(1, *np.roll(sample[name].shape, 1), device=device) for name in own.views}
        shapes = {name: output.shape[1:] for name, output in self._trunk_outputs(batch, own.views).items()}
        return TrunkFile(path, shapes, len(self.images))

    def _reader(self, images: ImageSet) -> Callable[[Request], Batch]:
        count = len(self.training.fixed_views)
        varying, constant = self._filled[:count], self._filled[count : -1 if self.evaluation else None]
        return lambda request: read_batch(
            [varying[request.epoch % count], *constant], self.images, images, request.items
        )

    def _sample_reader(self, images: ImageSet) -> Callable[[Request], Batch]:
        """For --dry_run, which writes nothing: a few images, again and again."""
        some = images.select(images.spread(self.training.batch_size * self.job.world.size))
        (batch,) = self.training.batches(some, "caching")
        kept: Batch = {name: batch[name] for name in ("items", "targets") if name in batch}
        kept |= self._trunk_outputs(batch, self.model.cacheable_views)
        return lambda request: {name: tensor[request.items % len(tensor)] for name, tensor in kept.items()}
