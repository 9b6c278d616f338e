"""Distillation without labels: a student learns a frozen teacher's summary and map of the same picture.

The loss and the heads are AM-RADIO's (Ranzinger et al. 2023), and the standardised targets EUPE's.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, blank_image, family
from selfsight.models.encoders.feature_maps import summary_and_map
from selfsight.models.encoders.positions import resizing_matrix
from selfsight.models.methods.teachers import FrozenTeacher, TeacherOptions
from selfsight.models.objective import (
    Batch,
    Method,
    Normalise,
    at_least_fp32,
    freeze_unused,
    sum_over_ranks,
    without_autocast,
)
from selfsight.utils.errors import UserError

MAP_COSINE_WEIGHT, MAP_L1_WEIGHT = 0.9, 0.1
LEAST_STD = 0.1  # of a channel, as a fraction of the mean over the channels


def head(width: int, teacher_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, teacher_width), nn.LayerNorm(teacher_width), nn.GELU(), nn.Linear(teacher_width, teacher_width)
    )


class Distill(Method):
    Options = TeacherOptions
    selected_by = "teacher"
    views = "jittered"
    scales_lr_by_root = True
    calibration_steps = 500

    target_mean: Tensor  # (2, D): of the teacher's summaries, and of its maps
    target_std: Tensor
    student_to_grid: Tensor | None  # (cells of the finer grid, own cells); None for the finer one
    teacher_to_grid: Tensor | None

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "optimizer": "adamw",
            "betas": (0.9, 0.999),
            "base_lr": 1e-3,
            "weight_decay": 0.04 if family(spec.model) in ("vit", "convnext") else 1e-6,
            "max_grad_norm": 1.0,
            "max_epoch": 300,
            "wp_epoch": 10,
            "crop_min": 0.14,
            "sbn": True,
        }

    def __init__(
        self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: TeacherOptions, teacher: FrozenTeacher
    ) -> None:
        super().__init__(encoder, normalise)
        self.teacher, self.size = teacher, spec.img_size
        try:
            _, width, *grid = freeze_unused(encoder, spec, lambda images: summary_and_map(encoder, images)[1]).shape
            _, teacher_width, *teacher_grid = teacher(blank_image(teacher.spec))[1].shape
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"The student or the teacher cannot take images of the chosen size: {error}. Change --img_size for "
                "the student, or --teacher_size for the teacher."
            ) from None
        self.summary_head, self.map_head = head(width, teacher_width), head(width, teacher_width)
        self.register_buffer("target_mean", torch.zeros(2, teacher_width))
        self.register_buffer("target_std", torch.ones(2, teacher_width))
        finer = [max(sides) for sides in zip(grid, teacher_grid, strict=True)]
        for name, own in (("student_to_grid", grid), ("teacher_to_grid", teacher_grid)):
            self.register_buffer(name, None if own == finer else resizing_matrix(own, finer, "size"), persistent=False)

    def frozen_networks(self) -> Sequence[nn.Module]:
        return [self.teacher.network]

    def view_options(self) -> dict[str, Any]:
        """The picture comes at the larger of the two sizes, and the device shrinks it for the other."""
        return {"size": max(self.size, self.teacher.spec.img_size)}

    @torch.no_grad()
    def calibrate(self, micro_batches: Iterable[Batch]) -> None:
        """Measures the mean and the std of each of the teacher's channels."""
        moments = self.target_mean.new_zeros(2, 3, self.target_mean.shape[1], dtype=torch.float64)
        for batch in micro_batches:
            for sums, rows in zip(moments, self._teach(self._mix(batch["images"])), strict=True):
                rows = rows.flatten(0, -2).double()
                sums += torch.stack([torch.full_like(rows[0], len(rows)), rows.sum(0), rows.square().sum(0)])
        count, total, squares = sum_over_ranks(moments).unbind(1)
        count = count.clamp(min=1)  # a stop may have come before the first batch
        self.target_mean.copy_(total / count)
        std = (squares / count - (total / count).square()).clamp(min=0).sqrt()
        # A ReLU's channel that is silent here may fire later, and would then be all of a target.
        self.target_std.copy_(std.maximum(LEAST_STD * std.mean(1, keepdim=True)))

    @torch.no_grad()
    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        for batch in micro_batches:
            batch["mixed"] = self._mix(batch["images"])
            outputs = zip(
                ("summary", "map"), self._teach(batch["mixed"]), self.target_mean, self.target_std, strict=True
            )
            for name, output, mean, std in outputs:
                batch[f"{name}_target"] = (at_least_fp32(output) - mean) / (std + 1e-6)
            batch["mixed"] = _resized(batch["mixed"], self.size)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        summary, maps = summary_and_map(self.encoder, self.normalise(batch["mixed"]))
        summary, maps = self.summary_head(summary), self.map_head(maps.permute(0, 2, 3, 1))  # (B, D), (B, h, w, D)
        with without_autocast(summary.device):
            maps = _on_grid(at_least_fp32(maps), self.student_to_grid)
            target = _on_grid(batch["map_target"], self.teacher_to_grid)
            losses = {
                "summary_loss": 1 - F.cosine_similarity(at_least_fp32(summary), batch["summary_target"], dim=-1).mean(),
                "map_loss": MAP_COSINE_WEIGHT * (1 - F.cosine_similarity(maps, target, dim=-1).mean())
                + MAP_L1_WEIGHT * F.smooth_l1_loss(maps, target),
            }
        return {"loss": losses["summary_loss"] + losses["map_loss"]} | losses

    def _mix(self, images: Tensor) -> Tensor:
        """Mixup with a shuffled batch. The result runs from 0 to 1."""
        images = images / 255 if images.dtype == torch.uint8 else images
        weight = torch.rand((), device=images.device)
        return torch.lerp(images, images[torch.randperm(len(images), device=images.device)], weight)

    def _teach(self, images: Tensor) -> tuple[Tensor, Tensor]:
        summary, maps = self.teacher(_resized(images, self.teacher.spec.img_size))
        return summary, maps.permute(0, 2, 3, 1)


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    return (
        images if images.shape[2:] == size else F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)
    )


def _on_grid(maps: Tensor, to_grid: Tensor | None) -> Tensor:
    """(B, h, w, D) to (B, cells, D). On a GPU, bicubic interpolate's backward pass is slow and not deterministic."""
    cells = maps.flatten(1, 2)
    return cells if to_grid is None else to_grid.to(cells.dtype) @ cells
