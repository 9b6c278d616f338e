"""Reads the weights in selfsight's own checkpoints."""

from selfsight.models.encoders.build import timm_config
from selfsight.models.encoders.lora import merge_adapters
from selfsight.models.methods import METHODS
from selfsight.models.tasks import TASKS
from selfsight.models.tasks.heads import HEADS
from selfsight.models.tasks.probes import fold_head
from selfsight.models.weights.model_io import DEFAULT_CROP_PCT, ModelIO
from selfsight.models.weights.tensor_names import State, under
from selfsight.models.weights.weights import Weights, classifier_prefixes, first_name
from selfsight.utils.runs.checkpoint import FIRST_DECODING, Calibration, Checkpoint, TaskRecord
from selfsight.utils.runs.progress import START
from selfsight.utils.settings.declaration import field_names


def own_weights(source: str, kind: str, encoder: State, io: ModelIO, *, has_classifier: bool) -> Weights:
    classes = list(io.classes) if io.classes and has_classifier else None
    settings = {"decoding": FIRST_DECODING} | io.flags()
    weights = Weights(source, kind, encoder, settings, pool=io.pool, classes=classes, held_out_of=io.held_out_of)
    weights.is_own, weights.task = True, io.task
    weights.trained_on, weights.familiarity = io.trained_on, io.familiarity
    if not has_classifier and io.crop_pct == DEFAULT_CROP_PCT:
        weights.mere_defaults = ("crop_pct",)
    return weights


def read_checkpoint(source: str, checkpoint: Checkpoint) -> Weights:
    run, progress, latest = checkpoint.run, checkpoint.progress, checkpoint.progress.latest
    settings, best_head = run.settings, latest.head if latest else 0
    ema = checkpoint.state.ema if latest and latest.weights == "ema" else None
    state = merge_adapters(ema or checkpoint.state.model)
    stage = "with a closed-form head" if latest and latest.weights == START else f"at step {progress.step}"
    kind = f"a {run.script} checkpoint {stage}" + (", EMA weights" if ema else "")
    outputs = {"pool": run.pool, "classes": run.classes, "task": run.task, "held_out_of": run.data.held_out_of}
    io = ModelIO.of(settings | outputs | {"trained_on": run.data.digests})
    method = METHODS.get(run.method or "")  # a plugin's may not be loaded
    prefix = method.result_prefix if method else "encoder."
    weights = own_weights(source, kind, under(state, prefix), io, has_classifier=not run.method)
    weights.trained_for = progress.epoch, progress.step
    if run.method:
        weights.method = run.method
        weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
        weights.method_settings = {flag: settings.get(flag) for flag in (field_names(method.Options) if method else ())}
    else:
        _add_head(weights, state, best_head)
        if checkpoint.calibration:
            _calibrate(weights, checkpoint.calibration)
    return weights


def _add_head(weights: Weights, state: State, best_head: int) -> None:
    """Of a probe's heads, the best. A linear one becomes the classifier of timm's model."""
    of_probe = under(state, f"heads.{best_head}.")
    if weights.task and weights.task["head"]:
        weights.method_state = {f"head.{name}": tensor for name, tensor in (of_probe or under(state, "head.")).items()}
        return
    classifier, encoder = first_name(timm_config(weights.settings["model"]).classifier), weights.encoder
    weight, bias = f"{classifier}.weight", f"{classifier}.bias"
    if of_probe:
        encoder[weight], encoder[bias] = fold_head(state, best_head)
    if weights.task and (kind := TASKS.get(weights.task_name)) and bias in encoder:  # a plugin's may not be loaded
        encoder[weight], encoder[bias], folded = kind.fold_state(encoder[weight], encoder[bias], weights.task["state"])
        weights.task = weights.task | {"state": folded}


def _calibrate(weights: Weights, calibration: Calibration) -> None:
    """The temperature goes into the last layer, so that every export has it."""
    weights.familiarity = calibration.familiarity
    if not (temperature := calibration.temperature):
        return
    task = weights.task or TaskRecord(name=weights.task_name, state={}, flags={}, head=None)
    state, last = weights.encoder, classifier_prefixes(weights.settings["model"])
    if task["head"]:
        state, last = weights.method_state, (f"head.{HEADS[task['head']].last_layer}.",)
    state |= {name: tensor / temperature for name, tensor in state.items() if name.startswith(last)}
    weights.task = task | {"state": task["state"] | {"temperature": temperature}}
