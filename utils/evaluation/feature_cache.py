"""Features that are extracted once and kept in the run folder, so that a restart need not extract them again."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from selfsight.data.loading.feature_file import FeatureArrays, FeatureFile
from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.utils.atomic import PARTIAL
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.features import extract_features, gather
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.log import log
from selfsight.utils.runs.manifest import Entry, Role
from selfsight.utils.training.loop import MAX_UNREADABLE_FRACTION


@dataclass
class FeatureCache:
    """A file has a row for every image: one that is unreadable is replaced by another, as in training."""

    model: Objective  # frozen
    loader: EvaluationLoader
    made_with: object  # whatever shapes the features or targets besides the weights, the images and their view
    is_guest: bool = False  # in the folder of another run, whose files it leaves alone
    _paths: set[Path] = field(default_factory=set)  # that it has been asked for

    def file_of(self, images: ImageSet) -> FeatureFile:
        """A collective. It extracts the features unless they are there."""
        job, path = self.loader.job, self._path_for(images)
        file, partial = self._layout(images, path), path.with_suffix(PARTIAL)
        self._paths.add(path)
        if not job.world.from_main(path.exists() and path.stat().st_size == file.bytes_for(len(images))):
            self._remove([stale for stale in self._listed() if not self.is_guest and stale not in self._paths])
            self._remove([partial])
            log.info(f"Encoding {len(images)} images once, without augmentation")
            if job.world.is_main:
                job.folder.manifest.add(Entry(each.name, Role.FEATURES) for each in (path, partial))
            self._fill(self._layout(images, partial), images)
            if job.world.is_main:
                partial.rename(path)
        job.world.barrier()
        if not all(job.world.gather(path.exists())):
            raise UserError(f"Not every node sees {path}. Cached features need a run folder on a shared file system.")
        return file

    def sample_of(self, images: ImageSet) -> FeatureArrays:
        """For --dry_run, which writes nothing."""
        world = self.loader.job.world
        batches = list(self._extract(images.select(images.spread(self.loader.batch_size * world.size))))
        return FeatureArrays(gather(batches, "features", world), gather(batches, "targets", world))

    def bytes_for(self, images: ImageSet) -> int:
        return self._layout(images, Path()).bytes_for(len(images))

    def clear(self) -> None:
        """A collective."""
        self._remove([path for path in self._listed() if not self.is_guest or path in self._paths])

    @cached_property
    def _weights(self) -> dict[str, str]:
        return tensor_digests(self.model.encoder)

    def _path_for(self, images: ImageSet) -> Path:
        loader, job, normalise = self.loader, self.loader.job, self.model.normalise
        files = job.world.from_main(images.sample_sizes(with_times=True) if job.world.is_main else None)
        preparation = (loader.view, loader.pixel_format, normalise.mean.tolist(), normalise.std.tolist())
        inputs = (self._weights, self.made_with, images.fingerprint(), files, preparation, job.compute.precision)
        return job.folder.path / f"features_{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.bin"

    def _layout(self, images: ImageSet, path: Path) -> FeatureFile:
        size, device = self.loader.view.size, self.model.normalise.mean.device
        with torch.no_grad():
            features = self.model.embed(torch.zeros(1, self.loader.pixel_format.channels, *size, device=device))
        assert images.targets
        return FeatureFile(path, tuple(features.shape[1:]), images.targets.stored_type(size))

    def _extract(self, images: ImageSet) -> Iterator[Batch]:
        batches = self.loader.batches(images, "encoding", replaces_unreadable=True)
        return extract_features(self.model, batches, self.loader.job.compute)

    def _fill(self, file: FeatureFile, images: ImageSet) -> None:
        world, known = self.loader.job.world, len(self.loader.unreadable)
        row = world.shard_of(len(images)).start
        for batch in self._extract(images):
            file.write(row, batch["features"], batch["targets"])
            row += len(batch["items"])
        if (unreadable := len(self.loader.unreadable) - known) > MAX_UNREADABLE_FRACTION * len(images):
            raise UserError(
                f"{unreadable} of {len(images)} training images are unreadable, which is more than "
                f"{MAX_UNREADABLE_FRACTION:.0%}. Restore or remove the files named above."
            )
        file.sync()
        world.barrier()

    def _listed(self) -> list[Path]:
        folder = self.loader.job.folder
        return folder.manifest.listed(Role.FEATURES) if folder.writes else []

    def _remove(self, paths: list[Path]) -> None:
        job = self.loader.job
        job.world.barrier()
        for path in paths if job.folder.writes else ():
            path.unlink(missing_ok=True)
        job.world.barrier()


def tensor_digests(module: nn.Module) -> dict[str, str]:
    tensors = module.state_dict().items()
    return {name: hashlib.sha256(tensor.cpu().contiguous().numpy().tobytes()).hexdigest() for name, tensor in tensors}
