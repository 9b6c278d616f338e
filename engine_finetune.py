"""Fine-tuning, from the command's flags to `fit`; and --eval of a fine-tuned or probed model."""

from dataclasses import replace

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.auto_augment import parse_policy
from selfsight.data.views.transforms import AugmentedView, Transform
from selfsight.models.encoders.build import EncoderSpec, build_encoder, family
from selfsight.models.encoders.lr_decay import lr_scales
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.supervised import Classifier, HeadedModel, Supervised
from selfsight.models.tasks.task import Task
from selfsight.models.weights.loading import load_encoder
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import BEST
from selfsight.utils.runs.progress import Progress
from selfsight.utils.settings.script_flags import FinetuneSettings, SupervisedSettings
from selfsight.utils.settings.sources import Sources
from selfsight.utils.setup.batches import evaluation_loader, training_batches
from selfsight.utils.setup.checks import check_model, check_pixels
from selfsight.utils.setup.inputs import centre_view, encoder_spec, normalisation, pooling, random_view
from selfsight.utils.setup.labelled import build_task, describe_model, open_labelled, open_to_evaluate
from selfsight.utils.setup.run import Run, Script
from selfsight.utils.setup.start import start_run
from selfsight.utils.setup.task_rules import fine_tuning_rules
from selfsight.utils.setup.trained import load_trained
from selfsight.utils.setup.training import build_training, fit

SCRIPT = Script("finetune", FinetuneSettings, fine_tuning_rules, subfolder="finetune")


def finetune(sources: Sources, stop: StopRequest) -> None:
    with start_run(SCRIPT, sources, stop) as run:
        settings = run.settings
        if settings.run.eval:
            evaluate(run)
            return

        data = open_labelled(run)
        task = build_task(run, data.train)
        model, spec = build_model(run, task)
        check_model(run, model, spec, "fine-tuning")

        batches = training_batches(run, data, training_view(settings, task), settings.rep_aug)
        scales = layer_lr_scales(model, settings)
        training = build_training(run, model, batches, settings.base_lr, lr_scales=scales, is_fine_tuning=True)
        assert data.val
        description = describe_model(run, task, data.train, spec.pool, task.fine_tuning_head)
        report_best(run, fit(run, training, data, build_validation(run, task, data.val), description))


def build_model(run: Run[FinetuneSettings], task: Task) -> tuple[Supervised, EncoderSpec]:
    settings, head = run.settings, task.fine_tuning_head
    if run.resumed:
        pool = run.resumed.run.pool
    elif head:  # it reads the patches after the final norm, which a ViT that averages them lacks
        pool = "token" if family(settings.encoder.model) == "vit" else None
    else:
        pool = pooling(settings.encoder.pool, run.weights, average="avg")
    spec = encoder_spec(settings, pool=pool, num_classes=0 if head else len(task.names))
    encoder, normalise = build_encoder(spec, settings.drop_path), normalisation(settings.images)
    if weights := run.weights:
        outputs, is_same_task = weights.head_size(spec.model), weights.task_name == settings.labels.task
        with_head = (
            weights.with_classes(task.names, spec.model) if outputs and is_same_task and task.reuses_head else None
        )
        load_encoder(encoder, spec, with_head or weights, keep_head=with_head is not None).print(weights)
        if not with_head and outputs == len(task.names):
            log.info("  Its classifier has the right size, but does not name the data's classes, so it starts fresh.")
    model: Supervised
    if head:
        model = HeadedModel(encoder, normalise, task, head=build_head(head, encoder, spec, len(task.names)), spec=spec)
    else:
        model = Classifier(encoder, normalise, task)
    model.mixer = task.mixer(settings.rep_aug)
    model.encoder_frozen_until = settings.freeze_encoder
    model.freezes_norm = settings.freeze_norm and settings.encoder.is_pretrained
    return model, spec


def layer_lr_scales(model: Supervised, settings: FinetuneSettings) -> dict[str, float]:
    scales = lr_scales(model.encoder, settings.layer_decay, prefix="encoder.")
    return scales | {name: scales.get(name, 1.0) * settings.encoder_lr for name in model.body_parameters()}


def training_view(settings: FinetuneSettings, task: Task) -> Transform:
    images = settings.images
    own = {"policy": parse_policy(settings.aa or ""), "reprob": settings.reprob, "mean": images.mean, "std": images.std}
    return task.training_view(random_view(AugmentedView, images, settings.crops, **own), images.img_dim)


def build_validation(run: Run[SupervisedSettings], task: Task, val: ImageSet) -> Validation:
    settings = run.settings
    loader = evaluation_loader(run, task.evaluation_view(centre_view(settings.images), settings.images.img_dim))
    return Validation(loader, val, settings.labels.metric, report_name="report_eval" if settings.run.eval else "report")


def report_best(run: Run, progress: Progress) -> None:
    if best := progress.best:
        weights, metric = "EMA" if best.weights == "ema" else "online", best.metric
        name, path = "Acc@1" if metric == "acc1" else metric, run.job.folder.path / BEST
        log.info(f"Best {name} {best.value:.3f}, at epoch {best.epoch} with the {weights} weights: {path}")
        if run.job.folder.writes and not run.job.folder.report_files():
            log.info("This folder has no report of it. --eval with that checkpoint writes one.")


def evaluate(run: Run[SupervisedSettings]) -> None:
    """--eval: the model that the weights hold, on the validation set."""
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

    val = open_to_evaluate(run, weights, outputs)
    check_pixels(run, val)
    pool = weights.pool if val.pixel_targets else pooling(settings.encoder.pool, weights, average="avg")
    trained = load_trained(settings, weights, pool=pool)
    if val.labels is not None:  # a classifier's classes may go by the data's names
        trained = replace(trained, classes=val.classes)
    model, (height, width) = trained.objective().to(run.job.compute.device), settings.images.size
    log.info(
        f"Data: {settings.data.root or settings.data.dataset}, {len(val)} images to evaluate at {height} × {width}"
    )
    run.claim_folder()
    evaluation = build_validation(run, model.task, val).of([("model", model)])
    evaluation.report()
    run.record_evaluation(evaluation.metrics)
