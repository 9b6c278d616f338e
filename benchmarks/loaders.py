"""From files to batches, on one core."""

from pathlib import Path
from typing import Any

import torch

from selfsight.benchmarks import references
from selfsight.benchmarks.measure import MEAN, STD, Bench, Result
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.loading.loader import BatchMaker, TrainingBatches
from selfsight.data.loading.sampler import Sampler
from selfsight.data.readers.layouts import open_everything
from selfsight.data.views.auto_augment import parse_policy
from selfsight.data.views.multi_crop import MultiCrop
from selfsight.data.views.transforms import AugmentedView, RandomView, Transform, TwoViews
from selfsight.models.methods.dinov2 import MASK_BANDS
from selfsight.tools import pack

BATCH_SIZE, LEAST_IMAGES = 64, 512
MAE_VIEW = RandomView(size=(224, 224), crop_min=0.2, mask_cells=196)


def as_class_folders(bench: Bench, count: int) -> Path:
    """`count` links to the photos, in the layout that ImageFolder needs."""
    root = bench.scratch / f"folder-{count}"
    if not root.exists():
        photos = open_everything(str(bench.photos))
        (root / "photos").mkdir(parents=True)
        for number in range(count):
            (root / "photos" / f"{number:07d}.jpg").symlink_to(photos.name(number % len(photos)))
    return root


def packed(bench: Bench, folder: Path, encoding: str) -> Path:
    output = bench.scratch / f"{folder.name}-{encoding}"
    if not output.exists():
        flags = ["--short_side", "256", "--encoding", encoding, "--num_workers", "64"]
        pack.main(["--root", str(folder), "--output", str(output), *flags])
    return output


def training_batches(
    root: Path, view: Transform, batch_size: int, device: torch.device, *, workers: int = 0
) -> TrainingBatches:
    maker = BatchMaker(open_everything(str(root)), PixelFormat(), view, replaces_unreadable=True)
    return TrainingBatches(maker, Sampler(len(maker.images), batch_size), workers=workers, device=device)


def _compare(bench: Bench, view: Transform, reference_transform: Any, encoding: str | None = None) -> Result:
    folder = as_class_folders(bench, LEAST_IMAGES)
    root = packed(bench, folder, encoding) if encoding else folder
    batches = training_batches(root, view, BATCH_SIZE, torch.device("cpu"))
    loader = references.image_folder_loader(folder, reference_transform, BATCH_SIZE)

    def ours() -> int:
        with batches.open(range(batches.steps_per_epoch)) as stream:
            return sum(1 for _ in stream)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return bench.compare(ours, lambda: sum(1 for _ in loader), LEAST_IMAGES)
    finally:
        torch.set_num_threads(threads)


def loader(bench: Bench) -> Result:
    return _compare(bench, MAE_VIEW, references.crop_transform(0.2))


def loader_packed(bench: Bench) -> Result:
    return _compare(bench, MAE_VIEW, references.crop_transform(0.2), "jpeg")


def loader_raw(bench: Bench) -> Result:
    return _compare(bench, MAE_VIEW, references.crop_transform(0.2), "raw")


def loader_moco(bench: Bench) -> Result:
    return _compare(bench, TwoViews(size=(224, 224)), references.MoCoViews())


def loader_dinov2(bench: Bench) -> Result:
    view = MultiCrop(size=(224, 224), crop_min=0.32, local_crops=8, local_size=96, grid=(14, 14), bands=MASK_BANDS)
    return _compare(bench, view, references.multi_crop_transform())


def loader_finetune(bench: Bench) -> Result:
    view = AugmentedView(size=(224, 224), policy=parse_policy("rand-m9-mstd0.5-inc1"), reprob=0.25, mean=MEAN, std=STD)
    return _compare(bench, view, references.finetune_transform())
