"""What a resumed run takes from its checkpoint, and which changes it refuses."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from selfsight.data.readers.builtin import BUILT_IN
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.paths import RECIPES
from selfsight.utils.runs.checkpoint import Checkpoint, DataRecord
from selfsight.utils.settings.config_file import find_config
from selfsight.utils.settings.settings import Scope, Settings, Source, show
from selfsight.utils.setup.inputs import height_and_width

# For each edition of the files in configs/, the flags in which it differs from the one before. A job script names its
# recipe again at every restart, and an upgrade between two must not change the run.
RECIPE_REVISIONS = {
    2: ("max_batch_per_gpu", "interpolation", "drop_path", "decay_all", "min_lr", "lr_scheduler", "lr_milestones")
}
RECIPE_EDITION = max(RECIPE_REVISIONS)
CURE = "Use the checkpoint's, or start a new run from its weights with --pretrained and another --output_dir."


def inherit(settings: Settings, checkpoint: Checkpoint, script: str) -> None:
    """Flags that the command leaves out keep the values that the run had."""
    if checkpoint.run.script != script:
        raise UserError(
            f"--resume names a checkpoint of main_{checkpoint.run.script}.py, and this is main_{script}.py. "
            "Use --pretrained to start from its weights."
        )
    not_inherited = settings.in_scope(Scope.LAUNCH | Scope.MACHINE)
    saved = {flag: value for flag, value in _settings_of(checkpoint, settings).items() if flag not in not_inherited}
    if settings.eval and "root" in settings.given:  # other images are to be evaluated, not the run's own again
        saved.pop("val_root", None)
    if settings.peek("dataset") not in (None, saved["dataset"]) and saved["dataset"] in BUILT_IN:
        saved.pop("root", None)
    effective = saved["batch_size"] * saved["grad_accumulate"]
    for flag, other in (("batch_size", "grad_accumulate"), ("grad_accumulate", "batch_size")):
        if flag in settings.given and effective % settings.peek(flag) == 0:
            saved[other] = effective // settings.peek(flag)
    if not settings.eval:
        _require_same_model(settings, saved)
    _keep_the_runs_recipe(settings, saved, recipe_edition(checkpoint))
    settings.offer(Source.CHECKPOINT, **saved)


def recipe_edition(checkpoint: Checkpoint | None) -> int:
    return checkpoint.run.recipe_edition if checkpoint else RECIPE_EDITION


def _settings_of(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    """A run that lacks a flag began before the flag, or its default, was saved, and so ran with the default."""
    if unknown := [flag for flag in checkpoint.run.settings if flag not in settings]:
        raise UserError(f"The checkpoint has --{unknown[0]}, which this script lacks. Use the code that began the run.")
    shapes = settings.in_scope(Scope.FIXED)  # where these are absent, they do not apply
    defaults = {flag: settings.default(flag) for flag in settings.names if flag not in shapes}
    return {flag: value for flag, value in defaults.items() if value is not None} | checkpoint.run.settings


def _keep_the_runs_recipe(settings: Settings, saved: Mapping[str, Any], edition: int) -> None:
    if not (settings.config and find_config(settings.config).resolve().parent == RECIPES):
        return
    revised = [flag for number, flags in RECIPE_REVISIONS.items() if number > edition for flag in flags]
    for flag in revised:
        if settings.source(flag) == Source.CONFIG and settings.peek(flag) != saved.get(flag):
            log.info(f"This run began before its recipe had --{flag} {show(settings.peek(flag))}, and goes on without.")
            settings.withdraw(flag)
            settings.adjust(**{flag: saved.get(flag)})


def _require_same_model(settings: Settings, saved: Mapping[str, Any]) -> None:
    for flag in settings.in_scope(Scope.FIXED):
        if settings.source(flag) <= Source.CHECKPOINT:
            continue
        value = height_and_width(settings.peek(flag)) if flag == "img_size" else settings.peek(flag)
        if value != saved.get(flag, settings.default(flag) if flag in ("model_args", "task") else value):
            raise UserError(
                f"The checkpoint has --{flag} {show(saved.get(flag))}, and this command {show(value)}. {CURE}"
            )
    if isinstance(base_lrs := settings.peek("base_lr"), list) and len(base_lrs) != len(saved["base_lr"]):
        raise UserError(f"The checkpoint has heads for --lr {show(saved['base_lr'])}, not {show(base_lrs)}. {CURE}")


def check_data(
    settings: Settings,
    data: DataRecord,
    classes: Sequence[str],
    checkpoint: Checkpoint,
    describe_change: Callable[[], str],
) -> bool:
    """Returns whether the run goes on with other images than it had."""
    before = checkpoint.run.data
    if data.fingerprint == before.fingerprint:
        require_same_stream(settings, data, checkpoint)
        if before.sizes not in (None, data.sizes):
            log.warning("Training files have the same names as before, but other sizes: they have been replaced.")
        return False
    counts = f"The checkpoint was trained on {before.images} images, and this command has {data.images} images."
    change = describe_change() or "Their names or labels differ."
    is_same_head = checkpoint.run.script == "pretrain" or checkpoint.run.classes[: len(classes)] == list(classes)
    if not (settings.accept_changed_data and is_same_head):
        cure = (
            "Restore them, or go on with --accept_changed_data." if is_same_head else f"The classes differ too. {CURE}"
        )
        raise UserError(f"{counts} {change} {cure}")
    require_same_stream(settings, before, checkpoint)
    log.warning(f"{counts} {change} It goes on with its optimiser's state, in another order of images.")
    if data.held_out_of:
        log.warning(
            "The held-out tenth is drawn anew, and now has images that were trained on. Its scores will flatter."
        )
    return True


def require_same_stream(settings: Settings, data: DataRecord, checkpoint: Checkpoint) -> None:
    """The step is the clock only while it stands for the same samples."""
    saved, before = checkpoint.run.settings, checkpoint.run.data
    if data.fingerprint != before.fingerprint:
        old, new = (
            f"{values.get('root') or values['dataset']} ({facts.images} images, fingerprint {facts.fingerprint})"
            for values, facts in ((saved, before), (settings.as_dict(), data))
        )
        raise UserError(f"The checkpoint was trained on {old}, and this command has {new}. {CURE}")
    batches = [values["batch_size"] * values["grad_accumulate"] for values in (saved, settings.as_dict())]
    if batches[0] != batches[1]:
        raise UserError(
            f"The checkpoint has an effective batch of {batches[0]}, and this command {batches[1]}. "
            f"Make --batch_size × --grad_accumulate equal {batches[0]}."
        )


def log_changes(settings: Settings, checkpoint: Checkpoint) -> None:
    saved = _settings_of(checkpoint, settings)
    for flag, value in storable(settings).items():
        if value != saved.get(flag):
            log.info(f"  --{flag} was {show(saved.get(flag))} and is now {show(value)}")


def storable(settings: Settings) -> dict[str, Any]:
    """What a checkpoint and config.yaml hold. Paths are absolute, so that the run repeats from any folder."""
    launch, paths = settings.in_scope(Scope.LAUNCH), settings.in_scope(Scope.INPUT_PATH)
    return {
        flag: os.path.abspath(value) if flag in paths and os.path.exists(value) else value
        for flag, value in settings.as_dict().items()
        if flag not in launch
    }
