"""Encoded images in one half-precision file. The ranks of a node map it, so they share a single copy."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from selfsight.data.loading.sampler import Sampler
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    width: int | tuple[int, ...]  # or the shape of a map
    label_type: DTypeLike = "<i4"  # with its shape, for other targets than a class

    @property
    def _record(self) -> np.dtype:
        return np.dtype([("features", "<f2", self.width), ("labels", self.label_type)])

    def bytes_for(self, images: int) -> int:
        return images * self._record.itemsize

    def write(self, first_row: int, features: Tensor, labels: Tensor) -> None:
        """Ranks write their own rows side by side."""
        records = np.empty(len(features), self._record)
        records["features"], records["labels"] = features.half().cpu().numpy(), labels.cpu().numpy()
        if not np.isfinite(records["features"]).all():
            raise UserError("The features do not fit half precision. Leave out --cache_features and --knn.")
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(first_row * self._record.itemsize)
            file.write(records.data)

    def sync(self) -> None:
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            os.fsync(file.fileno())

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Features (N, width) and labels (N,)."""
        records = np.asarray(np.memmap(self.path, self._record, "r"))
        return records["features"], records["labels"]


@dataclass(frozen=True)
class FeatureArrays:
    """Those of a fold; or for a dry run those of a few images, which are repeated for all."""

    features: np.ndarray
    labels: np.ndarray

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        return self.features, self.labels


Features = FeatureFile | FeatureArrays


class FeatureBatches:
    """Training batches of features, in the order in which the images would have come."""

    in_flight = 0

    def __init__(self, load: Callable[[], Features], sampler: Sampler, *, device: torch.device) -> None:
        self.load, self.sampler, self.device = load, sampler, device
        self.steps_per_epoch, self.images = sampler.steps_per_epoch, sampler.images
        self.unreadable: dict[str, str] = {}  # stays empty: those were replaced while encoding

    @contextlib.contextmanager
    def open(self, steps: range) -> Iterator[Iterator[dict[str, Tensor]]]:
        features, labels = self.load().read()
        requests = self.sampler.requests(steps.start, steps.stop)
        yield (feature_batch(features, labels, request.items % len(labels), self.device) for request in requests)


def feature_batch(features: np.ndarray, labels: np.ndarray, rows: np.ndarray, device: torch.device) -> Batch:
    on_device: dict[str, Any] = {"device": device, "non_blocking": device.type == "cuda"}
    targets = labels[rows].astype(np.int64 if labels.ndim == 1 else labels.dtype)
    return {
        "features": torch.from_numpy(features[rows]).to(**on_device).float(),
        "targets": torch.from_numpy(targets).to(**on_device),
    }
