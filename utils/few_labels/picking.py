"""Chooses the images to label: the most typical one of each cluster, in the clusters that labels cover least."""

import warnings
from dataclasses import dataclass

import numpy as np

from selfsight.utils.few_labels.embedding import Embedding
from selfsight.utils.few_labels.ridge import Linear
from selfsight.utils.log import log

MOST_CANDIDATES = 20_000  # of a larger pool, drawn at random
RANDOM_FRACTION = 0.2  # of a later round
LEAST_DOUBT = 0.1  # A class that the labels lack gets confident wrong answers, so no image counts for nothing.


@dataclass
class GroupQuota:
    """Lets no group have more labels than an even spread over the groups needs."""

    groups: np.ndarray  # (N,) of the candidates, from 0
    left: np.ndarray  # picks, for each group

    @classmethod
    def of(cls, groups: np.ndarray, of_labelled: np.ndarray, count: int) -> "GroupQuota":
        names, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        known = np.bincount(np.searchsorted(names, of_labelled[np.isin(of_labelled, names)]), minlength=len(names))
        quotas = ((most - known).clip(0, sizes) for most in range(1, known.max() + count + 1))
        return cls(groups, next(left for left in quotas if left.sum() >= count))

    def take_nearest(self, distances: np.ndarray) -> int:
        row = int(np.where(self.left[self.groups] > 0, distances, np.inf).argmin())
        self.left[self.groups[row]] -= 1
        return row


def pick(
    embedding: Embedding,
    candidates: np.ndarray,
    count: int,
    *,
    labelled: np.ndarray | None = None,
    classifier: Linear | None = None,
    groups: np.ndarray | None = None,
    seed: int = 0,
) -> np.ndarray:
    """`count` of the rows `candidates`, in an order whose every start is varied. `groups` is for all rows."""
    from sklearn.cluster import KMeans

    labelled = np.empty(0, int) if labelled is None else labelled
    groups = np.arange(len(embedding.vectors)) if groups is None else groups
    rows = np.random.RandomState(seed).permutation(candidates)[:MOST_CANDIDATES]
    points, quota = embedding.directions(rows), GroupQuota.of(groups[rows], groups[labelled], count)
    weights = 1 / np.bincount(quota.groups)[quota.groups]
    if classifier:
        weights *= LEAST_DOUBT + _doubt(classifier.probabilities(embedding.vectors[rows]))
    # The labels already cover some of the clusters, so there are more, as in TypiClust (Hacohen et al. 2022).
    clusters = min(count + min(len(labelled), 3 * count), len(rows))
    with warnings.catch_warnings(action="ignore"):  # of fewer different images than clusters
        kmeans = KMeans(clusters, n_init=1, max_iter=30, random_state=seed).fit(points, sample_weight=weights)
    centres, known = kmeans.cluster_centers_.astype(np.float32), embedding.directions(labelled)
    to_centre = np.square(points - centres[kmeans.labels_]).sum(1)
    gains = np.bincount(kmeans.labels_, weights * (_to_nearest(points, known) - to_centre).clip(0), clusters)

    picks: list[int] = []
    for centre in centres[np.argsort(-gains, kind="stable")[:count]]:
        log.debug("picking")
        distances = -(points @ centre)
        distances[picks] = np.inf
        picks.append(quota.take_nearest(distances))
    return rows[picks][_farthest_first(points[picks], known)]


def pick_next(
    embedding: Embedding,
    candidates: np.ndarray,
    count: int,
    labelled: np.ndarray,
    classifier: Linear | None,
    *,
    groups: np.ndarray | None = None,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Also returns which of them are fair to score on: those that are drawn at random, and not for being hard."""
    shuffled = np.random.RandomState(seed).permutation(candidates)
    drawn, rest = np.split(shuffled, [int(count * RANDOM_FRACTION)])
    covered = np.concatenate([labelled, drawn])
    hard = pick(embedding, rest, count - len(drawn), labelled=covered, classifier=classifier, groups=groups, seed=seed)
    return np.concatenate([hard, drawn]), np.arange(count) >= len(hard)


def _doubt(probabilities: np.ndarray) -> np.ndarray:
    second, best = np.sort(probabilities, axis=1)[:, -2:].T
    return 1 - (best - second)


def _to_nearest(points: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Squared distances of unit vectors; the greatest possible if none is known."""
    from sklearn.metrics import pairwise_distances_argmin_min

    return np.square(pairwise_distances_argmin_min(points, known)[1]) if len(known) else np.full(len(points), 4.0)


def _farthest_first(points: np.ndarray, known: np.ndarray) -> list[int]:
    """Who labels only the first of them still meets the rare classes."""
    distances, order = _to_nearest(points, known), []
    for _ in points:
        order.append(row := int(distances.argmax()))
        distances = np.minimum(distances, 2 - 2 * points @ points[row])
        distances[row] = -np.inf
    return order
