"""Runs a timm ResNet or ConvNeXt on the visible patches of a masked image, with ordinary dense layers.

Every image has the same number K of visible patches. Stacked on top of each other they form a narrow image of
"tiles", (B, C, K·s, s), where s is a patch's side at the current stage. Norms, MLPs and convolutions whose windows
do not overlap run on it as they are. Only a layer that looks across patch borders needs the full map.
"""

import torch
from timm.models import ResNet
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder
from selfsight.models.encoders.vit import run

STRIDE = 32


class Cells:
    """The visible patches of one batch."""

    def __init__(self, visible: Tensor, grid: tuple[int, int]) -> None:
        self.batch, self.grid = len(visible), grid
        first_rows = torch.arange(self.batch, device=visible.device)[:, None] * grid[0] + visible // grid[1]  # (B, K)
        # A map is read as strips of one patch's width. For each side s: the strips that the tiles consist of.
        self._strips = {}
        for side in (32, 16, 8, 4, 2, 1):
            rows = first_rows[..., None] * side + torch.arange(side, device=visible.device)  # (B, K, s)
            self._strips[side] = (rows * grid[1] + (visible % grid[1])[..., None]).flatten()

    def gather(self, full: Tensor) -> Tensor:
        """(B, C, H, W) to tiles."""
        channels, side = full.shape[1], full.shape[3] // self.grid[1]
        strips = full.permute(0, 2, 3, 1).reshape(-1, side * channels).index_select(0, self._strips[side])
        return strips.view(self.batch, -1, side, channels).permute(0, 3, 1, 2)

    def scatter(self, tiles: Tensor, token: Tensor | None = None) -> Tensor:
        """Tiles to (B, C, H, W), with `token`, or else zero, at the masked positions."""
        channels, side = tiles.shape[1], tiles.shape[3]
        count = self.batch * self.grid[0] * side * self.grid[1]
        if token is None:
            strips = tiles.new_zeros(count, side * channels)
        else:
            strips = token.to(tiles.dtype).view(1, channels).repeat(count, side)
        strips.index_copy_(0, self._strips[side], tiles.permute(0, 2, 3, 1).reshape(-1, side * channels))
        return strips.view(self.batch, -1, self.grid[1] * side, channels).permute(0, 3, 1, 2)

    def through(self, tiles: Tensor, *layers: nn.Module) -> Tensor:
        """Each layer's output at the visible patches, with the masked ones taken as zero."""
        for layer in layers:
            if isinstance(layer, nn.Sequential):
                tiles = self.through(tiles, *layer)
            elif _crosses_patches(layer):
                tiles = self.gather(layer(self.scatter(tiles)))
            else:
                tiles = layer(tiles)
        return tiles


def _crosses_patches(layer: nn.Module) -> bool:
    layer = getattr(layer, "base_layer", layer)  # within a LoRA adapter
    if isinstance(layer, nn.Conv2d):
        return layer.kernel_size[0] > layer.stride[0]
    return isinstance(layer, nn.MaxPool2d)


def stage_outputs(encoder: Encoder, images: Tensor, cells: Cells, recompute: bool) -> list[Tensor]:
    """The tiles after each of the four stages. No masked pixel is ever read."""
    if isinstance(encoder, ResNet):
        stem, block_rule = [encoder.conv1, encoder.bn1, encoder.act1, encoder.maxpool], _resnet_block
        stages = [(nn.Identity(), layer) for layer in (encoder.layer1, encoder.layer2, encoder.layer3, encoder.layer4)]
    else:
        stem, block_rule = [encoder.stem], _convnext_block
        stages = [(stage.downsample, stage.blocks) for stage in encoder.stages]
    tiles, outputs = cells.through(cells.gather(images), *stem), []
    for downsample, blocks in stages:
        tiles = cells.through(tiles, downsample)
        for block in blocks:
            tiles = run(block_rule, block, tiles, cells, recompute=recompute)
        outputs.append(tiles)
    return outputs


def _resnet_block(block: Encoder, tiles: Tensor, cells: Cells) -> Tensor:
    branch = cells.through(tiles, block.conv1, block.bn1, block.act1, block.conv2, block.bn2)
    if hasattr(block, "conv3"):
        branch = cells.through(branch, block.act2, block.conv3, block.bn3)
    if block.drop_path is not None:
        branch = block.drop_path(branch)
    shortcut = tiles if block.downsample is None else cells.through(tiles, block.downsample)
    return (branch + shortcut).relu_()


def _convnext_block(block: Encoder, tiles: Tensor, cells: Cells) -> Tensor:
    branch = cells.through(tiles, block.conv_dw)
    if block.use_conv_mlp:
        branch = block.mlp(block.norm(branch))
    else:
        branch = block.mlp(block.norm(branch.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
    return torch.addcmul(tiles, block.drop_path(branch), block.gamma[:, None, None])
