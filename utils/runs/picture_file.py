"""A tool's picture, marked so that --overwrite can tell it from the user's own."""

from pathlib import Path
from typing import TYPE_CHECKING

from selfsight.utils.atomic import atomic_file
from selfsight.utils.errors import UserError

if TYPE_CHECKING:
    import numpy as np


def require_png(path: Path, flag: str) -> Path:
    if path.suffix.lower() != ".png" or path.is_dir():
        raise UserError(f"--{flag} {path} must be a file that ends in .png.")
    return path


def write_picture(path: Path, pixels: "np.ndarray") -> None:
    from PIL import Image, PngImagePlugin

    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", "selfsight")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        Image.fromarray(pixels).save(file, "PNG", pnginfo=mark)
