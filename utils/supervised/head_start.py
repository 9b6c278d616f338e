"""Starts a classifier's head from a closed-form fit, to its labels and to those that they spread to."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.folds import deal_folds, without_fold
from selfsight.models.objective import Objective
from selfsight.models.tasks.heads import BlocksHead
from selfsight.utils.evaluation.features import seconds_to_extract
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.few_labels.embedding import CHUNK_IMAGES, COMPONENTS, MOST_CACHED, BlockEncoder
from selfsight.utils.few_labels.ridge import Linear
from selfsight.utils.few_labels.spreading import Spreader
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.supervised.label_reports import write_suspects

SUSPECT_FOLDS = 10


@dataclass
class HeadStart:
    """Its methods are collectives, in which rank 0 fits. They take a model whose encoder has not been trained yet."""

    data: CheckedData
    loader: EvaluationLoader
    _has_embedded: bool = False
    _spreader: Spreader | None = None

    def fit(self, model: Objective, train: ImageSet) -> None:
        """To all of the training images, or to a fold's."""
        state = {}
        if spreader := self._embed(model):
            linear, projection = self._fit(spreader, train), spreader.embedding.projection
            state = projection.standardise.state_dict(prefix="standardise.")
            state["linear.weight"] = torch.from_numpy((projection.components @ linear.weight).T)
            state["linear.bias"] = torch.from_numpy(linear.bias)
        _head_of(model).load_state_dict(self.loader.job.world.from_main(state))

    def report_suspects(self, model: Objective) -> None:
        """Each label is judged by a head that has not seen it."""
        train, folds = self.data.train, deal_folds(self.data.train, SUSPECT_FOLDS)
        if (spreader := self._embed(model)) and folds.any():
            vectors = spreader.embedding.vectors
            probabilities = np.empty((len(train), spreader.classes), np.float32)
            for fold in np.unique(folds):
                held, linear = np.flatnonzero(folds == fold), self._fit(spreader, without_fold(train, folds, fold))
                probabilities[held] = linear.probabilities(vectors[held])
            write_suspects(self.loader, train, probabilities[:, : len(train.classes)])
        self.loader.job.world.barrier()

    def seconds(self, models: Iterable[tuple[str, Objective]]) -> float:
        """For --dry_run. The unlabelled images are encoded for the fit, and again for their predictions."""
        train = self.data.train
        return seconds_to_extract(models, train, self.loader) * (1 + 2 * len(self.data.pool or ()) / len(train))

    def count_bytes(self, model: Objective) -> int:
        """For --dry_run: the most that the fit holds."""
        images, width = len(self.data.train) + len(self.data.pool or ()), sum(_head_of(model).standardise.widths)
        features = 2 * width * min(images, MOST_CACHED)  # in fp16
        chunk = (2 + 4 * 4) * width * min(images, CHUNK_IMAGES)  # in fp16, and as Standardise's four tensors in fp32
        return features + chunk + 4 * 2 * COMPONENTS * images

    def _fit(self, spreader: Spreader, train: ImageSet) -> Linear:
        assert train.labels is not None
        labelled, pool = np.searchsorted(self.data.train.rows, train.rows), self.data.pool
        unlabelled = len(self.data.train) + pool.items_for(train) if pool else labelled[:0]
        return spreader.fit(labelled, train.labels, unlabelled)

    def _embed(self, model: Objective) -> Spreader | None:
        """The training images, and then the unlabelled ones."""
        if not self._has_embedded:
            loader, train, head, pool = self.loader, self.data.train, _head_of(model), self.data.pool
            batches_of, view = partial(loader.batches, label="encoding"), (loader.view, loader.pixel_format)
            encoder = BlockEncoder(
                model, head.standardise.widths, batches_of, view, loader.job.compute, loader.job.world
            )
            embedding = encoder.embed([(train, np.arange(len(train))), *(pool.selections if pool else ())])
            self._spreader = Spreader(embedding, head.linear.out_features) if embedding else None
            self._has_embedded = True
        return self._spreader


def _head_of(model: Objective) -> BlocksHead:
    assert isinstance(model.head, BlocksHead)
    return model.head
