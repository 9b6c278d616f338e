"""Images that a Python program hands over: paths, Pillow images or arrays."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decode import as_unreadable, decode, from_array, from_pillow
from selfsight.data.images.decoded import Decoded
from selfsight.utils.errors import UserError


class GivenImages:
    """One image, any iterable of them, or an array of four axes."""

    index = None

    def __init__(self, images: Any) -> None:
        is_array = hasattr(images, "ndim")
        is_one = images.ndim not in (1, 4) if is_array else isinstance(images, str | os.PathLike | Image.Image | bytes)
        self.images = [images] if is_one or not isinstance(images, Iterable) else list(images)

    def name(self, row: int) -> str:
        image = self.images[row]
        return os.fsdecode(image) if isinstance(image, str | os.PathLike) else f"image {row}"

    def identity(self, first: int, last: int) -> np.ndarray:
        return np.array([self.name(row) for row in range(first, last + 1)])

    def require_plain_values(self) -> None:
        """For a model without a value range, these two usual slips would pass for images."""
        for row, image in enumerate(self.images):
            kind = str(getattr(image, "dtype", "")).removeprefix("torch.")
            if kind in ("int32", "int64"):
                raise UserError(f"image {row} holds {kind} values, whose white is unknown. Convert it to uint8.")
            if "float" in kind and (image < -0.1).any():
                raise UserError(
                    f"image {row} has values below 0, as a normalised one has. Give values from 0 to 1, or give it "
                    "to .model, which takes normalised images."
                )

    def decode(self, row: int, channels: int | None, enough_side: int | None) -> Decoded:
        image = self.images[row]
        if isinstance(image, str | os.PathLike):
            if Path(image).is_dir():
                raise UnreadableImage("it is a folder; give a list of its files, or use tools.predict")
            with Path(image).expanduser().open("rb") as stream:
                return decode(stream, channels=channels)
        if isinstance(image, Image.Image):
            with as_unreadable():
                return from_pillow(image)
        if hasattr(image, "detach"):  # a tensor
            return from_array(image.detach().cpu().numpy(), channels)
        if isinstance(image, np.ndarray):
            return from_array(image, channels)
        raise UnreadableImage(f"it is a {type(image).__name__}; give a path, a Pillow image or an array")
