"""--eval of a fine-tuned or probed model, and the parts of evaluation that training shares."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from selfsight.data.sets.pixel_targets import Masks
from selfsight.models.tasks.task import Task
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.scores import Scored, log_scores
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import EVAL_REPORTS, EVAL_SCORES, SCORES, list_checkpoints
from selfsight.utils.setup.batches import evaluation_loader
from selfsight.utils.setup.checks import check_pixels
from selfsight.utils.setup.inputs import centre_view, pooling
from selfsight.utils.setup.trained import load_trained
from selfsight.utils.supervised.final_scores import write_scores
from selfsight.utils.supervised.labelled import SupervisedRun, in_order_of
from selfsight.utils.supervised.splitting import open_to_evaluate

CPU_BATCH = 32  # Progress is logged between batches, and on a CPU a recipe's 256 images may take minutes.


def task_loader(run: SupervisedRun, task: Task) -> EvaluationLoader:
    images = run.settings.images
    return evaluation_loader(run, task.evaluation_view(centre_view(images), images.img_dim))


def evaluate(run: SupervisedRun) -> None:
    """--eval: the model that the weights hold, on the validation and test sets."""
    settings, weights = run.settings, run.weights
    if weights is None:
        raise UserError("--eval needs weights. Give --pretrained, or --resume with a checkpoint.")
    has_own_head = weights.task and weights.task["head"]
    outputs = len(weights.classes or ()) if has_own_head else weights.head_size(settings.encoder.model)
    if not outputs:
        raise UserError(
            f"{weights.source} has no classifier to evaluate. Train one, or use main_lincls.py --eval --knn."
        )
    if settings.data.num_classes not in (None, outputs):
        raise UserError(f"--num_classes {settings.data.num_classes} does not match the head's {outputs}. Leave it out.")
    if weights.task_name != settings.labels.task:
        raise UserError(
            f"These weights are for --task {weights.task_name}. Leave out --task, or train a head for yours."
        )

    sets, left_out = open_to_evaluate(run, weights)
    sets = {role: in_order_of(images, weights, outputs) for role, images in sets.items()}
    first = next(iter(sets.values()))
    check_pixels(run, *sets.values())
    pool = weights.pool if first.pixel_targets else pooling(settings.encoder.pool, weights, average="avg")
    trained = load_trained(settings, weights, pool=pool)
    if first.labels is not None:  # a classifier's classes may go by the data's names
        trained = replace(trained, classes=first.classes)
    model, (height, width) = trained.objective().to(run.job.compute.device), settings.images.size
    count = sum(map(len, sets.values()))
    log.info(f"Data: {settings.data.root or settings.data.dataset}, {count} images to evaluate at {height} × {width}")
    for images in sets.values():
        if isinstance(images.targets, Masks):
            log.info(images.targets.describe_rule())
    run.claim_folder()

    folder, loader, metric, scores = run.job.folder, task_loader(run, model.task), settings.labels.metric, {}
    if run.job.compute.device.type == "cpu" and not run.sources.is_given("batch_size"):
        loader.batch_size = min(loader.batch_size, CPU_BATCH)
    for role, images in sets.items():
        validation = Validation(loader, images, metric, partial(loader.batches, label="evaluation"))
        validation.lists_classes = images is first
        evaluation = validation.of([("model", model)])
        if images is first:
            run.record_evaluation(evaluation.metrics)
        if folder.writes:
            scored = Scored(model.task, evaluation.records, images, left_out.get(role, 0))
            scores[role] = scored.report(folder, EVAL_REPORTS[0 if images is first else 1])
            log_scores(role.capitalize(), scores[role], metric)
    write_evaluation(run, scores)


def write_evaluation(run: SupervisedRun, scores: Mapping[str, Any]) -> None:
    """A run's own scores stay as they are."""
    folder = run.job.folder
    write_scores(folder, scores, EVAL_SCORES if list_checkpoints(folder.path) else SCORES)
