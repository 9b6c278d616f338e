"""Draws what a masked method sees and predicts."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.encoders.patches import patchify, take, unpatchify
from selfsight.models.methods.masking import MaskedMethod, patch_statistics

LEAST_SIDE, GAP, LINE = 140, 4, 20  # pixels


@torch.no_grad()
def draw_reconstructions(method: MaskedMethod, images: Tensor, ids_shuffle: Tensor) -> np.ndarray:
    """An RGB picture with a row for each image: masked, original, and what the method predicts."""
    original, size = method.normalise(images), (images.shape[2], images.shape[3])
    prediction, ids_masked = method.predict(original, ids_shuffle, every_patch=True)
    patches = patchify(original, method.patch)

    def with_masked_patches(values: Tensor) -> Tensor:
        replaced = patches.scatter(1, ids_masked[..., None].expand_as(values), values.to(patches.dtype))
        return method.normalise.undo(unpatchify(replaced, method.patch, size))

    grey = take(patchify(method.normalise(torch.full_like(original, 0.5)), method.patch), ids_masked)
    columns = {"masked": with_masked_patches(grey), "original": method.normalise.undo(original)}
    notes = []
    if name := method.descriptor:
        for title, values in (
            (f"true {name}", method.targets(original, ids_masked)),
            (f"predicted {name}", prediction),
        ):
            columns[title] = drawn = method.draw_descriptors(values.float(), ids_masked)
        columns = {title: F.interpolate(shown, drawn.shape[2:]) for title, shown in columns.items()}
        notes.append(method.descriptor_note)
    else:
        if method.norm_pix_loss:
            mean, std = patch_statistics(take(patches, ids_masked))
            prediction = prediction * std + mean
            notes += [
                "The model predicts normalised patches. Their mean and",
                "contrast here are copied from the original.",
            ]
        columns["reconstruction"] = with_masked_patches(prediction)
    return lay_out(columns, notes + note_on_channels(images.shape[1]))


def note_on_channels(channels: int) -> list[str]:
    return [] if channels in (1, 3) else [f"Showing the first {3 if channels > 3 else 1} of {channels} channels."]


def lay_out(columns: Mapping[str, Tensor], notes: Sequence[str]) -> np.ndarray:
    """Each column is (B, C, H, W), from 0 to 1."""
    shown = [_as_rgb(images) for images in columns.values()]
    width = shown[0].shape[2]
    picture = np.concatenate(shown, axis=2).reshape(-1, len(shown) * width, 3)
    picture = with_headings(picture, list(columns))
    picture = np.pad(picture, ((0, LINE * len(notes) + GAP), (0, 0), (0, 0)), constant_values=255)
    for lines_below, note in enumerate(reversed(notes)):
        _write(picture, note, GAP, len(picture) - LINE * lines_below - 8)
    return picture


def with_headings(picture: np.ndarray, titles: Sequence[str]) -> np.ndarray:
    """Above columns of equal width."""
    picture = np.pad(picture, ((LINE, 0), (0, 0), (0, 0)), constant_values=255)
    for column, title in enumerate(titles):
        _write(picture, title, column * picture.shape[1] // len(titles) + GAP, LINE - 4)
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
