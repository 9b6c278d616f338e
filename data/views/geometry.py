"""Resizing, cropping and warping of (H, W, C) images, 8-bit or float32, with any number of channels."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from selfsight.data.images.pixels import full_scale

Size = tuple[int, int]  # height, width
WARP_FILTERS = {"bicubic": cv2.INTER_CUBIC, "bilinear": cv2.INTER_LINEAR, "nearest": cv2.INTER_NEAREST}


def by_four_channels(function: Callable[[np.ndarray, slice], np.ndarray], image: np.ndarray) -> np.ndarray:
    """OpenCV takes up to four channels, and drops the axis of a single one."""
    groups = [slice(start, start + 4) for start in range(0, image.shape[2], 4)]
    parts = [np.atleast_3d(function(image[..., group], group)) for group in groups]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def resize(image: np.ndarray, size: Size, interpolation: str = "bicubic") -> np.ndarray:
    """Antialiased as Pillow does it, which cv2.resize is not."""
    if image.shape[:2] == size:
        return image
    # torch's AVX kernel works on RGBA, and OpenCV adds and drops that channel far faster than torch does.
    is_padded = image.shape[2] == 3 and image.dtype == np.uint8
    dense = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA) if is_padded else image.copy()
    batch = torch.from_numpy(dense.reshape(1, *dense.shape).transpose(0, 3, 1, 2))  # (1, C, H, W), channels-last
    if interpolation == "nearest":
        batch = F.interpolate(batch, size, mode="nearest-exact")
    else:
        batch = F.interpolate(batch, size, mode=interpolation, antialias=True)
    resized = batch.numpy()[0].transpose(1, 2, 0)
    return cv2.cvtColor(resized, cv2.COLOR_RGBA2RGB) if is_padded else resized


def random_crop(
    image: np.ndarray, size: Size, least_area: float, rng: np.random.Generator, most_area: float = 1
) -> np.ndarray:
    """The Inception crop, not yet resized. Its aspect ratio is 3/4 to 4/3 of that of `size`."""
    height, width = image.shape[:2]
    aspect, stretch = size[1] / size[0], 4 / 3 if least_area < 1 else 1.0
    for fraction, slant, top, left in rng.random((10, 4)).tolist() if least_area < 1 else ():
        area = height * width * (least_area + fraction * (most_area - least_area))
        ratio = aspect * stretch ** (2 * slant - 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(top * (height - rows + 1)), int(left * (width - columns + 1))
            return image[top : top + rows, left : left + columns]
    return centre_crop(image, (round(width / aspect * stretch), round(height * aspect * stretch)))


def centre_crop(image: np.ndarray, size: Size) -> np.ndarray:
    rows, columns = (max(min(side, wanted), 1) for side, wanted in zip(image.shape, size, strict=False))
    top, left = round((image.shape[0] - rows) / 2), round((image.shape[1] - columns) / 2)
    return image[top : top + rows, left : left + columns]


def resize_to_cover(image: np.ndarray, size: Size, interpolation: str = "bicubic") -> np.ndarray:
    """Keeps the aspect ratio. It rounds as timm's transform does: down for a square `size`, else to the nearest."""
    height, width = image.shape[:2]
    if size[0] != size[1]:
        ratio = min(height / size[0], width / size[1])
        return resize(image, (round(height / ratio), round(width / ratio)), interpolation)
    if size[0] * width >= size[1] * height:
        return resize(image, (size[0], size[0] * width // height), interpolation)
    return resize(image, (size[1] * height // width, size[1]), interpolation)


def flip(image: np.ndarray) -> np.ndarray:
    return by_four_channels(lambda part, _: cv2.flip(part, 1), image)


def warp(image: np.ndarray, matrix: Sequence[Sequence[float]], fill: Sequence[float], interpolation: str) -> np.ndarray:
    """`matrix` maps output to input coordinates, as in Pillow. `fill` is one value from 0 to 1 per channel."""
    mapping = np.array(matrix, np.float64)
    mapping[:, 2] += mapping[:, :2].sum(axis=1) / 2 - 0.5  # Pillow's pixels lie at half coordinates
    flags = WARP_FILTERS[interpolation] | cv2.WARP_INVERSE_MAP
    border = [value * full_scale(image) for value in fill]
    size = (image.shape[1], image.shape[0])
    return by_four_channels(
        lambda part, group: cv2.warpAffine(part, mapping, size, flags=flags, borderValue=border[group]), image
    )
