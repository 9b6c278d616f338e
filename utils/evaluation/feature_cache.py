"""A frozen encoder's features of a whole set, extracted once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from selfsight.data.loading.feature_file import FeatureArrays, FeatureFile
from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.cache_files import CacheFiles, tensor_digests
from selfsight.utils.evaluation.features import extract_features, gather
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.log import log
from selfsight.utils.training.loop import MAX_UNREADABLE_FRACTION


@dataclass
class FeatureCache:
    """A file has a row for every image: one that is unreadable is replaced by another, as in training."""

    model: Objective  # frozen
    loader: EvaluationLoader
    made_with: object  # whatever shapes the features or targets besides the weights, the images and their view
    files: CacheFiles

    def file_of(self, images: ImageSet) -> FeatureFile:
        """A collective. It extracts the features unless they are there."""
        file = self._layout(images, self._path_for(images))
        self.files.provide(file.path, file.bytes_for(len(images)), partial(self._fill, images))
        return file

    def sample_of(self, images: ImageSet) -> FeatureArrays:
        """For --dry_run, which writes nothing."""
        world = self.loader.job.world
        batches = list(self._extract(images.select(images.spread(self.loader.batch_size * world.size))))
        return FeatureArrays(gather(batches, "features", world), gather(batches, "targets", world))

    def bytes_for(self, images: ImageSet) -> int:
        return self._layout(images, Path()).bytes_for(len(images))

    @cached_property
    def _weights(self) -> dict[str, str]:
        return tensor_digests(self.model.encoder)

    def _path_for(self, images: ImageSet) -> Path:
        loader, job, normalise = self.loader, self.loader.job, self.model.normalise
        preparation = (loader.view, loader.pixel_format, normalise.mean.tolist(), normalise.std.tolist())
        of_images = images.cache_key() if job.world.is_main else None
        return self.files.path_for(self._weights, self.made_with, of_images, preparation, job.compute.precision)

    def _layout(self, images: ImageSet, path: Path) -> FeatureFile:
        size, device = self.loader.view.size, self.model.normalise.mean.device
        with torch.no_grad():
            features = self.model.embed(torch.zeros(1, self.loader.pixel_format.channels, *size, device=device))
        assert images.targets
        return FeatureFile(path, tuple(features.shape[1:]), images.targets.stored_type(size))

    def _extract(self, images: ImageSet) -> Iterator[Batch]:
        batches = self.loader.batches(images, "encoding", replaces_unreadable=True)
        return extract_features(self.model, batches, self.loader.job.compute)

    def _fill(self, images: ImageSet, path: Path) -> None:
        log.info(f"Encoding {len(images)} images once, without augmentation")
        file, row = self._layout(images, path), self.loader.job.world.shard_of(len(images)).start
        known = len(self.loader.unreadable)
        for batch in self._extract(images):
            file.write(row, batch["features"], batch["targets"])
            row += len(batch["items"])
        require_readable(len(self.loader.unreadable) - known, len(images))
        file.sync()


def require_readable(unreadable: int, images: int) -> None:
    if unreadable > MAX_UNREADABLE_FRACTION * images:
        raise UserError(
            f"{unreadable} of {images} training images are unreadable, which is more than "
            f"{MAX_UNREADABLE_FRACTION:.0%}. Restore or remove the files named above."
        )
