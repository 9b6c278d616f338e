"""Rules for the training flags: a recipe fills them in, and then those that depend on each other are resolved."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from selfsight.data.loading.sampler import require_divisible
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.optim import OPTIMIZERS
from selfsight.utils.optim.schedule import peak_lr
from selfsight.utils.settings.declaration import Section, declared_flags, field_names
from selfsight.utils.settings.micro_batches import fewest_micro_batches
from selfsight.utils.settings.sources import Source, Sources

ACCUMULATED_BATCH = 256  # unless a source says otherwise, a smaller --batch_size accumulates to this


def with_recipe(
    sources: Sources, recipe: Mapping[str, Any], ranks: int, accumulate_to: int = ACCUMULATED_BATCH
) -> Sources:
    sources = _with_optimizer(sources.add(Source.RECIPE, **recipe))
    sources = sources.add(Source.RECIPE, grad_accumulate=max(1, accumulate_to // sources["batch_size"]))
    if sources["lr_scheduler"] != "step":
        sources = sources.refuse(["lr_milestones"], because_of="lr_scheduler")
    sources = _with_micro_batches(_with_fitting_warm_up(sources, recipe["max_epoch"]), ranks)
    if not sources["eval"]:
        require_divisible(sources["batch_size"], ranks)
    return sources


def flags_of_others(own: type[Section], sections: Iterable[type[Section]]) -> set[str]:
    """Those that other methods or tasks declare, and this one does not take."""
    return {name for section in sections for name in declared_flags(section)} - set(field_names(own))


def with_defaults_of(sources: Sources, options: type[Section]) -> Sources:
    """A method's or task's options, where its recipe is silent."""
    return sources.add(Source.RECIPE, **sources.known(vars(options())))


def with_min_lr_below_peak(sources: Sources, base_lr: float, *, by_root: bool = False) -> Sources:
    """A recipe's or a config file's --min_lr becomes 0 if flags from a higher source put the peak below it."""
    peak = peak_lr(base_lr, sources["batch_size"] * sources["grad_accumulate"], by_root=by_root)
    is_outranked = any(sources.outranks(flag, "min_lr") for flag in ("base_lr", "batch_size", "grad_accumulate"))
    if sources["min_lr"] > peak and sources.source("min_lr") in (Source.RECIPE, Source.CONFIG) and is_outranked:
        return sources.override(min_lr=0.0)
    return sources


def _with_optimizer(sources: Sources) -> Sources:
    if (name := sources["optimizer"]) not in OPTIMIZERS:
        raise UserError(
            f"There is no --optimizer {name}. Use one of {', '.join(OPTIMIZERS)}, or give the --plugin that has it."
        )
    own = OPTIMIZERS[name].defaults
    of_others = {flag for kind in OPTIMIZERS.values() for flag in kind.defaults} - own.keys()
    return sources.refuse(of_others, because_of="optimizer").add(Source.RECIPE, **own)


def _with_fitting_warm_up(sources: Sources, recipe_epochs: int) -> Sources:
    """A recipe's or a config file's warm-up was meant for its own length."""
    warm_up, epochs, source = sources["wp_epoch"], sources["max_epoch"], sources.source("wp_epoch")
    if source == Source.CONFIG and sources.outranks("max_epoch", "wp_epoch") and warm_up > epochs:
        log.info(
            f"The {warm_up:g} epochs of warm-up in --config exceed --max_epoch, so the warm-up is shortened to a tenth "
            "of the run."
        )
    elif not (source == Source.RECIPE and epochs < recipe_epochs):
        return sources
    return sources.override(wp_epoch=min(warm_up, epochs / 10))


def _with_micro_batches(sources: Sources, ranks: int) -> Sources:
    is_split_typed = Source.COMMAND_LINE in (sources.source("batch_size"), sources.source("grad_accumulate"))
    if is_split_typed and sources.source("max_batch_per_gpu") < Source.COMMAND_LINE:
        return sources.clear("max_batch_per_gpu")
    if not (limit := sources["max_batch_per_gpu"]):
        return sources
    effective = sources["batch_size"] * sources["grad_accumulate"]
    if sources["eval"]:
        return sources.override(batch_size=min(effective, limit * ranks))
    count = fewest_micro_batches(effective, ranks, limit)
    if count > 2 * math.ceil(effective / ranks / limit):
        log.warning(
            f"Under --max_batch_per_gpu {limit}, the {effective // ranks} images of each process can only be split "
            f"evenly into {count} micro-batches of {effective // ranks // count}, which is slow. Choose a batch size "
            "with more divisors, such as a power of two."
        )
    return sources.override(batch_size=effective // count, grad_accumulate=count)
