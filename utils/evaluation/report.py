"""Pictures of an evaluation: a confusion matrix, and masks and depth beside their images."""

import warnings
from collections.abc import Sequence

import cv2
import numpy as np

PREVIEW_WIDTH = 320
MOST_NAMED, LONGEST_NAME = 50, 30  # in a confusion matrix


def confusion_picture(confusion: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """(H, W, 3). A row is a true class, and as dark as the fraction of it that each column was predicted for."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from sklearn.metrics import ConfusionMatrixDisplay

    side = min(4 + len(names) / 5, 14)  # inches
    canvas = FigureCanvasAgg(Figure((side, side), layout="constrained"))
    axes, fractions = canvas.figure.subplots(), confusion / confusion.sum(1, keepdims=True).clip(1)
    if len(names) > MOST_NAMED:  # a tick for each would take seconds, and none could be read
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="Predicted label", ylabel="True label")
    else:
        shown = [name[:LONGEST_NAME].replace("$", r"\$") for name in names]  # dollars would begin a formula
        ConfusionMatrixDisplay(fractions, display_labels=shown).plot(
            ax=axes,
            cmap="Blues",
            include_values=False,
            colorbar=False,
            xticks_rotation=90,
            im_kw={"vmin": 0, "vmax": 1},
        )
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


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
