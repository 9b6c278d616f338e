"""Views of an image together with its mask or depth. A geometry is drawn once, and then applied to both."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from selfsight.data.views.geometry import Size, resize
from selfsight.data.views.transforms import JitteredView, Sample, Transform


class Window(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int
    is_flipped: bool = False


def resize_by_nearest(array: np.ndarray, size: Size) -> np.ndarray:
    """For values that must not be blended, of any type."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, array.shape, strict=False)
    )
    return array[rows[:, None], columns]


@dataclass(frozen=True, kw_only=True)
class DenseTransform(Transform):
    scale_to: str = "fit"  # "fit": the image covers `size`. "native": its pixels stay as large as they are
    has_sparse_channel: bool = False  # the last one holds depth with gaps, which must not be blended either

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        return {"images": self.pair(image, np.zeros(image.shape[:2], np.int16), rng)["images"]}

    def pixels_per_pixel(self, shape: tuple[int, ...]) -> float:
        """How many of the image's, along a side, make one of the model's."""
        covering = min(shape[0] / self.size[0], shape[1] / self.size[1])
        return min(covering, 1) if self.scale_to == "native" else covering

    def resized(self, image: np.ndarray, size: Size) -> np.ndarray:
        if not self.has_sparse_channel:
            return resize(image, size, self.interpolation)
        dense = resize(np.ascontiguousarray(image[..., :-1]), size, self.interpolation)
        return np.dstack([dense, resize_by_nearest(image[..., -1], size)])


@dataclass(frozen=True, kw_only=True)
class DenseView(DenseTransform, JitteredView):
    """For training: a random window of the model's shape, with `crop_min` to all of the largest one's area."""

    @property
    def enough_side(self) -> None:  # type: ignore[override]
        return None  # the target has the file's size

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Window:
        area, down, across, flips = rng.random(4).tolist()
        scale = self.pixels_per_pixel(shape) * math.sqrt(self.crop_min + area * (1 - self.crop_min))
        rows, columns = (min(max(round(side * scale), 1), most) for side, most in zip(self.size, shape, strict=False))
        top, left = int(down * (shape[0] - rows + 1)), int(across * (shape[1] - columns + 1))
        return Window(top, left, rows, columns, flips < self.hflip)

    def pair(self, image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> Sample:
        image, target = self.turn(rng, image, target)
        window = self.draw(image.shape, rng)
        image, target = (cut(array, window) for array in (image, target))
        image = self.resized(np.ascontiguousarray(image), self.size)
        if image.shape[2] in (1, 3):
            image = self.jitter(image, rng, jitters=rng.random() < 0.5, greys=False)
        return {"images": image, "targets": resize_by_nearest(target, self.size)}


def cut(array: np.ndarray, window: Window) -> np.ndarray:
    part = array[window.top : window.top + window.rows, window.left : window.left + window.columns]
    return part[:, ::-1] if window.is_flipped else part


@dataclass(frozen=True, kw_only=True)
class WholeView(DenseTransform):
    """For evaluation: all of the image, at the scale of training, and its target as it is."""

    keeps_shape = True

    def pair(self, image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> Sample:
        scale = self.pixels_per_pixel(image.shape)
        height, width = (max(round(side / scale), least) for side, least in zip(image.shape, self.size, strict=False))
        return {"images": self.resized(image, (height, width)), "targets": target}

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        return super().views(image, rng) | {"shape": np.array(image.shape[:2])}


@dataclass(frozen=True, kw_only=True)
class CentreWindow(DenseTransform):
    """For cached features: the largest central window."""

    def pair(self, image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> Sample:
        scale = self.pixels_per_pixel(image.shape)
        rows, columns = (min(round(side * scale), most) for side, most in zip(self.size, image.shape, strict=False))
        window = Window((image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2, rows, columns)
        image = self.resized(np.ascontiguousarray(cut(image, window)), self.size)
        return {"images": image, "targets": resize_by_nearest(cut(target, window), self.size)}
