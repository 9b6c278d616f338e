"""Pictures of an evaluation: a confusion matrix, and masks and depth beside their images."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from selfsight.data.sets.mask_rule import class_colours
from selfsight.models.tasks.segment import Segment
from selfsight.models.tasks.task import Task
from selfsight.utils.evaluation.pictures import with_headings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PREVIEW_WIDTH = 320
MOST_NAMED, LONGEST_NAME = 50, 30  # in a confusion matrix or a legend
LEGEND_COLUMNS = 4


def confusion_picture(confusion: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """(H, W, 3). A row is a true class, and as dark as the fraction of it that each column was predicted for."""
    from matplotlib.figure import Figure
    from sklearn.metrics import ConfusionMatrixDisplay

    side = min(4 + len(names) / 5, 14)  # inches
    figure = Figure((side, side), layout="constrained")
    axes, fractions = figure.subplots(), confusion / confusion.sum(1, keepdims=True).clip(1)
    if len(names) > MOST_NAMED:  # a tick for each would take seconds, and none could be read
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="Predicted label", ylabel="True label")
    else:
        ConfusionMatrixDisplay(fractions, display_labels=_shown(names)).plot(
            ax=axes,
            cmap="Blues",
            include_values=False,
            colorbar=False,
            xticks_rotation=90,
            im_kw={"vmin": 0, "vmax": 1},
        )
    return _pixels_of(figure)


def captioned(previews: np.ndarray, headings: Sequence[str], task: Task) -> np.ndarray:
    """Rows of `preview_row`, with a heading for each column, and for masks a legend below."""
    picture = with_headings(previews, headings)
    return np.vstack([picture, _legend(task.names, picture.shape[1])]) if isinstance(task, Segment) else picture


def _legend(names: Sequence[str], width: int) -> np.ndarray:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    entries = [*zip(_shown(names[:MOST_NAMED]), class_colours(len(names)) / 255, strict=False), ("ignored", "black")]
    if len(names) > MOST_NAMED:
        entries.append((f"and {len(names) - MOST_NAMED} more", "white"))
    rows, dpi = -(-len(entries) // LEGEND_COLUMNS), 64  # a power of two, so that the width comes out exact
    figure = Figure((width / dpi, (rows + 1) / 3), dpi)
    patches = [Patch(color=colour, label=name) for name, colour in entries]
    figure.legend(handles=patches, loc="center", ncols=LEGEND_COLUMNS, fontsize=13, frameon=False)
    return _pixels_of(figure)


def _shown(names: Sequence[str]) -> list[str]:
    return [name[:LONGEST_NAME].replace("$", r"\$") for name in names]  # dollars would begin a formula


def _pixels_of(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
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
