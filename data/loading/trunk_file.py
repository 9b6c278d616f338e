"""A frozen trunk's outputs for one view of each image, in half precision, and the batches that are read from them."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from selfsight.data.loading.sampler import Request, Sampler
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError


@dataclass(frozen=True)
class TrunkFile:
    """It is read record by record and never mapped, so a process's memory does not grow with it."""

    path: Path
    shapes: Mapping[str, Sequence[int]]  # for each entry of a batch, without the batch's axis
    images: int

    @property
    def _record(self) -> np.dtype:
        fields = [(name, "<f2", tuple(shape)) for name, shape in self.shapes.items()]
        return np.dtype([*fields, ("is_readable", "<u2")])

    @property
    def size(self) -> int:
        return self.images * self._record.itemsize

    def write(self, batches: Iterator[Batch]) -> None:
        """Ranks write their own "items" side by side. The record of an image that none could read stays zero."""
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.truncate(self.size)
            for batch in batches:
                records = np.ones(len(batch["items"]), self._record)
                for name in self.shapes:
                    if not (values := batch[name].half()).isfinite().all():
                        raise UserError("The frozen blocks' outputs do not fit half precision. Add --cache_gb 0.")
                    records[name] = values.cpu().numpy()
                for item, record in zip(batch["items"].tolist(), records, strict=True):
                    file.seek(item * self._record.itemsize)
                    file.write(record.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def read(self, items: np.ndarray) -> tuple[dict[str, Tensor], np.ndarray]:
        """Also returns (B,) whether each image could be read."""
        records = np.empty((len(items), 1), self._record)
        with self.path.open("rb") as file:
            for item, record in zip(items.tolist(), records, strict=True):
                file.seek(item * self._record.itemsize)
                file.readinto(record.view(np.uint8).data)
        return {name: torch.from_numpy(records[name][:, 0]) for name in self.shapes}, records["is_readable"][:, 0] > 0


def read_batch(files: Sequence[TrunkFile], whole: ImageSet, images: ImageSet, items: np.ndarray) -> Batch:
    """The readable ones among these `items` of `images`, which is a part of the `whole` set that the files hold."""
    parts = [file.read(np.searchsorted(whole.rows, images.rows[items])) for file in files]
    batch = {name: tensor for tensors, _ in parts for name, tensor in tensors.items()}
    batch["items"] = torch.from_numpy(items)
    if images.targets and (targets := images.targets.of_batch(items.tolist())) is not None:
        batch["targets"] = torch.from_numpy(targets)
    is_readable = np.all([own for _, own in parts], axis=0)
    return batch if is_readable.all() else {name: tensor[is_readable] for name, tensor in batch.items()}


class TrunkBatches:
    """Training batches of a trunk's outputs, in the order in which the images would have come."""

    in_flight = 0

    def __init__(
        self, prepare: Callable[[], Callable[[Request], Batch]], sampler: Sampler, *, device: torch.device
    ) -> None:
        """`prepare` fills the cache, and returns what reads a batch from it."""
        self.prepare, self.sampler, self.device = prepare, sampler, device
        self.steps_per_epoch, self.images = sampler.steps_per_epoch, sampler.images
        self.unreadable: dict[str, str] = {}  # stays empty: those were named while the cache was filled

    @contextlib.contextmanager
    def open(self, steps: range) -> Iterator[Iterator[Batch]]:
        read = self.prepare()
        yield (self._whole_batch(read, request) for request in self.sampler.requests(steps.start, steps.stop))

    def _whole_batch(self, read: Callable[[Request], Batch], request: Request) -> Batch:
        """The next image takes the place of an unreadable one."""
        while len((batch := read(request))["items"]) < len(request.items):
            is_missing = ~np.isin(request.items, batch["items"].numpy())
            request = request._replace(items=(request.items + is_missing) % self.images)
        return {name: tensor.to(self.device) for name, tensor in batch.items()}
