"""Any timm encoder's output as a summary and a map."""

import math

from torch import Tensor

from selfsight.models.encoders.build import Encoder
from selfsight.models.encoders.vit import forward_vit, is_vit
from selfsight.utils.errors import UserError


def summary_and_map(encoder: Encoder, images: Tensor) -> tuple[Tensor, Tensor]:
    """(B, D): the class token, else the map's mean. (B, D, rows, columns): the last patches or the last stage."""
    last = encoder.norm(forward_vit(encoder, images)[-1]) if is_vit(encoder) else encoder.forward_features(images)
    if last.ndim == 4:
        is_channels_last = getattr(encoder, "output_fmt", None) == "NHWC" or last.shape[1] != encoder.num_features
        maps = last.permute(0, 3, 1, 2) if is_channels_last and last.shape[3] == encoder.num_features else last
        return maps.mean((2, 3)), maps
    has_class_token = getattr(encoder, "cls_token", None) is not None
    prefix = getattr(encoder, "num_prefix_tokens", int(has_class_token))
    patches = last.shape[1] - prefix
    rows = round(math.sqrt(patches * images.shape[2] / images.shape[3]))
    if last.ndim != 3 or not rows or patches % rows:
        raise UserError(f"The output of this {type(encoder).__name__} is not a grid of patches. Use another model.")
    maps = last[:, prefix:].mT.unflatten(2, (rows, -1))
    return last[:, 0] if has_class_token else maps.mean((2, 3)), maps
