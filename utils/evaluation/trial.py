"""For --dry_run: evaluates a few images as the run will, the largest among them."""

import time
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decode import PILLOW_FORMATS
from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Records
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.records import collect_records, is_by_image
from selfsight.utils.log import log, progress_bar

LEAST_BATCHES = 3


def try_evaluation(
    models: Iterable[tuple[str, Objective]], scored: ImageSet, sets: Sequence[ImageSet], loader: EvaluationLoader
) -> tuple[list[float], int]:
    """The seconds that an image of `scored` takes with each of the models, and the bytes of one model's results.

    Where images are evaluated whole, the largest of each of `sets` is run too, so that the peak of memory has it.
    """
    world, seconds, size = loader.job.world, [], 0
    count = max(loader.workers, LEAST_BATCHES) * loader.batch_size * world.size
    for number, (_, model) in enumerate(models):
        assert isinstance(model, Supervised)
        for images in sets if loader.view.keeps_shape and not number else ():
            largest = world.from_main(_largest(images) if world.is_main else 0)
            _records(model, images.select(np.union1d(images.spread(2), [largest])), loader)  # It may be unreadable.
        began, by_head = time.perf_counter(), _records(model, scored.select(scored.spread(count)), loader)
        seconds.append((time.perf_counter() - began) / len(by_head[0]["items"]))
        factor = len(scored) / len(by_head[0]["items"])
        size = round(factor * sum(own.nbytes for each in by_head for key, own in each.items() if is_by_image(key)))
    return seconds, size


def _records(model: Supervised, images: ImageSet, loader: EvaluationLoader) -> list[Records]:
    return collect_records(model, images, loader, loader.batches(images, "evaluation"), to_calibrate=True)


def _largest(images: ImageSet) -> int:
    pixels = []
    with progress_bar(len(images), "looking for the largest image") as bar:
        for item in range(len(images)):
            log.debug("sizes")
            pixels.append(_count_pixels(images, item))
            bar.update()
    return int(np.argmax(pixels))


def _count_pixels(images: ImageSet, item: int) -> int:
    """From the file's header, if Pillow reads that."""
    try:
        with images.index.open(int(images.rows[item])) as stream, Image.open(stream, formats=PILLOW_FORMATS) as header:
            return header.width * header.height
    except (OSError, ValueError, UnreadableImage, Image.DecompressionBombError):
        pass
    try:
        return images.decode(item).pixels[..., 0].size
    except UnreadableImage:
        return 0
