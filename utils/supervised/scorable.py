"""Finds before training that a set can give no score, which its first evaluation would find after."""

import warnings

import numpy as np
import torch

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.table_targets import MultiLabels
from selfsight.models.tasks import find_task
from selfsight.models.tasks.multilabel import MultiLabel
from selfsight.models.tasks.task import Task
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.records import joined, metrics_of, record_of
from selfsight.utils.log import log
from selfsight.utils.supervised.labelled import SupervisedRun

TRIED_AT_ONCE = 1024  # images


def require_scorable(run: SupervisedRun, train: ImageSet, scored: ImageSet, title: str) -> None:
    if not run.job.world.is_main or run.opener.is_first_edition:
        return
    assert train.targets and scored.targets
    kind = find_task(run.settings.labels.task)
    options = run.sources.resolve(kind.Options)
    task = kind(train.classes, kind.study(train.targets.to_study(), train.classes, options), options)
    try:
        task.require_scorable(scored.targets, len(scored), title)
        if not (scored.pixel_targets or isinstance(task, MultiLabel)):  # Those have said all, and have many outputs.
            _require_metric(task, scored, run.settings.labels.metric, title)
    except UserError as error:
        if title != "held-out":
            raise
        raise UserError(
            f"{error} Instead of holding out a tenth of the images, you can give --folds 5 to score every image, or "
            "give --val_root."
        ) from None
    if isinstance(scored.targets, MultiLabels) and (rare := int((scored.targets.counts() == 0).any(0).sum())):
        log.info(
            f"{rare} of the {len(task.names)} labels have no positive or no negative example among the {title} images, "
            "so they get no score."
        )


def _require_metric(task: Task, scored: ImageSet, metric: str, title: str) -> None:
    """Scores random outputs, which finds any metric that these targets leave undefined."""
    assert scored.targets
    parts, generator = [], torch.Generator().manual_seed(0)
    for start in range(0, len(scored), TRIED_AT_ONCE):
        log.debug("trying the metric")
        targets = torch.as_tensor(scored.targets.of_batch(range(start, min(start + TRIED_AT_ONCE, len(scored)))))
        found = record_of(task, torch.randn(len(targets), len(task.names), generator=generator), targets)
        parts.append({key: value.numpy() for key, value in found.items()})
    with warnings.catch_warnings(action="ignore"):  # of a mean over nothing
        value = metrics_of(task, joined(parts)).get(metric, np.nan)
    if not np.isfinite(value):
        raise UserError(
            f"The {len(scored)} {title} images can give no {metric}: they lack known targets, or the classes that this "
            "metric needs. Label more of them, or choose another --metric."
        )
