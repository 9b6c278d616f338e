"""Rules for what a model that learns from labels sees of an image: all of it, and not mirrored.

A label may be about something at the edge, or about left and right. Only the published protocols, whose scores must
compare with their authors', crop and flip.
"""

import math
from typing import Any

from selfsight.data.sets.image_set import Splits
from selfsight.data.views.transforms import WHOLE_VIEW
from selfsight.models.tasks import find_task
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.task import Task
from selfsight.utils.log import log
from selfsight.utils.settings.config_file import bundled_recipe
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.run import StartingPoint

CROPS = ("crop_min", "crop_pct", "crop_mode")
IMAGENET_SIZED = 1_000_000  # images; the published recipes were made for so many
PUBLISHED_RECIPES = ("finetune_", "lincls_")  # how their names start


def views_of_own_images(task: type[Task]) -> dict[str, Any]:
    """The defaults of the flags for crops and flips."""
    crops = {} if issubclass(task, DenseTask) else WHOLE_VIEW | {"crop_min": 0.6}
    return crops | {"hflip": 0.0} | {flag: task.recipe[flag] for flag in (*CROPS, "hflip") if flag in task.recipe}


def with_views_of_task(sources: Sources, start: StartingPoint) -> Sources:
    task = find_task(sources["task"])
    if issubclass(task, DenseTask):
        if sources.is_given("crop_pct") and sources["crop_pct"] != 1:
            log.warning(f"--task {sources['task']} evaluates the whole image, so --crop_pct has no effect.")
        sources = sources.clear("crop_pct").override(crop_pct=1.0)  # which exports pass on
    is_knn = "knn" in sources and sources.is_given("knn") and sources["knn"]
    if (sources["eval"] and not is_knn) or (issubclass(task, Classify) and _keeps_protocol(sources, start)):
        return sources  # A trained head sees images as it did in training.
    views = views_of_own_images(task)
    if issubclass(task, Classify) and sources.is_given("crop_pct"):  # that asks for a centre crop
        del views["crop_mode"]
    # The crops of an encoder's weights were meant for ImageNet, and those of the recipes in configs/ for classes.
    sources = sources.without(Source.WEIGHTS, views)
    if bundled_recipe(sources["config"]) and sources.source("task") != Source.CONFIG:
        sources = sources.without(Source.CONFIG, [flag for flag in CROPS if flag in task.recipe])
    return sources.add(Source.RECIPE, **views)


def _keeps_protocol(sources: Sources, start: StartingPoint) -> bool:
    is_published = (bundled_recipe(sources["config"]) or "").startswith(PUBLISHED_RECIPES)
    return is_published or count_images(sources, start) >= IMAGENET_SIZED


def count_images(sources: Sources, start: StartingPoint) -> float:
    """Of the training set. Infinity where no recipe has to suit it."""
    return len(splits.train) if (splits := own_splits(sources, start)) else math.inf


def own_splits(sources: Sources, start: StartingPoint) -> Splits | None:
    """The user's data, where defaults may follow from it: not for a built-in set, nor on a resume."""
    if start.opener is None or start.is_resumed or sources["dataset"] != "custom":
        return None
    return start.opener.open(sources)
