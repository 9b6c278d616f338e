"""Spreads labels to unlabelled images, and fits a linear classifier to them all.

Two votes label an image: that of the labels, diffused far over the neighbour graph, and that of the classifier,
smoothed among near neighbours. The classifier is fitted to their mean, and then votes again.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.stats import entropy

from selfsight.utils.few_labels.embedding import Embedding
from selfsight.utils.few_labels.graph import diffuse, neighbour_graph, normalised
from selfsight.utils.few_labels.ridge import TYPICAL_LOGIT, Linear, Ridge, fit_labels

ROUNDS, SHARPENING, STRENGTH = 3, 3, 0.3
LABELS_ALPHA, CLASSIFIER_ALPHA = 0.9, 0.5
FULL_REACH = 0.3  # An image that gets less than this of the median mass from the labels may be of no class, and fades.
MOST_FITTED = 50_000  # unlabelled images, which a few hundred weights for each class do not need more of


@dataclass(frozen=True)
class Spreader:
    """For one embedding of labelled and unlabelled images. Folds share its graph, and take their own rows of it."""

    embedding: Embedding
    classes: int

    @cached_property
    def graph(self) -> sparse.csr_array:
        return neighbour_graph(self.embedding)

    def fit(self, labelled: np.ndarray, labels: np.ndarray, unlabelled: np.ndarray) -> Linear:
        """`labelled` and `unlabelled` are rows of the embedding. No other row has a say."""
        is_readable = self.embedding.is_readable
        present, labels = np.unique(labels[is_readable[labelled]], return_inverse=True)
        labelled, unlabelled = labelled[is_readable[labelled]], unlabelled[is_readable[unlabelled]]
        targets = np.eye(len(present), dtype=np.float32)[labels]
        model, shares = fit_labels(self.embedding.vectors[labelled], targets, self.embedding.projection)
        if len(unlabelled) and len(present) > 1:
            spread = self._spread(model, np.concatenate([labelled, unlabelled]), targets, STRENGTH / shares)
            # Spreading gives each class the same mass. The less the labels bear that out, the less it counts.
            model = model.towards(spread, float(entropy(targets.sum(0), base=len(present))))
        weight = np.zeros((len(model.weight), self.classes), np.float32)
        bias = np.full(self.classes, -TYPICAL_LOGIT, np.float32)  # of a class without a label
        weight[:, present], bias[present] = model.weight, model.bias
        return Linear(weight, bias)

    def _spread(self, model: Linear, rows: np.ndarray, targets: np.ndarray, penalties: np.ndarray) -> Linear:
        """The labelled rows come first."""
        graph, vectors, count = normalised(self.graph, rows), self.embedding.vectors, len(targets)
        sources = np.zeros((len(rows), targets.shape[1]), np.float32)
        sources[:count] = targets / targets.sum(0)
        mass = diffuse(graph, sources, LABELS_ALPHA)
        reach = mass @ targets.sum(0)
        trust = (reach / max(FULL_REACH * np.median(reach), 1e-30)).clip(0, 1)
        fitted = np.r_[:count, count : len(rows) : -(-(len(rows) - count) // MOST_FITTED)]
        for _ in range(ROUNDS):
            guesses = model.probabilities(vectors)[rows]
            guesses[:count] = targets
            votes = _as_fractions(mass) + _as_fractions(diffuse(graph, guesses, CLASSIFIER_ALPHA))
            votes = _as_fractions(votes**SHARPENING)
            votes[:count], trust[:count] = targets, 1
            trusted = (votes * trust[:, None])[fitted]
            # Every class weighs the same, so that a large one cannot swallow a small one.
            model = Ridge.of(vectors[rows[fitted]], votes[fitted], trusted @ (1 / trusted.sum(0))).fit(penalties)
        return model


def _as_fractions(values: np.ndarray) -> np.ndarray:
    return values / values.sum(1, keepdims=True).clip(1e-30)
