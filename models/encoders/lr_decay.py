"""Layer-wise decay: each parameter's learning rate is multiplied by decay ** (layers above it)."""

import math
import re
from collections.abc import Callable

from timm.models import ConvNeXt, ResNet, VisionTransformer, group_parameters
from torch import nn

from selfsight.models.encoders.post_norm import is_post_norm
from selfsight.utils.log import log


def lr_scales(model: nn.Module, decay: float, prefix: str = "") -> dict[str, float]:
    """The factor for each parameter of a timm classifier, by name."""
    if decay == 1:
        return {}
    layer_of = _layer_rule(model)
    layers = {name: layer_of(name) for name, _ in model.named_parameters()}
    top = max(layers.values())
    return {prefix + name: decay ** (top - layer) for name, layer in layers.items()}


def _layer_rule(model: nn.Module) -> Callable[[str], int]:
    if isinstance(model, VisionTransformer):
        if is_post_norm(model):  # its authors slow down only the blocks: the embeddings learn as fast as the head
            return lambda name: _vit_layer(name, len(model.blocks)) or len(model.blocks) + 1
        return lambda name: _vit_layer(name, len(model.blocks))
    if isinstance(model, ConvNeXt) and len(model.stages) == 4:
        depths = [len(stage.blocks) for stage in model.stages]
        return _staged(r"stages\.(\d)\.(?:blocks\.(\d+))?", 0, depths, [depths[0], depths[1], 3, depths[3]])
    if isinstance(model, ResNet):
        depths = [len(stage) for stage in (model.layer1, model.layer2, model.layer3, model.layer4)]
        middle = [4, 4] if depths[1] >= 8 else [2, 3]  # ResNet-152 and -200 have the long second stage
        return _staged(r"layer(\d)\.(\d+)", 1, depths, [depths[0], *middle, depths[3]])
    if not hasattr(model, "group_matcher"):
        log.warning("timm does not group this model into layers, so --layer_decay has no effect.")
        return lambda name: 0
    return group_parameters(model, model.group_matcher(coarse=False), reverse=True).__getitem__  # type: ignore[operator]


def _vit_layer(name: str, depth: int) -> int:
    if block := re.match(r"blocks\.(\d+)", name):
        return int(block[1]) + 1
    return 0 if name.startswith(("patch_embed", "pos_embed", "cls_token", "reg_token", "norm_pre")) else depth + 1


def _staged(pattern: str, first_stage: int, depths: list[int], blocks_per_layer: list[int]) -> Callable[[str], int]:
    """The stem is layer 0, the stages follow in groups of blocks, and the head comes last."""
    layers = [math.ceil(depth / group) for depth, group in zip(depths, blocks_per_layer, strict=True)]

    def layer_of(name: str) -> int:
        if found := re.match(pattern, name):
            stage = int(found[1]) - first_stage
            return 1 + sum(layers[:stage]) + int(found[2] or 0) // blocks_per_layer[stage]
        return 0 if name.startswith(("stem", "conv1", "bn1", "maxpool")) else 1 + sum(layers)

    return layer_of
