"""Fills in the training flags from a recipe, and settles those that depend on each other."""

import math
from collections.abc import Mapping
from typing import Any

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.optim import OPTIMIZER_FLAGS, OPTIMIZERS
from selfsight.utils.settings.micro_batches import fewest_micro_batches
from selfsight.utils.settings.settings import Settings, Source


def apply_recipe(settings: Settings, recipe: Mapping[str, Any], ranks: int, accumulate_to: int) -> None:
    """Unless a source says otherwise, micro-batches accumulate to an effective batch of `accumulate_to`."""
    settings.offer(Source.RECIPE, **recipe)
    if settings.optimizer not in OPTIMIZERS:
        raise UserError(
            f"There is no --optimizer {settings.optimizer}. Use one of {', '.join(OPTIMIZERS)}, or give the --plugin "
            "that has it."
        )
    optimizer_defaults = OPTIMIZERS[settings.optimizer].defaults
    settings.refuse(OPTIMIZER_FLAGS - optimizer_defaults.keys(), because_of="optimizer")
    settings.offer(Source.RECIPE, **optimizer_defaults)
    settings.offer(Source.RECIPE, grad_accumulate=max(1, accumulate_to // settings.peek("batch_size")))
    if settings.lr_scheduler != "step":
        settings.refuse(["lr_milestones"], because_of="lr_scheduler")
    settings.fall_back()
    _shorten_warm_up(settings, recipe["max_epoch"])
    _split_batch(settings, ranks)


def _shorten_warm_up(settings: Settings, recipe_epochs: int) -> None:
    """A recipe's or a config file's warm-up was meant for its own length."""
    warm_up, source = settings.peek("wp_epoch"), settings.source("wp_epoch")
    if source == Source.RECIPE:
        is_too_long = settings.max_epoch < recipe_epochs
    else:
        is_too_long = source == Source.CONFIG and settings.outranks("max_epoch", "wp_epoch")
        is_too_long = is_too_long and warm_up > settings.max_epoch
    if is_too_long:
        settings.adjust(wp_epoch=min(warm_up, settings.max_epoch / 10))
        if source == Source.CONFIG:
            log.info(f"The {warm_up:g} epochs of warm-up in --config do not fit --max_epoch, and become a tenth of it.")


def _split_batch(settings: Settings, ranks: int) -> None:
    is_split_typed = Source.COMMAND_LINE in (settings.source("batch_size"), settings.source("grad_accumulate"))
    if is_split_typed and settings.source("max_batch_per_gpu") < Source.COMMAND_LINE:
        settings.withdraw("max_batch_per_gpu")
    if not (limit := settings.max_batch_per_gpu):
        return
    effective = settings.peek("batch_size") * settings.peek("grad_accumulate")
    if settings.eval:
        settings.adjust(batch_size=min(effective, limit * ranks))
        return
    count = fewest_micro_batches(effective, ranks, limit)
    settings.adjust(batch_size=effective // count, grad_accumulate=count)
    if count > 2 * math.ceil(effective / ranks / limit):
        log.warning(
            f"The {effective // ranks} images of a rank split evenly under --max_batch_per_gpu {limit} only into "
            f"{count} micro-batches of {effective // ranks // count}, which is slow. Choose a rounder batch."
        )


def peak_lr(settings: Settings, base_lr: float, *, by_root: bool = False) -> float:
    """A recipe's or a config file's --min_lr gives way to flags from above that put the peak below it."""
    effective = settings.batch_size * settings.grad_accumulate
    peak = base_lr * math.sqrt(effective / 1024) if by_root else base_lr * effective / 256
    is_outranked = any(settings.outranks(flag, "min_lr") for flag in ("base_lr", "batch_size", "grad_accumulate"))
    if settings.peek("min_lr") > peak and settings.source("min_lr") in (Source.RECIPE, Source.CONFIG) and is_outranked:
        settings.adjust(min_lr=0.0)
    return peak
