"""RandAugment with timm's increasing magnitudes, and TrivialAugment (wide), for any depth and channel count."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfsight.data.views import colour
from selfsight.data.views.geometry import warp
from selfsight.utils.errors import UserError

ENHANCEMENTS = ("saturation", "contrast", "brightness", "sharpness")
WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
WITHOUT_AMOUNT = ("autocontrast", "equalize", "invert")
RAND_OPERATIONS = (*WITHOUT_AMOUNT, "posterize", "solarize", "solarize_add", *ENHANCEMENTS, *WARPS)
TRIVIAL_OPERATIONS = ("identity", "autocontrast", "equalize", "posterize", "solarize", *ENHANCEMENTS, *WARPS)

Step = tuple[str, float]  # an operation and its amount


@dataclass(frozen=True)
class RandAugment:
    magnitude: float = 10.0
    deviation: float = 0.0
    count: int = 2
    chance: float = 0.5
    operations = RAND_OPERATIONS

    def draw(self, operations: Sequence[str], rng: np.random.Generator) -> list[Step]:
        steps = []
        for choice, happens, sign in rng.random((self.count, 3)).tolist():
            if happens < self.chance:
                name = operations[int(choice * len(operations))]
                level = min(max(rng.normal(self.magnitude, self.deviation), 0), 10) / 10
                steps.append((name, self.amount(name, level, 1 if sign < 0.5 else -1)))
        return steps

    @staticmethod
    def amount(name: str, level: float, sign: int) -> float:
        if name in ENHANCEMENTS:
            return max(1 + sign * 0.9 * level, 0.1)
        if name in WARPS:
            return sign * level * {"rotate": 30, "shear": 0.3, "translate": 0.45}[name.partition("_")[0]]
        tones = {"posterize": 4 - int(4 * level), "solarize": 256 - int(256 * level), "solarize_add": int(110 * level)}
        return tones.get(name, 0)


@dataclass(frozen=True)
class TrivialAugment:
    operations = TRIVIAL_OPERATIONS

    def draw(self, operations: Sequence[str], rng: np.random.Generator) -> list[Step]:
        choice, level, sign = rng.random(3).tolist()
        name = operations[int(choice * len(operations))]
        return [(name, self.amount(name, int(level * 31) / 30, 1 if sign < 0.5 else -1))]

    @staticmethod
    def amount(name: str, level: float, sign: int) -> float:
        if name in ENHANCEMENTS:
            return 1 + sign * 0.99 * level
        if name in WARPS:  # the published shift is 32 pixels of 224
            return sign * level * {"rotate": 135, "shear": 0.99, "translate": 32 / 224}[name.partition("_")[0]]
        return {"posterize": 8 - round(6 * level), "solarize": 255 * (1 - level)}.get(name, 0)


def parse_policy(text: str) -> RandAugment | TrivialAugment | None:
    text = text.strip().lower()
    if text in ("", "none"):
        return None
    if text in ("trivial", "trivialaugment", "ta_wide"):
        return TrivialAugment()
    kind, *parts = text.split("-")
    found = [re.fullmatch(r"(mstd|m|n|p|inc)(\d+(?:\.\d+)?)", part) for part in parts]
    values = {match[1]: float(match[2]) for match in found if match}
    if kind != "rand" or not all(found) or values.get("inc") != 1 or values.get("m", 0) > 10:
        raise UserError(
            f"--aa {text} is not a policy that selfsight has. Use trivial, none, or RandAugment written as "
            "rand-m9-mstd0.5-inc1: m up to 10, optionally mstd, n and p, and always inc1."
        )
    return RandAugment(values.get("m", 10), values.get("mstd", 0), int(values.get("n", 2)), values.get("p", 0.5))


def apply_step(image: np.ndarray, step: Step, fill: Sequence[float], interpolation: str) -> np.ndarray:
    name, amount = step
    if name == "identity":
        return image
    if name not in WARPS:
        operation = getattr(colour, name)
        return operation(image) if name in WITHOUT_AMOUNT else operation(image, amount)
    height, width = image.shape[:2]
    cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width / 2, height / 2
    matrices: dict[str, list[list[float]]] = {
        "rotate": [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]],
        "shear_x": [[1, amount, 0], [0, 1, 0]],
        "shear_y": [[1, 0, 0], [amount, 1, 0]],
        "translate_x": [[1, 0, amount * width], [0, 1, 0]],
        "translate_y": [[1, 0, 0], [0, 1, amount * height]],
    }
    return warp(image, matrices[name], fill, interpolation)
