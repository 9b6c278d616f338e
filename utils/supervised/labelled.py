"""The task of a labelled set, and the fit of its targets to a trained head."""

from dataclasses import replace

from timm.data import ImageNetInfo

from selfsight.data.sets.class_lists import find_class_list
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.pixel_targets import Masks
from selfsight.models.tasks import find_task
from selfsight.models.tasks.task import Task
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import TaskRecord
from selfsight.utils.settings.declaration import Scope, field_names
from selfsight.utils.settings.input_flags import TaskFlags
from selfsight.utils.settings.script_flags import SupervisedSettings
from selfsight.utils.setup.run import Run
from selfsight.utils.setup.training import Description

SupervisedRun = Run[SupervisedSettings]


def build_task(run: SupervisedRun, train: ImageSet) -> Task:
    kind = find_task(run.settings.labels.task)
    names, options = _output_names(train, run.settings.data.num_classes), run.sources.resolve(kind.Options)
    if run.resumed and run.resumed.run.task and kind.learns_in_state:
        return kind(names, run.resumed.run.task["state"], options)
    assert train.targets
    return kind(names, kind.study(train.targets.to_study(), names, options) | train.targets.state(), options)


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


def in_order_of(images: ImageSet, weights: Weights, outputs: int) -> ImageSet:
    """With its targets in the order of the weights' `outputs`."""
    if images.labels is not None:
        return _in_classes_of_head(images, weights, outputs)
    if isinstance(images.targets, Masks) and not (
        images.index.is_drawn or find_class_list(images.index, images.targets.files()[:1].tolist())
    ):
        return images  # Nothing names their classes, so their numbers hold.
    return replace(images, targets=images.targets and images.targets.in_order(weights.classes or (), "the model"))


def _output_names(train: ImageSet, num_classes: int | None) -> list[str]:
    """The data's, and then those of the spare outputs of --num_classes, which must not repeat a folder called 3."""
    own = list(train.classes)
    if num_classes is None or num_classes == len(own):
        return own
    if train.labels is None:
        raise UserError(
            f"--num_classes {num_classes} does not match the {len(own)} outputs that the data needs. Leave it out."
        )
    if not train.numbered:
        log.warning(
            f"--num_classes is {num_classes}, and the data has {len(own)} classes. The other outputs stay unused."
        )
    spare = [str(number) for number in range(len(own), num_classes)]
    return own + ([f"unused_{name}" for name in spare] if set(spare) & set(own) else spare)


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
    synsets = ImageNetInfo().label_names()  # the folders of ImageNet-1k, in the order of every classifier for it
    if classes == len(synsets) and set(images.classes) <= set(synsets):
        return images.in_classes(synsets, "the classifier")
    raise UserError(
        f"None of the data's {len(images.classes)} class names is among the classifier's {classes}, so they cannot be "
        "matched. Name the folders of --root by the classifier's indices, from 0, or give a list file with those "
        "indices as labels."
    )
