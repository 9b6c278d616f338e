"""AP, AUROC and F1 of one label, from counts that can be subtracted, so that a jackknife need not rank again."""

import numpy as np


def label_scores(logits: np.ndarray, truth: np.ndarray, blocks: np.ndarray | None = None) -> np.ndarray:
    """(1, 3) for images (N,) whose `truth` is 0 or 1; or (B, 3), without each of the `blocks` 0 to B - 1 in turn.

    The scores are NaN without a 1, and without a 0, where any model would get 100. A truth below 0 is unknown.
    """
    # Only the positives' logits matter as thresholds. An image's level is odd at one of them, and even between two.
    thresholds = np.unique(logits[truth == 1])
    below = np.searchsorted(thresholds, logits)
    levels = 2 * below + (np.append(thresholds, np.nan)[below] == logits)
    negative, positive = _count(levels, 2 * len(thresholds) + 1, truth, blocks)
    (_, false_alarms), (missed, hits) = (counts.T for counts in _count(logits > 0, 2, truth, blocks))

    negatives, positives = negative.sum(1), positive.sum(1)
    negatives_above, positives_above = (np.cumsum(counts[:, ::-1], axis=1)[:, ::-1] for counts in (negative, positive))
    precision = positives_above / (positives_above + negatives_above).clip(1)  # "above" includes the level itself
    beaten = negatives[:, None] - negatives_above + negative / 2  # a tie counts half
    with np.errstate(invalid="ignore"):
        average_precision = (positive * precision).sum(1) / positives
        area = (positive * beaten).sum(1) / (positives * negatives)
        f1 = 2 * hits / (2 * hits + missed + false_alarms)
    return np.where(positives * negatives > 0, [average_precision, area, f1], np.nan).T


def _count(levels: np.ndarray, level_count: int, truth: np.ndarray, blocks: np.ndarray | None) -> np.ndarray:
    """(2, B, levels): the negative and the positive images at each level."""
    shape = (3, 1 if blocks is None else blocks.max() + 1, level_count)  # the unknown come first
    places = ((truth.astype(np.int64) + 1) * shape[1] + (0 if blocks is None else blocks)) * level_count + levels
    counts = np.bincount(places, minlength=np.prod(shape)).reshape(shape)[1:]
    return counts if blocks is None else counts.sum(1, keepdims=True) - counts
