"""Small synthetic scenes, and writers of the files in which labelling tools keep such images and their targets."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

HEIGHT, WIDTH, COUNT = 24, 32, 20  # not square, so that a transposed mask shows
NAMES = ["background", "rust", "mould"]
PAINT = np.array([(120, 120, 120), (220, 50, 40), (40, 70, 220)])  # each class's colour in a photo
INSET = 0.2  # with vertices this far inside a shape's pixels, the usual ways to fill a polygon agree

Polygon = list[tuple[float, float]]  # x, y


@dataclass
class Scene:
    number: int
    mask: np.ndarray  # (H, W) uint8: 1 in a box, 2 in an L
    polygons: dict[int, Polygon]

    @property
    def stem(self) -> str:
        return f"s{self.number:02d}"

    @property
    def split(self) -> str:
        return "val" if self.number >= COUNT - 4 else "train"

    @property
    def photo(self) -> np.ndarray:
        return paint(self.mask, self.number)


# Drawing


def paint(mask: np.ndarray, seed: int) -> np.ndarray:
    noise = np.random.RandomState(seed).randint(-12, 13, (*mask.shape, 3))
    return (PAINT[mask] + noise).astype(np.uint8)


def scene(number: int, classes: Sequence[int] = (1, 2)) -> Scene:
    """Each class has a half of the image to itself."""
    rng = np.random.RandomState(number)
    mask, polygons = np.zeros((HEIGHT, WIDTH), np.uint8), {}
    for value, half in zip(classes, rng.permutation(2).tolist(), strict=False):
        left, top = half * WIDTH // 2 + rng.randint(1, 4), rng.randint(1, 9)
        right, bottom = left + rng.randint(9, 13), top + rng.randint(10, 15)
        mask[top:bottom, left:right] = value
        x0, y0, x1, y1 = left + INSET, top + INSET, right - INSET, bottom - INSET
        polygons[value] = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
        if value == 2:
            mask[top : top + 4, right - 4 : right] = 0
            polygons[value][1:2] = [(x1 - 4, y0), (x1 - 4, y0 + 4), (x1, y0 + 4)]
    return Scene(number, mask, polygons)


def scenes(classes: Sequence[int] = (1, 2), *, some_empty: bool = False) -> list[Scene]:
    return [scene(number, () if some_empty and number % 5 == 3 else classes) for number in range(COUNT)]


def labelled() -> Iterator[tuple[Scene, str]]:
    for number in range(COUNT):
        yield scene(number, [1 + number % 2]), NAMES[1 + number % 2]


def tagged() -> Iterator[tuple[Scene, list[str]]]:
    for number in range(COUNT):
        classes = [(1,), (2,), (1, 2)][number % 3]
        yield scene(number, classes), [NAMES[value] for value in classes]


def neighbours(mask: np.ndarray) -> np.ndarray:
    """(9, H, W): each pixel and the eight around it."""
    padded = np.pad(mask, 1, mode="edge")
    return np.stack([padded[y : y + HEIGHT, x : x + WIDTH] for y in range(3) for x in range(3)])


def rim(mask: np.ndarray) -> np.ndarray:
    """The background's pixels that touch a shape."""
    return (mask == 0) & neighbours(mask).any(0)


def metres(item: Scene) -> np.ndarray:
    return np.array([3.0, 0.75, 1.5], np.float32)[item.mask]


# Writing


def placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save(path: Path, pixels: np.ndarray, **options: Any) -> None:
    Image.fromarray(pixels).save(placed(path), **({"quality": 95} if path.suffix == ".jpg" else {}), **options)


def save_palette(path: Path, indices: np.ndarray, colours: np.ndarray) -> None:
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours.astype(np.uint8).tobytes())
    image.save(placed(path))


def save_geotiff(path: Path, pixels: np.ndarray, *, east: float = 500_000, nodata: int | None = None) -> None:
    """In UTM zone 33 north, with pixels of 10 m."""
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
    tags: list[Any] = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, east, 5e6, 0)), (34735, "H", 16, keys)]
    if nodata is not None:
        tags.append((42113, "s", 0, str(nodata)))
    tifffile.imwrite(placed(path), pixels, extratags=tags)


def encoded(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    placed(path).write_text("".join(f"{line}\n" for line in lines))


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with placed(path).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_pairs(root: Path, items: Sequence[Scene], stored: Callable[[Scene], np.ndarray]) -> None:
    for item in items:
        save(root / f"images/{item.stem}.png", item.photo)
        save(root / f"masks/{item.stem}.png", stored(item))


def runs(flat: np.ndarray) -> list[int]:
    """The lengths of alternating runs, the first of which is of False."""
    changes = np.flatnonzero(np.diff(flat.astype(int), prepend=0))
    return np.diff([0, *changes, len(flat)]).tolist()


def counts_as_text(counts: Sequence[int]) -> str:
    """From the fourth on, a count is its difference to the last but one. Each is then signed digits of five bits."""
    letters = []
    for place, count in enumerate(counts):
        number = count - counts[place - 2] if place >= 3 else count
        while not -16 <= number < 16:
            number, digit = divmod(number, 32)
            letters.append(chr(80 + digit))
        letters.append(chr(48 + number % 32))
    return "".join(letters)


def starts_and_lengths(flat: np.ndarray) -> str:
    counts = runs(flat)
    starts = np.cumsum(counts)[::2] + 1
    return " ".join(f"{start} {length}" for start, length in zip(starts, counts[1::2], strict=False))
