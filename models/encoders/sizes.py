"""Refuses an image size that a model cannot take."""

from selfsight.utils.errors import UserError


def require_divisible(size: tuple[int, int], unit: int, what: str) -> None:
    if size[0] % unit or size[1] % unit:
        down = tuple(max(side // unit, 1) * unit for side in size)
        up = tuple(-(-side // unit) * unit for side in size)
        nearest = " or ".join(f"--img_size {_as_flag(valid)}" for valid in dict.fromkeys((down, up)))
        raise UserError(f"--img_size {_as_flag(size)} is not a multiple of {what}, {unit}. Use {nearest}.")


def _as_flag(size: tuple[int, ...]) -> str:
    return " ".join(map(str, size[:1] if size[0] == size[1] else size))
