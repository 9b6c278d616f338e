"""Tells images that are unlike the training set, by the Mahalanobis distance of their unit-length features.

The features are those of a block two thirds up the encoder. Later ones keep little but what tells the classes apart,
and fine-tuning draws the training images together in them.
"""

import base64
import contextlib
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder
from selfsight.utils.blocks import find_blocks
from selfsight.utils.runs.checkpoint import Familiarity

COMPONENTS = 96  # of the covariance that are kept
SHRINKAGE = 0.3  # added to each variance, as a fraction of their mean, since few images leave most of them 0
FAMILIAR_FRACTION = 0.97  # of new images from the training set's own source


@contextlib.contextmanager
def summaries_of(encoder: Encoder) -> Iterator[list[Tensor]]:
    """Collects (B, D) for each batch that the encoder runs: the class token, or else the mean over all positions."""
    blocks = find_blocks(encoder) or [layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    block, seen = blocks[max(2 * len(blocks) // 3 - 1, 0)], []
    width = len(list(block.parameters())[-1])

    def see(_: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        hidden = (output if isinstance(output, Tensor) else output[0]).float()
        if hidden.ndim == 3 and getattr(encoder, "cls_token", None) is not None:
            hidden = hidden[:, :1]
        elif hidden.ndim == 4 and hidden.shape[1] == width:  # else the channels are last already
            hidden = hidden.permute(0, 2, 3, 1)
        seen.append(hidden.reshape(len(hidden), -1, hidden.shape[-1]).mean(1))

    with block.register_forward_hook(see):
        yield seen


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


def cross_fitted_distances(features: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """(N,) of each training image from those of the other folds."""
    own = (folds == fold for fold in np.unique(folds))
    return np.concatenate([distances(features[is_own], fit_gaussian(features[~is_own])) for is_own in own])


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
