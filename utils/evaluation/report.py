"""Pictures of an evaluation: a confusion matrix, and masks and depth beside their images."""

from collections.abc import Sequence

import cv2
import numpy as np

PREVIEW_WIDTH, MARGIN, MOST_NAMED = 320, 150, 50


def confusion_picture(confusion: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """(H, W, 3). A row is a true class, and as dark as the fraction of it that each column was predicted for."""
    side = max(min(600 // len(names), 48), 14 if len(names) <= MOST_NAMED else 1)
    shade = 255 - 255 * confusion / confusion.sum(1, keepdims=True).clip(1)
    picture = np.dstack([shade, shade, np.full_like(shade, 255)]).astype(np.uint8).repeat(side, 0).repeat(side, 1)
    if len(names) > MOST_NAMED:
        return picture
    labels = np.full((len(picture), MARGIN, 3), 255, np.uint8)
    for number, name in enumerate(names):
        text = name.encode("ascii", "replace").decode()[:20]
        cv2.putText(
            labels, text, (2, number * side + side // 2 + 4), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 0, 0), 1, cv2.LINE_AA
        )
    corner = np.full((MARGIN, MARGIN, 3), 255, np.uint8)
    for text, place in (("rows: truth", (2, 60)), ("columns: predicted", (2, 80))):
        cv2.putText(corner, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 0, 0), 1, cv2.LINE_AA)
    return np.vstack([np.hstack([corner, np.rot90(labels)]), np.hstack([labels, picture])])


def class_colours(count: int) -> np.ndarray:
    """(count, 3). Neighbours differ widely in hue."""
    hues = (np.arange(count) * 0.618034 % 1 * 255).astype(np.uint8)
    values = (255 - np.arange(count) % 3 * 50).astype(np.uint8)
    hsv = np.stack([hues, np.full_like(hues, 190), values], axis=1)
    return cv2.cvtColor(hsv[None], cv2.COLOR_HSV2RGB_FULL)[0]


def preview_row(image: np.ndarray, truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Image, truth and prediction side by side. `image` is (H, W, C). Unknown pixels are black."""
    if truth.dtype.kind == "f":
        farthest = max(float(truth.max()), 1e-6)
        shades = [(255 * (depth / farthest).clip(0, 1)).astype(np.uint8) for depth in (truth, predicted)]
        maps = [cv2.applyColorMap(shade, cv2.COLORMAP_TURBO)[..., ::-1] for shade in shades]
        maps[0] = maps[0] * (truth > 0)[..., None]
    else:
        colours = np.vstack([class_colours(classes), np.zeros((1, 3), np.uint8)])  # -1 takes the last
        maps = [colours[truth], colours[predicted]]
    shown = image if image.dtype == np.uint8 else (255 * image.clip(0, 1)).astype(np.uint8)
    shown = shown[..., :3] if shown.shape[2] >= 3 else shown[..., [0, 0, 0]]
    size = (PREVIEW_WIDTH, min(max(PREVIEW_WIDTH * truth.shape[0] // truth.shape[1], 1), 4 * PREVIEW_WIDTH))
    return np.hstack(
        [cv2.resize(np.ascontiguousarray(part), size, interpolation=cv2.INTER_NEAREST) for part in (shown, *maps)]
    )
