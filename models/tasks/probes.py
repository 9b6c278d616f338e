"""The objectives that train several heads side by side on one frozen encoder."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder
from selfsight.models.encoders.feature_maps import summary_and_map
from selfsight.models.objective import Normalise, without_autocast
from selfsight.models.tasks.heads import MapHead
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Task
from selfsight.utils.batch import Batch

NORM_EPS = 1e-6  # as in MAE's probe


class Probe(Supervised):
    """Its heads start alike, and each learns as it would alone. A batch may hold features in place of images."""

    fsdp_obstacle = "a probe trains only its heads, which leaves nothing worth sharding"
    heads: nn.ModuleList

    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task) -> None:
        super().__init__(encoder.requires_grad_(False).eval(), normalise, task)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()  # or its BatchNorm statistics would move
        return self

    def features(self, batch: Batch) -> Tensor:
        return (batch["features"] if "features" in batch else self.embed(batch["images"])).float()

    def head_lr_scales(self, lrs: Sequence[float]) -> dict[str, float]:
        """Each head's learning rate as a multiple of the first, by parameter name."""
        return {f"heads.{name}": lrs[int(name.split(".")[0])] / lrs[0] for name, _ in self.heads.named_parameters()}


class LinearProbe(Probe):
    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task, *, heads: int, batch_norm: bool) -> None:
        super().__init__(encoder, normalise, task)
        width = getattr(encoder, "head_hidden_size", encoder.num_features)  # not every timm model has the first
        self.norm = nn.BatchNorm1d(width, eps=NORM_EPS, affine=False) if batch_norm else nn.Identity()
        first = nn.Linear(width, len(task.names))
        nn.init.normal_(first.weight, std=0.01)
        nn.init.zeros_(first.bias)
        self.heads = nn.ModuleList(copy.deepcopy(first) for _ in range(heads))

    def embed(self, images: Tensor) -> Tensor:
        """What timm's own head would be given, so that a probed model exports as a plain timm classifier."""
        return self.encoder(self.normalise(images))

    def logits(self, batch: Batch) -> Tensor:
        weight, bias = (torch.cat([head.get_parameter(name) for head in self.heads]) for name in ("weight", "bias"))
        features = self.features(batch)
        with without_autocast(features.device):
            logits = F.linear(self.norm(features), weight, bias)
        return logits.unflatten(1, (len(self.heads), -1))  # (B, heads, K)


class MapProbe(Probe):
    """Its heads read the encoder's last map."""

    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task, *, heads: int, head: MapHead) -> None:
        super().__init__(encoder, normalise, task)
        self.heads = nn.ModuleList(copy.deepcopy(head) for _ in range(heads))

    def embed(self, images: Tensor) -> Tensor:
        return summary_and_map(self.encoder, self.normalise(images))[1]  # (B, D, h, w)

    def logits(self, batch: Batch) -> Tensor:
        maps = self.features(batch)
        return torch.stack([head(maps) for head in self.heads], dim=1).float()  # (B, heads, K, ...)


def fold_head(state: Mapping[str, Tensor], head: int) -> tuple[Tensor, Tensor]:
    """Weight and bias of one head of a LinearProbe's state, with its BatchNorm folded in."""
    weight, bias = state[f"heads.{head}.weight"], state[f"heads.{head}.bias"]
    if "norm.running_mean" not in state:
        return weight, bias
    weight = weight / (state["norm.running_var"] + NORM_EPS).sqrt()
    return weight, bias - weight @ state["norm.running_mean"]
