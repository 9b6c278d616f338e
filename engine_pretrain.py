"""From settings to a pre-training method, with its teacher and its views; and --eval of one."""

import os
import sys
from pathlib import Path

import cv2
import numpy as np

from selfsight.data.readers.builtin import BUILT_IN
from selfsight.data.views import VIEWS
from selfsight.data.views.transforms import Transform
from selfsight.models.encoders.build import EncoderSpec, build_encoder, family
from selfsight.models.methods import METHOD_FLAGS, default_method, find_method
from selfsight.models.methods.masking import MaskedMethod
from selfsight.models.methods.teachers import FrozenTeacher
from selfsight.models.objective import Method, Normalise
from selfsight.models.weights.formats import add_what_the_name_tells
from selfsight.models.weights.loading import load_encoder, load_method
from selfsight.models.weights.weights import Weights
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.monitor import Monitor
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.settings.settings import Settings, Source
from selfsight.utils.settings.settings import show as show_value
from selfsight.utils.setup.inputs import chosen_dataset, read_weights
from selfsight.utils.setup.run import Run

NO_DECODER = (
    "--eval needs weights with their decoder. Give --pretrained or --resume a whole checkpoint. For the k-NN accuracy "
    "of an encoder alone, use main_lincls.py --eval --knn."
)


def settle_method(run: Run) -> type[Method]:
    settings, weights = run.settings, run.weights
    if settings.peek("teacher"):
        settings.offer(settings.source("teacher"), method="distill")
    settings.offer(Source.WEIGHTS, method=weights and _method_of(weights, settings))
    settings.offer(Source.RECIPE, method=default_method(settings.model))
    kind = find_method(settings.method)
    settings.refuse(METHOD_FLAGS - set(kind.flags), because_of="method")
    if settings.eval and weights and issubclass(kind, MaskedMethod) and not weights.method_state:
        raise UserError(NO_DECODER)  # before a method that the user never chose can find fault with the model
    offered = weights.method_settings if weights and weights.method == settings.method else {}
    if settings.peek("decoder") in (None, offered.get("decoder")):  # else their decoder's sizes do not apply
        settings.offer(
            Source.WEIGHTS, **{flag: value for flag, value in offered.items() if flag not in kind.of_one_run}
        )
    if weights is None and run.resumed is None and family(settings.model) == "vit":
        settings.offer(Source.RECIPE, model_args=kind.model_args)
    return kind


def _method_of(weights: Weights, settings: Settings) -> str | None:
    """A DINOv2 encoder goes on with DINOv2, unless the command has a flag of another method and none of DINOv2's."""
    if weights.method != "dinov2" and not (weights.method is None and settings.model.endswith("_dinov2")):
        return weights.method
    given = settings.given & METHOD_FLAGS
    return None if given and given.isdisjoint(find_method("dinov2").flags) else "dinov2"


def offer_teachers_input(settings: Settings) -> None:
    """A teacher that was trained here on grey, deep or chosen bands tells how to read the images."""
    if not (settings.teacher and Path(settings.teacher).exists()) or chosen_dataset(settings) in BUILT_IN:
        return
    weights = read_weights(settings.teacher, verify=False)
    io = weights.io
    if not weights.is_own:
        return
    if (bands := settings.peek("bands")) and bands != io.bands:
        is_of_all_bands = len(io.value_range or ()) == 2
        settings.offer(Source.TEACHER, value_range=io.value_range if is_of_all_bands else None)
    elif settings.peek("img_dim") in (None, io.img_dim):
        settings.offer(Source.TEACHER, img_dim=io.img_dim, bands=io.bands, value_range=io.value_range)


def load_teacher(settings: Settings, world: World) -> FrozenTeacher:
    """At its own size and with its own statistics, in the aspect ratio of --img_size."""
    if not (settings.teacher.startswith("hf") or Path(settings.teacher.removeprefix("local-dir:")).exists()):
        needs_labels = " A run keeps an encoder_best only with labels." if "encoder_best" in settings.teacher else ""
        raise UserError(
            f"The teacher {settings.teacher} does not exist. Give --teacher its place, or hf-hub:OWNER/NAME."
            + needs_labels
        )
    weights = world.in_turn(lambda: read_weights(settings.teacher, verify=world.is_main))
    model = settings.teacher_model or weights.io.model
    if model is None:
        raise UserError(f"{settings.teacher} does not say which model it is for. Name it with --teacher_model.")
    if "model" in weights.guessed and not settings.teacher_model:
        log.warning(f"{settings.teacher} does not name its model. The guess is {model}; --teacher_model names another.")
    family(model)
    add_what_the_name_tells(weights, model, weights.io.model_args)
    io, own_channels = weights.io, weights.io.img_dim or weights.channels(model) or 3
    if "mean" in weights.guessed:
        log.warning(
            f"{settings.teacher} does not say how its images were normalised. ImageNet's statistics are a guess."
        )
    for flag in ("value_range", "bands"):
        if weights.is_own and getattr(io, flag) != getattr(settings, flag):
            log.warning(f"The teacher was trained with --{flag} {show_value(getattr(io, flag))}, and sees this run's.")
    own_side = 224 if weights.method == "dinov2" and not weights.is_own else min(io.img_size or [224])
    settings.offer(Source.RECIPE, teacher_size=own_side)
    unit, scale = io.patch_size or (16 if "patch16" in model else 1), settings.teacher_size / min(settings.img_size)
    height, width = (max(round(side * scale / unit), 1) * unit for side in settings.img_size)
    channels = own_channels if settings.img_dim == 1 else settings.img_dim
    spec = EncoderSpec(model, (height, width), channels, io.patch_size, io.pool, model_args=io.model_args)
    encoder = build_encoder(spec)
    load_encoder(encoder, spec, weights, keep_head=False).print(weights)
    mean, std = (
        [*values] if len(values) == channels else [float(np.mean(values))] for values in (io.mean or (), io.std or ())
    )
    log.info(f"Teacher: {model} at {channels} × {height} × {width}, mean {mean}, std {std}")
    return FrozenTeacher(encoder, spec, Normalise(mean, std))


def check_teacher(teacher: FrozenTeacher, resumed: Checkpoint | None) -> dict[str, str]:
    """Returns what a checkpoint records about it."""
    digest = teacher.digest()
    if resumed and resumed.run.teacher != digest:
        raise UserError(
            f"This run began with another teacher than --teacher now holds: {resumed.run.settings['teacher']}, as it "
            "was then. Give that one, or start a new run with the student as --pretrained and "
            "the new --teacher."
        )
    return {"teacher": digest}


def build_method(
    kind: type[Method],
    spec: EncoderSpec,
    settings: Settings,
    weights: Weights | None,
    teacher: FrozenTeacher | None = None,
) -> Method:
    """Weights of the same method bring their decoder or projector too."""
    encoder = build_encoder(spec, settings.drop_path)
    report = load_encoder(encoder, spec, weights) if weights else None
    if report is None:
        kind.initialise(encoder, settings.as_dict())
    method = kind.create(
        encoder, spec, Normalise(settings.mean, settings.std), settings.as_dict() | {"teacher": teacher}
    )
    is_whole = False
    if weights and report:
        if weights.method == settings.method:
            load_method(method, spec, weights, report)
            is_whole = not report.fresh
        report.print(weights)
    if settings.eval and (weights is None or (method.mask_cells and not is_whole)):
        raise UserError(NO_DECODER)
    return method


def training_view(method: Method, spec: EncoderSpec, settings: Settings) -> Transform:
    view = VIEWS[method.views]
    return settings.section(view, **{"size": spec.img_size} | method.view_options())


def evaluate_weights(run: Run, method: Method, monitor: Monitor) -> None:
    """--eval: the pictures and the k-NN accuracy, without training."""
    run.claim_folder()
    run.record_evaluation(monitor.measure(method.to(run.job.compute.device).eval(), "of these weights"))
    picture = monitor.draw(method, "eval", 0, 0)
    if run.settings.show and picture:
        show(picture)


def show(path: Path) -> None:
    has_screen = sys.platform != "linux" or "DISPLAY" in os.environ  # without one, OpenCV's Qt aborts the process
    try:
        if has_screen:
            cv2.imshow("selfsight", cv2.imread(str(path)))
            cv2.waitKey(0)
            return
    except cv2.error:
        pass
    log.warning(f"--show needs a screen and opencv-python, which the headless build is not. Open {path} instead.")
