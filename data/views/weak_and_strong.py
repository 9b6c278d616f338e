"""UniMatch's views of an image without a mask: a weak one, and two strong ones of the very same window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfsight.data.views import colour
from selfsight.data.views.dense import DenseView, cut
from selfsight.data.views.transforms import Sample

BOX_AREAS = (0.02, 0.4)


@dataclass(frozen=True, kw_only=True)
class WeakAndStrong(DenseView):
    """No view loses its colour, which may be what tells the classes apart."""

    @property
    def colour_operations(self) -> Sequence[str]:
        return ()

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        (image,) = self.turn(rng, image)
        weak = self.resized(np.ascontiguousarray(cut(image, self.draw(image.shape, rng))), self.size)
        return {
            "weak_images": weak,
            "strong_images": self._strong(weak, rng),
            "second_strong_images": self._strong(weak, rng),
            "boxes": np.dstack([self._box(rng), self._box(rng)]),
        }

    def _strong(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        jitters, blurs = (rng.random(2) < (0.8, 0.5)).tolist()
        if image.shape[2] not in (1, 3):
            return image
        image = self.jitter(image, rng, jitters=jitters, greys=False)
        return colour.blur(image, self.draw_sigma(rng)) if blurs else image

    def _box(self, rng: np.random.Generator) -> np.ndarray:
        """(H, W), true where CutMix pastes another image. Half of the views have no box."""
        (height, width), box = self.size, np.zeros(self.size, bool)
        area, ratio = height * width * rng.uniform(*BOX_AREAS), 0.3 ** rng.uniform(-1, 1)
        rows, columns = min(int(math.sqrt(area * ratio)), height), min(int(math.sqrt(area / ratio)), width)
        top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
        box[top : top + rows, left : left + columns] = rng.random() < 0.5
        return box
