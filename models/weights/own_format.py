"""Reads the weights in selfsight's own checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch

from selfsight.models.encoders.build import timm_config
from selfsight.models.methods import METHODS
from selfsight.models.tasks.classifiers import fold_head
from selfsight.models.weights.model_io import DEFAULT_CROP_PCT, ModelIO
from selfsight.models.weights.tensor_names import State, under
from selfsight.models.weights.weights import Weights, first_name


def own_weights(source: str, kind: str, encoder: State, io: ModelIO, *, has_classifier: bool) -> Weights:
    classes = list(io.classes) if io.classes and has_classifier else None
    weights = Weights(source, kind, encoder, io.flags(), pool=io.pool, classes=classes, held_out_of=io.held_out_of)
    weights.is_own, weights.task = True, dict(io.task) if io.task else None
    if not has_classifier and io.crop_pct == DEFAULT_CROP_PCT:
        weights.mere_defaults = ("crop_pct",)
    return weights


def read_checkpoint(source: str, checkpoint: Mapping[str, Any]) -> Weights:
    winner, settings, script = checkpoint["winner"] or {}, checkpoint["settings"], checkpoint["script"]
    is_ema = winner.get("weights") == "ema" and checkpoint["ema"]
    state = checkpoint["ema"] if is_ema else checkpoint["model"]
    kind = f"a {script} checkpoint at step {checkpoint['step']}" + (", EMA weights" if is_ema else "")
    outputs = {"pool": checkpoint["pool"], "classes": checkpoint["classes"], "task": checkpoint.get("task")}
    io = ModelIO.of(settings | outputs | {"held_out_of": checkpoint["data"]["held_out_of"]})
    method = METHODS.get(settings.get("method"))  # a plugin's may not be loaded
    prefix = method.result_prefix if method else "encoder."
    weights = own_weights(source, kind, under(state, prefix), io, has_classifier=script != "pretrain")
    weights.trained_for = checkpoint["epoch"], checkpoint["step"]
    if script == "pretrain":
        weights.method = settings["method"]
        weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
        weights.method_settings = {flag: settings.get(flag) for flag in (method.flags if method else ())}
    elif weights.task and weights.task["head"]:
        head = under(state, f"heads.{winner.get('head', 0)}." if script == "lincls" else "head.")
        weights.method_state = {f"head.{name}": tensor for name, tensor in head.items()}
        return weights
    name = first_name(timm_config(settings["model"]).classifier)
    if script == "lincls":
        weights.encoder[f"{name}.weight"], weights.encoder[f"{name}.bias"] = fold_head(state, winner.get("head", 0))
    if weights.task and weights.task["name"] == "regress":  # so that every export gives numbers in their own units
        mean, std = (torch.tensor(weights.task["state"][key]) for key in ("mean", "std"))
        weight, bias = (weights.encoder[f"{name}.{part}"] for part in ("weight", "bias"))
        weights.encoder |= {
            f"{name}.weight": weight * std.view(-1, *[1] * (weight.ndim - 1)),
            f"{name}.bias": bias * std + mean,
        }
        weights.task["state"] = {"loss_unit": std.tolist()}
    return weights
