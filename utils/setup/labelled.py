"""Labelled data for fine-tuning and probing: its validation set, its task, and its fit to a trained head."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.labels import other_task
from selfsight.data.sets.pixel_pairing import require_same_classes
from selfsight.data.sets.pixel_targets import Masks
from selfsight.data.sets.split_checks import (
    warn_about_classes_for_unknown,
    warn_about_one_sided_labels,
    warn_about_shared_files,
    warn_about_shared_groups,
    warn_about_training_images,
    warn_about_unnamed_groups,
)
from selfsight.models.tasks import find_task
from selfsight.models.tasks.task import Task
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import TaskRecord
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.settings.declaration import Scope, field_names
from selfsight.utils.settings.input_flags import TaskFlags
from selfsight.utils.settings.script_flags import SupervisedSettings
from selfsight.utils.setup.checks import CheckedData, check_data
from selfsight.utils.setup.inputs import open_data
from selfsight.utils.setup.run import Run
from selfsight.utils.setup.training import Description

SupervisedRun = Run[SupervisedSettings]


def open_labelled(run: SupervisedRun) -> CheckedData:
    """Without a validation set, a tenth is held out."""
    splits = _open_for_task(run)
    train, whole = _require_labels(splits.train), None
    if train.labels is not None:
        _check_classes(train, is_meant=run.sources.is_set("task"))
    if splits.val is None:
        whole, (train, val) = train, _hold_out(train)
    else:
        val = _require_labels(splits.val)
        warn_about_shared_groups(train, val)
    if run.job.world.is_main:
        warn_about_shared_files(train, val)
    warn_about_one_sided_labels(val, "validation")
    return check_data(run, train.fraction(run.settings.labels.label_fraction), val, whole)


def build_task(run: SupervisedRun, train: ImageSet) -> Task:
    kind = find_task(run.settings.labels.task)
    names, options = _output_names(train, run.settings.data.num_classes), run.sources.resolve(kind.Options)
    if run.resumed and run.resumed.run.task and kind.learns_in_state:
        return kind(names, run.resumed.run.task["state"], options)
    assert train.targets
    return kind(names, kind.study(train.targets.sample(), names, options), options)


def describe_model(run: SupervisedRun, task: Task, train: ImageSet, pool: str | None, head: str | None) -> Description:
    """With the flags by which the result predicts, and reads the targets of an evaluation, as it did here."""
    assert train.targets
    columns = ["group_column"] if train.labels is not None else ["label_column", "group_column"]
    for_training = run.sources.in_scope(Scope.THIS_RUN | Scope.FINE_TUNING)
    options = [flag for flag in field_names(task.Options) if flag in run.sources and flag not in for_training]
    values = {flag: run.sources[flag] for flag in (*columns, *options)}
    flags = {flag: value for flag, value in values.items() if value is not None} | train.targets.inferred_flags()
    record = TaskRecord(name=run.settings.labels.task, state=task.state, flags=flags, head=head)
    is_plain = record["name"] == TaskFlags.task and not (head or flags)
    return Description(task.names, pool, None if is_plain else record, inferred={"num_classes": len(task.names)})


def open_to_evaluate(run: SupervisedRun, weights: Weights, outputs: int) -> ImageSet:
    """The validation set, with its targets in the order of the weights' `outputs`."""
    names, splits = weights.classes or (), _open_for_task(run, weights.classes or ())
    val = _require_labels(splits.val or splits.train)
    if splits.val is None and weights.held_out_of == val.fingerprint():
        val = val.hold_out()[1]
        log.info("These weights were trained on the same data, so only the tenth that was held out is evaluated.")
    elif weights.held_out_of and run.job.world.is_main:
        for file in RunFolder(Path(weights.source).parent, writes=False).manifest.listed(Role.SPLIT)[-1:]:
            warn_about_training_images(val, file)
    if val.labels is not None:
        return _in_classes_of_head(val, weights, outputs)
    if isinstance(val.targets, Masks):
        require_same_classes(val, names, "the model")
    return replace(val, targets=val.targets and val.targets.in_order(names, "the model"))


def _open_for_task(run: SupervisedRun, known_classes: Collection[str] = ()) -> Splits:
    kind = find_task(run.settings.labels.task)
    targets = run.sources.resolve(kind.Options).for_reading()
    return open_data(run.settings.data, run.job.world, kind.kind, targets, known_classes)


def _output_names(train: ImageSet, num_classes: int | None) -> list[str]:
    """The data's, and then those of the spare outputs of --num_classes, which must not repeat a folder called 3."""
    own = list(train.classes)
    if num_classes is None or num_classes == len(own):
        return own
    if train.labels is None:
        raise UserError(f"--num_classes {num_classes} does not match the {len(own)} of the data. Leave it out.")
    if not train.numbered:
        log.warning(f"--num_classes is {num_classes}, and the data has {len(own)}. Some stay unused.")
    spare = [str(number) for number in range(len(own), num_classes)]
    return own + ([f"unused_{name}" for name in spare] if set(spare) & set(own) else spare)


def _check_classes(train: ImageSet, *, is_meant: bool) -> None:
    if len(train.classes) < 2:
        raise UserError(f"The data has only the class {train.classes[0]!r}. Telling classes apart needs two.")
    if train.has_table_labels and not is_meant and (other := other_task(train.classes)):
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


def _hold_out(whole: ImageSet) -> tuple[ImageSet, ImageSet]:
    train, val = whole.hold_out()
    if not val:
        raise UserError("No class has two images or groups, so none can be held out for validation. Give --val_root.")
    how = "of whole groups" if whole.groups is not None else "class-balanced" if whole.labels is not None else "random"
    log.info(f"There is no validation set, so a fixed tenth is held out: {len(val)} images, {how}.")
    warn_about_unnamed_groups(whole)
    return train, val


def _require_labels(images: ImageSet) -> ImageSet:
    if images.targets is None:
        raise UserError(f"Labels are needed. {images.why_unlabelled}")
    return images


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
