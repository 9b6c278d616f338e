"""How a COCO file scales, and how fast its masks load beside PNG masks: python -m benchmarks.annotations"""

import argparse
import json
import os
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.image_set import ImageSet

HEIGHT, WIDTH, OBJECTS, POINTS, CLASSES = 480, 640, 7, 24, 80  # about as in COCO
TIMED_MASKS = 300


def write_set(root: Path, count: int) -> None:
    """Every image is a link to one file. The annotations are written as they are made, to keep this process small."""
    (root / "images").mkdir(parents=True)
    Image.new("RGB", (WIDTH, HEIGHT)).save(root / "photo.jpg")
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    images = [{"id": n, "file_name": f"{n:06d}.jpg", "height": HEIGHT, "width": WIDTH} for n in range(count)]
    categories = [{"id": number, "name": f"class{number}"} for number in range(CLASSES)]
    with (root / "instances.json").open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        for number in range(count * OBJECTS):
            radii = rng.uniform(10, 100) * rng.uniform(0.7, 1, (POINTS, 1))
            outline = rng.uniform(100, 380, 2) + radii * np.column_stack([np.cos(angles), np.sin(angles)])
            ids = {"image_id": number // OBJECTS, "category_id": number % CLASSES}
            file.write("," * bool(number) + json.dumps(ids | {"segmentation": [outline.round(2).ravel().tolist()]}))
        file.write("]}")
    for image in images:
        (root / "images" / str(image["file_name"])).symlink_to("../photo.jpg")


def open_masks(root: Path) -> ImageSet:
    return open_splits(str(root), table=TableOptions(holds="mask")).train


def masks_per_second(images: ImageSet) -> float:
    assert images.pixel_targets
    photo, began = images.decode(0), time.process_time()
    for item in range(TIMED_MASKS):
        images.pixel_targets.read(item, photo)
    return TIMED_MASKS / (time.process_time() - began)


def as_png(drawn: ImageSet, root: Path) -> ImageSet:
    assert drawn.pixel_targets
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for item in range(TIMED_MASKS):
        (root / "images" / f"{item}.jpg").symlink_to(drawn.name(item))
        Image.fromarray(drawn.pixel_targets.read(item).astype(np.uint8)).save(root / "masks" / f"{item}.png")
    return open_masks(root)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[25_000, 50_000, 100_000], metavar="N")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SELFSIGHT_CACHE"] = f"{folder}/cache"
        for count in sorted(parser.parse_args(argv).images):
            write_set(root := Path(folder, str(count)), count)
            began, drawn = time.process_time(), open_masks(root / "instances.json")
            seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"{count:,} images open in {seconds:.0f} CPU-seconds, and {peak:.1f} GB at most so far", flush=True)
        coco, png = map(masks_per_second, (drawn, as_png(drawn, Path(folder, "png"))))
        print(f"Masks a second: {coco:.0f} from COCO, {png:.0f} from PNG files, or {coco / png:.2f}×")


if __name__ == "__main__":
    main()
