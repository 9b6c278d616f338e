"""Temperature scaling (Guo et al. 2017), on the logits of images that were not trained on."""

import math

import numpy as np
import torch
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit, logit

from selfsight.models.tasks.task import Records, Task

LOG_TEMPERATURES = (math.log(1 / 30), math.log(100))
MOST_IMAGES, MOST_LOGITS = 10_000, 10_000_000  # ample for one number
SUREST = 1 - 1e-7  # fp32 rounds more than this to 1


def fit_temperature(task: Task, records: Records) -> float | None:
    if not task.is_calibrated:
        return None
    every = math.ceil(max(len(records["logits"]) / MOST_IMAGES, records["logits"].size / MOST_LOGITS))
    logits, targets = (torch.from_numpy(records[key][::every]) for key in ("logits", "targets"))

    def loss(log_temperature: float) -> float:
        return float(task.calibration_loss(logits / math.exp(log_temperature), targets))

    return math.exp(minimize_scalar(loss, bounds=LOG_TEMPERATURES, method="bounded").x)


def calibrated(task: Task, records: Records, temperature: float | None) -> Records:
    """With the probabilities that the calibrated model gives, and without what only calibration needs."""
    if not task.is_calibrated:
        return records
    logits, targets = (torch.from_numpy(records[key]) for key in ("logits", "targets"))
    found = task.record(logits / (temperature or 1.0), targets)
    kept = {key: value for key, value in records.items() if key not in ("logits", "targets")}
    return kept | {key: value.numpy() for key, value in found.items()}


def with_mean_at_most(probabilities: np.ndarray, accuracy: float) -> np.ndarray:
    """(N,) of the predicted classes. All their odds are lowered by one factor, so that their order stays."""
    log_odds, accuracy = logit(probabilities.clip(max=SUREST)), max(accuracy, 1 - SUREST)

    def excess(shift: float) -> float:
        return float(expit(log_odds - shift).mean()) - accuracy

    if not len(probabilities) or excess(0) <= 0:
        return probabilities
    return expit(log_odds - brentq(excess, 0, 3 * logit(SUREST)))
