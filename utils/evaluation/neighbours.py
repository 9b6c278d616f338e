"""The search for nearest neighbours by cosine similarity, and the k-NN classifier on it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.utils.batch import Batch
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import NONE_READABLE, UserError
from selfsight.utils.evaluation.intervals import error_of_percentage, percent_interval
from selfsight.utils.log import log

NEIGHBOURS, TEMPERATURE = 20, 0.07
BANK_ROWS, QUERY_ROWS = 16384, 1024  # at a time, so that memory grows with neither


def nearest(queries: Tensor, bank: np.ndarray, count: int) -> tuple[Tensor, Tensor]:
    """Similarities and row numbers, both (Q, count), of the rows of `bank` (N, D) nearest to `queries` (Q, D)."""
    device, count = queries.device, min(count, len(bank))
    similarities = torch.full((len(queries), count), -torch.inf, device=device)
    found = torch.zeros(len(queries), count, dtype=torch.long, device=device)
    for start in range(0, len(bank), BANK_ROWS):
        log.debug("k-NN")
        rows = F.normalize(torch.from_numpy(bank[start : start + BANK_ROWS].copy()).to(device).float(), dim=1)
        for part in _parts(queries):
            top = (F.normalize(queries[part].float(), dim=1) @ rows.T).topk(min(count, len(rows)))
            similarities[part], kept = torch.cat([similarities[part], top.values], dim=1).topk(count)
            found[part] = torch.cat([found[part], start + top.indices], dim=1).gather(1, kept)
    return similarities, found


def nearest_others(features: Tensor, items: Tensor, count: int) -> Tensor:
    """(len(items), count) rows of `features` that are nearest to the rows `items`, without those themselves."""
    found = nearest(features[items], features.numpy(), count + 1)[1]
    own_last = (found == items[:, None]).long().argsort(stable=True)
    return found.gather(1, own_last)[:, :-1]


def knn_predict(queries: Tensor, bank: np.ndarray, bank_labels: np.ndarray) -> Tensor:
    """(Q,) classes by the vote of the nearest rows of `bank`, weighted by exp(cosine similarity / T)."""
    similarities, found = nearest(queries, bank, NEIGHBOURS)
    labels = torch.from_numpy(bank_labels[found.cpu().numpy()].astype(np.int64)).to(queries.device)
    return torch.cat([_vote(similarities[part], labels[part]) for part in _parts(queries)])


def knn_hits(queries: Sequence[Batch], bank: np.ndarray, bank_labels: np.ndarray, world: World) -> dict[int, bool]:
    """By item, whether its neighbours label it right. `queries` are this rank's batches of features."""
    hits = {}
    if queries and len(bank):
        features, labels, items = (
            torch.cat([batch[name] for batch in queries]) for name in ("features", "targets", "items")
        )
        hits = dict(zip(items.tolist(), (knn_predict(features, bank, bank_labels) == labels).tolist(), strict=True))
    if not (of_all := {item: hit for own in world.gather(hits) for item, hit in own.items()}):
        raise UserError(NONE_READABLE)
    return of_all


def knn_score(hits: dict[int, bool], groups: np.ndarray | None) -> tuple[float, float, float]:
    """Percent, and the ends of its 95% interval."""
    items, is_right = np.array(list(hits)), np.array(list(hits.values()))
    value = 100 * int(is_right.sum()) / len(hits)
    error = error_of_percentage(is_right, items if groups is None else groups[items])
    return value, *percent_interval(value, *error, most_draws=len(hits))


def _parts(queries: Tensor) -> list[slice]:
    return [slice(start, start + QUERY_ROWS) for start in range(0, len(queries), QUERY_ROWS)]


def _vote(similarities: Tensor, labels: Tensor) -> Tensor:
    """Among the neighbours' own labels, (Q, k, k), so that the number of classes costs nothing."""
    labels, by_label = labels.sort(stable=True)  # a tie goes to the lowest class
    weights = (similarities.gather(1, by_label) / TEMPERATURE).exp()
    votes = ((labels[:, :, None] == labels[:, None, :]) * weights[:, None, :]).sum(2)
    return labels.gather(1, votes.argmax(1, keepdim=True))[:, 0]
