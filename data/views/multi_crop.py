"""DINOv2's views: two global crops, of which one is masked, and several local ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfsight.data.views import colour
from selfsight.data.views.geometry import Size, flip, random_crop, resize
from selfsight.data.views.transforms import JitteredView, RandomView, Sample

LEAST_LOCAL_AREA = 0.05
GLOBAL_BLUR_CHANCES, LOCAL_BLUR_CHANCE, SOLARIZE_CHANCE = (0.0, 0.9), 0.5, 0.2  # as in the authors' code, not DINO's
BLUR_TAPS, LEAST_BLOCK, MAX_REFUSALS = 9, 4, 10


def block_mask(grid: Size, aim: int, rng: np.random.Generator) -> np.ndarray:
    """(rows, columns), true at up to `aim` patches, in rectangles that may overlap."""
    mask, left, refusals = np.zeros(grid, bool), aim, 0
    while left and refusals < MAX_REFUSALS:
        size, slant, down, across = rng.random(4).tolist()
        area, aspect = LEAST_BLOCK + size * (left - LEAST_BLOCK), 0.3 ** (2 * slant - 1)
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        refusals += 1
        if rows < grid[0] and columns < grid[1]:
            top, start = int(down * (grid[0] - rows + 1)), int(across * (grid[1] - columns + 1))
            block = mask[top : top + rows, start : start + columns]
            if 0 < (new := block.size - int(np.count_nonzero(block))) <= left:
                block[:] = True
                left, refusals = left - new, 0
    return mask


def local_crop(view: RandomView, image: np.ndarray, size: Size, rng: np.random.Generator) -> np.ndarray:
    """Of at most the area at which the view's own crops begin."""
    (image,) = view.turn(rng, image)
    crop = random_crop(image, size, LEAST_LOCAL_AREA, rng, max(view.crop_min, LEAST_LOCAL_AREA))
    crop = resize(crop, size, view.interpolation)
    return flip(crop) if rng.random() < view.hflip else crop


@dataclass(frozen=True, kw_only=True)
class MultiCrop(JitteredView):
    """`crop_min` is the least area of a global crop, and the most of a local one."""

    local_crops: int
    local_size: int
    grid: Size  # of a global crop's patches
    bands: Sequence[tuple[float, float]]  # of the masked fraction

    @property
    def enough_side(self) -> int:
        for_local = math.ceil(self.local_size * math.sqrt(4 / 3 / LEAST_LOCAL_AREA)) if self.local_crops else 0
        return max(super().enough_side, for_local)

    @property
    def colour_operations(self) -> Sequence[str]:
        return (*super().colour_operations, "blur", "solarize")

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        return self.at(0, image, rng)

    def at(self, position: int, image: np.ndarray, rng: np.random.Generator) -> Sample:
        """The band follows from the sample's position in the epoch, and so not from how the batch is split."""
        first, second = (self._recolour(self.crop(image, rng), rng, chance) for chance in GLOBAL_BLUR_CHANCES)
        sample = {
            "images": first,
            "second_images": colour.solarize(second, 128) if rng.random() < SOLARIZE_CHANCE else second,
        }
        if self.local_crops:
            sample["local_images"] = np.concatenate([self._local_crop(image, rng) for _ in range(self.local_crops)])
        masks = np.zeros((2, *self.grid), bool)
        aim = int(self.grid[0] * self.grid[1] * rng.uniform(*self.bands[position % len(self.bands)]))
        masks[rng.integers(2)] = block_mask(self.grid, aim, rng)
        return sample | {"masks": masks.reshape(2, -1)}

    def _local_crop(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._recolour(local_crop(self, image, (self.local_size, self.local_size), rng), rng, LOCAL_BLUR_CHANCE)

    def _recolour(self, crop: np.ndarray, rng: np.random.Generator, blur_chance: float) -> np.ndarray:
        jitters, greys, blurs = (rng.random(3) < (0.8, 0.2, blur_chance)).tolist()
        crop = self.jitter(crop, rng, jitters=jitters, greys=greys)
        return colour.blur(crop, self.draw_sigma(rng), BLUR_TAPS) if blurs else crop
