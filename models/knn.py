"""Judging features without training: a k-NN vote, and their spread."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS, TEMPERATURE = 20, 0.07
BANK_ROWS, QUERY_ROWS = 32768, 2048  # at a time, so that neither need fit on the device


def knn_predict(queries: Tensor, bank: np.ndarray, bank_labels: np.ndarray, classes: int) -> Tensor:
    """(Q,) classes by the vote of the nearest rows of `bank`, weighted by exp(cosine similarity / T)."""
    device, queries = queries.device, F.normalize(queries.float(), dim=1)
    similarities, labels = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0, dtype=torch.long)
    for start in range(0, len(bank), BANK_ROWS):
        rows = F.normalize(torch.from_numpy(bank[start : start + BANK_ROWS].copy()).to(device).float(), dim=1)
        row_labels = torch.from_numpy(bank_labels[start : start + BANK_ROWS].astype(np.int64)).to(device)
        nearest = [(part @ rows.T).topk(min(NEIGHBOURS, len(rows))) for part in queries.split(QUERY_ROWS)]
        similarities = torch.cat([similarities, torch.cat([found.values for found in nearest])], dim=1)
        labels = torch.cat([labels, row_labels[torch.cat([found.indices for found in nearest])]], dim=1)
        similarities, kept = similarities.topk(min(NEIGHBOURS, similarities.shape[1]))  # (Q, k)
        labels = labels.gather(1, kept)
    votes = queries.new_zeros(len(queries), classes).scatter_add_(1, labels, (similarities / TEMPERATURE).exp())
    return votes.argmax(1)


def feature_spread(features: Tensor) -> float:
    """Root-mean-square distance of the unit-length features from their mean: 0 if all are alike, at most 1."""
    return float(F.normalize(features.float(), dim=1).var(0, correction=0).sum().sqrt())
