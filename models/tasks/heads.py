"""Heads that read an encoder's maps, and so lie outside timm's model."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.block_features import Standardise, block_features
from selfsight.models.encoders.build import Encoder, EncoderSpec, blank_image
from selfsight.models.encoders.feature_maps import summary_and_map
from selfsight.models.encoders.vit import forward_vit, is_vit
from selfsight.models.objective import at_least_fp32, without_autocast

PYRAMID_WIDTH = 128


class OutputLinear(nn.Linear):
    """A head's last layer. It stays out of autocast, since bf16 has too few digits for a number or a depth."""

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features.device):
            return super().forward(at_least_fp32(features))


class OutputConv(nn.Conv2d):
    """The same for each pixel."""

    def forward(self, maps: Tensor) -> Tensor:
        with without_autocast(maps.device):
            return super().forward(at_least_fp32(maps))


class MapHead(nn.Module):
    last_layer: ClassVar[str]  # its name

    def __init__(self, sample: Tensor | Sequence[Tensor], outputs: int) -> None:
        """`sample` is what `read` gives for some image."""
        super().__init__()

    @staticmethod
    def read(encoder: Encoder, images: Tensor) -> Tensor | list[Tensor]:
        return summary_and_map(encoder, images)[1]  # (B, D, h, w)


class LinearMapHead(MapHead):
    last_layer = "conv"

    def __init__(self, sample: Tensor, outputs: int) -> None:
        super().__init__(sample, outputs)
        self.norm, self.conv = nn.BatchNorm2d(sample.shape[1]), OutputConv(sample.shape[1], outputs, 1)
        nn.init.normal_(self.conv.weight, std=0.01)
        nn.init.zeros_(self.conv.bias)  # type: ignore[arg-type]

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv(self.norm(maps))


class AttentiveHead(MapHead):
    """One learned query attends to the patches (CAPI, Darcet et al. 2025)."""

    last_layer = "linear"

    def __init__(self, sample: Tensor, outputs: int) -> None:
        super().__init__(sample, outputs)
        width = sample.shape[1]
        self.heads = width // 64 if width % 64 == 0 else 1
        self.query = nn.Parameter(torch.empty(width))
        self.kv, self.linear = nn.Linear(width, 2 * width), OutputLinear(width, outputs)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0 if name.endswith("bias") else 0.02)

    def forward(self, maps: Tensor) -> Tensor:
        keys, values = self.kv(maps.flatten(2).mT).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        query = self.query.view(1, self.heads, 1, -1).expand(maps.shape[0], -1, -1, -1).to(keys.dtype)
        return self.linear(F.scaled_dot_product_attention(query, keys, values).flatten(1))


class PyramidHead(MapHead):
    """From the deepest of four maps to the shallowest, each is added to the enlarged sum so far."""

    last_layer = "out.3"

    @staticmethod
    def read(encoder: Encoder, images: Tensor) -> list[Tensor]:
        if is_vit(encoder):
            layers = forward_vit(encoder, images, every_layer=True)
            rows = images.shape[2] // encoder.patch_embed.patch_size[0]
            chosen = [layers[max((len(layers) - 1) * quarter // 4, 1)] for quarter in (1, 2, 3, 4)]
            return [
                encoder.norm(tokens[:, encoder.num_prefix_tokens :]).mT.unflatten(2, (rows, -1)) for tokens in chosen
            ]
        if hasattr(encoder, "forward_intermediates"):
            return encoder.forward_intermediates(
                images, indices=min(4, len(encoder.feature_info)), intermediates_only=True
            )
        return [summary_and_map(encoder, images)[1]]

    def __init__(self, sample: Sequence[Tensor], outputs: int) -> None:
        super().__init__(sample, outputs)
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(maps.shape[1], PYRAMID_WIDTH, 1), nn.GroupNorm(8, PYRAMID_WIDTH)) for maps in sample
        )
        # A ViT's maps are all of one size, so its two shallowest are enlarged.
        self.zooms = (
            (4, 2, 1, 1) if len(sample) == 4 and sample[0].shape[2:] == sample[3].shape[2:] else (1,) * len(sample)
        )
        mix = nn.Conv2d(PYRAMID_WIDTH, PYRAMID_WIDTH, 3, padding=1, bias=False)
        self.out = nn.Sequential(mix, nn.GroupNorm(8, PYRAMID_WIDTH), nn.ReLU(), OutputConv(PYRAMID_WIDTH, outputs, 1))

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        total = None
        for maps, lateral, zoom in reversed(list(zip(pyramid, self.lateral, self.zooms, strict=True))):
            size = (maps.shape[2] * zoom, maps.shape[3] * zoom)
            level = enlarged(lateral(maps), size)
            total = level if total is None else level + enlarged(total, size)
        return self.out(total)


class BlocksHead(MapHead):
    """A linear layer on the features of several blocks."""

    last_layer = "linear"
    read = staticmethod(block_features)

    def __init__(self, sample: Sequence[Tensor], outputs: int) -> None:
        super().__init__(sample, outputs)
        widths = [part.shape[1] for part in sample]
        self.standardise, self.linear = Standardise(widths), OutputLinear(sum(widths), outputs)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.linear(self.standardise(torch.cat(list(features), dim=1).float()))


HEADS: dict[str, type[MapHead]] = {
    "linear_map": LinearMapHead,
    "attentive": AttentiveHead,
    "pyramid": PyramidHead,
    "blocks": BlocksHead,
}


def build_head(name: str, encoder: Encoder, spec: EncoderSpec, outputs: int) -> MapHead:
    kind = HEADS[name]
    was_training = encoder.training
    with torch.no_grad():
        sample = kind.read(encoder.eval(), blank_image(spec))
    encoder.train(was_training)
    return kind(sample, outputs)


def enlarged(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if tuple(maps.shape[2:]) == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")
