"""data2vec 2.0's views: one crop, under several masks that each leave a few blocks of patches visible."""

from dataclasses import dataclass

import numpy as np

from selfsight.data.views.geometry import Size
from selfsight.data.views.transforms import RandomView, Sample


def inverse_block_masks(
    count: int, grid: Size, visible: int, blocks: int, side: int, rng: np.random.Generator
) -> np.ndarray:
    """(count, patches). Each row lists the patches, of which the first `visible` stay in view.

    Those are the squares of `side` around `blocks` random centres. The squares overlap, and the border cuts them, so
    random patches are hidden or shown until the number is right.
    """
    rows, columns = np.divmod(rng.integers(grid[0] * grid[1], size=(count, blocks, 1, 1)), grid[1])
    offsets = np.arange(side) - side // 2
    rows, columns = (rows + offsets[:, None]).clip(0, grid[0] - 1), (columns + offsets).clip(0, grid[1] - 1)
    in_a_block = np.zeros((count, *grid), bool)
    in_a_block[np.arange(count)[:, None, None, None], rows, columns] = True
    order = (rng.random(in_a_block.shape) - in_a_block).reshape(count, -1).argsort(1)  # blocks first, all shuffled
    order[:, visible:] = rng.permuted(order[:, visible:], axis=1)  # so that any part of the hidden ones is a fair one
    return order


@dataclass(frozen=True, kw_only=True)
class BlockMasks(RandomView):
    """Its "ids_shuffle" has a row for each mask."""

    masks: int
    grid: Size
    mask_ratio: float
    mask_block: int  # the side of a block; at 1, the masks are MAE's
    mask_adjust: float  # a further part of the image for the blocks to cover, since they overlap

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        patches = self.grid[0] * self.grid[1]
        visible = int(patches * (1 - self.mask_ratio))
        blocks = int(patches * (1 - self.mask_ratio + self.mask_adjust) / self.mask_block**2)
        return {
            "images": self.crop(image, rng),
            "ids_shuffle": inverse_block_masks(self.masks, self.grid, visible, blocks, self.mask_block, rng),
        }
