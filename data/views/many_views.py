"""The views of the methods that can adapt a published encoder. Each is an entry of its own, so it can be cached."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfsight.data.views import colour
from selfsight.data.views.geometry import Size
from selfsight.data.views.multi_crop import LEAST_LOCAL_AREA, local_crop
from selfsight.data.views.transforms import CentreView, JitteredView, RandomView, Sample


@dataclass(frozen=True, kw_only=True)
class WholeAndCrop(RandomView):
    """The whole image, and a random crop at a smaller size. No colour changes, since colour may tell the classes."""

    crop_size: Size
    constant_views = ("images",)

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        whole = CentreView.like(self, crop_pct=1.0).views(image, rng)["images"]
        return {"images": whole, "second_images": RandomView.like(self, size=self.crop_size).crop(image, rng)}


@dataclass(frozen=True, kw_only=True)
class ManyViews(JitteredView):
    """LeJEPA's, all recoloured alike. `crop_min` is the least area of a global view, and the most of a local one."""

    global_views: Sequence[str]  # their names
    local_views: Sequence[str]
    local_size: Size

    @property
    def enough_side(self) -> int:
        local = RandomView(size=self.local_size, crop_min=LEAST_LOCAL_AREA)
        return max(super().enough_side, local.enough_side if self.local_views else 0)

    @property
    def colour_operations(self) -> Sequence[str]:
        return (*super().colour_operations, "blur", "solarize")

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        crops = {name: self.crop(image, rng) for name in self.global_views}
        crops |= {name: local_crop(self, image, self.local_size, rng) for name in self.local_views}
        return {name: self._recolour(crop, rng) for name, crop in crops.items()}

    def _recolour(self, crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        jitters, greys, blurs, solarizes = (rng.random(4) < (0.8, 0.2, 0.5, 0.2)).tolist()
        crop = self.jitter(crop, rng, jitters=jitters, greys=greys)
        if blurs:
            crop = colour.blur(crop, self.draw_sigma(rng))
        return colour.solarize(crop, 128) if solarizes else crop
