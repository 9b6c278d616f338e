"""Fine-tuning, from the command's flags to `fit`."""

import copy
from functools import partial

from selfsight.data.views.auto_augment import parse_policy
from selfsight.data.views.transforms import AugmentedView, Transform
from selfsight.data.views.weak_and_strong import WeakAndStrong
from selfsight.models.encoders.build import EncoderSpec, build_encoder, family
from selfsight.models.encoders.lr_decay import lr_scales
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.segment import Segment
from selfsight.models.tasks.supervised import BlocksClassifier, Classifier, HeadedModel, Supervised
from selfsight.models.tasks.task import Task
from selfsight.models.tasks.unimatch import UniMatch
from selfsight.models.weights.stored_head import load_for_task
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.settings.script_flags import FinetuneSettings
from selfsight.utils.settings.sources import Sources
from selfsight.utils.setup.checks import CheckedData, check_model
from selfsight.utils.setup.inputs import encoder_spec, normalisation, pooling, random_view
from selfsight.utils.setup.partial import TrainingViews, freeze_trunk, plan_views
from selfsight.utils.setup.rules.few_labels import has_closed_form
from selfsight.utils.setup.rules.tasks import fine_tuning_rules
from selfsight.utils.setup.run import Run, Script
from selfsight.utils.setup.start import start_run
from selfsight.utils.setup.training import Training, build_training, fit
from selfsight.utils.supervised.cross_validation import CrossValidator
from selfsight.utils.supervised.evaluation import evaluate, task_loader
from selfsight.utils.supervised.final_scores import finish
from selfsight.utils.supervised.head_start import HeadStart
from selfsight.utils.supervised.labelled import build_task, describe_model
from selfsight.utils.supervised.scoring import Scoring
from selfsight.utils.supervised.splitting import open_labelled
from selfsight.utils.supervised.unlabelled import with_pool, with_unlabelled

SCRIPT = Script("finetune", FinetuneSettings, fine_tuning_rules, subfolder="finetune")
FEW_STEPS = 20


def finetune(sources: Sources, stop: StopRequest) -> None:
    with start_run(SCRIPT, sources, stop) as run:
        settings = run.settings
        if settings.run.eval:
            evaluate(run)
            return

        data = open_labelled(run)
        task = build_task(run, data.train)
        is_closed_form = has_closed_form(settings.labels.task, settings.closed_form)
        if is_closed_form or isinstance(task, Segment):
            data = with_pool(run, data)
        head = "blocks" if is_closed_form else task.fine_tuning_head
        model, spec = build_model(run, task, head, has_pool=data.pool is not None)
        check_model(run, model, spec, "fine-tuning")

        loader, metric, view = task_loader(run, task), settings.labels.metric, training_view(settings, task)
        start = HeadStart(data, loader) if is_closed_form else None
        if start and not (run.resumed or settings.run.dry_run):
            start.fit(model, data.train)
        template = None if data.folds is None else copy.deepcopy(model)
        views = plan_views(
            run, model, data.train, view, rep_aug=settings.rep_aug, of_folds=loader if template else None
        )
        prepare = partial(prepare_training, views)
        training = prepare(run, model, data)
        loader.workers = run.workers  # the training batches may have lowered them
        if run.weights and not (run.resumed or is_closed_form):
            warn_of_few_steps(run, training.trainer.schedule.total_steps)

        batches_of = partial(loader.batches, label="evaluation")
        of_folds = views.cache.evaluation_batches if views.cache else batches_of
        folds, fit_head = None, start.fit if start else None
        if template:
            folds = CrossValidator(run, data, template, prepare, loader, of_folds, metric, "fine-tuning", fit_head)
        validation = Validation(loader, data.val, metric, batches_of) if data.val else None
        scoring = Scoring(metric, data, validation, folds, start)
        description = describe_model(run, task, data.train, spec.pool, head)
        finish(run, data, fit(run, training, data, scoring, description, views.cache), loader)
        views.clear_cache()


def warn_of_few_steps(run: Run[FinetuneSettings], steps: int) -> None:
    """Unless the user chose the effective batch. A smaller --batch_size alone still accumulates to the default."""
    batch, is_given = run.settings.batch, run.sources.is_given
    is_chosen = is_given("grad_accumulate") or (is_given("batch_size") and batch.grad_accumulate == 1)
    if steps < FEW_STEPS and not is_chosen:
        log.warning(
            f"With the default effective batch of {batch.effective}, this run takes only {steps} optimiser steps, so "
            "it may learn next to nothing. Use --config few_labels, a smaller --batch_size with --grad_accumulate 1, "
            "or a higher --max_epoch."
        )


def prepare_training(
    views: TrainingViews, run: Run[FinetuneSettings], model: Supervised, data: CheckedData
) -> Training:
    """For the run itself, or for a fold."""
    settings, batches = run.settings, views.batches(run, data)
    if isinstance(model, UniMatch):
        batches = with_unlabelled(batches, run, data, WeakAndStrong.like(views.view))
    scales = layer_lr_scales(model, settings)
    return build_training(run, model, batches, settings.base_lr, lr_scales=scales, is_fine_tuning=True)


def build_model(
    run: Run[FinetuneSettings], task: Task, head: str | None, *, has_pool: bool
) -> tuple[Supervised, EncoderSpec]:
    """`head` is a key of HEADS, or None for the classifier within timm's model."""
    settings = run.settings
    spec = encoder_spec(settings, pool=choose_pooling(run, head), num_classes=0 if head else len(task.names))
    encoder, normalise = build_encoder(spec, settings.drop_path), normalisation(settings.images)
    map_head = build_head(head, encoder, spec, len(task.names)) if head else None
    if run.weights:
        load_for_task(run.weights, encoder, spec, map_head, task, settings.labels.task)
    model: Supervised
    if map_head:
        kind = BlocksClassifier if head == "blocks" else UniMatch if has_pool else HeadedModel
        model = kind(encoder, normalise, task, head=map_head, spec=spec)
    else:
        model = Classifier(encoder, normalise, task)
    model.mixer = task.mixer(settings.rep_aug)
    model.encoder_frozen_until = settings.freeze_encoder
    model.freezes_norm = settings.freeze_norm and settings.encoder.is_pretrained
    freeze_trunk(run, model)
    return model, spec


def choose_pooling(run: Run[FinetuneSettings], head: str | None) -> str | None:
    encoder = run.settings.encoder
    if run.resumed:
        return run.resumed.run.pool
    if head == "blocks":  # as a probe's, since the fit comes before any training
        return pooling(encoder.pool, run.weights, average="norm_avg")
    if head:  # it reads the patches after the final norm, which a ViT that averages them lacks
        return "token" if family(encoder.model) == "vit" else None
    return pooling(encoder.pool, run.weights, average="avg")


def layer_lr_scales(model: Supervised, settings: FinetuneSettings) -> dict[str, float]:
    scales = lr_scales(model.encoder, settings.layer_decay, prefix="encoder.")
    return scales | {name: scales.get(name, 1.0) * settings.encoder_lr for name in model.body_parameters()}


def training_view(settings: FinetuneSettings, task: Task) -> Transform:
    images = settings.images
    own = {"policy": parse_policy(settings.aa or ""), "reprob": settings.reprob, "mean": images.mean, "std": images.std}
    return task.training_view(random_view(AugmentedView, images, settings.crops, **own), images.img_dim)
