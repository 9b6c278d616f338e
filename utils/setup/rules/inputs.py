"""Rules for the flags that describe the data set, the model and its input, where the user has left them open."""

import timm

from selfsight.data.readers.builtin import BUILT_IN, is_download_folder
from selfsight.models.encoders.build import VITS, family
from selfsight.models.weights.formats import add_what_the_name_tells
from selfsight.models.weights.guesses import undecided_flags
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.input_flags import ViewFlags
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.inputs import pixel_format

DEFAULT_MODEL, DEFAULT_PATCH_SIZE = "vit_t", 16


def chosen_dataset(sources: Sources) -> str:
    """The user's own images in --root override a built-in set from a lower source."""
    dataset, root = sources["dataset"], sources["root"]
    if dataset in BUILT_IN and sources.outranks("root", "dataset") and not is_download_folder(dataset, root):
        return "custom"
    return dataset or ("custom" if root else "cifar10")


def with_dataset(sources: Sources) -> Sources:
    dataset, root = chosen_dataset(sources), sources["root"]
    if sources["dataset"] not in (None, dataset):
        log.info(f"--root takes the place of the data set {sources['dataset']}.")
        sources = sources.clear("dataset")
    sources = sources.override(dataset=dataset)
    if dataset not in BUILT_IN:
        return sources
    if sources.outranks("dataset", "val_root"):
        sources = sources.clear("val_root")
    if root and not is_download_folder(dataset, root):
        if sources.outranks("dataset", "root"):
            sources = sources.clear("root")
        elif dataset == "sample":
            raise UserError(
                f"--dataset sample is bundled, so --root {root} would not be read. Leave out one of the two."
            )
    return sources.add(Source.DATA, **BUILT_IN[dataset])


def with_model(sources: Sources, weights: Weights | None) -> Sources:
    if weights is None:
        return sources.add(Source.DEFAULT, model=DEFAULT_MODEL)
    own, file = weights.io.model, sources["pretrained"]
    sources = sources.add(Source.WEIGHTS, model=own)
    if (model := sources["model"]) is None:
        raise UserError(f"{file} does not say which model it is for. Name it with --model.")
    if family(model) in ("resnet", "convnext") and own and timm.is_model(own) and family(own) == "vit":
        raise UserError(
            f"{file} holds a {own}, not a {model}. Leave out --model. To distil these weights into a {model}, give "
            "them to main_pretrain.py as --teacher."
        )
    return sources


def with_input_of_weights(sources: Sources, weights: Weights | None, *, has_recipe: bool) -> Sources:
    """With a recipe to come, the weights' values that nobody chose are left to that."""
    if weights is None:
        return sources
    model = sources["model"]
    add_what_the_name_tells(weights, model, sources["model_args"] or weights.io.model_args)
    values = {"img_dim": weights.channels(model)} | weights.io.flags()
    chosen = {flag: value for flag, value in values.items() if not (has_recipe and flag in weights.mere_defaults)}
    sources = sources.add(Source.WEIGHTS, **chosen)
    _require_no_guess(sources, weights)
    return sources


def _require_no_guess(sources: Sources, weights: Weights) -> None:
    undecided = undecided_flags(weights, sources["model"])
    if flags := [flag for flag in undecided if sources.source(flag) <= Source.WEIGHTS]:
        reasons = ". It ".join(dict.fromkeys(undecided[flag] for flag in flags))
        by_tag = ", or a timm name with its tag, as in --model vit_base_patch16_224.augreg_in21k" * ("mean" in flags)
        raise UserError(f"{weights.source} {reasons}. Give {' '.join(f'--{flag}' for flag in flags)}{by_tag}.")
    if "model" in weights.guessed and sources.source("model") == Source.WEIGHTS:
        log.info(f"{weights.source} does not name its model. It has the shapes of {sources['model']}.")


def with_final_input(sources: Sources) -> Sources:
    """Two sides, a mean and a std for each channel, and a patch size only where one applies."""
    sources = with_bands(_with_patch_size(sources))
    sources = sources.override(img_size=sources.resolve(ViewFlags).size)
    for flag in ("mean", "std"):
        values, channels = sources[flag], sources["img_dim"]
        if len(values) == channels:
            continue
        if sources.is_given(flag) and len(values) > 1:
            raise UserError(f"--{flag} has {len(values)} values for {channels} channels. Give one, or one for each.")
        sources = sources.override(**{flag: [round(sum(values) / len(values), 8)] * channels})
    pixel_format(sources.resolve(ViewFlags))  # an export reads no image, and must not store a range that fits none
    return sources


def _with_patch_size(sources: Sources) -> Sources:
    model = sources["model"]
    if family(model) == "vit":  # a timm name has its own
        return sources.add(Source.DEFAULT, patch_size=DEFAULT_PATCH_SIZE) if model in VITS else sources
    if sources.is_given("patch_size") and not sources.outranks("model", "patch_size"):
        raise UserError(f"--patch_size applies to ViTs, not to {model}. Leave it out.")
    return sources.clear("patch_size")


def with_bands(sources: Sources) -> Sources:
    """--bands gives the number of channels. An --img_dim from a higher source overrides bands that do not fit it."""
    if not (bands := sources["bands"]):
        return sources
    sources = sources.add(sources.source("bands"), img_dim=len(bands))
    channels = sources["img_dim"]
    if channels == len(bands) or {channels, len(bands)} == {1, 3}:
        return sources
    if not sources.outranks("img_dim", "bands"):
        raise UserError(f"--bands names {len(bands)} bands, and --img_dim is {channels}. Leave out --img_dim.")
    return sources.clear("bands")


def with_pool(sources: Sources, weights: Weights | None) -> Sources:
    """Weights that have a way of pooling keep it."""
    if family(sources["model"]) == "vit":
        own = weights.pool if weights else None
        return sources.add(Source.WEIGHTS, pool=own and own.removeprefix("norm_"))
    if sources["pool"] and not sources.outranks("model", "pool"):
        raise UserError(f"--pool applies to ViTs, not to {sources['model']}. Leave it out.")
    return sources.clear("pool")
