"""Ranks labels by how wrong they look."""

import numpy as np


def suspicion(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From -1 to 1, by how much the likeliest other class leads the label; and that class.

    `probabilities` (N, K) must come from a classifier that has not seen the image's label.
    """
    items = np.arange(len(labels))
    rivals = np.where(np.arange(probabilities.shape[1]) == labels[:, None], -1, probabilities).argmax(1)
    return probabilities[items, rivals] - probabilities[items, labels], rivals
