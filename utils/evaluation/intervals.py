"""95% intervals for any metric, which count a group of images as one draw."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import stats

BLOCKS = 30  # that the jackknife leaves out in turn
# The folds' models share most of their training images, so their errors are not independent (Bates et al. 2023).
WIDENING = 1.2

Interval = tuple[float, float]


def deal_blocks(groups: np.ndarray) -> np.ndarray:
    """(N,) a block for each image. Groups stay whole, and equal sets get equal blocks."""
    distinct, members = np.unique(groups, return_inverse=True)
    return (np.random.RandomState(0).permutation(len(distinct)) % BLOCKS)[members]


def jackknife(metrics_of: Callable[[np.ndarray], Mapping[str, float]], blocks: np.ndarray) -> dict[str, list[float]]:
    """Each metric without each block in turn. `metrics_of` is given a mask of the images to keep."""
    if len(distinct := np.unique(blocks)) < 2:
        return {}
    found = [metrics_of(blocks != block) for block in distinct]
    return {name: [float(each.get(name, np.nan)) for each in found] for each in found for name in each}


def jackknife_error(replicates: np.ndarray) -> tuple[float, int]:
    """The standard error, and its degrees of freedom."""
    known = replicates[np.isfinite(replicates)]
    return (float(np.sqrt((len(known) - 1) * known.var())) if len(known) > 1 else np.nan), len(known) - 1


def error_of_percentage(is_right: np.ndarray, groups: np.ndarray) -> tuple[float, int]:
    """The same for a percentage of images, in closed form."""
    members = np.unique(groups, return_inverse=True)[1]
    residuals, count = np.bincount(members, is_right - is_right.mean()), members.max() + 1
    variance = np.square(residuals).sum() * count / (count - 1) if count > 1 else np.nan
    return 100 * float(np.sqrt(variance)) / len(is_right), count - 1


def percent_interval(value: float, error: float, freedom: int, *, most_draws: float) -> Interval:
    """Wilson's, for as many independent draws as would give this error (Korn and Graubard 1998)."""
    if not (freedom and np.isfinite(error)):
        return 0.0, 100.0
    p, z = value / 100, stats.norm.ppf(0.975)
    # A perfect score has no spread. Its draws are the groups.
    draws = p * (1 - p) / (error / 100) ** 2 if error > 0 and 0 < p < 1 else freedom + 1
    draws = min(draws, most_draws) * ((z / stats.t.ppf(0.975, freedom)) ** 2 if error > 0 else 1)
    centre, reach = p + z**2 / (2 * draws), z * np.sqrt(p * (1 - p) / draws + z**2 / (4 * draws**2))
    low, high = (100 * float(end) / (1 + z**2 / draws) for end in (centre - reach, centre + reach))
    return max(min(low, value), 0.0), min(max(high, value), 100.0)


def positive_interval(value: float, error: float, freedom: int) -> Interval:
    """Symmetric in the logarithm, as errors are skewed."""
    if not (freedom and np.isfinite(error)):
        return 0.0, np.inf
    reach = stats.t.ppf(0.975, freedom) * error
    if value <= 0:  # a plugin's metric
        return value - reach, value + reach
    factor = float(np.exp(min(reach / value, 20)))
    return value / factor, value * factor


def replicates_of_percentage(right: Sequence[int], images: Sequence[int]) -> np.ndarray:
    """The percentage without each group in turn, from each group's number of right images and of all."""
    return 100 * (sum(right) - np.array(right)) / (sum(images) - np.array(images)).clip(1)


def unseen_fraction(draws: int) -> float:
    """How common a kind of image may be that none of the draws has shown (Clopper and Pearson's bound)."""
    return 1 - 0.025 ** (1 / draws)


def margin_of_error(replicates: np.ndarray) -> float:
    """Half the width of a symmetric interval."""
    error, freedom = jackknife_error(replicates)
    return float(stats.t.ppf(0.975, freedom)) * error if freedom > 0 else np.inf
