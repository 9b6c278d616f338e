"""Rules that fit the adaptation of a published encoder to the user's images, so that it needs no flags."""

import contextlib
import math
from collections.abc import Iterable

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.sets.image_set import ImageSet
from selfsight.models.encoders.build import timm_config
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.run import StartingPoint

METHOD = "infonce"
ADAPTED_BELOW = 100_000  # images. From so many on, all blocks have enough to learn from.
SMALL_SIDE, LEAST_SIZE = 128, 112  # Images up to the first are seen at the second, for a quarter of the work.


def with_default_adaptation(sources: Sources, start: StartingPoint, method_flags: Iterable[str]) -> Sources:
    """For a published encoder that brings no decoder or heads to go on with, if the command hints at no method."""
    weights, is_chosen = start.weights, any(map(sources.is_given, ("method", "config", "fsdp", *method_flags)))
    if not weights or weights.is_own or is_chosen or sources["dataset"] != "custom":
        return sources
    if weights.method and weights.method_state.keys() - {"mask_token"}:
        return sources
    if (images := _training_images(sources, start)) is None or len(images) >= ADAPTED_BELOW:
        return sources
    log.info(
        f"There are fewer than {ADAPTED_BELOW:,} images, so these weights are adapted as with --config adapt. Give "
        "--method to train in another way."
    )
    return sources.add(Source.WEIGHTS, method=METHOD)


def with_size_of_small_images(sources: Sources, start: StartingPoint) -> Sources:
    if not start.weights or start.weights.is_own or sources.is_given("img_size"):
        return sources
    if (images := _training_images(sources, start)) is None:
        return sources
    sides = []
    for item in images.spread(16).tolist():
        with contextlib.suppress(UnreadableImage):
            sides.append(max(images.decode(item).pixels.shape[:2]))
    patch = sources["patch_size"] or 1
    size = math.ceil(LEAST_SIZE / patch) * patch
    is_fixed = not sources["patch_size"] and timm_config(sources["model"]).fixed_input_size
    if is_fixed or not sides or np.median(sides) > SMALL_SIDE or size >= min(sources["img_size"]):
        return sources
    log.info(f"The images are small, so the encoder sees them at {size} pixels. Give --img_size for another size.")
    return sources.clear("img_size").override(img_size=[size, size])


def batch_that_fits(sources: Sources, start: StartingPoint, batch_size: int) -> int:
    """The recipe's, or less if the images or the ranks need that."""
    images = _training_images(sources, start)
    if images and len(images) < 2 * start.ranks:
        raise UserError(
            f"Adaptation learns by telling images apart, and --root has only {len(images)}. Give it hundreds of "
            "images, or more."
        )
    return max(min(batch_size, len(images) if images else batch_size) // start.ranks, 1) * start.ranks


def _training_images(sources: Sources, start: StartingPoint) -> ImageSet | None:
    return None if start.opener is None or start.is_resumed or sources["eval"] else start.opener.open(sources).train
