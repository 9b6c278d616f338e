"""From settings to what goes into a model: weights, data, and the shape and scale of the images."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import timm

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.readers.builtin import BUILT_IN, is_download_folder, open_built_in
from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import LabelError, TableOptions
from selfsight.data.sets.image_set import Splits
from selfsight.data.sets.targets import TargetOptions
from selfsight.data.views.transforms import CentreView
from selfsight.models.encoders.build import VITS, EncoderSpec, build_encoder, family, published_means
from selfsight.models.tasks.heads import build_head
from selfsight.models.weights.export import Preparation, Trained
from selfsight.models.weights.formats import add_what_the_name_tells, interpret
from selfsight.models.weights.loading import load_encoder
from selfsight.models.weights.model_io import IMAGENET_MEAN
from selfsight.models.weights.own_format import read_checkpoint
from selfsight.models.weights.sources import read_source
from selfsight.models.weights.tensor_names import under
from selfsight.models.weights.weights import Weights
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import is_checkpoint, upgrade
from selfsight.utils.settings.settings import Scope, Settings, Source


def read_weights(source: str, verify: bool = True) -> Weights:
    content, config = read_source(source, verify)
    if is_checkpoint(content):
        return read_checkpoint(source, upgrade(content, Path(source)))
    return interpret(source, content, config)


def chosen_dataset(settings: Settings) -> str:
    """A built-in set gives way to the user's own images in a --root from a higher source."""
    dataset, root = settings.peek("dataset"), settings.peek("root")
    if dataset in BUILT_IN and settings.outranks("root", "dataset") and not is_download_folder(dataset, root):
        return "custom"
    return dataset or ("custom" if root else "cifar10")


def settle_dataset(settings: Settings) -> None:
    dataset = chosen_dataset(settings)
    if settings.peek("dataset") in (None, dataset):
        settings.adjust(dataset=dataset)
    else:
        log.info(f"--root takes the place of the data set {settings.peek('dataset')}.")
        settings.withdraw("dataset")
        settings.adjust(dataset=dataset)
    if dataset not in BUILT_IN:
        return
    if settings.outranks("dataset", "val_root"):
        settings.withdraw("val_root")
    if (root := settings.peek("root")) and not is_download_folder(dataset, root):
        if settings.outranks("dataset", "root"):
            settings.withdraw("root")
        elif dataset == "sample":
            log.warning(f"--dataset sample is bundled, so {root} is not read. To train on that, leave out --dataset.")


def settle_model(settings: Settings, weights: Weights | None) -> None:
    if weights:
        settings.offer(Source.WEIGHTS, model=weights.io.model)
    else:
        settings.offer(Source.DEFAULT, model="vit_t")
    if settings.model is None:
        raise UserError(f"{settings.pretrained} does not say which model it is for. Name it with --model.")
    own = weights.io.model if weights else None
    if family(settings.model) in ("resnet", "convnext") and own and timm.is_model(own) and family(own) == "vit":
        raise UserError(
            f"{settings.pretrained} holds a {own}, not a {settings.model}. Leave out --model; or to distil it into "
            "that one, pre-train with it as --teacher."
        )


def settle_images(settings: Settings, weights: Weights | None, dataset: str = "custom") -> None:
    """What the user left open comes from the weights, else from the data set, else from ImageNet."""
    is_vit = family(settings.model) == "vit"
    if not is_vit and settings.source("patch_size") >= Source.CONFIG and not settings.outranks("model", "patch_size"):
        raise UserError(f"--patch_size applies to ViTs, not to {settings.model}. Leave it out.")
    if weights:
        _offer_weights(settings, weights)
    if settings.model not in VITS and not (is_vit and settings.is_set("patch_size")):
        settings.withdraw("patch_size")  # a ConvNet has none, and a timm name its own
    settle_bands(settings)
    settings.offer(Source.DATA, **BUILT_IN.get(dataset, {}))
    settings.fall_back(Scope.MODEL_INPUT)
    settings.adjust(img_size=height_and_width(settings.peek("img_size")))
    for flag in ("mean", "std"):
        values, channels = settings.peek(flag), settings.img_dim
        if len(values) == channels:
            continue
        if settings.source(flag) >= Source.CONFIG and len(values) > 1:
            raise UserError(f"--{flag} has {len(values)} values for {channels} channels. Give one, or one for each.")
        settings.adjust(**{flag: [round(sum(values) / len(values), 8)] * channels})
    pixel_format(settings)  # an export reads no image, and must not store a range that fits none


def _offer_weights(settings: Settings, weights: Weights) -> None:
    model = settings.model
    add_what_the_name_tells(weights, model, settings.peek("model_args") or weights.io.model_args)
    flags = weights.io.flags()
    flags.setdefault("img_dim", weights.channels(model))
    is_script = "max_epoch" in settings  # a tool has no recipe, so it takes all that the weights say
    offered = {flag: value for flag, value in flags.items() if not (is_script and flag in weights.mere_defaults)}
    settings.offer(Source.WEIGHTS, **offered)

    if "model" in weights.guessed and settings.source("model") == Source.WEIGHTS:
        size = VITS[model]
        others = [
            f"--model {name} has {other.heads}"
            for name, other in VITS.items()
            if (other.width, other.depth) == (size.width, size.depth) and other.heads != size.heads
        ]
        guess = f"{weights.source} does not name its model. From its shapes, the guess is {model}"
        if others:
            log.warning(f"{guess}, with {size.heads} attention heads; {others[0]}. Name the right one with --model.")
        else:
            log.info(f"{guess}, with {size.heads} attention heads.")
    is_open = "mean" in weights.guessed and settings.source("mean") == Source.WEIGHTS
    if is_open and published_means(model) - {tuple(IMAGENET_MEAN)}:
        log.warning(
            f"{weights.source} does not say how its images were normalised, so ImageNet's statistics are a guess. "
            "Give --mean and --std, or a timm name with its tag, as in --model vit_base_patch16_224.augreg_in21k."
        )


def height_and_width(img_size: list[int]) -> list[int]:
    if len(img_size) > 2:
        raise UserError("--img_size takes one side, or a height and a width.")
    return [img_size[0], img_size[-1]]


def encoder_spec(settings: Settings, *, pool: str | None = None, num_classes: int = 0) -> EncoderSpec:
    return settings.section(EncoderSpec, img_size=tuple(settings.img_size), pool=pool, num_classes=num_classes)


def chosen_pool(settings: Settings, weights: Weights | None, *, default: str | None, average: str) -> str | None:
    """Weights that have a way of pooling keep it. `average` is what --pool avg means for those that do not."""
    if family(settings.model) != "vit":
        if settings.peek("pool") and not settings.outranks("model", "pool"):
            raise UserError(f"--pool applies to ViTs, not to {settings.model}. Leave it out.")
        settings.withdraw("pool")
        return None
    own = weights.pool if weights else None
    settings.offer(Source.WEIGHTS, pool=own and own.removeprefix("norm_"))
    settings.offer(Source.RECIPE, pool=default)
    if settings.pool == "avg":
        return own if own in ("avg", "norm_avg") else average
    return settings.pool


def settle_bands(settings: Settings) -> None:
    """--bands gives the number of channels. Those of weights give way to an --img_dim that they do not fit."""
    if not (bands := settings.peek("bands")):
        return
    settings.offer(settings.source("bands"), img_dim=len(bands))
    channels = settings.peek("img_dim")
    if channels != len(bands) and {channels, len(bands)} != {1, 3}:
        if not settings.outranks("img_dim", "bands"):
            raise UserError(f"--bands names {len(bands)} bands, and --img_dim is {channels}. Leave out --img_dim.")
        settings.withdraw("bands")


def pixel_format(settings: Settings) -> PixelFormat:
    ends, bands = tuple(settings.value_range or ()), tuple(getattr(settings, "bands", None) or ())
    if len(ends) not in (0, 2, 2 * (count := len(bands) or settings.img_dim)):
        raise UserError(f"--value_range has {len(ends)} values. Give LO HI once, or for each of the {count} channels.")
    for low, high in zip(ends[::2], ends[1::2], strict=True):
        if low >= high:
            raise UserError(f"--value_range {low:g} {high:g} is empty. Give the lower end first.")
    return PixelFormat(settings.img_dim, ends or None, bands or None)


def centre_view(settings: Settings, mask_cells: int = 0) -> CentreView:
    return settings.section(CentreView, size=tuple(settings.img_size), mask_cells=mask_cells)


def open_data(settings: Settings, world: World, known_classes: Collection[str] = (), kind: str | None = None) -> Splits:
    """`kind` is that of a task's targets. Without one, the images will do even if their labels are at fault."""
    if settings.dataset in BUILT_IN:
        if kind not in (None, "class"):
            raise UserError(
                f"--dataset {settings.dataset} has one class for each image. Give --root for another --task."
            )
        if settings.val_root:
            raise UserError(f"--dataset {settings.dataset} has its own validation set. Leave out --val_root.")
        return world.in_turn(lambda: open_built_in(settings.dataset, settings.root))
    if not settings.root:
        raise UserError(f"--dataset {settings.dataset} needs --root: a folder of images, a list file or tar shards.")
    table = settings.section(
        TableOptions, holds=kind or "class", forgives=None if kind or "task" in settings else LabelError
    )
    options = settings.section(TargetOptions) if kind not in (None, "class") else None
    splits = world.in_turn(lambda: open_splits(settings.root, settings.val_root, known_classes, table, options))
    if world.size > 1 and len(set(world.gather((splits.train.fingerprint(), len(splits.val or ()))))) > 1:
        raise UserError(
            f"The ranks see different files in {settings.root}. Wait until it is copied whole to every node."
        )
    return splits


def load_trained(settings: Settings, weights: Weights, *, pool: str | None) -> Trained:
    """The model that the weights hold, with its classifier if they have one, ready to evaluate."""
    spec = encoder_spec(settings, pool=pool, num_classes=weights.head_size(settings.model))
    encoder = build_encoder(spec).eval()
    report = load_encoder(encoder, spec, weights)
    if spec.num_classes and report.fresh:
        raise UserError(f"The classifier in {weights.source} was not trained with {report.fresh[0]}. Leave out --pool.")
    head = None
    if weights.task and weights.task["head"]:
        head = build_head(weights.task["head"], encoder, spec, len(weights.classes or ())).eval()
        head.load_state_dict(under(weights.method_state, "head."))
        report.dropped = [name for name in report.dropped if name not in weights.method_state]
    report.print(weights)
    preparation = settings.section(Preparation)
    return Trained(encoder, spec, preparation, weights.classes, weights.held_out_of, weights.task, head)


def load_for_tool(settings: Settings) -> Trained:
    if not settings.pretrained:
        raise UserError("--pretrained is needed: a checkpoint, an exported folder or hf-hub:OWNER/NAME.")
    settings.guard()
    weights = read_weights(settings.pretrained)
    settle_model(settings, weights)
    settle_images(settings, weights)
    if "pool" not in settings or settings.peek("pool") is None:
        return load_trained(settings, weights, pool=weights.pool)
    pool = chosen_pool(settings, weights, default=None, average="norm_avg")
    if weights.pool == "avg" != pool:
        raise UserError(f"{weights.source} has a final norm only for the mean of its patches. Leave out --pool.")
    trained = load_trained(settings, weights, pool=pool)
    return replace(trained, pools_as_trained=pool == (weights.pool or "token") or trained.head is not None)
