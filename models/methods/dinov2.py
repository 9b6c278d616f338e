"""DINOv2 (Oquab et al. 2023): from masked and small crops, a student learns what its moving average sees."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.encoders.packed_crops import allow_packing, run_packed
from selfsight.models.encoders.partial_block import drop_whole_samples
from selfsight.models.encoders.positions import resizing_matrix
from selfsight.models.encoders.vit import can_mask_patches, freeze_head, tokens_of
from selfsight.models.methods.dino_losses import centred, cross_entropy, dino_loss, koleo_loss, sinkhorn_knopp
from selfsight.models.methods.teachers import EmaTeacher
from selfsight.models.objective import Method, MethodOptions, Normalise, at_least_fp32, without_autocast
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag, switch

FIRST_TEMPERATURE, KOLEO_WEIGHT, PATCH_EMBEDDING_LR = 0.04, 0.1, 0.2
HEAD_SIZES = ("head_dim", "bottleneck_dim", "prototypes")  # flags, of which the patch head has its own
# The masked fraction of a crop lies in one of these bands. Samples take them in turn, which bounds a batch's count.
MASK_BANDS = tuple((0.1 + 0.05 * band, 0.15 + 0.05 * band) for band in range(8))


class Head(nn.Module):
    """From tokens to their cosines with the prototypes, each times a learned gain."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        )
        _init_linear_layers(self.mlp)
        self.weight_g = nn.Parameter(torch.ones(prototypes, 1))
        self.weight_v = nn.Parameter(torch.empty(prototypes, bottleneck).uniform_(-1, 1) / math.sqrt(bottleneck))

    def forward(self, tokens: Tensor) -> Tensor:
        gains = self.weight_g[:, 0] / self.weight_v.norm(dim=1)  # (K,)
        return at_least_fp32(F.linear(F.normalize(self.mlp(tokens), dim=1, eps=1e-6), self.weight_v * gains[:, None]))


def _init_linear_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@dataclass(frozen=True)
class DINOv2Options(MethodOptions):
    title = "DINOv2 (with --pretrained, the defaults change to a shorter run at a lower learning rate)"

    local_crops: int = flag(
        "number of small (local) crops of each image, in addition to the large (global) ones",
        8,
        type=types.up_to(64, least=0),
        metavar="N",
        scope=Scope.THIS_RUN,
    )
    local_size: int = flag(
        "side of a local crop in pixels. Unless given, it is 3/7 of --img_size, rounded to whole patches",
        type=types.up_to(16384),
        metavar="N",
        scope=Scope.THIS_RUN,
    )
    targets: str = flag(
        "how the teacher's outputs are balanced, so that they do not collapse onto a few prototypes",
        "centring",
        choices=["centring", "sinkhorn"],
        scope=Scope.THIS_RUN,
    )
    prototypes: int = flag(
        "number of prototypes, which are the outputs of the projection head",
        65536,
        type=types.up_to(2**20),
        metavar="N",
        scope=Scope.FIXED,
    )
    head_dim: int = flag(
        "hidden width of the projection head", 2048, type=types.up_to(32768), metavar="N", scope=Scope.FIXED
    )
    bottleneck_dim: int = flag(
        "width of the projection head's bottleneck, and so of each prototype",
        256,
        type=types.up_to(8192),
        metavar="N",
        scope=Scope.FIXED,
    )
    separate_heads: bool = switch(
        "use one projection head for the class token and another for the patches", scope=Scope.FIXED
    )
    patch_prototypes: int | None = flag(
        "with --separate_heads, the number of prototypes of the patch head (default: --prototypes)",
        type=types.up_to(2**20),
        metavar="N",
        scope=Scope.FIXED,
    )
    patch_head_dim: int | None = flag(
        "with --separate_heads, the hidden width of the patch head (default: --head_dim)",
        type=types.up_to(32768),
        metavar="N",
        scope=Scope.FIXED,
    )
    patch_bottleneck_dim: int | None = flag(
        "with --separate_heads, the bottleneck width of the patch head (default: --bottleneck_dim)",
        type=types.up_to(8192),
        metavar="N",
        scope=Scope.FIXED,
    )
    teacher_momentum: float = flag(
        "EMA momentum of the teacher at the start. It rises to 1 in dinov2, and to --teacher_momentum_end in "
        "data2vec, where it starts at 0.9998, or lower in a short run",
        0.992,
        type=types.fraction,
        metavar="X",
        scope=Scope.THIS_RUN,
    )
    teacher_temperature: float = flag(
        "final temperature of the teacher's softmax, which warms up from 0.04",
        0.07,
        type=types.number(float, "a number of 0.02 or more", lambda value: value >= 0.02),
        metavar="X",
    )
    temperature_warm_up: float = flag(
        "fraction of the run over which the teacher's temperature rises to --teacher_temperature",
        0.3,
        type=types.fraction,
        metavar="X",
    )
    freeze_prototypes: float = flag(
        "keep the prototypes frozen for this fraction of the run",
        0.01,
        type=types.fraction,
        metavar="X",
        scope=Scope.THIS_RUN,
    )
    freeze_encoder: float = flag(
        "keep the encoder frozen for this fraction of the run, so that only the heads learn",
        0.0,
        type=types.fraction,
        metavar="X",
        scope=Scope.THIS_RUN,
    )
    layer_decay: float = flag(
        "layer-wise learning rate decay: each layer's learning rate is X times that of the layer after it",
        0.9,
        type=types.positive_fraction,
        metavar="X",
    )
    drop_path: float = 0.3

    def warning(self, images_on_rank: int) -> str | None:
        if images_on_rank == 1:
            return (
                "DINOv2's KoLeo loss compares the images of each process's micro-batch, so with one image it is off. "
                "Raise --batch_size."
            )
        return None


class DINOv2(Method):
    Options = DINOv2Options
    encoder_suffix = "_dinov2"
    published_size = 224
    views = "multi_crop"
    model_args = '{"init_values": 1e-05}'  # LayerScale
    result_prefix = "teacher.encoder."
    forward_methods = ("teach",)
    clipped_apart = ("class_head.", "patch_head.")
    scales_lr_by_root = True
    warm_up_reaches_peak = True

    class_centre: Tensor
    patch_centre: Tensor
    to_global_grid: Tensor | None
    to_local_grid: Tensor

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        named = re.search(r"patch(\d+)", spec.model)
        patch = spec.patch_size or (int(named[1]) if named else 16)
        recipe: dict[str, Any] = {
            "local_size": max(round(min(spec.img_size) * 3 / 7 / patch), 1) * patch,  # 96 or 98 of 224
            "optimizer": "adamw",
            "betas": (0.9, 0.999),
            "base_lr": 4e-3,
            "min_lr": 1e-6,
            "weight_decay": 0.04,
            "weight_decay_end": 0.4,
            "max_grad_norm": 3.0,
            "max_epoch": 200,
            "wp_epoch": 20,
            "crop_min": 0.32,
        }
        if chosen.get("pretrained") not in (None, "random"):  # the recipe above would wreck trained weights
            recipe |= {"targets": "sinkhorn", "separate_heads": True, "prototypes": 8192, "teacher_momentum": 0.994}
            recipe |= {"base_lr": 2e-4, "weight_decay_end": 0.2, "drop_path": 0.0, "freeze_encoder": 0.1}
            recipe |= {"max_epoch": 20, "wp_epoch": 2, "eval_epoch": 1}
        if "weight_decay" in chosen:
            recipe["weight_decay_end"] = None
        known = {**vars(DINOv2Options()), **recipe, **chosen}
        if known["separate_heads"]:
            recipe |= {f"patch_{size}": known[size] for size in HEAD_SIZES}
        return recipe

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        if can_mask_patches(encoder):
            _init_linear_layers(encoder)
            encoder.patch_embed.proj.reset_parameters()
            nn.init.trunc_normal_(encoder.pos_embed, std=0.02)
            for token in (encoder.cls_token, encoder.reg_token):
                if token is not None:
                    nn.init.normal_(token, std=1e-6)
            if encoder.no_embed_class:  # the authors' class token has a position, which such a model holds in the token
                nn.init.trunc_normal_(encoder.cls_token, std=0.02)

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: DINOv2Options) -> None:
        super().__init__(encoder, normalise)
        if not can_mask_patches(encoder) or encoder.cls_token is None:
            raise UserError(
                f"DINOv2 needs a ViT with a linear patch embedding, a class token and a position embedding, which "
                f"{spec.model} is not. Use another --method, or distil a DINOv2 into this model with --teacher."
            )
        patch, width = encoder.patch_embed.patch_size[0], encoder.embed_dim
        if options.local_size % patch:
            raise UserError(
                f"--local_size {options.local_size} is not a multiple of the patch size, {patch}. Make it one."
            )
        if not options.separate_heads and (own := [size for size in HEAD_SIZES if getattr(options, f"patch_{size}")]):
            raise UserError(f"--patch_{own[0]} needs --separate_heads. Add it.")
        self.local_crops, self.local_size, self.uses_sinkhorn = (
            options.local_crops,
            options.local_size,
            options.targets == "sinkhorn",
        )
        self.first_momentum, self.last_temperature = options.teacher_momentum, options.teacher_temperature
        self.temperature_warm_up, self.layer_decay = options.temperature_warm_up, options.layer_decay
        self.freeze_prototypes, self.freeze_encoder = options.freeze_prototypes, options.freeze_encoder
        self.grid = (spec.img_size[0] // patch, spec.img_size[1] // patch)

        freeze_head(encoder)
        drop_whole_samples(encoder.blocks, options.drop_path)
        allow_packing(encoder.blocks)
        own_grid, rule = encoder.patch_embed.grid_size, "offset" if encoder.reg_token is None else "antialias"
        to_global = None if tuple(own_grid) == self.grid else resizing_matrix(own_grid, self.grid, rule)
        self.register_buffer("to_global_grid", to_global, persistent=False)
        self.register_buffer(
            "to_local_grid", resizing_matrix(own_grid, [options.local_size // patch] * 2, rule), persistent=False
        )
        self.mask_token = nn.Parameter(torch.zeros(1, width))
        self.class_head, self.patch_head = (
            Head(width, options.head_dim, options.bottleneck_dim, options.prototypes),
            None,
        )
        parts = {"encoder": encoder, "class_head": self.class_head}
        if options.separate_heads:
            sizes = (getattr(options, f"patch_{size}") or getattr(options, size) for size in HEAD_SIZES)
            parts["patch_head"] = self.patch_head = Head(width, *sizes)
        self.teacher = EmaTeacher(parts)
        self.register_buffer("class_centre", torch.zeros(options.prototypes))
        self.register_buffer("patch_centre", torch.zeros(options.patch_prototypes or options.prototypes))

    def view_options(self) -> dict[str, Any]:
        return {"local_crops": self.local_crops, "local_size": self.local_size, "grid": self.grid, "bands": MASK_BANDS}

    @torch.no_grad()
    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        """All of a step's targets are made first, so that centring and Sinkhorn-Knopp see its whole batch."""
        for batch in micro_batches:
            batch["ids_masked"], batch["patch_weights"] = self._masked_patches(batch["masks"])
        logits = zip(
            *(self.teach(self._global_crops(batch), batch["ids_masked"]) for batch in micro_batches), strict=True
        )
        temperature = self.temperature(progress)
        for name, rows, centre in zip(("class", "patch"), logits, (self.class_centre, self.patch_centre), strict=True):
            is_real = [
                (batch["patch_weights"] > 0).to(part.dtype) if name == "patch" else part.new_ones(len(part))
                for batch, part in zip(micro_batches, rows, strict=True)
            ]
            with without_autocast(centre.device):
                if self.uses_sinkhorn:
                    targets = sinkhorn_knopp(rows, is_real, temperature)
                else:
                    targets = centred(rows, is_real, temperature, centre)
            for batch, part in zip(micro_batches, targets, strict=True):
                batch[f"{name}_targets"] = part

    def teach(self, crops: Tensor, ids_masked: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's logits for the class tokens (2·B, K), and for the student's masked patches (M, K)."""
        teacher = self.teacher
        tokens = tokens_of(teacher["encoder"], crops, to_grid=self.to_global_grid)
        class_tokens, patches = _encode(teacher["encoder"], [tokens], ids_masked)
        return _logits(teacher["class_head"], teacher["patch_head"] if self.patch_head else None, class_tokens, patches)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        size, masks = len(batch["images"]), batch["masks"].transpose(0, 1).flatten(0, 1)[..., None]  # (2·B, N, 1)
        vit, crops = self.encoder, self._global_crops(batch)
        tokens = [tokens_of(vit, crops, mask=masks, mask_token=self.mask_token, to_grid=self.to_global_grid)]
        if self.local_crops:
            tokens.append(tokens_of(vit, self._local_crops(batch), to_grid=self.to_local_grid))
        class_tokens, patches = _encode(vit, tokens, batch["ids_masked"])
        class_logits, patch_logits = _logits(self.class_head, self.patch_head, class_tokens, patches)
        with without_autocast(class_logits.device):
            losses = {}
            losses["global"], losses["local"] = dino_loss(
                class_logits.unflatten(0, (-1, size)), batch["class_targets"].unflatten(0, (2, size))
            )
            losses["patch"] = (cross_entropy(patch_logits, batch["patch_targets"]) * batch["patch_weights"]).sum() / (
                2 * size
            )
            losses["koleo"] = KOLEO_WEIGHT * koleo_loss(at_least_fp32(class_tokens[: 2 * size]).unflatten(0, (2, size)))
        return {"loss": torch.stack(list(losses.values())).sum()} | losses

    def after_step(self, progress: float, skip: Tensor) -> None:
        self.teacher.follow(self, ~skip * (1 - self.momentum(progress)))

    def momentum(self, progress: float) -> float:
        return 1 - (1 - self.first_momentum) * (1 + math.cos(math.pi * progress)) / 2

    def temperature(self, progress: float) -> float:
        step, steps = round(progress * self.total_steps), round(self.temperature_warm_up * self.total_steps)
        first = min(FIRST_TEMPERATURE, self.last_temperature)
        return (
            first + (self.last_temperature - first) * min(step / (steps - 1), 1) if steps > 1 else self.last_temperature
        )

    def lr_scales(self) -> dict[str, float]:
        depth, scales = len(self.encoder.blocks), {}
        for name, _ in self.named_parameters():
            if block := re.match(r"encoder\.blocks\.(\d+)", name):
                scales[name] = self.layer_decay ** (depth - int(block[1]))
            elif name.startswith("encoder.patch_embed"):
                scales[name] = self.layer_decay ** (depth + 1) * PATCH_EMBEDDING_LR
            elif name.endswith(("_token", "pos_embed")):
                scales[name] = self.layer_decay ** (depth + 1)
        return scales

    def frozen_until(self) -> dict[str, float]:
        names = [name for name, _ in self.named_parameters()]
        encoder = {name: self.freeze_encoder for name in names if name.startswith("encoder.")}
        return encoder | {name: self.freeze_prototypes for name in names if name.endswith(("weight_g", "weight_v"))}

    def undecayed(self) -> set[str]:
        """Only biases, norms and LayerScale: here tokens and positions decay too."""
        return {name for name, parameter in self.named_parameters() if parameter.ndim == 1}

    def _global_crops(self, batch: Batch) -> Tensor:
        return self.normalise(torch.cat([batch["images"], batch["second_images"]]))  # (2·B, C, H, W), view after view

    def _local_crops(self, batch: Batch) -> Tensor:
        """(B, C, L·side, side) to (L·B, C, side, side)."""
        stacked = self.normalise(batch["local_images"])
        return stacked.unflatten(2, (self.local_crops, -1)).permute(2, 0, 1, 3, 4).flatten(0, 1)

    def _masked_patches(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """From (B, 2, N) to a list of fixed length M: each one's number among the 2·B·N patches, and its weight.

        The masked patches come first. The rest is padding, with a weight of 0.
        """
        tops = sorted((int(masks.shape[2] * high + 1e-9) for _, high in MASK_BANDS), reverse=True)
        length = max(len(masks) // len(tops) * sum(tops) + sum(tops[: len(masks) % len(tops)]), 1)
        masks = masks.transpose(0, 1).flatten(0, 1)  # (2·B, N)
        weights = (masks / masks.sum(1, keepdim=True).clamp(min=1)).flatten()
        ids_masked = (weights == 0).byte().argsort(stable=True)[:length]
        return ids_masked, weights[ids_masked]


def _encode(vit: Encoder, tokens: Sequence[Tensor], ids_masked: Tensor) -> tuple[Tensor, Tensor]:
    """From the global crops' tokens and any local ones' to all class tokens and the listed patches, (M, D), normed."""
    class_rows, start = [], 0
    for crops, length, _ in (size.shape for size in tokens):
        class_rows.append(torch.arange(start, start + crops * length, length, device=ids_masked.device))
        start += crops * length
    prefix = vit.num_prefix_tokens
    patch_rows = ids_masked + (ids_masked // (tokens[0].shape[1] - prefix) + 1) * prefix
    rows = vit.norm(run_packed(vit, tokens, torch.cat([*class_rows, patch_rows])))
    return rows[: -len(patch_rows)], rows[-len(patch_rows) :]


def _logits(
    class_head: Callable[[Tensor], Tensor],
    patch_head: Callable[[Tensor], Tensor] | None,
    class_tokens: Tensor,
    patches: Tensor,
) -> tuple[Tensor, Tensor]:
    if patch_head is not None:
        return class_head(class_tokens), patch_head(patches)
    return class_head(torch.cat([class_tokens, patches])).split([len(class_tokens), len(patches)])
