"""From --teacher to a frozen network."""

from pathlib import Path

import numpy as np

from selfsight.models.encoders.build import EncoderSpec, build_encoder, family
from selfsight.models.methods import METHODS
from selfsight.models.methods.teachers import FrozenTeacher, TeacherOptions
from selfsight.models.objective import Normalise
from selfsight.models.weights.formats import add_what_the_name_tells
from selfsight.models.weights.guesses import undecided_flags
from selfsight.models.weights.loading import load_encoder
from selfsight.models.weights.weights import Weights
from selfsight.utils.cluster.distributed import World
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.settings.input_flags import ImageFlags
from selfsight.utils.settings.sources import show
from selfsight.utils.setup.inputs import read_weights


def load_teacher(
    options: TeacherOptions, images: ImageFlags, world: World, *, is_resumed: bool = False
) -> tuple[FrozenTeacher, int]:
    """At its own size and with its own statistics, in the aspect ratio of --img_size. Also returns that short side."""
    weights, model = _read_teacher(options, world)
    if not is_resumed:  # a run goes on with the teacher that it had, which its checksum vouches for
        _require_no_guess(weights, model, options)
    _compare_inputs(weights, images, must_agree=options.teacher.startswith("hf") and not is_resumed)
    io, side = weights.io, options.teacher_size or _own_side(weights)
    unit, scale = io.patch_size or (16 if "patch16" in model else 1), side / min(images.size)
    height, width = (max(round(length * scale / unit), 1) * unit for length in images.size)
    channels = (io.img_dim or weights.channels(model) or 3) if images.img_dim == 1 else images.img_dim
    spec = EncoderSpec(model, (height, width), channels, io.patch_size, io.pool, model_args=io.model_args)
    encoder = build_encoder(spec)
    load_encoder(encoder, spec, weights, keep_head=False).print(weights)
    mean, std = (
        [*values] if len(values) == channels else [float(np.mean(values))] for values in (io.mean or (), io.std or ())
    )
    log.info(f"Teacher: {model} at {channels} × {height} × {width}, mean {mean}, std {std}")
    return FrozenTeacher(encoder, spec, Normalise(mean, std)), side


def require_same_teacher(digest: str, resumed: Checkpoint | None) -> None:
    if resumed and resumed.run.teacher != digest:
        raise UserError(
            "--teacher now holds other weights than this run began with, which came from "
            f"{resumed.run.settings['teacher']}. Give the original teacher, or start a new run with the student as "
            "--pretrained and the new --teacher."
        )


def _read_teacher(options: TeacherOptions, world: World) -> tuple[Weights, str]:
    """Its weights, and the name of their model."""
    if not (options.teacher.startswith("hf") or Path(options.teacher.removeprefix("local-dir:")).exists()):
        needs_labels = " A run keeps an encoder_best only with labels." if "encoder_best" in options.teacher else ""
        raise UserError(
            f"The teacher {options.teacher} does not exist. Give --teacher its path, or hf-hub:OWNER/NAME."
            + needs_labels
        )
    weights = world.in_turn(lambda: read_weights(options.teacher, verify=world.is_main))
    model = options.teacher_model or weights.io.model
    if model is None:
        raise UserError(f"{options.teacher} does not say which model it is for. Name it with --teacher_model.")
    family(model)
    add_what_the_name_tells(weights, model, weights.io.model_args)
    return weights, model


def _require_no_guess(weights: Weights, model: str, options: TeacherOptions) -> None:
    """How its own images were cropped does not matter to a teacher."""
    undecided = undecided_flags(weights, model)
    if "model" in undecided and not options.teacher_model:
        raise UserError(f"{weights.source} {undecided['model']}. Name it with --teacher_model.")
    if "mean" in undecided:
        raise UserError(
            f"{weights.source} {undecided['mean']}. Give --teacher_model a timm name with its tag, or store the mean "
            "and std with the teacher's weights by tools.export --mean --std."
        )


def _compare_inputs(weights: Weights, images: ImageFlags, *, must_agree: bool) -> None:
    """A teacher on disk has given these flags their defaults. One from the hub was not yet there to do so."""
    io = weights.io
    for flag, own, given in (("value_range", io.value_range, images.value_range), ("bands", io.bands, images.bands)):
        if weights.is_own and tuple(own or ()) != (given or ()):
            if must_agree and not given:
                raise UserError(
                    f"The teacher was trained with --{flag} {show(own)}. Give the same, or the --{flag} that suits "
                    "your images."
                )
            log.warning(
                f"The teacher was trained with --{flag} {show(own)}, but gets its images with this run's --{flag}."
            )


def _own_side(weights: Weights) -> int:
    method = None if weights.is_own else METHODS.get(weights.method or "")
    return (method and method.published_size) or min(weights.io.img_size or [224])
