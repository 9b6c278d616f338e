"""From settings to what goes into a model: weights, images, and the way in which they are read and cropped."""

from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.readers.table_options import LabelError, TableOptions
from selfsight.data.views.transforms import WHOLE_VIEW, CentreView, RandomView
from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.objective import Normalise
from selfsight.models.weights.export import Preparation
from selfsight.models.weights.formats import interpret
from selfsight.models.weights.own_format import read_checkpoint
from selfsight.models.weights.sources import read_source
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.runs.checkpoint import is_checkpoint, upgrade
from selfsight.utils.settings.input_flags import CropFlags, ImageFlags, ModelSettings, RootFlags, ViewFlags

SomeView = TypeVar("SomeView", bound=RandomView)


def read_weights(source: str, verify: bool = True) -> Weights:
    content, config = read_source(source, verify)
    if is_checkpoint(content):
        return read_checkpoint(source, upgrade(content, Path(source)))
    return interpret(source, content, config)


def encoder_spec(settings: ModelSettings, *, pool: str | None = None, num_classes: int = 0) -> EncoderSpec:
    encoder, images = settings.encoder, settings.images
    return EncoderSpec(
        encoder.model, images.size, images.img_dim, encoder.patch_size, pool, num_classes, encoder.model_args
    )


def pooling(pool: str | None, weights: Weights | None, *, average: str) -> str | None:
    """The key of POOLS for --pool. `average` is what avg means unless the weights have an average of their own."""
    if pool != "avg":
        return pool
    return weights.pool if weights and weights.pool in ("avg", "norm_avg") else average


def normalisation(images: ImageFlags) -> Normalise:
    return Normalise(images.mean, images.std)


def preparation(images: ImageFlags) -> Preparation:
    return Preparation(**{field.name: getattr(images, field.name) for field in fields(Preparation)})


def pixel_format(images: ViewFlags) -> PixelFormat:
    ends, count = images.value_range or (), len(images.bands or ()) or images.img_dim
    if len(ends) not in (0, 2, 2 * count):
        raise UserError(f"--value_range has {len(ends)} values. Give LO HI once, or for each of the {count} channels.")
    for low, high in zip(ends[::2], ends[1::2], strict=True):
        if low >= high:
            raise UserError(f"--value_range {low:g} {high:g} is empty. Give the lower end first.")
    return PixelFormat(images.img_dim, images.value_range, images.bands, images.decoding == "strict")


def centre_view(images: ViewFlags) -> CentreView:
    return CentreView(
        size=images.size, interpolation=images.interpolation, crop_mode=images.crop_mode, crop_pct=images.crop_pct
    )


def whole_view(images: ViewFlags) -> CentreView:
    return CentreView.like(centre_view(images), **WHOLE_VIEW)


def random_view(kind: type[SomeView], images: ViewFlags, crops: CropFlags, **own: Any) -> SomeView:
    """`own` are the further fields of `kind`."""
    return kind.like(centre_view(images), **vars(crops) | {"vflip": crops.vflip or 0.0} | own)


def table_options(data: RootFlags, holds: str, forgives: type[LabelError] | None = None) -> TableOptions:
    columns = (data.image_column, data.label_column, data.split_column, data.group_column)
    return TableOptions(*columns, image_root=data.image_root, holds=holds, forgives=forgives)
