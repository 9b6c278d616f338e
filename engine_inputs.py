"""From settings to what goes into a model: weights, data, and the shape and scale of the images."""

from collections.abc import Collection

from data.builtin import BUILT_IN, open_built_in
from data.image_set import Splits
from data.layouts import open_splits
from data.pixels import PixelFormat
from data.transforms import CentreView
from models.containers import IMAGENET_MEAN, IMAGENET_STD, Weights, interpret
from models.encoders import VITS, EncoderSpec, build_encoder, family
from models.export import Preparation, Trained
from models.loading import load_encoder
from utils.checkpoint import is_checkpoint, require_known_version
from utils.distributed import World
from utils.errors import JobError
from utils.settings import Settings
from utils.weight_files import read_source


def read_weights(source: str) -> Weights:
    content, config = read_source(source)
    if is_checkpoint(content):
        require_known_version(content, source)
    return interpret(source, content, config)


def settle_model(settings: Settings, weights: Weights | None) -> None:
    settings.suggest({"model": weights.settings.get("model") if weights else "vit_t"})
    if settings.model is None:
        raise JobError(f"{settings.pretrained} does not say which model it is for. Name it with --model.")
    family(settings.model)


def settle_images(settings: Settings, weights: Weights | None, dataset: str = "custom", img_size: int = 224) -> None:
    """What the user left open comes from the weights, else from the data set, else from ImageNet."""
    if settings.patch_size and family(settings.model) != "vit":
        raise JobError(f"--patch_size applies to ViTs, not to {settings.model}. Leave it out.")
    if weights:
        settings.suggest(weights.settings)
        settings.suggest({"img_dim": weights.channels(settings.model)})
    takes_patch = settings.model in VITS or (family(settings.model) == "vit" and settings.patch_size is not None)
    settings.suggest(BUILT_IN.get(dataset, {}))
    settings.suggest({"img_size": [img_size], "img_dim": 3, "patch_size": 16})
    settings.suggest({"mean": IMAGENET_MEAN, "std": IMAGENET_STD})
    settings.replace(
        img_size=height_and_width(settings.img_size), patch_size=settings.patch_size if takes_patch else None
    )

    for flag in ("mean", "std"):
        values = getattr(settings, flag)
        if len(values) != settings.img_dim:
            if flag in settings.given and len(values) > 1:
                raise JobError(
                    f"--{flag} has {len(values)} values for {settings.img_dim} channels. Give 1 or {settings.img_dim}."
                )
            settings.replace(**{flag: [round(sum(values) / len(values), 8)] * settings.img_dim})


def height_and_width(img_size: list[int]) -> list[int]:
    if len(img_size) > 2:
        raise JobError("--img_size takes one side, or a height and a width.")
    return [img_size[0], img_size[-1]]


def encoder_spec(settings: Settings, *, pool: str | None = None, num_classes: int = 0) -> EncoderSpec:
    return settings.section(EncoderSpec, img_size=tuple(settings.img_size), pool=pool, num_classes=num_classes)


def chosen_pool(settings: Settings, weights: Weights | None, *, default: str | None, average: str) -> str | None:
    """Weights that have a way of pooling keep it. `average` is what --pool avg means for those that do not."""
    if family(settings.model) != "vit":
        if settings.pool:
            raise JobError(f"--pool applies to ViTs, not to {settings.model}. Leave it out.")
        return None
    own = weights.pool if weights else None
    settings.suggest({"pool": own.removeprefix("norm_") if own else default})
    if settings.pool == "avg":
        return own if own in ("avg", "norm_avg") else average
    return settings.pool


def pixel_format(settings: Settings) -> PixelFormat:
    if settings.value_range is None:
        return PixelFormat(settings.img_dim)
    low, high = settings.value_range
    if low >= high:
        raise JobError(f"--value_range {low:g} {high:g} is empty. Give the lower end first.")
    return PixelFormat(settings.img_dim, (low, high))


def centre_view(settings: Settings, mask_cells: int = 0) -> CentreView:
    return settings.section(CentreView, size=tuple(settings.img_size), mask_cells=mask_cells)


def open_data(settings: Settings, world: World, known_classes: Collection[str] = ()) -> Splits:
    if settings.dataset in BUILT_IN:
        if settings.val_root:
            raise JobError(f"--dataset {settings.dataset} has its own validation set. Leave out --val_root.")
        return world.in_turn(lambda: open_built_in(settings.dataset, settings.root))
    if not settings.root:
        raise JobError(f"--dataset {settings.dataset} needs --root: a folder of images, a list file or tar shards.")
    splits = world.in_turn(lambda: open_splits(settings.root, settings.val_root, known_classes))
    if world.size > 1 and len(set(world.gather((splits.train.fingerprint(), len(splits.val or ()))))) > 1:
        raise JobError(
            f"The ranks see different files in {settings.root}. Wait until it is copied whole to every node."
        )
    return splits


def load_trained(settings: Settings, weights: Weights, *, pool: str | None) -> Trained:
    """The model that the weights hold, with its classifier if they have one, ready to evaluate."""
    spec = encoder_spec(settings, pool=pool, num_classes=weights.head_size(settings.model))
    encoder = build_encoder(spec).eval()
    report = load_encoder(encoder, spec, weights)
    if spec.num_classes and report.fresh:
        raise JobError(f"The classifier in {weights.source} was not trained with {report.fresh[0]}. Leave out --pool.")
    report.print(weights)
    return Trained(encoder, spec, settings.section(Preparation), weights.classes, weights.held_out_of)


def load_for_tool(settings: Settings) -> Trained:
    if not settings.pretrained:
        raise JobError("--pretrained is needed: a checkpoint, an exported folder or hf-hub:OWNER/NAME.")
    weights = read_weights(settings.pretrained)
    settle_model(settings, weights)
    settle_images(settings, weights)
    return load_trained(settings, weights, pool=weights.pool)
