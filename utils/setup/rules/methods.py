"""Rules for the flags of main_pretrain.py: which method it is, and what that brings."""

from pathlib import Path

from selfsight.data.readers.builtin import BUILT_IN
from selfsight.data.views.transforms import WHOLE_VIEW
from selfsight.models.encoders.build import family
from selfsight.models.methods import METHODS, default_method, find_method
from selfsight.models.methods.masking import MaskedMethod
from selfsight.models.objective import Method
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.settings.declaration import Scope, declared_flags, field_names
from selfsight.utils.settings.input_flags import ModelSettings
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.inputs import encoder_spec, read_weights
from selfsight.utils.setup.rules.adaptation import batch_that_fits, with_default_adaptation, with_size_of_small_images
from selfsight.utils.setup.rules.inputs import chosen_dataset
from selfsight.utils.setup.rules.recipes import flags_of_others, with_defaults_of, with_min_lr_below_peak, with_recipe
from selfsight.utils.setup.run import StartingPoint

RECIPE = {"batch_size": 256, "eval_epoch": 20}  # of every method, unless its own says otherwise
LOSS_TYPES = {"mae": "mae", "sim_mae": "simmim"}
NO_DECODER = (
    "--eval needs weights with their decoder. Give --pretrained or --resume a whole checkpoint. For the k-NN accuracy "
    "of an encoder alone, use main_lincls.py --eval --knn."
)


def before_weights(sources: Sources) -> Sources:
    """What the command alone decides."""
    if sources["show"] and not sources["eval"]:
        raise UserError("--show opens the pictures of --eval. Add --eval, or leave it out.")
    if loss_type := sources["loss_type"]:
        if sources.source("method") == sources.source("loss_type") and sources["method"] != LOSS_TYPES[loss_type]:
            raise UserError(f"--loss_type {loss_type} contradicts --method {sources['method']}. Keep one of them.")
        sources = sources.add(sources.source("loss_type"), method=LOSS_TYPES[loss_type]).clear("loss_type")
    if sources["method"]:
        sources = sources.add(Source.RECIPE, img_size=[find_method(sources["method"]).default_img_size])
    return _with_input_of_teacher(sources)


def pretraining_rules(sources: Sources, start: StartingPoint) -> Sources:
    sources = _with_method(with_default_adaptation(sources, start, _method_flags()), start.weights)
    kind = find_method(sources["method"])
    sources = sources.refuse(
        flags_of_others(kind.Options, (each.Options for each in METHODS.values())), because_of="method"
    )
    if weights := start.weights:
        if sources["eval"] and issubclass(kind, MaskedMethod) and not weights.method_state:
            raise UserError(NO_DECODER)  # before a method that the user never chose can find fault with the model
        sources = _with_options_of_weights(sources, weights)
    elif not start.is_resumed and family(sources["model"]) == "vit":
        sources = sources.add(Source.RECIPE, model_args=kind.model_args)
    if kind.adapts:
        sources = with_size_of_small_images(sources, start)
        sources = sources.without(Source.WEIGHTS, WHOLE_VIEW).add(Source.RECIPE, **WHOLE_VIEW)
    recipe = kind.recipe(encoder_spec(sources.resolve(ModelSettings)), sources.values())
    if kind.adapts:
        recipe["batch_size"] = batch_that_fits(sources, start, recipe["batch_size"])
    sources = with_defaults_of(with_recipe(sources, RECIPE | recipe, start.ranks), kind.Options)
    base_lr = sources["base_lr"] * sources.resolve(kind.Options).lr_factor
    return with_min_lr_below_peak(sources, base_lr, by_root=kind.scales_lr_by_root)


def _with_method(sources: Sources, weights: Weights | None) -> Sources:
    for name, kind in METHODS.items():
        if kind.selected_by and sources[kind.selected_by]:
            sources = sources.add(sources.source(kind.selected_by), method=name)
    sources = sources.add(Source.WEIGHTS, method=weights and _method_of(weights, sources))
    return sources.add(Source.RECIPE, method=default_method(sources["model"]))


def _method_of(weights: Weights, sources: Sources) -> str | None:
    """An encoder goes on with its method, unless the command has a flag of another method and none of that one's."""
    by_suffix = (name for name, kind in METHODS.items() if _has_made(kind, sources["model"]))
    name = weights.method or next(by_suffix, None)
    if name not in METHODS or not METHODS[name].encoder_suffix:
        return name
    given = {flag for flag in _method_flags() if sources.is_given(flag)}
    return None if given and given.isdisjoint(field_names(METHODS[name].Options)) else name


def _has_made(kind: type[Method], model: str) -> bool:
    return kind.encoder_suffix is not None and model.endswith(kind.encoder_suffix)


def _method_flags() -> set[str]:
    return {flag for kind in METHODS.values() for flag in declared_flags(kind.Options)}


def _with_options_of_weights(sources: Sources, weights: Weights) -> Sources:
    saved = weights.method_settings if weights.method == sources["method"] else {}
    if sources["decoder"] not in (None, saved.get("decoder")):  # the sizes of their decoder do not apply
        return sources
    inherited = _method_flags().difference(sources.in_scope(Scope.THIS_RUN))
    return sources.add(Source.WEIGHTS, **{flag: value for flag, value in saved.items() if flag in inherited})


def _with_input_of_teacher(sources: Sources) -> Sources:
    """A teacher that was trained here on grey images, a high bit depth or chosen bands tells how to read the images."""
    teacher = sources["teacher"]
    if not (teacher and Path(teacher.removeprefix("local-dir:")).exists()) or chosen_dataset(sources) in BUILT_IN:
        return sources
    weights = read_weights(teacher, verify=False)
    if not weights.is_own:
        return sources
    io = weights.io
    if sources["bands"] and sources["bands"] != io.bands:
        is_of_all_bands = len(io.value_range or ()) == 2
        return sources.add(Source.TEACHER, value_range=io.value_range if is_of_all_bands else None)
    if sources.is_set("img_dim") and sources["img_dim"] != io.img_dim:
        return sources
    return sources.add(Source.TEACHER, img_dim=io.img_dim, bands=io.bands, value_range=io.value_range)
