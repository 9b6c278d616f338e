"""Labelled data and its evaluation, for fine-tuning and for probing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import Index
from selfsight.data.sets.labels import other_task
from selfsight.data.sets.pixel_pairing import require_same_classes
from selfsight.data.sets.split_checks import (
    warn_about_classes_for_unknown,
    warn_about_one_sided_labels,
    warn_about_shared_files,
    warn_about_shared_groups,
    warn_about_training_images,
    warn_about_unnamed_groups,
)
from selfsight.data.views.auto_augment import parse_policy
from selfsight.data.views.transforms import AugmentedView, Transform
from selfsight.models.encoders.build import EncoderSpec, build_encoder, family
from selfsight.models.encoders.lr_decay import lr_scales
from selfsight.models.objective import Normalise
from selfsight.models.tasks import TASKS, find_task
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.supervised import Classifier, HeadedModel, Supervised
from selfsight.models.tasks.task import Task
from selfsight.models.weights.loading import load_encoder
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import BEST
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.progress import Progress
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.settings.declaration import field_names
from selfsight.utils.settings.settings import Settings, Source
from selfsight.utils.setup.inputs import chosen_pool, encoder_spec, load_trained, open_data
from selfsight.utils.setup.run import Run
from selfsight.utils.spreadsheet import write_csv

# How targets are read. An evaluation of the result takes these over.
TARGET_FLAGS = ("label_column", "group_column", "label_separator", "depth_scale", "depth_range", "scale_to")


def settle_task(run: Run) -> type[Task]:
    """An evaluation takes the task, and how its targets are read, from the weights."""
    settings, own = run.settings, run.weights and run.weights.task
    if settings.eval and own:
        settings.offer(Source.WEIGHTS, task=own["name"], **own["flags"])
    settings.offer(Source.DEFAULT, task="classify")
    kind = find_task(settings.task)
    others = {flag for other in TASKS.values() for flag in field_names(other.Options)} - {*field_names(kind.Options)}
    others = {flag for flag in {*others, *kind.refuses} if flag in settings}
    if kind.fine_tuning_head:
        if settings.source("crop_pct") >= Source.CONFIG and settings.peek("crop_pct") != 1:
            log.warning(f"--task {settings.task} evaluates the whole image, so --crop_pct has no effect.")
        settings.replace(crop_pct=1.0)  # which exports pass on
    is_off = [flag for flag in others if settings.peek(flag) in (0, "none")]  # as a recipe for any task may have them
    settings.withdraw(*is_off)
    settings.refuse(others, because_of="task")
    # The crops of an encoder's weights, and those of our recipes, were meant for classes.
    crops = [flag for flag in ("crop_min", "crop_pct", "crop_mode") if flag in kind.recipe]
    if not settings.eval:
        settings.decline(Source.WEIGHTS, crops)
    if settings.config and not Path(settings.config).exists() and settings.source("task") != Source.CONFIG:
        settings.decline(Source.CONFIG, crops)
    if kind.kind != "class":
        settings.offer(Source.RECIPE, metric=next(iter(kind.directions)))
    if settings.peek("metric") not in (None, *kind.directions):
        raise UserError(f"--task {settings.task} has no --metric {settings.metric}. Use {', '.join(kind.directions)}.")
    return kind


def own_flags(settings: Settings, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A task's recipe serves both scripts."""
    return {flag: value for flag, value in recipe.items() if flag in settings}


def settle_recipe(run: Run) -> None:
    """Of fine-tuning. The way of pooling waits for `build_model`."""
    settings, task = run.settings, settle_task(run)
    recipe = own_flags(settings, task.fine_tuning_recipe(settings.model))
    recipe.pop("pool", None)
    if not (run.weights or run.resumed or settings.eval):
        log.warning("No --pretrained weights: training from scratch.")
        recipe |= {"layer_decay": 1.0, "encoder_lr": None}  # they protect what the early layers have learnt
    run.apply_recipe(recipe)
    settings.offer(Source.RECIPE, eval_epoch=max(settings.max_epoch // 20, 1))  # each one keeps a checkpoint
    settings.offer(Source.RECIPE, loss="bce" if settings.optimizer == "lamb" else "ce")
    settings.adjust(rep_aug=max(settings.peek("rep_aug"), 1))
    per_rank = settings.batch_size // run.job.world.size
    if (settings.mixup or settings.cutmix) and settings.rep_aug > 1 and per_rank < 3 * settings.rep_aug:
        log.warning(
            f"With {per_rank} images on a rank and --rep_aug {settings.rep_aug}, some are mixed with a copy of "
            f"themselves. Put {3 * settings.rep_aug} or more on a rank, or use --rep_aug 1."
        )


@dataclass(frozen=True)
class LabelledData:
    train: ImageSet
    val: ImageSet
    is_8_bit: bool
    description: dict[str, Any]  # for the checkpoint
    task: Task

    @property
    def classes(self) -> list[str]:
        return self.description["classes"]

    def describe(self, spec: EncoderSpec, head: str | None) -> dict[str, Any]:
        task = self.description["task"] | {"head": head}
        is_plain = task["name"] == "classify" and not (head or task["flags"])
        return self.description | {"pool": spec.pool, "task": None if is_plain else task}


def build_model(run: Run, data: LabelledData) -> tuple[Supervised, EncoderSpec]:
    settings, weights, task, classes = run.settings, run.weights, data.task, data.classes
    default = None if task.fine_tuning_head else task.fine_tuning_recipe(settings.model).get("pool")
    pool = (
        "token"
        if task.fine_tuning_head and family(settings.model) == "vit"
        else chosen_pool(settings, weights, default=default, average="avg")
    )
    spec = encoder_spec(
        settings,
        pool=run.resumed.run.pool if run.resumed else pool,
        num_classes=0 if task.fine_tuning_head else len(classes),
    )
    encoder, normalise = build_encoder(spec, settings.drop_path), Normalise(settings.mean, settings.std)
    if weights:
        is_same_task = weights.task_name == settings.task and task.reuses_head
        with_head = (
            weights.with_classes(classes, spec.model) if is_same_task and weights.head_size(spec.model) else None
        )
        load_encoder(encoder, spec, with_head or weights, keep_head=with_head is not None).print(weights)
        if not with_head and weights.head_size(spec.model) == len(classes):
            log.info("  Its classifier has the right size, but does not name the data's classes, so it starts fresh.")
    model: Supervised
    if task.fine_tuning_head:
        model = HeadedModel(
            encoder, normalise, task, head=build_head(task.fine_tuning_head, encoder, spec, len(classes)), spec=spec
        )
    else:
        model = Classifier(encoder, normalise, task)
    model.mixer = task.mixer(settings.rep_aug)
    model.encoder_frozen_until = settings.freeze_encoder
    model.freezes_norm = bool(settings.freeze_norm) and settings.pretrained not in (None, "random")
    return model, spec


def lr_factors(model: Supervised, settings: Settings) -> dict[str, float]:
    factors = lr_scales(model.encoder, settings.layer_decay, prefix="encoder.")
    return factors | {name: factors.get(name, 1.0) * settings.encoder_lr for name in model.body_parameters()}


def training_view(settings: Settings, data: LabelledData) -> Transform:
    view = settings.section(
        AugmentedView,
        size=tuple(settings.img_size),
        policy=parse_policy(settings.aa or ""),
        reprob=settings.reprob or 0,
    )
    return data.task.training_view(view, settings.img_dim)


def open_labelled(run: Run) -> LabelledData:
    settings = run.settings
    kind = find_task(settings.peek("task") or "classify")
    splits = open_data(settings, run.job.world, kind=kind.kind)
    train, held_out_of = _require_labels(splits.train), None
    if kind.kind == "class":
        _check_classes(train, is_meant=settings.is_set("task"))
    if splits.val is None:
        held_out_of = train.fingerprint()
        train, val = _hold_out(run, train)
    else:
        val = _require_labels(splits.val)
        warn_about_shared_groups(train, val)
    if run.job.world.is_main:
        warn_about_shared_files(train, val)
    if kind.kind == "labels":
        warn_about_one_sided_labels(val, "validation")
    train = train.fraction(settings.label_fraction)
    description = run.check_data(train, val, held_out_of)
    settings.offer(Source.DATA, num_classes=len(train.classes))
    if kind.kind != "class" and settings.num_classes != len(train.classes):
        raise UserError(
            f"--num_classes {settings.num_classes} does not match the {len(train.classes)} of the data. Leave it out."
        )
    description["classes"] += _spare_classes(train, settings)
    is_8_bit = run.inspect(train, val)
    task = kind(
        description["classes"], _task_state(run, kind, train, description["classes"]), settings.section(kind.Options)
    )
    flags = {
        flag: value
        for flag in TARGET_FLAGS
        if (value := settings.as_dict().get(flag)) is not None
        and (
            flag in field_names(kind.Options)
            or flag == "group_column"
            or (kind.kind != "class" and flag == "label_column")
        )
    }
    assert train.targets
    flags |= train.targets.inferred_flags()
    description["task"] = {"name": settings.peek("task") or "classify", "state": task.state, "flags": flags}
    return LabelledData(train, val, is_8_bit, description, task)


def _spare_classes(train: ImageSet, settings: Settings) -> list[str]:
    """The names of the outputs beyond the data's classes. None may repeat that of a folder called 3."""
    names = [str(number) for number in range(len(train.classes), settings.num_classes)]
    if names and not train.numbered:
        log.warning(
            f"--num_classes is {settings.num_classes}, and the data has {len(train.classes)}. Some stay unused."
        )
    return [f"unused_{name}" for name in names] if set(names) & set(train.classes) else names


def _task_state(run: Run, kind: type[Task], train: ImageSet, names: list[str]) -> dict[str, Any]:
    if run.resumed and run.resumed.run.task and kind.learns_in_state:
        return run.resumed.run.task["state"]  # its head has learnt in these units
    assert train.targets
    return kind.study(train.targets.sample(), names, run.settings.section(kind.Options))


def _check_classes(train: ImageSet, *, is_meant: bool) -> None:
    if len(train.classes) < 2:
        raise UserError(f"The data has only the class {train.classes[0]!r}. Telling classes apart needs two.")
    is_from_table = isinstance(train.source, Index) and train.source.tables.labels
    if is_from_table and not is_meant and (other := other_task(train.classes)):
        raise UserError(
            f"The label {other[0]!r} looks like no class. Give --task {other[1]}, or --task classify if it is one."
        )
    warn_about_classes_for_unknown(train)
    used = np.count_nonzero(np.bincount(train.labels)) if train.labels is not None else 0
    if train.numbered and len(train.classes) > 1.25 * used + 5:
        log.warning(
            f"Whole numbers are class indices, so {used} different labels make a head of {len(train.classes):,} "
            "classes. For amounts, such as ages, give --task regress; write codes as names, such as c7."
        )


def _hold_out(run: Run, whole: ImageSet) -> tuple[ImageSet, ImageSet]:
    train, val = whole.hold_out()
    if not val:
        raise UserError("No class has two images or groups, so none can be held out for validation. Give --val_root.")
    how = "of whole groups" if whole.groups is not None else "class-balanced" if whole.labels is not None else "random"
    log.info(f"There is no validation set, so a fixed tenth is held out: {len(val)} images, {how}.")
    warn_about_unnamed_groups(whole)

    def write_split() -> None:
        is_held = np.isin(whole.rows, val.rows)
        rows = ((whole.name(item), "val" if is_held[item] else "train") for item in range(len(whole)))
        if path := run.job.folder.write_optional(
            "split.csv", Role.SPLIT, lambda file: write_csv(file, ("path", "split"), rows)
        ):
            log.info(f"Split: {path}")

    if not run.resumed or run.settings.accept_changed_data:
        run.by_products.append(write_split)
    return train, val


def _require_labels(images: ImageSet) -> ImageSet:
    if images.targets is None:
        raise UserError(f"Labels are needed. {images.why_unlabelled}")
    return images


def report_best(run: Run, progress: Progress) -> None:
    if best := progress.best:
        weights, metric = "EMA" if best.weights == "ema" else "online", best.metric
        name, path = "Acc@1" if metric == "acc1" else metric, run.job.folder.path / BEST
        log.info(f"Best {name} {best.value:.3f}, at epoch {best.epoch} with the {weights} weights: {path}")
        if run.job.folder.writes and not run.job.folder.report_files():
            log.info("This folder has no report of it. --eval with that checkpoint writes one.")


def evaluate_only(run: Run) -> None:
    """--eval: the classifier that the weights hold, on the validation set."""
    settings, job, weights = run.settings, run.job, run.weights
    if weights is None:
        raise UserError("--eval needs weights. Give --pretrained, or --resume with a checkpoint.")
    classes = len(weights.classes or ()) if weights.task and weights.task["head"] else weights.head_size(settings.model)
    if not classes:
        raise UserError(
            f"{weights.source} has no classifier to evaluate. Train one, or use main_lincls.py --eval --knn."
        )
    if settings.num_classes not in (None, classes):
        raise UserError(f"--num_classes {settings.num_classes} does not match the head's {classes}. Leave it out.")
    if (own := weights.task["name"] if weights.task else "classify") != (settings.peek("task") or "classify"):
        raise UserError(f"These weights are for --task {own}. Leave out --task, or train a head for yours.")

    splits = open_data(settings, job.world, weights.classes or (), find_task(own).kind)
    val = _require_labels(splits.val or splits.train)
    if splits.val is None and weights.held_out_of == val.fingerprint():
        val = val.hold_out()[1]
        log.info("These weights were trained on the same data, so only the tenth that was held out is evaluated.")
    elif weights.held_out_of and job.world.is_main:
        for file in RunFolder(Path(weights.source).parent, writes=False).manifest.listed(Role.SPLIT)[-1:]:
            warn_about_training_images(val, file)
    if val.labels is not None:
        val = _in_classes_of_head(val, weights, classes)
    elif val.targets and not val.pixel_targets:
        val = replace(val, targets=val.targets.in_order(weights.classes or (), "the model"))
    elif find_task(own).kind == "mask":
        require_same_classes(val, weights.classes or (), "the model")
    run.inspect(val)
    pool = weights.pool if bool(val.pixel_targets) else chosen_pool(settings, weights, default=None, average="avg")
    trained = load_trained(settings, weights, pool=pool)
    model = (replace(trained, classes=val.classes) if val.labels is not None else trained).objective()
    height, width = settings.img_size
    log.info(f"Data: {settings.root or settings.dataset}, {len(val)} images to evaluate at {height} × {width}")
    run.claim_folder()
    passes = EvaluationLoader.of(settings, job, model.task)
    validation = Validation(
        job, val, lambda: passes.batches(val, "evaluation"), settings.metric, settings.img_size, (), "report_eval"
    )
    evaluation = validation.of([("model", model.to(job.compute.device))])
    evaluation.report()
    run.record_evaluation(evaluation.metrics)


def _in_classes_of_head(images: ImageSet, weights: Weights, classes: int) -> ImageSet:
    if len(images.classes) > classes:
        raise UserError(
            f"The data has {len(images.classes)} classes, and the classifier {classes}. Fine-tune it first."
        )
    numbers, names = [str(number) for number in range(classes)], weights.classes
    if names and set(images.classes) <= set(names):
        return images.in_classes(names, "the classifier")
    if images.numbered or set(images.classes) <= set(numbers):  # folders 0 to 11 are indices too
        if not (images.numbered or weights.is_own):
            log.info("The classes are named by numbers, which are taken for the classifier's indices.")
        if images.numbered or not (weights.is_own and names):
            return images.in_classes(numbers, "the classifier").with_classes(names or numbers)
    # Others' names may be descriptions, as ImageNet's are, of what the folders name by a code.
    if names not in (None, numbers) and (weights.is_own or set(images.classes) & set(names or ())):
        return images.in_classes(names or numbers, "the classifier")
    if len(images.classes) < classes:
        raise UserError(
            f"The classifier names none of the data's {len(images.classes)} classes among its {classes}, so they "
            "cannot be matched. Give a list file with class indices."
        )
    log.warning(
        f"The classifier does not name the data's classes, so it is taken to have them in sorted order: "
        f"{', '.join(images.classes[:3])} and so on. For another order, give a list file with class indices."
    )
    return images
