"""Reads the weights in selfsight's own checkpoints."""

import torch

from selfsight.models.encoders.build import timm_config
from selfsight.models.methods import METHODS
from selfsight.models.tasks.classifiers import fold_head
from selfsight.models.weights.model_io import DEFAULT_CROP_PCT, ModelIO
from selfsight.models.weights.tensor_names import State, under
from selfsight.models.weights.weights import Weights, first_name
from selfsight.utils.runs.checkpoint import Checkpoint


def own_weights(source: str, kind: str, encoder: State, io: ModelIO, *, has_classifier: bool) -> Weights:
    classes = list(io.classes) if io.classes and has_classifier else None
    weights = Weights(source, kind, encoder, io.flags(), pool=io.pool, classes=classes, held_out_of=io.held_out_of)
    weights.is_own, weights.task = True, dict(io.task) if io.task else None
    if not has_classifier and io.crop_pct == DEFAULT_CROP_PCT:
        weights.mere_defaults = ("crop_pct",)
    return weights


def read_checkpoint(source: str, checkpoint: Checkpoint) -> Weights:
    run, progress, latest = checkpoint.run, checkpoint.progress, checkpoint.progress.latest
    settings, script, best_head = run.settings, run.script, latest.head if latest else 0
    ema = checkpoint.state.ema if latest and latest.weights == "ema" else None
    state = ema or checkpoint.state.model
    kind = f"a {script} checkpoint at step {progress.step}" + (", EMA weights" if ema else "")
    outputs = {"pool": run.pool, "classes": run.classes, "task": run.task, "held_out_of": run.data.held_out_of}
    io = ModelIO.of(settings | outputs)
    method = METHODS.get(settings.get("method", ""))  # a plugin's may not be loaded
    prefix = method.result_prefix if method else "encoder."
    weights = own_weights(source, kind, under(state, prefix), io, has_classifier=script != "pretrain")
    weights.trained_for = progress.epoch, progress.step
    if script == "pretrain":
        weights.method = settings["method"]
        weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
        weights.method_settings = {flag: settings.get(flag) for flag in (method.flags if method else ())}
    elif weights.task and weights.task["head"]:
        head = under(state, f"heads.{best_head}." if script == "lincls" else "head.")
        weights.method_state = {f"head.{name}": tensor for name, tensor in head.items()}
        return weights
    name = first_name(timm_config(settings["model"]).classifier)
    if script == "lincls":
        weights.encoder[f"{name}.weight"], weights.encoder[f"{name}.bias"] = fold_head(state, best_head)
    if weights.task and weights.task["name"] == "regress":  # so that every export gives numbers in their own units
        mean, std = (torch.tensor(weights.task["state"][key]) for key in ("mean", "std"))
        weight, bias = (weights.encoder[f"{name}.{part}"] for part in ("weight", "bias"))
        weights.encoder |= {
            f"{name}.weight": weight * std.view(-1, *[1] * (weight.ndim - 1)),
            f"{name}.bias": bias * std + mean,
        }
        weights.task["state"] = {"loss_unit": std.tolist()}
    return weights
