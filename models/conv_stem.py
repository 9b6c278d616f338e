"""The convolutional stem of moco_vit_conv_small and moco_vit_conv_base (Xiao et al. 2021)."""

from typing import Any

from timm.layers import to_2tuple
from torch import Tensor, nn


class ConvStem(nn.Module):
    """Takes the place of timm's PatchEmbed: pass it to timm.create_model as `embed_layer`."""

    def __init__(self, img_size: Any, in_chans: int, embed_dim: int, **_: Any) -> None:
        super().__init__()
        self.img_size, self.patch_size = to_2tuple(img_size), (16, 16)
        self.grid_size = (self.img_size[0] // 16, self.img_size[1] // 16)
        self.num_patches = self.grid_size[0] * self.grid_size[1]
        widths = [embed_dim // 8, embed_dim // 4, embed_dim // 2, embed_dim]
        self.proj = nn.Sequential()
        for before, after in zip([in_chans, *widths], widths, strict=False):
            halve = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
            self.proj.extend(nn.Sequential(halve, nn.BatchNorm2d(after), nn.ReLU(inplace=True)))
        self.proj.append(nn.Conv2d(embed_dim, embed_dim, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)  # (B, patches, D)
