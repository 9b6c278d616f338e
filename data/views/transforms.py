"""What becomes of one image: named arrays, with every random choice drawn from the sample's own generator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from selfsight.data.images.pixels import full_scale
from selfsight.data.views import colour
from selfsight.data.views.auto_augment import RandAugment, TrivialAugment, apply_step
from selfsight.data.views.geometry import Size, centre_crop, flip, random_crop, resize, resize_to_cover

Sample = dict[str, np.ndarray]

# The flags, and the fields of `CentreView`, with which an evaluation sees all of an image.
WHOLE_VIEW: dict[str, Any] = {"crop_pct": 1.0, "crop_mode": "squash"}


@dataclass(frozen=True, kw_only=True)
class Transform:
    size: Size
    interpolation: str = "bicubic"
    crop_mode: str = "center"  # or "squash", which keeps the whole image and changes its aspect ratio
    mask_cells: int = 0  # above 0, each sample gets "ids_shuffle", a permutation of that many mask units

    keeps_shape: ClassVar[bool] = False  # its images differ in size, so a batch holds only one
    constant_views: ClassVar[tuple[str, ...]] = ()  # the entries of a sample in which nothing is random

    @classmethod
    def like(cls, other: "Transform", **own: Any) -> Self:
        """With the fields that it has in common with `other`."""
        names = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in vars(other).items() if name in names} | own)

    @property
    def enough_side(self) -> int | None:
        """A short side beyond which more pixels add nothing. None asks for all of them."""
        return None

    @property
    def colour_operations(self) -> Sequence[str]:
        return ()

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        raise NotImplementedError

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        sample = self.views(image, rng)
        if self.mask_cells:
            sample["ids_shuffle"] = rng.permutation(self.mask_cells)
        return sample

    def pair(self, image: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> Sample:
        """For an image with a mask or depth, which must be cropped and flipped alike."""
        raise NotImplementedError

    def at(self, position: int, image: np.ndarray, rng: np.random.Generator) -> Sample:
        """For a transform that depends on the sample's position in its epoch."""
        return self(image, rng)


@dataclass(frozen=True, kw_only=True)
class CentreView(Transform):
    crop_pct: float = 0.875

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        height, width = (int(side / self.crop_pct) for side in self.size)
        if self.crop_mode == "squash":
            return {"images": centre_crop(resize(image, (height, width), self.interpolation), self.size)}
        longest = 16 * min(image.shape[:2]) * max(self.size) // min(self.size)  # a thin strip would grow to gigabytes
        image = resize_to_cover(centre_crop(image, (longest, longest)), (height, width), self.interpolation)
        return {"images": centre_crop(image, self.size)}


@dataclass(frozen=True, kw_only=True)
class RandomView(Transform):
    crop_min: float = 0.08
    hflip: float = 0.5
    vflip: float = 0.0
    rot90: bool = False

    @property
    def enough_side(self) -> int:
        return math.ceil(max(self.size) * math.sqrt(4 / 3 / self.crop_min))  # even the smallest crop is not enlarged

    def turn(self, rng: np.random.Generator, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """All alike, and before the crop, which then has the model's shape. Without the flags it draws nothing."""
        if self.vflip and rng.random() < self.vflip:
            arrays = tuple(array[::-1] for array in arrays)
        if self.rot90:
            quarters = int(rng.integers(4))
            arrays = tuple(np.rot90(array, quarters) for array in arrays)
        return arrays

    def crop(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        (image,) = self.turn(rng, image)
        # A crop that is squashed has about the image's own shape, so that it is distorted as in evaluation.
        shape = (image.shape[0], image.shape[1]) if self.crop_mode == "squash" else self.size
        image = random_crop(image, shape, self.crop_min, rng)
        image = resize(image, self.size, self.interpolation)
        return flip(image) if rng.random() < self.hflip else image

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        return {"images": self.crop(image, rng)}


@dataclass(frozen=True, kw_only=True)
class JitteredView(RandomView):
    """A crop with colour jitter, and sometimes without colour."""

    @property
    def colour_operations(self) -> Sequence[str]:
        return ("brightness", "contrast", "saturation", "hue", "grey")

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        image = self.crop(image, rng)
        jitters, greys = (rng.random(2) < (0.8, 0.2)).tolist()
        return {"images": self.jitter(image, rng, jitters=jitters, greys=greys)}

    def jitter(self, image: np.ndarray, rng: np.random.Generator, *, jitters: bool, greys: bool) -> np.ndarray:
        is_rgb = image.shape[2] == 3
        if jitters:
            changes = (colour.brightness, colour.contrast, colour.saturation, colour.hue)
            amounts = rng.uniform((0.6, 0.6, 0.8, -0.1), (1.4, 1.4, 1.2, 0.1)).tolist()
            for change in rng.permutation(4 if is_rgb else 2):
                image = changes[change](image, amounts[change])
        return colour.grey(image) if greys and is_rgb else image

    def draw_sigma(self, rng: np.random.Generator) -> float:
        return rng.uniform(0.1, 2.0) * min(min(self.size) / 224, 1)  # the papers' σ is meant for 224 pixels


@dataclass(frozen=True, kw_only=True)
class TwoViews(JitteredView):
    """MoCo v3's pair."""

    @property
    def colour_operations(self) -> Sequence[str]:
        return (*super().colour_operations, "blur", "solarize")

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        return {
            "images": self._view(image, rng, blur_chance=1.0, solarize_chance=0.0),
            "second_images": self._view(image, rng, blur_chance=0.1, solarize_chance=0.2),
        }

    def _view(
        self, image: np.ndarray, rng: np.random.Generator, blur_chance: float, solarize_chance: float
    ) -> np.ndarray:
        image = self.crop(image, rng)
        jitters, greys, blurs, solarizes = (rng.random(4) < (0.8, 0.2, blur_chance, solarize_chance)).tolist()
        image = self.jitter(image, rng, jitters=jitters, greys=greys)
        if blurs:
            image = colour.blur(image, self.draw_sigma(rng))
        return colour.solarize(image, 128) if solarizes else image


@dataclass(frozen=True, kw_only=True)
class AugmentedView(RandomView):
    """For fine-tuning: a crop, then an augmentation policy, then random erasing."""

    policy: RandAugment | TrivialAugment | None
    reprob: float
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def colour_operations(self) -> Sequence[str]:
        return self.policy.operations if self.policy else ()

    def views(self, image: np.ndarray, rng: np.random.Generator) -> Sample:
        image = self.crop(image, rng)
        if self.policy:
            left_out = colour.without_meaning(image.shape[2], image.dtype == np.uint8)
            for step in self.policy.draw([name for name in self.policy.operations if name not in left_out], rng):
                image = apply_step(image, step, self.mean, self.interpolation)
        return {"images": self._erase(image, rng) if rng.random() < self.reprob else image}

    def _erase(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Fill 2% to a third of the image with noise that is standard normal once normalised."""
        height, width, channels = image.shape
        for _ in range(10):
            area, ratio = height * width * rng.uniform(0.02, 1 / 3), 0.3 ** rng.uniform(-1, 1)
            rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rows < height and columns < width:
                top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
                noise = rng.standard_normal((rows, columns * channels), np.float32)
                noise *= np.tile(np.float32(self.std), columns)  # type: ignore[arg-type]
                noise += np.tile(np.float32(self.mean), columns)  # type: ignore[arg-type]
                noise = noise.clip(0, 1).reshape(rows, columns, channels) * full_scale(image)
                image = image.copy()  # it may still be the source's own memory
                image[top : top + rows, left : left + columns] = noise
                break
        return image
