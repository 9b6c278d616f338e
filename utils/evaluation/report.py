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


def as_rgb(image: np.ndarray) -> np.ndarray:
    """(H, W, C) as a model gets it, to (H, W, 3) of 8 bits."""
    shown = image if image.dtype == np.uint8 else (255 * image.clip(0, 1)).astype(np.uint8)
    return shown[..., :3] if shown.shape[2] >= 3 else shown[..., [0, 0, 0]]


def preview_row(image: np.ndarray, *maps: np.ndarray) -> np.ndarray:
    """`image` (H, W, C), and pictures of its target and of a prediction, side by side."""
    shown, (rows, columns) = as_rgb(image), maps[0].shape[:2]
    size = (PREVIEW_WIDTH, min(max(PREVIEW_WIDTH * rows // columns, 1), 4 * PREVIEW_WIDTH))
    return np.hstack(
        [cv2.resize(np.ascontiguousarray(part), size, interpolation=cv2.INTER_NEAREST) for part in (shown, *maps)]
    )
