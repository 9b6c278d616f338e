"""Draws what a masked method sees and predicts."""

import cv2
import numpy as np
import torch
from torch import Tensor

from .masking import MaskedMethod, from_patches, patch_statistics, take, to_patches

LEAST_SIDE, GAP, LINE = 140, 4, 20  # pixels


@torch.no_grad()
def draw_reconstructions(method: MaskedMethod, images: Tensor, order: Tensor) -> np.ndarray:
    """An RGB picture with a row for each image: masked, original, reconstruction."""
    original, size = method.normalise(images), (images.shape[2], images.shape[3])
    prediction, hidden = method.predict(original, order, every_patch=True)
    patches = to_patches(original, method.patch)
    if method.norm_pix_loss:
        mean, deviation = patch_statistics(take(patches, hidden))
        prediction = prediction * deviation + mean
    places = hidden[..., None].expand_as(prediction)
    grey = to_patches(method.normalise(torch.full_like(original, 0.5)), method.patch)
    versions = [patches.scatter(1, places, grey), patches, patches.scatter(1, places, prediction.to(patches.dtype))]
    columns = [_as_rgb(method.normalise.undo(from_patches(version, method.patch, size))) for version in versions]
    picture = np.concatenate(columns, axis=2).reshape(-1, 3 * columns[0].shape[2], 3)

    notes = []
    if method.norm_pix_loss:
        notes += [
            "The model predicts normalised patches. Their mean and",
            "contrast here are copied from the original.",
        ]
    if images.shape[1] not in (1, 3):
        notes.append(f"Showing the first {3 if images.shape[1] > 3 else 1} of {images.shape[1]} channels.")
    picture = np.pad(picture, ((LINE, LINE * len(notes) + GAP), (0, 0), (0, 0)), constant_values=255)
    for column, title in enumerate(("masked", "original", "reconstruction")):
        _write(picture, title, column * columns[0].shape[2] + GAP, LINE - 4)
    for lines_below, note in enumerate(reversed(notes)):
        _write(picture, note, GAP, len(picture) - LINE * lines_below - 8)
    return picture


def _as_rgb(images: Tensor) -> np.ndarray:
    """(B, C, H, W) from 0 to 1, to (B, h, w, 3) with a margin, enlarged if small."""
    shown = images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
    pixels = (shown.float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    zoom = -(-LEAST_SIDE // pixels.shape[2])
    margin = (GAP // 2, GAP // 2)
    return np.pad(pixels.repeat(zoom, 1).repeat(zoom, 2), ((0, 0), margin, margin, (0, 0)), constant_values=255)


def _write(picture: np.ndarray, text: str, left: int, baseline: int) -> None:
    cv2.putText(picture, text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)
