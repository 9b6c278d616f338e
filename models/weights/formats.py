"""Recognises the format that weights come in, and adds what their shapes and their model's name tell."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import timm
import torch

from selfsight.models.encoders.build import (
    POOLS,
    VITS,
    Encoder,
    EncoderSpec,
    build_encoder,
    family,
    timm_config,
    timm_tag_config,
)
from selfsight.models.weights.authors_formats import (
    is_fastmim,
    is_mae,
    read_fastmim,
    read_mae,
    read_moco,
    read_spark,
    read_state_dict,
)
from selfsight.models.weights.dino_format import is_dinov2, read_dinov2
from selfsight.models.weights.dinov3_format import is_dinov3_convnext, read_dinov3_convnext, read_dinov3_vit
from selfsight.models.weights.library_formats import is_transformers, read_timm, read_transformers, timm_preparation
from selfsight.models.weights.model_io import IMAGENET_MEAN, IMAGENET_STD
from selfsight.models.weights.weights import WeightFile, Weights
from selfsight.models.weights.wrappers import named_tensors, prefix_by_format, prefix_by_model
from selfsight.utils.errors import UserError

# How to recognise each format, and how to read it. The first that fits is taken.
FORMATS: tuple[tuple[Callable[[WeightFile], bool], Callable[[WeightFile], Weights]], ...] = (
    (is_transformers, read_transformers),
    (lambda file: file.has("base_encoder.") and file.has("momentum_encoder."), read_moco),
    (lambda file: file.has("sparse_encoder."), read_spark),
    (lambda file: "architecture" in file.config, read_timm),
    (lambda file: "storage_tokens" in file.state, read_dinov3_vit),
    (is_dinov3_convnext, read_dinov3_convnext),
    (is_dinov2, read_dinov2),
    (is_fastmim, read_fastmim),
    (is_mae, read_mae),
    (lambda file: True, read_state_dict),
)


def interpret(source: str, content: Any, config: Mapping[str, Any]) -> Weights:
    """`content` is what the file held; `config` is the JSON beside it, if any."""
    whole = named_tensors(source, content)
    if any("flat_param" in name for name in whole):
        raise UserError(
            f"{source} holds one process's FSDP shards. Give the full weights, as in eval/*/teacher_checkpoint.pth."
        )
    if timm.is_model(model := str(config.get("architecture"))):
        prefix = prefix_by_model(source, whole, model)
    else:
        prefix = prefix_by_format(source, whole)
    file = WeightFile(source, whole, prefix or "", content if isinstance(content, Mapping) else {}, config)
    try:
        weights = next(read for recognises, read in FORMATS if recognises(file))(file)
    except KeyError as missing:  # of a tensor, or of an entry of the config
        raise UserError(f"{source} lacks {missing}, which weights of its kind have. Give the whole model.") from None
    weights.file = file
    _add_what_shapes_tell(weights)
    return weights


def _add_what_shapes_tell(weights: Weights) -> None:
    state, settings = weights.encoder, {name: value for name, value in weights.settings.items() if value is not None}
    told: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    if "mean" not in settings and weights.method is None:  # the methods' authors all use ImageNet's
        weights.guessed.add("mean")
    if "cls_token" in state and "pos_embed" in state:
        projection = state.get("patch_embed.proj.weight")
        told["patch_size"] = 16 if projection is None else projection.shape[-1]
        side = math.isqrt(state["pos_embed"].shape[1])
        if state["pos_embed"].shape[1] - side**2 <= 1:
            told["img_size"] = [side * told["patch_size"]]
        if weights.pool is None and ("fc_norm.weight" in state or "head.weight" in state):
            weights.pool = "avg" if "fc_norm.weight" in state else "token"
            weights.guessed.add("pool")
    weights.settings = told | settings


def add_what_the_name_tells(weights: Weights, model: str, model_args: str | None) -> None:
    """Adds what timm knows of `model`: where it begins, how it pools, and with a tag, how its images are prepared."""
    _find_encoder(weights, model)
    if "." in model and (weights.guessed & {"mean", "model"} or "mean" in weights.undecided):
        told, weights.undecided = timm_preparation(timm_tag_config(model))
        weights.settings = {flag: value for flag, value in told.items() if value is not None} | {
            flag: value for flag, value in weights.settings.items() if flag not in ("mean", "std")
        }
        weights.guessed.discard("mean")
    if model.partition(".")[0].endswith("_dinov2") and weights.method is None and not weights.is_own:
        weights.method, weights.resizing = "dinov2", "antialias" if "reg_token" in weights.encoder else "offset"
    if "pool" in weights.guessed and model not in VITS and family(model) == "vit":
        vit = _empty_vit(model, model_args)
        own = {"global_pool": vit.global_pool, "fc_norm": not isinstance(vit.fc_norm, torch.nn.Identity)}
        if own["fc_norm"] == ("fc_norm.weight" in weights.encoder):
            weights.pool = next((name for name, arguments in POOLS.items() if arguments == own), None)
        weights.guessed.discard("pool")


def _find_encoder(weights: Weights, model: str) -> None:
    if (file := weights.file) is None or weights.channels(model):
        return
    if (prefix := prefix_by_model(file.source, file.whole, model)) is not None:
        file = weights.file = replace(file, prefix=prefix)
        weights.encoder, weights.method_state = file.state, file.outside


def _empty_vit(model: str, model_args: str | None) -> Encoder:
    size = timm_config(model).input_size
    with torch.device("meta"):
        return build_encoder(EncoderSpec(model, (size[1], size[2]), model_args=model_args))


def attention_heads(weights: Weights) -> int | None:
    """How many heads the weights were trained with, where their file tells."""
    model = weights.settings.get("model")
    if weights.heads or not model or "model" in weights.guessed or family(model) != "vit":
        return weights.heads
    if model in VITS:
        return VITS[model].heads
    return _empty_vit(model, weights.settings.get("model_args")).blocks[0].attn.num_heads
