"""From images to an encoder's features: for k-NN, the monitor, probes, the tools and `selfsight.load` alike."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.evaluation.loader import EvaluationLoader


def extract_features(model: Objective, batches: Iterable[Batch], compute: Compute) -> Iterator[Batch]:
    """The batches with "features", (B, D) in float32, in place of their images."""
    for batch in batches:
        with torch.no_grad(), compute.autocast():
            # A copy: a class token is a view that would keep all of its image's tokens alive.
            batch["features"] = model.embed(batch.pop("images")).to(torch.float32, copy=True)
        yield batch


def features_of(model: Objective, images: ImageSet, loader: EvaluationLoader, label: str) -> list[Batch]:
    """Of this rank's shard of a set that fits into memory. `FeatureCache` serves larger ones."""
    return list(extract_features(model, loader.batches(images, label), loader.job.compute))


def gather(batches: Sequence[Batch], name: str, world: World) -> np.ndarray:
    """One field of all ranks' batches, on every rank."""
    parts = world.gather([batch[name].cpu().numpy() for batch in batches])
    return np.concatenate([array for part in parts for array in part] or [np.empty(0)])


def seconds_to_extract(models: Iterable[tuple[str, Objective]], images: ImageSet, loader: EvaluationLoader) -> float:
    """For --dry_run: for all of `images` with each of the models, from the time that some of them take."""
    some = images.select(images.spread(max(loader.workers, 3) * loader.batch_size * loader.job.world.size))
    (height, width), began = loader.view.size, time.perf_counter()
    for _, model in models:
        windows = ({"images": batch["images"][..., :height, :width]} for batch in loader.batches(some, "evaluation"))
        for batch in extract_features(model, windows, loader.job.compute):
            batch["features"].cpu()  # waits for the device
    return (time.perf_counter() - began) * len(images) / len(some)


def feature_spread(features: Tensor) -> float:
    """Root-mean-square distance of the unit-length features from their mean: 0 if all are alike, at most 1."""
    return float(F.normalize(features.float(), dim=1).var(0, correction=0).sum().sqrt())
