"""What a resumed run takes from its checkpoint, and which changes it refuses."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from selfsight.data.readers.builtin import BUILT_IN
from selfsight.models.tasks import find_task
from selfsight.models.tasks.classify import Classify
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Checkpoint, DataRecord
from selfsight.utils.settings.config_file import bundled_recipe
from selfsight.utils.settings.declaration import Scope
from selfsight.utils.settings.input_flags import ViewFlags
from selfsight.utils.settings.sources import Source, Sources, show
from selfsight.utils.settings.training_flags import TrainingSettings

# For each edition of the files in configs/, the flags in which it differs from the one before. A job script names its
# recipe again at every restart, and an upgrade between two must not change the run.
RECIPE_REVISIONS = {
    2: ("max_batch_per_gpu", "interpolation", "drop_path", "decay_all", "min_lr", "lr_scheduler", "lr_milestones"),
    3: ("train_blocks", "fixed_views", "closed_form"),
    4: ("keep_checkpoints",),
}
RECIPE_EDITION = max(RECIPE_REVISIONS)
# A run that lacks one of these had its default.
ALWAYS_APPLY = ("model_args", "task", "folds", "train_blocks", "lora_rank", "closed_form")
# No weight and no score depends on these.
BOOKKEEPING = ("tfboard", "wandb", "keep_checkpoints")
MICRO_BATCHES = ("batch_size", "grad_accumulate", "max_batch_per_gpu")
LENGTH = ("max_epoch", "eval_epoch")
CURE = (
    "Use what the checkpoint was trained with, or start a new run from its weights with --pretrained and another "
    "--output_dir."
)
NEW_EXPERIMENT = "A new experiment needs another --output_dir."


def inherit(sources: Sources, checkpoint: Checkpoint, script: str) -> Sources:
    """Flags that the command leaves out keep the values that the run had."""
    if checkpoint.run.script != script:
        raise UserError(
            f"--resume names a checkpoint of main_{checkpoint.run.script}.py, and this is main_{script}.py. "
            "Use --pretrained to start from its weights."
        )
    not_inherited = sources.in_scope(Scope.LAUNCH | Scope.MACHINE)
    saved = {flag: value for flag, value in _settings_of(checkpoint, sources).items() if flag not in not_inherited}
    if sources["eval"] and sources.is_given("root"):  # other images are to be evaluated, not the run's own again
        saved = {flag: value for flag, value in saved.items() if flag not in ("val_root", "test_root", "unlabelled")}
    if sources["dataset"] not in (None, saved["dataset"]) and saved["dataset"] in BUILT_IN:
        saved.pop("root", None)
    effective = saved["batch_size"] * saved["grad_accumulate"]
    for flag, other in (("batch_size", "grad_accumulate"), ("grad_accumulate", "batch_size")):
        if sources.is_given(flag) and effective % sources[flag] == 0:
            saved[other] = effective // sources[flag]
    sources = _without_later_revisions(sources, saved, checkpoint.run.recipe_edition)
    _require_same_start(sources, saved)
    if not sources["eval"]:
        _require_same_model(sources, saved)
    return sources.add(Source.CHECKPOINT, **saved)


def _settings_of(checkpoint: Checkpoint, sources: Sources) -> dict[str, Any]:
    """A run that lacks a flag began before the flag, or its default, was saved, and so ran with the default."""
    if unknown := [flag for flag in checkpoint.run.settings if flag not in sources]:
        raise UserError(
            f"The checkpoint has --{unknown[0]}, which this script lacks. Use the code and the --plugin that began the "
            "run."
        )
    shapes = sources.in_scope(Scope.FIXED)  # where these are absent, they do not apply
    defaults = {flag: value for flag, value in sources.layers[Source.DEFAULT].items() if flag not in shapes}
    return defaults | checkpoint.run.settings


def _without_later_revisions(sources: Sources, saved: Mapping[str, Any], edition: int) -> Sources:
    if not (bundled_recipe(sources["config"])):
        return sources
    for flag in (flag for number, flags in RECIPE_REVISIONS.items() if number > edition for flag in flags):
        if flag in sources and sources.source(flag) == Source.CONFIG and sources[flag] != saved.get(flag):
            log.info(
                f"This run began before its recipe had --{flag} {show(sources[flag])}, so it keeps its earlier value."
            )
            sources = sources.clear(flag).override(**{flag: saved.get(flag)})
    return sources


def _require_same_start(sources: Sources, saved: Mapping[str, Any]) -> None:
    """A job script adds --resume auto to every command, so that alone does not say that the folder's run is meant."""
    differing = []
    if sources.is_given("pretrained") and not _are_same_weights(sources["pretrained"], saved.get("pretrained")):
        differing.append("pretrained")
    if sources["resume"] == "auto" and not sources["eval"]:
        differing += [
            flag for flag in ("seed", "start_epoch") if sources.is_given(flag) and sources[flag] != saved[flag]
        ]
    if differing:
        raise UserError(
            f"The run that --resume finds began with {_contrast(differing, saved, sources)}. {NEW_EXPERIMENT} To go on "
            f"with that run, leave out --{differing[0]}."
        )


def _are_same_weights(given: str, saved: str | None) -> bool:
    """By their place. A resume does not read them, and a pre-training may have replaced or removed them since."""
    given, saved = (source.removeprefix("local-dir:") for source in (given, saved or "random"))
    has_moved_with_project = not os.path.exists(saved) and saved.endswith(os.sep + os.path.normpath(given))
    return has_moved_with_project or os.path.realpath(given) == os.path.realpath(saved)


def _contrast(flags: Sequence[str], saved: Mapping[str, Any], sources: Sources) -> str:
    return "; ".join(f"--{flag} {show(saved.get(flag))}, and this command has {show(sources[flag])}" for flag in flags)


def _require_same_model(sources: Sources, saved: Mapping[str, Any]) -> None:
    for flag in filter(sources.is_given, sources.in_scope(Scope.FIXED)):
        if flag == "closed_form" and not issubclass(find_task(saved.get("task", "classify")), Classify):
            continue  # a recipe has it for classes, and other tasks do not store it
        value = list(sources.resolve(ViewFlags).size) if flag == "img_size" else sources[flag]
        if value != saved.get(flag, sources.flags[flag].default if flag in ALWAYS_APPLY else value):
            raise UserError(
                f"The checkpoint has --{flag} {show(saved.get(flag))}, and this command {show(value)}. {CURE}"
            )
    if isinstance(base_lrs := sources["base_lr"], list) and len(base_lrs) != len(saved["base_lr"]):
        raise UserError(f"The checkpoint has heads for --lr {show(saved['base_lr'])}, not {show(base_lrs)}. {CURE}")


def require_scores_to_follow(sources: Sources, checkpoint: Checkpoint) -> None:
    """Refuses new settings that config.yaml would credit with a score that the old ones have reached."""
    saved, progress = _settings_of(checkpoint, sources), checkpoint.progress
    # Other checks compare the model's shape, the effective batch, and what the paths lead to.
    exempt = {*sources.in_scope(Scope.MACHINE | Scope.FIXED | Scope.INPUT_PATH), *BOOKKEEPING, *MICRO_BATCHES}
    changed = [
        flag
        for flag, value in storable(sources).items()
        if flag not in exempt and sources.is_given(flag) and value != saved.get(flag, False)
    ]
    is_finished = progress.needs_no_training or progress.epoch == sources["max_epoch"]
    if changed and is_finished:
        raise UserError(f"This run has already finished. It has {_contrast(changed, saved, sources)}. {NEW_EXPERIMENT}")
    chosen = chosen_flags(sources) if is_finished and sources["resume"] == "auto" else []
    if chosen and (left_out := [flag for flag in checkpoint.run.chosen or () if flag not in chosen]):
        raise UserError(
            f"This run has already finished. It was given --{left_out[0]} {show(saved.get(left_out[0]))}, which this "
            f"command lacks. {NEW_EXPERIMENT} For that run's results, give only --resume auto and its --output_dir."
        )
    if progress.cross_validation and (changed := [flag for flag in changed if flag not in LENGTH]):
        raise UserError(f"This run was cross-validated with {_contrast(changed, saved, sources)}. {NEW_EXPERIMENT}")


def chosen_flags(sources: Sources) -> list[str]:
    """Those of a command that could begin a run, and that its result depends on. None if it names no data."""
    given = set(sources.layers.get(Source.COMMAND_LINE, ()))
    if not given & {"root", "dataset", "config"}:
        return []
    if not bundled_recipe(sources["config"]):
        given.update(sources.layers.get(Source.CONFIG, ()))
    return sorted(given.difference(sources.in_scope(Scope.LAUNCH | Scope.MACHINE), BOOKKEEPING, MICRO_BATCHES))


def check_data(
    settings: TrainingSettings,
    data: DataRecord,
    classes: Sequence[str],
    checkpoint: Checkpoint,
    describe_change: Callable[[], str],
) -> bool:
    """Returns whether the run goes on with other images than it had."""
    before = checkpoint.run.data
    if data.fingerprint != before.fingerprint:
        counts = f"The checkpoint was trained on {before.images} images, and this command has {data.images} images."
        change = f"{counts} {describe_change() or 'Their names or labels differ.'}"
    elif before.sizes not in (None, data.sizes) or before.contents not in (None, data.contents):
        change = "Training files have the same names as before, but other contents: they have been replaced."
    else:
        _require_same_batch(settings, checkpoint)
        return False
    if obstacle := _obstacle_to_other_data(data, classes, checkpoint):
        raise UserError(f"{change} {obstacle} {CURE}")
    if not settings.run.accept_changed_data:
        raise UserError(f"{change} Restore them, or go on with --accept_changed_data.")
    _require_same_batch(settings, checkpoint)
    log.info(f"{change} The run goes on with its optimiser's state.")
    return True


def _obstacle_to_other_data(data: DataRecord, classes: Sequence[str], checkpoint: Checkpoint) -> str:
    if not (checkpoint.run.method or checkpoint.run.classes[: len(classes)] == list(classes)):
        return "The classes differ too."
    if checkpoint.progress.cross_validation and not checkpoint.progress.needs_no_training:
        return "The run's cross-validation score was measured on the earlier images."
    if data.held_out_of and not checkpoint.run.method and data.fingerprint != checkpoint.run.data.fingerprint:
        return (
            "The tenth that is held out for validation would be drawn again, and would then include images that were "
            "trained on."
        )
    return ""


def _require_same_batch(settings: TrainingSettings, checkpoint: Checkpoint) -> None:
    """The step is the clock only while it stands for the same samples."""
    before = checkpoint.run.settings["batch_size"] * checkpoint.run.settings["grad_accumulate"]
    if before != settings.batch.effective:
        raise UserError(
            f"The checkpoint has an effective batch of {before}, and this command {settings.batch.effective}. "
            f"Make --batch_size × --grad_accumulate equal {before}."
        )


def log_changes(sources: Sources, checkpoint: Checkpoint) -> None:
    saved = _settings_of(checkpoint, sources)
    for flag, value in storable(sources).items():
        if value != saved.get(flag, False):  # a switch that was not saved was off
            log.info(f"  --{flag} was {show(saved.get(flag))} and is now {show(value)}")


def storable(sources: Sources) -> dict[str, Any]:
    """What a checkpoint and config.yaml hold. Paths are absolute, so that the run repeats from any folder."""
    launch, paths = sources.in_scope(Scope.LAUNCH), sources.in_scope(Scope.INPUT_PATH)
    return {
        flag: os.path.abspath(value) if flag in paths and os.path.exists(value) else value
        for flag, value in sources.values().items()
        if flag not in launch
    }
