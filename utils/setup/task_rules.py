"""Rules for the flags of main_finetune.py and main_lincls.py: which task it is, and what that brings."""

from pathlib import Path

from selfsight.models.tasks import TASKS, find_task
from selfsight.models.tasks.dense import DenseTask
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.input_rules import with_pool
from selfsight.utils.setup.recipe_rules import flags_of_others, with_defaults_of, with_min_lr_below_peak, with_recipe
from selfsight.utils.setup.run import StartingPoint

FINE_TUNING_RECIPE = {"batch_size": 256}  # of every model and task, unless its own says otherwise
PROBING_RECIPE = {"batch_size": 1024, "eval_epoch": 1, "print_freq": 10}
CROPS = ("crop_min", "crop_pct", "crop_mode")


def fine_tuning_rules(sources: Sources, start: StartingPoint) -> Sources:
    sources = _with_task(sources, start)
    task = find_task(sources["task"])
    recipe = FINE_TUNING_RECIPE | task.fine_tuning_recipe(sources["model"])
    if sources["eval"]:
        recipe["pool"] = None
    elif not (start.weights or start.is_resumed):
        log.warning("No --pretrained weights: training from scratch.")
        recipe |= {"layer_decay": 1.0, "encoder_lr": None}  # they protect what the early layers have learnt
    sources = with_recipe(sources, sources.known(recipe), start.ranks)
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
    sources = with_defaults_of(with_recipe(sources, sources.known(recipe), start.ranks, accumulate_to=1), task.Options)
    if sources["eval"] and not sources.is_given("knn"):  # a checkpoint's --knn was for its training
        sources = sources.clear("knn")
    return with_min_lr_below_peak(sources, sources["base_lr"][0])


def _with_task(sources: Sources, start: StartingPoint) -> Sources:
    """An evaluation takes the task, and how its targets are read, from the weights."""
    if sources["eval"] and start.weights and (own := start.weights.task):
        sources = sources.add(Source.WEIGHTS, task=own["name"], **sources.known(own["flags"]))
    name, task = sources["task"], find_task(sources["task"])
    others = flags_of_others(task.Options, (each.Options for each in TASKS.values()))
    refused = [flag for flag in {*others, *task.refuses} if flag in sources]
    turned_off = [flag for flag in refused if sources[flag] in (0, "none")]  # as a config for any task may have them
    sources = _with_crops_of_task(sources.clear(*turned_off).refuse(refused, because_of="task"))
    sources = sources.add(Source.RECIPE, metric=next(iter(task.directions)))
    if sources["metric"] not in task.directions:
        raise UserError(f"--task {name} has no --metric {sources['metric']}. Use {', '.join(task.directions)}.")
    return with_pool(sources, start.weights)


def _with_crops_of_task(sources: Sources) -> Sources:
    """The crops of an encoder's weights, and those of the recipes in configs/, were meant for classes."""
    task = find_task(sources["task"])
    if issubclass(task, DenseTask):
        if sources.is_given("crop_pct") and sources["crop_pct"] != 1:
            log.warning(f"--task {sources['task']} evaluates the whole image, so --crop_pct has no effect.")
        sources = sources.clear("crop_pct").override(crop_pct=1.0)  # which exports pass on
    own = [flag for flag in CROPS if flag in task.recipe]
    if not sources["eval"]:
        sources = sources.without(Source.WEIGHTS, own)
    if sources["config"] and not Path(sources["config"]).exists() and sources.source("task") != Source.CONFIG:
        sources = sources.without(Source.CONFIG, own)
    return sources


def _warn_about_mixed_copies(sources: Sources, images_on_rank: int) -> None:
    copies = sources["rep_aug"]
    if (sources["mixup"] or sources["cutmix"]) and copies > 1 and images_on_rank < 3 * copies:
        log.warning(
            f"With {images_on_rank} images on a rank and --rep_aug {copies}, some are mixed with a copy of "
            f"themselves. Put {3 * copies} or more on a rank, or use --rep_aug 1."
        )
