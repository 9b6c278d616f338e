"""Rules for --unlabelled, --closed_form, and for what --config few_labels means where there is no closed form."""

import math

from selfsight.models.tasks import find_task
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.segment import Segment
from selfsight.utils.errors import UserError
from selfsight.utils.settings.config_file import bundled_recipe
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.setup.run import StartingPoint

EPOCHS, HEAD_ALONE = 20, 0.4
DENSE_STEPS = 200  # that a new head for masks or depth needs, however few the images


def has_closed_form(task: str, flag: bool | None) -> bool:
    return bool(flag) and issubclass(find_task(task), Classify)


def with_few_labels(sources: Sources, start: StartingPoint) -> Sources:
    name, task = sources["task"], find_task(sources["task"])
    if sources["unlabelled"] and not issubclass(task, Classify | Segment):
        raise UserError(
            f"--task {name} cannot learn from --unlabelled. Leave it out, and first adapt the encoder to those images "
            "with main_pretrain.py --config adapt."
        )
    if not issubclass(task, Classify):
        if sources["closed_form"] and sources.source("closed_form") == Source.COMMAND_LINE:
            raise UserError(f"--closed_form does not apply to --task {name}. Leave it out.")
        sources = sources.clear("closed_form")
    elif sources["unlabelled"] and not sources["eval"]:
        sources = sources if start.is_resumed else sources.add(Source.RECIPE, closed_form=True)
        if not sources["closed_form"]:
            raise UserError(
                "Learning from --unlabelled needs the closed-form head, which this run does not have. Start a new run "
                "with --closed_form."
            )
    if bundled_recipe(sources["config"]) != "few_labels" or has_closed_form(name, sources["closed_form"]):
        return sources
    sources = sources.without(Source.CONFIG, ["max_epoch", "eval_epoch"])
    if start.is_resumed or sources["eval"]:
        return sources
    epochs = _dense_epochs(sources, start) if issubclass(task, DenseTask) else EPOCHS
    return sources.add(Source.CONFIG, max_epoch=epochs, eval_epoch=math.ceil(epochs / 4), freeze_encoder=HEAD_ALONE)


def _dense_epochs(sources: Sources, start: StartingPoint) -> int:
    """With unlabelled images, an epoch is a pass over those."""
    assert start.opener
    labelled, batch = len(start.opener.open(sources).train), sources["batch_size"] * sources["grad_accumulate"]
    uses_pool = issubclass(find_task(sources["task"]), Segment)
    unlabelled = sum(map(len, start.opener.open_unlabelled(sources)[0])) if uses_pool else 0
    steps = max(DENSE_STEPS, EPOCHS * (labelled // batch))
    return math.ceil(steps / max(labelled // batch, unlabelled // batch, 1))
