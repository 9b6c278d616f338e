"""DINOv2's targets and losses, in float32. A set of rows comes as one tensor for each micro-batch of a step.

The teacher's logits are the largest tensors of a step, so they are turned into its targets in place.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.objective import sum_over_ranks

STUDENT_TEMPERATURE = 0.1
CENTRE_MOMENTUM = 0.9
SINKHORN_ITERATIONS = 3


def centred(logits: Sequence[Tensor], is_real: Sequence[Tensor], temperature: float, centre: Tensor) -> list[Tensor]:
    """softmax((logits - centre) / T). Then `centre`, (K,), moves towards the mean of all ranks' real rows."""
    sums = torch.stack([torch.cat([real @ rows, real.sum()[None]]) for rows, real in zip(logits, is_real, strict=True)])
    total, count = sum_over_ranks(sums.sum(0)).split([len(centre), 1])
    targets = [_softmax_in_place(rows.sub_(centre).div_(temperature)) for rows in logits]
    centre.lerp_(total / count.clamp(min=1), 1 - CENTRE_MOMENTUM)
    return targets


def _softmax_in_place(rows: Tensor) -> Tensor:
    rows.sub_(rows.amax(1, keepdim=True)).exp_()
    return rows.div_(rows.sum(1, keepdim=True))


def sinkhorn_knopp(logits: Sequence[Tensor], is_real: Sequence[Tensor], temperature: float) -> list[Tensor]:
    """Scales exp(logits / T) until the prototypes are used alike and each row sums to 1. Padding gets zeros.

    Only the factors of the rows and the columns are iterated, which spares six rewrites of the whole matrix.
    """
    scores, row_factors = [rows.div_(temperature).exp_() for rows in logits], list(is_real)
    for _ in range(SINKHORN_ITERATIONS):
        columns = torch.stack([factors @ rows for factors, rows in zip(row_factors, scores, strict=True)]).sum(0)
        column_factors = 1 / sum_over_ranks(columns).clamp(min=1e-30)  # (K,)
        row_factors = [real / (rows @ column_factors) for real, rows in zip(is_real, scores, strict=True)]
    return [rows.mul_(factors[:, None]).mul_(column_factors) for rows, factors in zip(scores, row_factors, strict=True)]


class _CrossEntropy(torch.autograd.Function):
    """It works in one copy of the logits, which ends as their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        scores = (logits - logits.amax(-1, keepdim=True)).div_(STUDENT_TEMPERATURE)
        matched = torch.einsum("...k,...k->...", scores, targets.to(scores.dtype))
        mass, total = targets.sum(-1), scores.exp_().sum(-1)  # a row of targets need not sum to 1
        ctx.save_for_backward(scores.mul_((mass / total)[..., None]).sub_(targets))
        return mass * total.log() - matched

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (gradient / STUDENT_TEMPERATURE)[..., None], None


def cross_entropy(student_logits: Tensor, targets: Tensor) -> Tensor:
    """For each row, -Σ targets × log softmax(logits / T)."""
    return _CrossEntropy.apply(student_logits, targets)


def dino_loss(student_logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Of the global and the local crops' class tokens, (2 + L, B, K), against each other global crop's, (2, B, K)."""
    pairs = 2 + 2 * (len(student_logits) - 2)
    of_global = cross_entropy(student_logits[:2], targets.flip(0)).mean(1).sum()
    of_local = cross_entropy(student_logits[2:], targets.sum(0)).mean(1).sum()  # it is linear in the targets
    return of_global / pairs, of_local / pairs


def koleo_loss(class_tokens: Tensor) -> Tensor:
    """Pushes each image of a view, (views, B, D), away from its nearest neighbour. Summed over the views."""
    points, batch = F.normalize(class_tokens, dim=2, eps=1e-8), class_tokens.shape[1]
    if batch < 2:
        return points.new_zeros(())
    similarities = (points @ points.mT).detach() - 3 * torch.eye(batch, device=points.device)
    nearest = points.gather(1, similarities.argmax(2, keepdim=True).expand_as(points))
    return -(F.pairwise_distance(points, nearest, eps=1e-8) + 1e-8).log().mean(1).sum()
