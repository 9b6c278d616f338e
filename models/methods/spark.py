"""SparK (Tian et al. 2023): masked pre-training of ResNets and ConvNeXts, with a U-Net decoder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, family
from selfsight.models.encoders.patches import patchify, take
from selfsight.models.encoders.sizes import require_divisible
from selfsight.models.encoders.vit import run
from selfsight.models.methods.masking import MaskedMethod
from selfsight.models.methods.sparse import STRIDE, Cells, stage_outputs
from selfsight.models.objective import MethodOptions, Normalise
from selfsight.utils.errors import UserError

SUPPORTED = re.compile(r"resnet(18|26|34|50|101|152|200)d?|convnext_(atto|femto|pico|nano|tiny|small|base|x?large)")
DROP_PATH = {
    "resnet50": 0.05,
    "resnet101": 0.08,
    "resnet152": 0.1,
    "resnet200": 0.15,
    "convnext_small": 0.2,
    "convnext_base": 0.3,
    "convnext_large": 0.4,
}


@dataclass(frozen=True)
class SparKOptions(MethodOptions):
    mask_ratio: float = 0.6
    norm_pix_loss: bool = True
    decoder_dim: int = 768


class SparK(MaskedMethod):
    Options = SparKOptions
    fsdp_obstacle = "SparK calls the layers of each block itself, so FSDP cannot gather a block's weights in time"
    calls_blocks = False

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "optimizer": "lamb",
            "betas": (0.9, 0.95 if family(spec.model) == "resnet" else 0.999),
            "base_lr": 2e-4,
            "weight_decay": 0.04,
            "weight_decay_end": None if "weight_decay" in chosen else 0.2,
            "max_grad_norm": 5.0,
            "max_epoch": 1600,
            "wp_epoch": 40,
            "crop_min": 0.67,
            "drop_path": DROP_PATH.get(spec.model),
            "sbn": True,
        }

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, options: SparKOptions) -> None:
        super().__init__(encoder, normalise)
        if not SUPPORTED.fullmatch(spec.model.partition(".")[0]):
            raise UserError(
                f"SparK supports resnet18 to resnet200 and convnext_atto to convnext_xlarge, not {spec.model}. "
                "Use --method simmim for another ConvNet, and --method mae for a ViT."
            )
        if options.decoder_dim % 32:
            raise UserError(
                "SparK's decoder halves its width five times. "
                f"Make --decoder_dim {options.decoder_dim} a multiple of 32."
            )
        require_divisible(spec.img_size, STRIDE, "SparK's stride")
        self.grid = (spec.img_size[0] // STRIDE, spec.img_size[1] // STRIDE)
        patches = self.grid[0] * self.grid[1]
        self.set_mask(patches, round(patches * (1 - options.mask_ratio)), options.mask_ratio)
        self.patch, self.norm_pix_loss = STRIDE, options.norm_pix_loss

        is_resnet = family(spec.model) == "resnet"
        if not is_resnet:
            encoder.head.requires_grad_(False)  # its norm comes after pooling, which pre-training never does
        widths = [stage["num_chs"] for stage in reversed(encoder.feature_info[-4:])]  # deepest first
        self.densify_norms = nn.ModuleList((nn.BatchNorm2d if is_resnet else LayerNorm2d)(width) for width in widths)
        self.mask_tokens = nn.ParameterList(nn.init.trunc_normal_(torch.empty(1, w, 1, 1), std=0.02) for w in widths)
        self.densify_projs = nn.ModuleList(
            [nn.Identity() if widths[0] == options.decoder_dim else nn.Conv2d(widths[0], options.decoder_dim, 1)]
            + [nn.Conv2d(widths[stage], options.decoder_dim >> stage, 3, padding=1) for stage in (1, 2, 3)]
        )
        self.decoder = nn.ModuleList(UpBlock(options.decoder_dim >> stage) for stage in range(5))
        self.pred = nn.Conv2d(options.decoder_dim >> 5, spec.img_dim, 1)
        nn.init.trunc_normal_(self.pred.weight, std=0.02)
        nn.init.zeros_(self.pred.bias)  # type: ignore[arg-type]

    def predict(self, images: Tensor, ids_shuffle: Tensor, every_patch: bool = False) -> tuple[Tensor, Tensor]:
        visible, ids_masked = Cells(ids_shuffle[:, : self.visible], self.grid), ids_shuffle[:, self.visible :]
        stages = stage_outputs(self.encoder, images, visible, self.recompute)[::-1]
        maps = [
            project(visible.scatter(norm(tiles), token))  # (B, decoder width at that stage, h, w)
            for tiles, norm, token, project in zip(
                stages, self.densify_norms, self.mask_tokens, self.densify_projs, strict=True
            )
        ]
        decoded = maps[0]
        for stage, block in enumerate(self.decoder):
            decoded = run(block, decoded + maps[stage] if 0 < stage < 4 else decoded, recompute=self.recompute)
        return take(patchify(self.pred(decoded), STRIDE), ids_masked), ids_masked


class UpBlock(nn.Module):
    """Doubles the sides and halves the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up_sample = nn.ConvTranspose2d(width, width, 4, stride=2, padding=1)
        keep, halve = (nn.Conv2d(width, after, 3, padding=1, bias=False) for after in (width, width // 2))
        self.conv = nn.Sequential(keep, nn.BatchNorm2d(width), nn.ReLU6(), halve, nn.BatchNorm2d(width // 2))
        nn.init.kaiming_normal_(self.up_sample.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(self.up_sample.bias)  # type: ignore[arg-type]
        nn.init.trunc_normal_(keep.weight, std=0.02)
        nn.init.trunc_normal_(halve.weight, std=0.02)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv(self.up_sample(maps))
