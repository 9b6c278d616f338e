"""LeJEPA (Balestriero and LeCun 2025): an image's views must agree, while all images together look Gaussian."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, family, features, pooled
from selfsight.models.encoders.vit import is_vit
from selfsight.models.objective import (
    Method,
    MethodOptions,
    Normalise,
    at_least_fp32,
    freeze_unused,
    rank_and_ranks,
    sum_with_gradients,
    without_autocast,
)
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag

DIRECTIONS, KNOTS, LAST_KNOT = 1024, 17, 3.0


def sigreg(z: Tensor, directions: Tensor) -> Tensor:
    """The Epps-Pulley statistic (V, S): how far each view's z (V, N, K) is from Gaussian along `directions` (K, S)."""
    knots = torch.linspace(0, LAST_KNOT, KNOTS, dtype=z.dtype, device=z.device)
    gaussian = (-knots.square() / 2).exp()  # its characteristic function, which also weights the integral
    angles = (z @ directions)[..., None] * knots  # (V, N, S, knots)
    images = z.shape[1] * rank_and_ranks()[1]
    real, imaginary = sum_with_gradients(torch.stack([angles.cos().sum(1), angles.sin().sum(1)])) / images
    errors = (real - gaussian).square() + imaginary.square()
    return images * 2 * torch.trapezoid(errors * gaussian, knots)  # twice, for the negative knots


def invariance(z: Tensor, global_views: int) -> Tensor:
    """Of z (V, N, K), whose global views come first."""
    return (z - z[:global_views].mean(0)).square().mean()


@dataclass(frozen=True)
class LeJEPAOptions(MethodOptions):
    title = "LeJEPA (this method also takes --local_crops, --local_size and --head_dim)"

    global_crops: int = flag(
        "number of large (global) crops of each image", 2, type=types.up_to(64), metavar="N", scope=Scope.THIS_RUN
    )
    projection_dim: int = flag(
        "output width of the projector", 64, type=types.up_to(8192), metavar="N", scope=Scope.FIXED
    )
    sigreg_weight: float = flag(
        "weight of the SIGReg loss, which pushes the embeddings towards a Gaussian. The invariance loss has the "
        "weight 1 - X",
        0.05,
        type=types.fraction,
        metavar="X",
    )
    local_crops: int = 6
    local_size: int | None = None
    head_dim: int = 2048

    def warning(self, images_on_rank: int) -> str | None:
        if images_on_rank == 1:
            return "LeJEPA's projector uses BatchNorm, and each process has only one image. Raise --batch_size."
        return None


class LeJEPA(Method):
    Options = LeJEPAOptions
    views = "many"

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        recipe: dict[str, Any] = {"optimizer": "adamw", "betas": (0.9, 0.999), "base_lr": 5e-4, "min_lr": 5e-7}
        recipe |= {"max_epoch": 100, "wp_epoch": 10, "crop_min": 0.3, "sbn": True, "grad_accumulate": 1}
        if family(spec.model) == "vit":
            return recipe | {"weight_decay": 0.05, "drop_path": 0.1}
        weight_decay = 5e-4 if family(spec.model) == "resnet" else 0.05
        return recipe | {"weight_decay": weight_decay, "global_crops": 4, "local_crops": 0, "sigreg_weight": 0.02}

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: LeJEPAOptions) -> None:
        super().__init__(encoder, normalise)
        if options.global_crops + options.local_crops < 2:
            raise UserError("LeJEPA compares an image's views, and there is only one. Raise --global_crops.")
        patch = encoder.patch_embed.patch_size[0] if is_vit(encoder) else 1
        self.local_size = options.local_size or max(round(min(spec.img_size) * 3 / 7 / patch), 1) * patch
        if self.local_size % patch:
            raise UserError(
                f"--local_size {self.local_size} is not a multiple of the patch size, {patch}. Make it one."
            )
        self.global_views = ["images", *(f"global_{number}" for number in range(1, options.global_crops))]
        self.local_views = [f"local_{number}" for number in range(options.local_crops)]
        self.sigreg_weight, self.seed = options.sigreg_weight, torch.initial_seed()
        width, hidden = (
            freeze_unused(encoder, spec, lambda images: features(encoder, images)).shape[1],
            options.head_dim,
        )
        self.projector = nn.Sequential(
            nn.Linear(width, 512),
            *(nn.Linear(512, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            nn.Linear(hidden, options.projection_dim),
        )
        self.projection_dim = options.projection_dim

    @property
    def cacheable_views(self) -> Sequence[str]:
        return [*self.global_views, *self.local_views]

    def view_options(self) -> dict[str, Any]:
        size = (self.local_size, self.local_size)
        return {"global_views": self.global_views, "local_views": self.local_views, "local_size": size}

    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        """The directions follow from the run's seed and the step, so all ranks share them."""
        entropy = np.random.SeedSequence([self.seed, round(progress * self.total_steps)])
        generator, device = torch.Generator().manual_seed(int(entropy.generate_state(1)[0])), self.normalise.mean.device
        drawn = torch.randn(self.projection_dim, DIRECTIONS, generator=generator, pin_memory=device.type == "cuda")
        directions = F.normalize(drawn.to(device, non_blocking=True), dim=0)
        for batch in micro_batches:
            batch["directions"] = directions

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        of_views = torch.cat([self._encode(batch, views) for views in (self.global_views, self.local_views) if views])
        z = at_least_fp32(self.projector(of_views)).unflatten(0, (len(self.cacheable_views), -1))  # (V, B, K)
        with without_autocast(z.device):
            agreement, gaussianity = invariance(z, len(self.global_views)), sigreg(z, batch["directions"]).mean()
        loss = (1 - self.sigreg_weight) * agreement + self.sigreg_weight * gaussianity
        return {"loss": loss, "invariance": agreement, "sigreg": gaussianity}

    def _encode(self, batch: Batch, views: Sequence[str]) -> Tensor:
        """(V·B, D), for views of one size."""
        hidden = torch.cat([self.trunk_output(batch, view) for view in views])
        return pooled(self.encoder, self.split.top(self.encoder, hidden, recompute=self.recompute))
