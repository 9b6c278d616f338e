"""MoCo v3 (Chen et al. 2021): each view of an image must pick out the other among the whole step's images."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, family, features
from selfsight.models.encoders.vit import has_linear_patches, init_fixed_positions, is_plain_vit
from selfsight.models.objective import Method, MethodOptions, Normalise, at_least_fp32, freeze_unused, without_autocast
from selfsight.utils.batch import Batch
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag

VIEWS = ("images", "second_images")


def mlp(widths: Sequence[int], *, last_norm: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU(inplace=True)]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=False))
    return nn.Sequential(*layers, *[nn.BatchNorm1d(widths[-1], affine=False)] * last_norm)


class KeyEncoder(nn.Module):
    """The slowly moving copy of the encoder and the projector."""

    def __init__(self, encoder: Encoder, projector: nn.Module) -> None:
        super().__init__()
        self.encoder, self.projector = copy.deepcopy(encoder), copy.deepcopy(projector)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(at_least_fp32(self.projector(features(self.encoder, images))), dim=1)


@dataclass(frozen=True)
class MoCoOptions(MethodOptions):
    moco_dim: int = flag(
        "MoCo: output width of the projector and the predictor",
        256,
        type=types.up_to(32768),
        metavar="N",
        scope=Scope.FIXED,
    )
    moco_mlp_dim: int = flag(
        "MoCo: hidden width of the projector and the predictor",
        4096,
        type=types.up_to(32768),
        metavar="N",
        scope=Scope.FIXED,
    )
    moco_m: float = flag(
        "MoCo: EMA momentum of the key encoder at the start. It rises to 1", 0.99, type=types.fraction, metavar="X"
    )
    moco_t: float = flag("MoCo: temperature of the contrastive loss", type=types.positive, metavar="X")


class MoCo(Method):
    Options = MoCoOptions
    views = "two"
    fsdp_obstacle = "MoCo runs its momentum encoder outside the forward pass, where FSDP has not gathered it"

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        if family(spec.model) == "resnet":
            own = {"optimizer": "lars", "base_lr": 0.6, "weight_decay": 1e-6, "max_epoch": 100, "wp_epoch": 10}
            own |= {"moco_t": 1.0, "crop_min": 0.2}
            if chosen.get("optimizer") == "muon":  # it takes AdamW's learning rates, and LARS's is 4,000 times theirs
                own |= {"base_lr": 1.5e-4, "weight_decay": 0.1}
        else:
            own = {"optimizer": "adamw", "base_lr": 1.5e-4, "weight_decay": 0.1, "max_epoch": 300, "wp_epoch": 40}
            own |= {"moco_t": 0.2, "crop_min": 0.08}
        return own | {"sbn": True}

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        if is_plain_vit(encoder):
            init_fixed_positions(encoder)

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: MoCoOptions) -> None:
        super().__init__(encoder, normalise)
        self.first_momentum, self.temperature = options.moco_m, options.moco_t
        is_vit = family(spec.model) == "vit"
        if is_plain_vit(encoder):
            encoder.pos_embed.requires_grad_(False)
            width = encoder.embed_dim
        else:
            width = freeze_unused(encoder, spec, lambda images: features(encoder, images)).shape[1]
        if has_linear_patches(encoder):
            encoder.patch_embed.requires_grad_(False)  # the paper's cure for unstable training
        self.projector = mlp([width, *[options.moco_mlp_dim] * (2 if is_vit else 1), options.moco_dim])
        self.predictor = mlp([options.moco_dim, options.moco_mlp_dim, options.moco_dim], last_norm=is_vit)
        self.momentum = KeyEncoder(encoder, self.projector)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        self.momentum.compile(*args, **kwargs)

    @torch.no_grad()
    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        """Keys need no gradient, so all of a step's can be made first: accumulation then loses no negative."""
        weight = (1 - self.first_momentum) * (1 + math.cos(math.pi * progress)) / 2
        online = [*self.encoder.parameters(), *self.projector.parameters()]
        torch._foreach_lerp_(list(self.momentum.parameters()), online, weight)

        own = torch.stack(  # (2, n, D), for this rank's n images of the step
            [torch.cat([self.momentum(self.normalise(batch[view])) for batch in micro_batches]) for view in VIEWS]
        )
        keys, first = own, 0
        if dist.is_initialized() and not own.is_meta:
            parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, own)
            keys, first = torch.cat(parts, dim=1), dist.get_rank() * own.shape[1]  # (2, ranks · n, D)
        for batch in micro_batches:
            size = len(batch["images"])
            batch["keys"], batch["positives"] = keys, torch.arange(first, first + size, device=keys.device)
            first += size

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        queries = torch.stack(  # (2, B, D); each view has BatchNorm statistics of its own
            [self.predictor(self.projector(features(self.encoder, self.normalise(batch[view])))) for view in VIEWS]
        )
        with without_autocast(queries.device):  # bf16 similarities are 0.002 off, and the temperature multiplies that
            queries = F.normalize(at_least_fp32(queries), dim=2)
            logits = (queries @ batch["keys"].flip(0).mT).flatten(0, 1)  # (2·B, keys)
        positives = batch["positives"].repeat(2)
        # Each direction is weighted by 2T; their sum is twice the mean over both.
        loss = 4 * self.temperature * F.cross_entropy(logits / self.temperature, positives)
        return {
            "loss": loss,
            "contrastive_acc1": 100 * (logits.argmax(1) == positives).float().mean(),
            "negatives": loss.new_full((), logits.shape[1] - 1),
        }
