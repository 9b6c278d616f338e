"""From images to short vectors of their block features, on which labels are picked, fitted and spread."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.linalg import block_diag

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.encoders.block_features import Standardise, block_features
from selfsight.models.objective import Objective
from selfsight.utils.batch import Batch
from selfsight.utils.cache import find_cached, store_cached
from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import NONE_READABLE, NOT_FINITE, UserError
from selfsight.utils.evaluation.cache_files import tensor_digests
from selfsight.utils.log import log

COMPONENTS = 256  # of each of the two parts
FITTED_IMAGES, CHUNK_IMAGES = 4096, 16384
MOST_CACHED = 50_000  # images of a set; with DINOv2-S they take 350 MB of the cache folder
LAST_SHARE = 0.4  # of a distance between two images, what the encoder's own pooled features make up

Selection = tuple[ImageSet, np.ndarray]  # a set, and some of its items


@dataclass(frozen=True)
class Projection:
    """Onto the principal components of each part. It needs no labels."""

    standardise: Standardise
    components: np.ndarray  # (D, C)
    is_last: np.ndarray  # (C,) which belong to the pooled features

    @classmethod
    def fit(cls, features: np.ndarray, widths: Sequence[int]) -> "Projection":
        from sklearn.utils.extmath import randomized_svd

        values = torch.from_numpy(features.astype(np.float32))
        standardise = Standardise(widths).fit(values)
        parts = (part.numpy() for part in standardise(values).split(list(widths), dim=1))
        blocks, last = (
            randomized_svd(part, min(COMPONENTS, *part.shape), n_iter=2, random_state=0)[2].T for part in parts
        )
        return cls(standardise, block_diag(blocks, last), np.repeat([False, True], [blocks.shape[1], last.shape[1]]))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.standardise(torch.from_numpy(features.astype(np.float32))).numpy() @ self.components

    def shares(self, last_share: float) -> np.ndarray:
        """(C,) each component's weight in a squared distance."""
        return np.where(self.is_last, last_share, 1 - last_share).astype(np.float32)


@dataclass(frozen=True)
class Embedding:
    projection: Projection
    vectors: np.ndarray  # (N, C); NaN for an image that cannot be read

    @property
    def is_readable(self) -> np.ndarray:
        return ~np.isnan(self.vectors[:, 0])

    def directions(self, rows: np.ndarray) -> np.ndarray:
        """(len(rows), C) of unit length, for distances between images."""
        scaled = self.vectors[rows] * np.sqrt(self.projection.shares(LAST_SHARE))
        return scaled / np.linalg.norm(scaled, axis=1, keepdims=True).clip(1e-12)


@dataclass
class BlockEncoder:
    """Its methods are collectives, whose results only rank 0 gets."""

    model: Objective
    widths: Sequence[int]  # of the two parts
    batches_of: Callable[[ImageSet], Iterable[Batch]]  # this rank's shard
    view: object  # whatever decides the batches' pixels
    compute: Compute
    world: World = field(default_factory=World)
    _whole_sets: dict[int, np.ndarray] = field(default_factory=dict)

    def embed(self, selections: Sequence[Selection]) -> Embedding | None:
        """Of the selections, one after the other. Only short vectors are kept, so a million images fit."""
        total = sum(len(items) for _, items in selections)
        sample = np.concatenate(
            [self.features(images, items[:: -(-total // FITTED_IMAGES)]) for images, items in selections]
        )
        embedding, row = None, 0
        if self.world.is_main:
            if not len(sample := sample[~np.isnan(sample[:, 0])]):
                raise UserError(NONE_READABLE)
            projection = Projection.fit(sample, self.widths)
            embedding = Embedding(projection, np.empty((total, len(projection.is_last)), np.float32))
        for images, items in selections:
            for start in range(0, len(items), CHUNK_IMAGES):
                features = self.features(images, items[start : start + CHUNK_IMAGES])
                if embedding:
                    embedding.vectors[row : row + len(features)] = embedding.projection(features)
                row += len(features)
        return embedding

    def features(self, images: ImageSet, items: np.ndarray) -> np.ndarray:
        """(len(items), D). A small set is encoded whole and cached, since each round of labels needs it again."""
        if len(images) > MOST_CACHED:
            return self._extract(images.select(items))
        if id(images) not in self._whole_sets:
            self._whole_sets[id(images)] = self._cached(images) if images.has_files else self._extract(images)
        return self._whole_sets[id(images)][items if self.world.is_main else slice(0)]

    def _cached(self, images: ImageSet) -> np.ndarray:
        key = found = None
        if self.world.is_main:
            encoder, normalise = self.model.encoder, self.model.normalise
            weights = (tensor_digests(encoder), repr(encoder).replace("PartialBlock", "Block"))
            pixels = (self.view, normalise.mean.tolist(), normalise.std.tolist(), images.files_key())
            found = find_cached("features", key := (weights, _hyperparameters(encoder), pixels, self.compute.precision))
        if self.world.from_main(found is not None):
            return np.empty((0, sum(self.widths))) if found is None else found
        features = self._extract(images)
        if self.world.is_main and not np.isnan(features[:, 0]).any():  # so an unreadable image is named each time
            store_cached("features", key, features)
        return features

    @torch.no_grad()
    def _extract(self, images: ImageSet) -> np.ndarray:
        log.info(f"Encoding {len(images)} images")
        model, own = self.model.eval().to(self.compute.device), []
        for batch in self.batches_of(images):
            with self.compute.autocast():
                values = torch.cat(block_features(model.encoder, model.normalise(batch["images"])), dim=1).half()
            if not values.isfinite().all():
                raise UserError(NOT_FINITE)
            own.append((batch["items"].cpu().numpy(), values.cpu().numpy()))
        of_ranks = self.world.gather(own)
        features = np.full((len(images) * self.world.is_main, sum(self.widths)), np.nan, np.float16)
        for items, found in (part for parts in of_ranks for part in parts if self.world.is_main):
            features[items] = found
        return features


def _hyperparameters(encoder: torch.nn.Module) -> list[object]:
    """What changes the features, and shows neither in the weights nor in the model's repr."""
    return [getattr(module, name, None) for module in encoder.modules() for name in ("num_heads", "global_pool")]
