"""Batches: one stream for a whole training run, and one for each evaluation."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decoded import Decoded
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.loading.sampler import Request, Sampler, sample_rng
from selfsight.data.loading.upload import Uploader
from selfsight.data.loading.workers import free_shared_memory, lasting_workers, map_in_workers, require_shared_memory
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.transforms import Sample, Transform
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError

MAX_REPLACEMENTS = 100


class Loaded(NamedTuple):
    batch: Batch  # empty if no image could be read
    unreadable: dict[str, str]  # file: reason


@dataclass(frozen=True)
class BatchMaker:
    """The work of a loader worker."""

    images: ImageSet
    pixel_format: PixelFormat
    transform: Transform
    seed: int = 0
    replaces_unreadable: bool = False  # else they are left out
    fixed_views: Sequence[int] = ()  # the numbers of each image's random views that the epochs take in turn

    def __getitem__(self, request: Request) -> Loaded:
        unreadable: dict[str, str] = {}
        items, samples = [], []
        channels, enough_side = self.pixel_format.stored_channels, self.transform.enough_side
        wanted = list(enumerate(request.items.tolist(), request.first_position))
        # Seeded together: between two images, whose pixels push NumPy's code out of the CPU's cache, it is far slower.
        rngs = [self._rng(item, request.epoch, position) for position, item in wanted]
        for (position, item), rng in zip(wanted, rngs, strict=True):
            for _ in range(MAX_REPLACEMENTS):
                try:
                    decoded = self.images.decode(item, channels=channels, enough_side=enough_side)
                    samples.append(self._sample(item, position, decoded, rng))
                    items.append(item)
                    break
                except UnreadableImage as error:
                    unreadable[self.images.shown_name(item)] = str(error)
                    if not self.replaces_unreadable:
                        break
                    item = int(rng.integers(len(self.images)))
            else:
                return Loaded({}, unreadable)
        return Loaded(self._collate(items, samples) if samples else {}, unreadable)

    def _rng(self, item: int, epoch: int, position: int) -> np.random.Generator:
        if not self.fixed_views:
            return sample_rng(self.seed, epoch, position)
        # By its row, an image has the same views in every fold.
        return sample_rng(self.seed, self.fixed_views[epoch % len(self.fixed_views)], int(self.images.rows[item]))

    def _sample(self, item: int, position: int, decoded: Decoded, rng: np.random.Generator) -> Sample:
        image = self.pixel_format.convert(decoded)
        if (targets := self.images.pixel_targets) is None:
            return self.transform.at(position, image, rng)
        return self.transform.pair(image, targets.read(item, decoded), rng)

    def _collate(self, items: list[int], samples: list[Sample]) -> Batch:
        batch = {name: _stack([sample[name] for sample in samples]) for name in samples[0]}
        batch["items"] = torch.tensor(items)
        if self.images.targets and (targets := self.images.targets.of_batch(items)) is not None:
            batch["targets"] = torch.from_numpy(targets)
        return batch

    def bytes_per_sample(self, is_8_bit: bool) -> int:
        blank = np.zeros((*self.transform.size, self.pixel_format.channels), np.uint8 if is_8_bit else np.float32)
        return sum(array.nbytes for array in self.transform(blank, sample_rng(0, 0, 0)).values())


def _stack(arrays: list[np.ndarray]) -> Tensor:
    if any(array.dtype == np.float32 for array in arrays):  # 8-bit files among those of high bit depth
        arrays = [array / np.float32(255) if array.dtype == np.uint8 else array for array in arrays]
    if get_worker_info() is None:
        stacked = torch.from_numpy(np.stack(arrays)).contiguous()
    else:  # straight into shared memory; torch wants arrays contiguous and writable
        stacked = default_collate(
            [torch.from_numpy(np.require(array, None, ["C", "W"])) for array in arrays]
        ).contiguous()
    return stacked.permute(0, 3, 1, 2) if stacked.ndim == 4 else stacked


def load_grid(maker: BatchMaker, items: np.ndarray) -> Tensor | None:
    """(*items.shape, C, H, W), for a picture. None if one of them cannot be read."""
    batch, unreadable = maker[Request(items.ravel(), 0, 0)]
    return None if unreadable else batch["images"].unflatten(0, items.shape)


def on_device(results: Iterator[Loaded], device: torch.device) -> Iterator[Loaded]:
    """On a GPU, each batch is copied while the one before is computed."""
    upload, ahead = Uploader(device), int(device.type == "cuda")
    under_way: deque[tuple[Batch, torch.Event | None, dict[str, str]]] = deque()
    while True:
        for batch, unreadable in itertools.islice(results, ahead + 1 - len(under_way)):
            under_way.append((*upload.begin(batch), unreadable))
        if not under_way:
            return
        batch, copied, unreadable = under_way.popleft()
        yield Loaded(upload.claim(batch, copied), unreadable)


class TrainingBatches:
    """The same workers serve every epoch, so there is no pause between two.

    The batches stay in the host's memory, pinned for a GPU, since the loop holds some steps of them in reserve.
    """

    def __init__(self, maker: BatchMaker, sampler: Sampler, *, workers: int, device: torch.device) -> None:
        self.maker, self.sampler, self.workers, self.device = maker, sampler, workers, device
        self.steps_per_epoch, self.images = sampler.steps_per_epoch, sampler.images
        self.unreadable: dict[str, str] = {}

    @property
    def _prefetch(self) -> int:
        return math.ceil(self.sampler.grad_accumulate / max(self.workers, 1)) + 1  # a whole step ahead

    @property
    def in_flight(self) -> int:
        """The batches that workers may have made, and training not yet used."""
        return self.workers and self.workers * self._prefetch + self.sampler.grad_accumulate

    def _shared_bytes(self, is_8_bit: bool, ranks_on_node: int) -> int:
        samples = self.in_flight * self.sampler.batch_size // self.sampler.ranks * ranks_on_node
        return samples * self.maker.bytes_per_sample(is_8_bit)

    def fit_shared_memory(self, *, is_8_bit: bool, ranks_on_node: int) -> None:
        """Take fewer workers until half of it is enough. The other half is for those of evaluation."""
        free = free_shared_memory()
        while 2 * self._shared_bytes(is_8_bit, ranks_on_node) > free:
            self.workers -= 1

    def require_shared_memory(self, *, is_8_bit: bool, ranks_on_node: int) -> None:
        require_shared_memory(self._shared_bytes(is_8_bit, ranks_on_node))

    @contextlib.contextmanager
    def open(self, steps: range) -> Iterator[Iterator[Batch]]:
        requests = self.sampler.requests(steps.start, steps.stop)
        pin = self.device.type == "cuda"
        with map_in_workers(self.maker, requests, workers=self.workers, prefetch=self._prefetch, pin=pin) as results:
            yield map(self._unpack, results)

    def _unpack(self, loaded: Loaded) -> Batch:
        require_batch(loaded)
        self.unreadable |= loaded.unreadable
        return loaded.batch


def require_batch(loaded: Loaded) -> None:
    if not loaded.batch:
        name, reason = next(iter(loaded.unreadable.items()))
        raise UserError(
            f"{MAX_REPLACEMENTS} images in a row could not be read, such as {name}: {reason}. Check that the disk "
            "is still mounted."
        )


@contextlib.contextmanager
def single_pass(
    maker: BatchMaker, items: range, *, batch_size: int, workers: int, device: torch.device
) -> Iterator[Iterator[Loaded]]:
    """Each of `items` once, in order, without padding."""
    requests = _in_order(items, batch_size)
    workers = min(workers, max(len(requests) - 1, 0))
    with map_in_workers(maker, requests, workers=workers, pin=device.type == "cuda") as results:
        yield on_device(results, device)


@contextlib.contextmanager
def repeated_passes(
    maker: BatchMaker, items: range, *, batch_size: int, workers: int, device: torch.device
) -> Iterator[Callable[[], Iterator[Loaded]]]:
    """As `single_pass`, for each call of what it yields, and always by the same workers."""
    requests = _in_order(items, batch_size)
    workers = min(workers, max(len(requests) - 1, 0))
    with lasting_workers(maker, requests, workers=workers, pin=device.type == "cuda") as start:
        yield lambda: on_device(start(), device)


def _in_order(items: range, batch_size: int) -> list[Request]:
    starts = range(items.start, items.stop, batch_size)
    return [Request(np.arange(start, min(start + batch_size, items.stop)), 0, start) for start in starts]
