"""Rules for the flags of main_finetune.py and main_lincls.py: which task it is, and what that brings."""

import math
from typing import Any

from selfsight.data.sets.pixel_targets import Masks
from selfsight.models.tasks import TASKS, find_task
from selfsight.models.tasks.dense import DenseTask
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.rules.few_labels import has_closed_form, with_few_labels
from selfsight.utils.setup.rules.inputs import with_pool
from selfsight.utils.setup.rules.recipes import (
    ACCUMULATED_BATCH,
    flags_of_others,
    with_defaults_of,
    with_min_lr_below_peak,
    with_recipe,
)
from selfsight.utils.setup.rules.views import own_splits, with_views_of_task
from selfsight.utils.setup.run import StartingPoint

FINE_TUNING_RECIPE = {"batch_size": 256}  # of every model and task, unless its own says otherwise
PROBING_RECIPE = {"batch_size": 1024, "eval_epoch": 1, "print_freq": 10}
PUBLISHED_FROM = 100_000  # images. From so many on, the probe's default is the published protocol.
# Standardised features suit any encoder. On three sets, from 20 to 900 labels, this matches logistic regression.
OWN_DATA_PROBE = {"head": "bn_linear", "optimizer": "adamw", "weight_decay": 0.05, "max_epoch": 50, "wp_epoch": 0}
OWN_DATA_PROBE |= {"lr_update": "step", "eval_epoch": 5, "print_freq": 1000}
OWN_DATA_PEAK_LR = 3e-3
THINNEST_PIXELS, MOSTLY_BACKGROUND = 4, 0.9


def fine_tuning_rules(sources: Sources, start: StartingPoint) -> Sources:
    sources = _with_task(sources, start)
    sources = with_few_labels(sources, start)
    task = find_task(sources["task"])
    recipe = FINE_TUNING_RECIPE | task.fine_tuning_recipe(sources["model"])
    if sources["eval"] or has_closed_form(sources["task"], sources["closed_form"]):
        recipe["pool"] = None  # as the weights do
    if not (start.weights or start.is_resumed or sources["eval"]):
        if sources["pretrained"] != "random":
            log.warning("No --pretrained weights: training from scratch.")
        recipe |= {"layer_decay": 1.0, "encoder_lr": None}  # they protect what the early layers have learnt
    images = _count_images(sources, start)
    if images < recipe["batch_size"]:
        recipe |= {"batch_size": _batch_for(images, start.ranks), "grad_accumulate": None}
    accumulate_to = ACCUMULATED_BATCH if images >= ACCUMULATED_BATCH else 1
    sources = with_recipe(sources, sources.known(recipe), start.ranks, accumulate_to)
    evaluations = max(sources["max_epoch"] // 20, 1)  # each one keeps a checkpoint
    sources = sources.add(Source.RECIPE, eval_epoch=evaluations, loss="bce" if sources["optimizer"] == "lamb" else "ce")
    sources = with_defaults_of(sources, task.Options).override(rep_aug=max(sources["rep_aug"], 1))
    _warn_about_mixed_copies(sources, sources["batch_size"] // start.ranks)
    return with_min_lr_below_peak(sources, sources["base_lr"])


def probing_rules(sources: Sources, start: StartingPoint) -> Sources:
    if not (start.weights or start.is_resumed or sources["pretrained"] == "random"):
        raise UserError("A probe needs an encoder. Give --pretrained WEIGHTS, --resume, or --pretrained random.")
    sources = _with_task(sources, start)
    task = find_task(sources["task"])
    recipe = PROBING_RECIPE | task.probing_recipe(sources["model"], sources["head"])
    recipe |= _probe_for_own_data(sources, start, recipe["batch_size"])
    sources = with_defaults_of(with_recipe(sources, sources.known(recipe), start.ranks, accumulate_to=1), task.Options)
    if sources["eval"] and not sources.is_given("knn"):  # a checkpoint's --knn was for its training
        sources = sources.clear("knn")
    return with_min_lr_below_peak(sources, sources["base_lr"][0])


def _count_images(sources: Sources, start: StartingPoint) -> float:
    """The fewest that a training will get, where a recipe has to suit that; else infinity."""
    if sources["eval"] or not (splits := own_splits(sources, start)):
        return math.inf
    return int(len(splits.train) * sources["label_fraction"] * (1 if splits.val else 0.8))


def _batch_for(images: float, ranks: int) -> int:
    """32, and more for a set of thousands."""
    batch = min(32 * 2 ** max(int(math.log2(max(images, 1) / 1000)), 0), 256, int(images))
    return max(batch // ranks, 1) * ranks


def _probe_for_own_data(sources: Sources, start: StartingPoint, published_batch: int) -> dict[str, Any]:
    """The published protocols were tuned for one encoder each, on ImageNet. Naming a part of one still selects it."""
    if (images := _count_images(sources, start)) >= PUBLISHED_FROM:
        return {}
    batch = _batch_for(images, start.ranks)
    if issubclass(find_task(sources["task"]), DenseTask) or any(
        map(sources.is_given, ("base_lr", "optimizer", "head"))
    ):
        return {"batch_size": batch} if images < published_batch else {}
    effective = (sources["batch_size"] or batch) * (sources["grad_accumulate"] or 1)
    is_augmented = any(map(sources.is_given, ("crop_min", "hflip", "vflip", "rot90")))
    own = {"batch_size": batch, "base_lr": [OWN_DATA_PEAK_LR * 256 / effective], "cache_features": not is_augmented}
    return OWN_DATA_PROBE | own | {"sbn": True}


def _with_task(sources: Sources, start: StartingPoint) -> Sources:
    """An evaluation takes the task, and how its targets are read, from the weights."""
    if sources["eval"] and start.weights and (own := start.weights.task):
        sources = sources.add(Source.WEIGHTS, task=own["name"], **sources.known(own["flags"]))
    name, task = sources["task"], find_task(sources["task"])
    others = flags_of_others(task.Options, (each.Options for each in TASKS.values()))
    refused = [flag for flag in {*others, *task.refuses} if flag in sources]
    turned_off = [flag for flag in refused if sources[flag] in (0, "none")]  # as a config for any task may have them
    sources = with_views_of_task(sources.clear(*turned_off).refuse(refused, because_of="task"), start)
    sources = sources.add(Source.RECIPE, metric=next(iter(task.directions)))
    if sources["metric"] not in task.directions:
        raise UserError(f"--task {name} has no --metric {sources['metric']}. Use {', '.join(task.directions)}.")
    return _with_scale_for_masks(with_pool(sources, start.weights), start)


def _with_scale_for_masks(sources: Sources, start: StartingPoint) -> Sources:
    """Small defects must not shrink below what a head can draw. Scenes do shrink, since their classes need context."""
    if find_task(sources["task"]).kind != Masks.kind or start.opener is None or start.is_resumed or sources["eval"]:
        return sources
    masks = start.opener.open(sources).train.targets
    assert isinstance(masks, Masks)
    is_too_thin = masks.shares[0] > MOSTLY_BACKGROUND and masks.thinnest * min(sources["img_size"]) < THINNEST_PIXELS
    return sources.add(Source.DATA, scale_to="native" if is_too_thin else None)


def _warn_about_mixed_copies(sources: Sources, images_on_rank: int) -> None:
    copies = sources["rep_aug"]
    if (sources["mixup"] or sources["cutmix"]) and copies > 1 and images_on_rank < 3 * copies:
        log.warning(
            f"With {images_on_rank} images in each process's batch and --rep_aug {copies}, some are mixed with a copy "
            f"of themselves. Put {3 * copies} or more images in each process's batch, or use --rep_aug 1."
        )
