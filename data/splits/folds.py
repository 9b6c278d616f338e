"""Deals images into the folds of a cross-validation."""

import numpy as np

from selfsight.data.sets.image_set import ImageSet


def deal_folds(images: ImageSet, count: int) -> np.ndarray:
    """(N,) each image's fold. Groups stay whole, and each class is spread as evenly as they allow.

    scikit-learn's splitters refuse classes with fewer images than folds, and a resumed run must get the same folds
    under any of its releases.
    """
    groups = np.arange(len(images)) if images.groups is None else images.groups
    _, first, members, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    classes = np.zeros(len(first), int) if images.labels is None else images.labels[first]
    shuffled = np.random.RandomState(0).permutation(len(first))
    of_class, totals = np.zeros((classes.max() + 1, count), int), np.zeros(count, int)
    folds = np.empty(len(first), int)
    for group in shuffled[np.lexsort((-sizes[shuffled], classes[shuffled]))]:  # class by class, the largest first
        folds[group] = fold = np.lexsort((totals, of_class[classes[group]]))[0]
        of_class[classes[group], fold] += sizes[group]
        totals[fold] += sizes[group]
    return np.unique(folds, return_inverse=True)[1][members]  # fewer groups than folds leave some empty


def without_fold(images: ImageSet, folds: np.ndarray, fold: int) -> ImageSet:
    """What that fold trains on. An image that no fold scores, marked by -1, leaves with the others of its group."""
    is_held = folds == fold
    return images.select(~(is_held if images.groups is None else np.isin(images.groups, images.groups[is_held])))
