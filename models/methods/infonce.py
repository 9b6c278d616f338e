"""Adapts a published encoder: by InfoNCE (van den Oord et al. 2018), a crop must pick out the image that it is from.

Two further terms hold the features near those of the starting weights, which keeps what the crops cannot teach.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchDropout
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, features, pooled, timm_config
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
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag

CROP_SIDE = 5 / 8  # of --img_size
HIDDEN_DIM, PROJECTION_DIM, PROJECTOR_LR = 512, 128, 5.0
HELD_PATCHES = 4  # of each image in a step. A ViT's last block computes no others.


@dataclass(frozen=True)
class InfoNCEOptions(MethodOptions):
    title = "InfoNCE (this is the method of --config adapt)"

    temperature: float = flag(
        "temperature of the InfoNCE loss", 0.5, type=types.positive, metavar="X", scope=Scope.THIS_RUN
    )
    hold_features: float = flag(
        "weight of the loss that keeps an image's pooled features close to those of the starting weights",
        0.5,
        type=types.amount,
        metavar="X",
        scope=Scope.THIS_RUN,
    )
    hold_patches: float = flag(
        "weight of the loss that keeps the patch features close to those of the starting weights. Segmentation "
        "depends on these features",
        1.0,
        type=types.amount,
        metavar="X",
        scope=Scope.THIS_RUN,
    )

    def warning(self, images_on_rank: int) -> str | None:
        if images_on_rank == 1:
            return "InfoNCE contrasts the images of a micro-batch, and each process has only one. Raise --batch_size."
        return None


class InfoNCE(Method):
    Options = InfoNCEOptions
    views = "whole_and_crop"
    adapts = True
    fsdp_obstacle = "InfoNCE trains a few blocks, which leaves nothing worth sharding"

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        recipe: dict[str, Any] = {"optimizer": "adamw", "betas": (0.9, 0.999), "base_lr": 8e-4, "weight_decay": 0.05}
        recipe |= {"batch_size": 64, "grad_accumulate": 1, "sbn": True, "max_epoch": 10, "wp_epoch": 1}
        recipe |= {"crop_min": 0.4, "hflip": 0.0, "knn_images": 500, "keep_checkpoints": 0}
        if chosen.get("pretrained") in (None, "random"):
            return recipe | {"hold_features": 0.0, "hold_patches": 0.0}
        return recipe | {"train_blocks": 2, "fixed_views": 4}

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: InfoNCEOptions) -> None:
        super().__init__(encoder, normalise)
        self.options, self.crop_size = options, _crop_size(encoder, spec)
        width = freeze_unused(encoder, spec, lambda images: features(encoder, images)).shape[1]
        self.projector = nn.Sequential(
            nn.Linear(width, HIDDEN_DIM), nn.BatchNorm1d(HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, PROJECTION_DIM)
        )
        self.start = self.split.copy_of_top(encoder)
        self._frozen.append(self.start)
        # Above the trunk, a ViT sees only as many of the whole image's patches as a crop has, others in every step.
        kept = self.crop_size[0] * self.crop_size[1] / (spec.img_size[0] * spec.img_size[1])
        self.drop_patches = PatchDropout(1 - kept, encoder.num_prefix_tokens) if is_vit(encoder) else nn.Identity()

    def train_partly(self, train_blocks: int, lora_rank: int = 0) -> None:
        super().train_partly(train_blocks, lora_rank)
        self._frozen.remove(self.start)
        self.start = self.split.copy_of_top(self.start)
        # The statistics of crops would not suit whole images.
        self._frozen += [self.start, *(layer for layer in self.encoder.modules() if isinstance(layer, nn.BatchNorm2d))]

    @property
    def cacheable_views(self) -> Sequence[str]:
        return ("images", "second_images")

    def view_options(self) -> dict[str, Any]:
        return {"crop_size": self.crop_size}

    def lr_scales(self) -> dict[str, float]:
        return {f"projector.{name}": PROJECTOR_LR for name, _ in self.projector.named_parameters()}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        whole, crop = self.drop_patches(self.trunk_output(batch, "images")), self.trunk_output(batch, "second_images")
        last = self.split.top(self.encoder, whole, patches=HELD_PATCHES, recompute=self.recompute)
        with torch.no_grad():
            first = self.split.top(self.start, whole, patches=HELD_PATCHES)
        of_whole, at_start = pooled(self.encoder, last), pooled(self.start, first)  # (B, D)
        of_crop = pooled(self.encoder, self.split.top(self.encoder, crop, recompute=self.recompute))
        z = torch.stack([self.projector(of_whole), self.projector(of_crop)], dim=1)  # (B, 2, K)

        with without_autocast(z.device):
            contrast = info_nce(_of_all_ranks(at_least_fp32(z)), self.options.temperature)
            centre = _of_all_ranks(at_least_fp32(at_start)).mean(0)  # what all images share would hide any change
            features_kept = F.cosine_similarity(of_whole - centre, at_start - centre).mean()
            patches_kept = F.cosine_similarity(self._patches(last), self._patches(first), dim=-1).mean()
        drift = self.options.hold_features * (1 - features_kept) + self.options.hold_patches * (1 - patches_kept)
        return {"loss": contrast + drift, "contrast": contrast, "cosine": features_kept}

    def embed_at_start(self, images: Tensor) -> Tensor:
        hidden = self.split.trunk(self.encoder if self.split.depth else self.start, self.normalise(images))
        return pooled(self.start, self.split.top(self.start, hidden))

    def _patches(self, last: Tensor) -> Tensor:
        """With the channels last."""
        if last.ndim == 3:
            return at_least_fp32(last[:, getattr(self.encoder, "num_prefix_tokens", 0) :])
        return at_least_fp32(last.movedim(1, -1) if last.shape[1] == self.encoder.num_features else last)


def info_nce(z: Tensor, temperature: float) -> Tensor:
    """Of (N, 2, K), two views of each image, in both directions."""
    first, second = F.normalize(z, dim=2).unbind(1)
    logits, own = first @ second.T / temperature, torch.arange(len(z), device=z.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def _of_all_ranks(rows: Tensor) -> Tensor:
    """(B, ...) to (ranks · B, ...), with gradients."""
    rank, ranks = rank_and_ranks()
    return sum_with_gradients(torch.cat([rows if other == rank else torch.zeros_like(rows) for other in range(ranks)]))


def _crop_size(encoder: Encoder, spec: EncoderSpec) -> tuple[int, int]:
    if not is_vit(encoder) and timm_config(spec.model).fixed_input_size:
        return spec.img_size
    unit = encoder.patch_embed.patch_size[0] if is_vit(encoder) else 16
    height, width = (min(max(round(side * CROP_SIDE / unit), 2) * unit, side) for side in spec.img_size)
    return height, width
