"""Tells images that are unlike the training set, by the Mahalanobis distance of their unit-length features."""

import base64

import numpy as np

from selfsight.utils.runs.checkpoint import Familiarity

COMPONENTS = 96  # of the covariance that are kept
SHRINKAGE = 0.3  # added to each variance, as a fraction of their mean, since few images leave most of them 0
PARTS = 5
FAMILIAR_FRACTION = 0.97  # of new images from the training set's own source


def fit_gaussian(features: np.ndarray) -> np.ndarray:
    """(1 + C, D) of training features (N, D): their mean, and the weighted directions in which they vary."""
    unit = _unit(features)
    mean = unit.mean(0, keepdims=True)
    _, singular, directions = np.linalg.svd(unit - mean, full_matrices=False)
    variances = np.square(singular)
    explained = variances / (variances + SHRINKAGE * variances.sum() / unit.shape[1]).clip(1e-30)
    return np.vstack([mean, (np.sqrt(explained)[:, None] * directions)[:COMPONENTS]]).astype(np.float16)


def distances(features: np.ndarray, gaussian: np.ndarray) -> np.ndarray:
    """(N,) squared, and up to a factor: what is left once the training set's own variation is taken out."""
    centred = _unit(features) - gaussian[:1]
    return np.square(centred).sum(1) - np.square(centred @ gaussian[1:].astype(np.float64).T).sum(1)


def typical_distance(features: np.ndarray) -> float:
    """Of a training image from the others. Two fine-tuned models' distances compare only as its multiples."""
    parts = np.arange(len(features)) % PARTS
    if not parts.any():
        return 1.0
    found = [distances(features[parts == part], fit_gaussian(features[parts != part])) for part in np.unique(parts)]
    return max(float(np.concatenate(found).mean()), 1e-12)


def fit_familiarity(gaussian: np.ndarray, unseen_distances: np.ndarray) -> Familiarity:
    """The threshold is a conformal quantile of the distances of images that were not trained on."""
    threshold = float(np.quantile(unseen_distances, FAMILIAR_FRACTION, method="weibull"))
    packed = base64.b64encode(gaussian.astype("<f2").tobytes()).decode()
    return Familiarity(gaussian=packed, width=gaussian.shape[1], threshold=threshold)


def is_unfamiliar(features: np.ndarray, familiarity: Familiarity) -> np.ndarray:
    gaussian = np.frombuffer(base64.b64decode(familiarity["gaussian"]), "<f2").reshape(-1, familiarity["width"])
    return distances(features, gaussian) > familiarity["threshold"]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors.astype(np.float64) / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
