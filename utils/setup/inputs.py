"""From settings to what goes into a model: weights, images, and the way in which they are read and cropped."""

from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.readers.builtin import BUILT_IN, open_built_in
from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import LabelError, TableOptions
from selfsight.data.sets.image_set import Splits
from selfsight.data.sets.targets import ClassLabels, TargetOptions
from selfsight.data.views.transforms import CentreView, RandomView
from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.objective import Normalise
from selfsight.models.weights.export import Preparation
from selfsight.models.weights.formats import interpret
from selfsight.models.weights.own_format import read_checkpoint
from selfsight.models.weights.sources import read_source
from selfsight.models.weights.weights import Weights
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import UserError
from selfsight.utils.runs.checkpoint import is_checkpoint, upgrade
from selfsight.utils.settings.input_flags import CropFlags, ImageFlags, ModelSettings, RootFlags, ViewFlags
from selfsight.utils.settings.training_flags import DataFlags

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
    return PixelFormat(images.img_dim, images.value_range, images.bands)


def centre_view(images: ViewFlags) -> CentreView:
    return CentreView(
        size=images.size, interpolation=images.interpolation, crop_mode=images.crop_mode, crop_pct=images.crop_pct
    )


def random_view(kind: type[SomeView], images: ViewFlags, crops: CropFlags, **own: Any) -> SomeView:
    """`own` are the further fields of `kind`."""
    return kind.like(centre_view(images), **vars(crops) | {"vflip": crops.vflip or 0.0} | own)


def table_options(data: RootFlags, holds: str, forgives: type[LabelError] | None = None) -> TableOptions:
    columns = (data.image_column, data.label_column, data.split_column, data.group_column)
    return TableOptions(*columns, image_root=data.image_root, holds=holds, forgives=forgives)


def open_data(
    data: DataFlags,
    world: World,
    kind: str | None = None,
    targets: TargetOptions | None = None,
    known_classes: Collection[str] = (),
) -> Splits:
    """`kind` is that of a task's targets. Without one, the images will do even if their labels are at fault."""
    if data.dataset in BUILT_IN:
        if kind not in (None, ClassLabels.kind):
            raise UserError(f"--dataset {data.dataset} has one class for each image. Give --root for another --task.")
        if data.val_root:
            raise UserError(f"--dataset {data.dataset} has its own validation set. Leave out --val_root.")
        return world.in_turn(lambda: open_built_in(data.dataset, data.root))
    if not (root := data.root):
        raise UserError(f"--dataset {data.dataset} needs --root: a folder of images, a list file or tar shards.")
    table = table_options(data, kind or ClassLabels.kind, forgives=None if kind else LabelError)
    targets = replace(targets or TargetOptions(), num_classes=data.num_classes)
    splits = world.in_turn(lambda: open_splits(root, data.val_root, known_classes, table, targets))
    if world.size > 1 and len(set(world.gather((splits.train.fingerprint(), len(splits.val or ()))))) > 1:
        raise UserError(f"The ranks see different files in {root}. Wait until it is copied whole to every node.")
    return splits
