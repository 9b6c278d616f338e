"""Judging features without training: a k-NN vote, and their spread."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.utils.log import log

NEIGHBOURS, TEMPERATURE = 20, 0.07
BANK_ROWS, QUERY_ROWS = 16384, 1024  # at a time, so that memory grows with neither


def knn_predict(queries: Tensor, bank: np.ndarray, bank_labels: np.ndarray, classes: int) -> Tensor:
    """(Q,) classes by the vote of the nearest rows of `bank`, weighted by exp(cosine similarity / T)."""
    device, count = queries.device, min(NEIGHBOURS, len(bank))
    similarities = torch.full((len(queries), count), -torch.inf, device=device)  # (Q, k)
    labels = torch.zeros(len(queries), count, dtype=torch.long, device=device)
    parts = [slice(start, start + QUERY_ROWS) for start in range(0, len(queries), QUERY_ROWS)]
    for start in range(0, len(bank), BANK_ROWS):
        log.debug("k-NN")
        rows = F.normalize(torch.from_numpy(bank[start : start + BANK_ROWS].copy()).to(device).float(), dim=1)
        row_labels = torch.from_numpy(bank_labels[start : start + BANK_ROWS].astype(np.int64)).to(device)
        for part in parts:
            nearest = (F.normalize(queries[part].float(), dim=1) @ rows.T).topk(min(count, len(rows)))
            similarities[part], kept = torch.cat([similarities[part], nearest.values], dim=1).topk(count)
            labels[part] = torch.cat([labels[part], row_labels[nearest.indices]], dim=1).gather(1, kept)
    return torch.cat([_vote(similarities[part], labels[part]) for part in parts])


def _vote(similarities: Tensor, labels: Tensor) -> Tensor:
    """Among the neighbours' own labels, (Q, k, k), so that the number of classes costs nothing."""
    labels, by_label = labels.sort(stable=True)  # a tie goes to the lowest class
    weights = (similarities.gather(1, by_label) / TEMPERATURE).exp()
    votes = ((labels[:, :, None] == labels[:, None, :]) * weights[:, None, :]).sum(2)
    return labels.gather(1, votes.argmax(1, keepdim=True))[:, 0]


def feature_spread(features: Tensor) -> float:
    """Root-mean-square distance of the unit-length features from their mean: 0 if all are alike, at most 1."""
    return float(F.normalize(features.float(), dim=1).var(0, correction=0).sum().sqrt())
