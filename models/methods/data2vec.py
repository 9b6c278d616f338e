"""data2vec 2.0 (Baevski et al. 2022): under many masks, a student predicts its moving average's features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import VITS, Encoder, EncoderSpec
from selfsight.models.encoders.partial_block import PartialBlock, is_ordinary
from selfsight.models.encoders.patches import take
from selfsight.models.encoders.post_norm import is_post_norm
from selfsight.models.encoders.vit import (
    can_mask_patches,
    freeze_head,
    init_fixed_positions,
    run,
    run_blocks,
    tokens_of,
    tokens_under_masks,
)
from selfsight.models.methods.masking import mean_patch, require_partial_mask
from selfsight.models.methods.teachers import EmaTeacher
from selfsight.models.objective import Method, MethodOptions, Normalise, at_least_fp32
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag

NOISE_STD, FIRST_MOMENTUM, WIDEST_DECODER, EPS = 0.01, 0.9998, 1024, 1e-5
# Where the authors' recipe for ViT-L differs from that for ViT-B, which the options' defaults are.
LARGE = {"mask_ratio": 0.75, "mask_adjust": 0.1, "decoder_depth": 3, "decoder_kernel": 5, "cls_weight": 1.28}
LARGE |= {"momentum_steps": 150_000, "base_lr": 8e-4, "batch_size": 128, "grad_accumulate": 1}
LARGE |= {"max_epoch": 38, "wp_epoch": 5}


def contextualised_targets(mlp_outputs: Sequence[Tensor]) -> Tensor:
    """(B, N, D), from the same of each of the teacher's last blocks."""
    total: Any = 0
    for output in map(at_least_fp32, mlp_outputs):
        variance, mean = torch.var_mean(output, dim=1, correction=0, keepdim=True)  # over the patches
        total = total + (output - mean) * (variance + EPS).rsqrt()
    return F.layer_norm(total / len(mlp_outputs), total.shape[2:], eps=EPS)


def regression_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean over all rows of the squared error, summed over the D channels and divided by √D."""
    return F.mse_loss(at_least_fp32(prediction), target) * math.sqrt(target.shape[-1])


class ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups)

    def forward(self, grid: Tensor) -> Tensor:
        """(B, rows, columns, channels)."""
        mixed = self.conv(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        branch = F.gelu(F.layer_norm(mixed, mixed.shape[3:], eps=EPS))
        return grid + branch if branch.shape == grid.shape else branch


class ConvDecoder(nn.Module):
    """It needs no positions and no mask token, since each patch lies in its place."""

    def __init__(
        self, grid: tuple[int, int], inputs: int, width: int, outputs: int, *, depth: int, kernel: int, groups: int
    ) -> None:
        super().__init__()
        if inputs % groups or width % groups:
            raise UserError(
                f"--decoder_groups {groups} must divide the encoder's width, {inputs}, and --decoder_dim {width}."
            )
        if kernel % 2 == 0:
            raise UserError(f"--decoder_kernel {kernel} has no centre. Use an odd number.")
        self.grid = grid
        self.blocks = nn.ModuleList(ConvBlock(width if n else inputs, width, kernel, groups) for n in range(depth))
        self.proj = nn.Linear(width, outputs)

    def forward(self, patches: Tensor, ids_keep: Tensor, ids_masked: Tensor, recompute: bool) -> Tensor:
        """From the encoder's visible patches (B, K, inputs) to the masked ones (B, H, outputs)."""
        noise = NOISE_STD * torch.randn(
            len(patches), math.prod(self.grid), patches.shape[2], dtype=patches.dtype, device=patches.device
        )
        grid = noise.scatter(1, ids_keep[..., None].expand_as(patches), patches).unflatten(1, self.grid)
        for block in self.blocks:
            grid = run(block, grid, recompute=recompute)
        return self.proj(take(grid.flatten(1, 2), ids_masked))


@dataclass(frozen=True)
class Data2vecOptions(MethodOptions):
    title = "data2vec (this method also takes --mask_ratio, --decoder_dim, --decoder_depth and --teacher_momentum)"

    masks_per_image: int = flag(
        "number of different masks under which the student sees each image", 16, type=types.up_to(256), metavar="N"
    )
    mask_block: int = flag(
        "side, in patches, of the square blocks that a mask leaves visible", 3, type=types.up_to(64), metavar="N"
    )
    mask_adjust: float = flag(
        "extra fraction of the image for which visible blocks are drawn, to make up for their overlap",
        0.07,
        type=types.fraction,
        metavar="X",
    )
    target_blocks: int | None = flag(
        "the targets are the mean output of the teacher's last N blocks (default: 10 of 12 blocks, or three quarters "
        "of a deeper model's)",
        type=types.positive_count,
        metavar="N",
    )
    cls_weight: float = flag("weight of the class token's loss", 2.56, type=types.amount, metavar="X")
    decoder_kernel: int = flag(
        "kernel size of the decoder's convolutions", 3, type=types.up_to(31), metavar="N", scope=Scope.FIXED
    )
    decoder_groups: int = flag(
        "number of channel groups in the decoder's convolutions",
        16,
        type=types.up_to(8192),
        metavar="N",
        scope=Scope.FIXED,
    )
    teacher_momentum_end: float = flag(
        "final EMA momentum of the teacher", 0.99999, type=types.fraction, metavar="X", scope=Scope.THIS_RUN
    )
    momentum_steps: int = flag(
        "number of steps over which the teacher's momentum rises to --teacher_momentum_end",
        100_000,
        type=types.positive_count,
        metavar="N",
        scope=Scope.THIS_RUN,
    )
    teacher_momentum: float | None = None
    mask_ratio: float = 0.8
    decoder_dim: int | None = None  # the encoder's width, up to WIDEST_DECODER
    decoder_depth: int = 6


class Data2vec(Method):
    Options = Data2vecOptions
    views = "block_masks"

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        recipe: dict[str, Any] = {"optimizer": "adamw", "betas": (0.9, 0.95), "base_lr": 1e-3, "weight_decay": 0.05}
        recipe |= {"max_grad_norm": 4.0, "max_epoch": 75, "wp_epoch": 10, "crop_min": 0.2}
        if spec.model in VITS and VITS[spec.model].width >= 1024:
            recipe |= LARGE
        # Memory grows with the masks, so a rank takes a batch's images a few at a time: the authors' 16, or 8.
        masks = chosen.get("masks_per_image") or Data2vecOptions.masks_per_image
        return recipe | {"max_batch_per_gpu": max(recipe.get("batch_size", 256) // masks, 1)}

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        if can_mask_patches(encoder):
            init_fixed_positions(encoder)

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: Data2vecOptions) -> None:
        super().__init__(encoder, normalise)
        is_known = can_mask_patches(encoder) and (is_post_norm(encoder) or all(map(is_ordinary, encoder.blocks)))
        if not is_known or encoder.cls_token is None:
            raise UserError(
                f"data2vec needs a ViT with a linear patch embedding, a class token and standard blocks, which "
                f"{spec.model} is not. Use another --method, or a --model such as data2vec_vit_b."
            )
        width, depth = encoder.embed_dim, len(encoder.blocks)
        self.options, self.grid = options, encoder.patch_embed.grid_size
        self.mask_cells = math.prod(self.grid)
        self.visible = int(self.mask_cells * (1 - options.mask_ratio))
        require_partial_mask(self.mask_cells, self.visible, options.mask_ratio)
        self.target_blocks = options.target_blocks or round(depth * (10 / 12 if depth <= 12 else 3 / 4))
        if self.target_blocks > depth:
            raise UserError(f"--target_blocks is {self.target_blocks}, and {spec.model} has {depth} blocks. Lower it.")

        encoder.pos_embed.requires_grad_(False)
        freeze_head(encoder)
        self.decoder = ConvDecoder(
            self.grid,
            width,
            options.decoder_dim or min(width, WIDEST_DECODER),
            width,
            depth=options.decoder_depth,
            kernel=options.decoder_kernel,
            groups=options.decoder_groups,
        )
        self.teacher = EmaTeacher({"encoder": encoder})
        for block in filter(is_ordinary, self.teacher_encoder.blocks):
            block.__class__ = PartialBlock  # timm's own block does not hand out its MLP's output

    @property
    def teacher_encoder(self) -> Encoder:
        return self.teacher["encoder"]

    def view_options(self) -> dict[str, Any]:
        own = {name: getattr(self.options, name) for name in ("mask_ratio", "mask_block", "mask_adjust")}
        return own | {"masks": self.options.masks_per_image, "grid": self.grid}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Each of the B images comes with M masks, which show K of its N patches and hide H."""
        images = self.normalise(batch["images"])
        ids_shuffle = batch["ids_shuffle"].reshape(len(images), -1, self.mask_cells)  # (B, M, N)
        ids_keep, ids_masked = ids_shuffle[..., : self.visible], ids_shuffle[..., self.visible :]
        targets = self.teach(images)  # once, for all the masks
        class_tokens, prediction = self.predict(images, ids_keep, ids_masked)
        return self.forward_loss(class_tokens, prediction, targets, ids_masked)

    @torch.no_grad()
    def teach(self, images: Tensor) -> Tensor:
        """The targets (B, N, D), from whole images."""
        vit = self.teacher_encoder
        tokens, mlp_outputs = tokens_of(vit, images), []
        for block in vit.blocks:
            tokens, mlp_output = block(tokens, with_mlp_output=True)
            mlp_outputs.append(mlp_output[:, vit.num_prefix_tokens :])
        return contextualised_targets(mlp_outputs[-self.target_blocks :])

    def predict(self, images: Tensor, ids_keep: Tensor, ids_masked: Tensor) -> tuple[Tensor, Tensor]:
        """The student's class tokens (B·M, D), and its prediction for the hidden patches (B·M, H, D)."""
        vit = self.encoder
        tokens = vit.norm(
            run_blocks(vit.blocks, tokens_under_masks(vit, images, ids_keep), recompute=self.recompute)[-1]
        )
        patches = tokens[:, vit.num_prefix_tokens :]  # (B·M, K, D)
        return tokens[:, 0], self.decoder(patches, ids_keep.flatten(0, 1), ids_masked.flatten(0, 1), self.recompute)

    def forward_loss(
        self, class_tokens: Tensor, prediction: Tensor, targets: Tensor, ids_masked: Tensor
    ) -> dict[str, Tensor]:
        patch = regression_loss(prediction, take(targets, ids_masked.flatten(1)).view_as(prediction))
        # The authors take 0.01 of the sum over a rank's rows. As a mean, it is the same on any number of ranks.
        of_images = targets.mean(1, keepdim=True).expand(-1, ids_masked.shape[1], -1).flatten(0, 1)  # (B·M, D)
        cls = self.options.cls_weight * regression_loss(class_tokens, of_images)
        return {"loss": patch + cls, "patch": patch, "cls": cls}

    def after_step(self, progress: float, skip: Tensor) -> None:
        self.teacher.follow(self, ~skip * (1 - self.momentum(round(progress * self.total_steps) + 1)))

    def momentum(self, steps_taken: int) -> float:
        first, last = self.options.teacher_momentum, self.options.teacher_momentum_end
        if first is None:  # The authors' teacher averages 5,000 steps. Through a short run it would stay random.
            first = min(FIRST_MOMENTUM, 1 - 1 / max(self.total_steps / 10, 1))
        return first + (last - first) * min(steps_taken / self.options.momentum_steps, 1)

    def embed(self, images: Tensor) -> Tensor:
        return mean_patch(self.encoder, self.normalise(images))
