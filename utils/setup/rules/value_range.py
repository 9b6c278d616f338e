"""The rule for --value_range where nothing gives one: the training images are measured, and the weights store it."""

import numpy as np

from selfsight.data.images.pixels import range_flag
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.inspection import measure_values
from selfsight.data.sets.value_range import Values, own_range
from selfsight.utils.cluster.distributed import World
from selfsight.utils.log import log
from selfsight.utils.settings.input_flags import ImageFlags
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.inputs import pixel_format
from selfsight.utils.setup.run import StartingPoint

LEAST_CONTRAST = 2  # the span of normalised values from which a --std counts as measured on these very images


def with_measured_range(sources: Sources, start: StartingPoint) -> Sources:
    """A trained head or decoder keeps the input that it had."""
    is_knn = "knn" in sources and sources["knn"]
    if start.opener is None or start.is_resumed or (sources["eval"] and not is_knn) or sources["value_range"]:
        return sources
    sources = sources.without(Source.WEIGHTS, ["decoding"])  # it mattered to them only with a range
    if sources["dataset"] != "custom" or sources["decoding"] == "plain":
        return sources
    flags = sources.resolve(ImageFlags)
    found = range_for_images(start.opener.open(sources).train, flags, start.opener.world)
    return sources.add(Source.DATA, value_range=found)


def range_for_images(images: ImageSet, flags: ImageFlags, world: World) -> tuple[float, ...] | None:
    """A collective. None where each file tells its own: in 8 bits, in floats up to 1, or by its header."""
    values = world.from_main(measure_values(images, pixel_format(flags)) if world.is_main else Values())
    if len((advised := values.advised_range()) or ()) not in (0, 2, 2 * flags.img_dim):
        return None  # The images have other bands than the model, which their inspection will say.
    if advised and not _is_normalised(values, flags):
        log.info(f"The default value range does not suit these images, so they are read with {range_flag(advised)}.")
        return advised
    return values.range_of_type()


def _is_normalised(values: Values, flags: ImageFlags) -> bool:
    """Whether a tiny --std spreads the small part of the range that the images fill."""
    if len(values.spans) != 1:
        return False
    ((depth, span),) = values.spans.items()
    low, high = own_range(depth)
    contrast = (span.high - span.low) / (high - low) / np.mean(flags.std)
    return span.fills_little_of(low, high) and bool(contrast >= LEAST_CONTRAST)
