"""An encoder in two parts: a trunk that is frozen, and the top, whose last blocks train."""

import copy
from dataclasses import dataclass

from timm.models import ConvNeXt, ResNet
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder
from selfsight.models.encoders.partial_block import PartialBlock, is_ordinary
from selfsight.models.encoders.vit import is_vit, run, run_blocks, tokens_of
from selfsight.utils.blocks import find_blocks
from selfsight.utils.errors import UserError


def frozen_blocks(encoder: Encoder, train_blocks: int) -> list[nn.Module]:
    if not (blocks := find_blocks(encoder)):
        raise UserError(f"No blocks were found in this {type(encoder).__name__}. Use --train_blocks all.")
    return blocks[: max(len(blocks) - train_blocks, 0)]


def freeze(encoder: Encoder, train_blocks: int) -> list[nn.Module]:
    """Freezes all that comes before the last `train_blocks` blocks, and returns the modules that lie wholly there."""
    # timm registers its layers in the order in which they run.
    parameters, blocks = list(encoder.parameters()), frozen_blocks(encoder, train_blocks)
    position = {parameter: number for number, parameter in enumerate(parameters)}
    if blocks:
        end = 1 + max(position[parameter] for parameter in blocks[-1].parameters())
    else:
        end = min(position[parameter] for parameter in find_blocks(encoder)[0].parameters())
    for parameter in parameters[:end]:
        parameter.requires_grad_(False)
    if is_vit(encoder) and is_ordinary(encoder.blocks[-1]):  # it is a large part of the work now
        encoder.blocks[-1].__class__ = PartialBlock
    weighted = (module for module in encoder.modules() if next(module.parameters(), None) is not None)
    return [module for module in weighted if all(position[parameter] < end for parameter in module.parameters())]


@dataclass(frozen=True)
class Split:
    """Runs the two parts apart, so that the trunk's output can be kept. It holds no weights, and serves copies too."""

    depth: int = 0  # the number of layers in the trunk. A model that is no plain chain of layers is all top.

    @classmethod
    def at_first_trained(cls, encoder: Encoder) -> "Split":
        layers = chain_of_layers(encoder)
        trains = (any(parameter.requires_grad for parameter in layer.parameters()) for layer in layers)
        return cls(next((number for number, is_top in enumerate(trains) if is_top), len(layers)))

    def trunk(self, encoder: Encoder, images: Tensor) -> Tensor:
        """A ViT's tokens (B, prefix + patches, D), or a ConvNet's map (B, D, h, w)."""
        hidden = tokens_of(encoder, images) if is_vit(encoder) else images
        for layer in chain_of_layers(encoder)[: self.depth]:
            hidden = layer(hidden)
        return hidden

    def top(self, encoder: Encoder, hidden: Tensor, *, patches: int = 0, recompute: bool = False) -> Tensor:
        """What timm's forward_features gives. A ViT that pools by its class token gives only its first `patches`."""
        if not (layers := chain_of_layers(encoder)):
            return encoder.forward_features(hidden)
        if is_vit(encoder):
            wanted = slice(encoder.num_prefix_tokens + patches) if encoder.global_pool == "token" else None
            return encoder.norm(run_blocks(layers[self.depth :], hidden, wanted=wanted, recompute=recompute)[-1])
        for layer in layers[self.depth :]:
            hidden = run(layer, hidden, recompute=recompute and not getattr(layer, "inplace", False))
        return hidden

    def copy_of_top(self, encoder: Encoder) -> Encoder:
        """A frozen twin that can run only `top`, and holds none of the weights of the trunk's layers."""
        left_out = {id(layer): nn.Identity() for layer in chain_of_layers(encoder)[: self.depth]}
        return copy.deepcopy(encoder, left_out).requires_grad_(False).eval()


def chain_of_layers(encoder: Encoder) -> list[nn.Module]:
    """Empty for a model that is not known to run its layers one after the other."""
    if is_vit(encoder):
        return list(encoder.blocks)
    if type(encoder) is ResNet:
        stages = (encoder.layer1, encoder.layer2, encoder.layer3, encoder.layer4)
        return [encoder.conv1, encoder.bn1, encoder.act1, encoder.maxpool, *(each for own in stages for each in own)]
    if type(encoder) is ConvNeXt:
        of_stages = (layer for stage in encoder.stages for layer in (stage.downsample, *stage.blocks))
        return [encoder.stem, *of_stages, encoder.norm_pre]
    return []
