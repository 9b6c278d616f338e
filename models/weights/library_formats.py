"""Reads models as timm and transformers save them, our exports among them."""

import json
from collections.abc import Mapping
from typing import Any

from selfsight.models.encoders.build import family
from selfsight.models.tasks import TASKS
from selfsight.models.weights.authors_formats import add_mae_decoder, vit_like
from selfsight.models.weights.dino_format import (
    backbone_for_timm,
    dinov2_weights,
)
from selfsight.models.weights.model_io import ModelIO
from selfsight.models.weights.own_format import own_weights
from selfsight.models.weights.transformers_format import from_transformers, read_labels, read_processor
from selfsight.models.weights.weights import WeightFile, Weights
from selfsight.utils.runs.checkpoint import TaskRecord


def read_timm(file: WeightFile) -> Weights:
    source, state, config = file.source, file.state, file.config
    if own := config.get("selfsight"):
        io = ModelIO.of(own | {"classes": config.get("label_names")})
        weights = own_weights(source, "an export", state, io, has_classifier=bool(own["num_classes"]))
        weights.method = config.get("method")
        return weights
    arguments = dict(config.get("model_args") or {})
    settings, undecided = timm_preparation(config.get("pretrained_cfg", config))
    settings["model"] = config["architecture"]
    if size := arguments.pop("img_size", None):
        settings["img_size"] = size if isinstance(size, list) else [size]
    if isinstance(arguments.get("patch_size"), int) and family(config["architecture"]) == "vit":
        settings["patch_size"] = arguments.pop("patch_size")
    arguments = {name: value for name, value in arguments.items() if name not in ("in_chans", "num_classes")}
    settings["model_args"] = json.dumps(arguments, sort_keys=True) if arguments else None
    weights = Weights(source, "a timm model", state, settings, heads=arguments.get("num_heads"), undecided=undecided)
    names = config.get("label_names", config.get("labels"))
    if isinstance(names, list) and len(names) == weights.head_size(config["architecture"]):
        weights.classes = [str(name) for name in names]
    if config.get("global_pool") == "avg" and "cls_token" in state and "norm.weight" in state:
        weights.pool = "norm_avg"
    if config["architecture"].endswith("_dinov2"):
        weights.method, weights.resizing = "dinov2", "antialias" if "reg_token" in state else "offset"
    return weights


def timm_preparation(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The flag values that one of timm's pretrained configs gives, and why any of its values cannot be followed."""
    settings, undecided = {flag: config.get(flag) for flag in ("mean", "std", "crop_pct")}, {}
    if (settings["crop_pct"] or 0) > 1:
        undecided["crop_pct"] = f"asks for a crop_pct of {settings.pop('crop_pct')}, which pads; 1 comes nearest"
    if config.get("input_size"):
        settings["img_size"] = list(config["input_size"][1:])
    for flag, known in (("interpolation", ("bicubic", "bilinear", "nearest")), ("crop_mode", ("center", "squash"))):
        if config.get(flag) in known:
            settings[flag] = config[flag]
        elif config.get(flag):
            undecided[flag] = f"asks for the {flag} {config[flag]}, and selfsight has {', '.join(known)}"
    return settings, undecided


def is_transformers(file: WeightFile) -> bool:
    return "model_type" in file.config or any("patch_embeddings" in name for name in file.state)


def read_transformers(file: WeightFile) -> Weights:
    source, config, holder = file.source, file.config, file.of_holder(r"vit|beit|dinov2\w*")
    heads_and_decoder = {name: each for name, each in holder.items() if name.startswith(("classifier.", "decoder."))}
    encoder, decoder = from_transformers(source, file.state | heads_and_decoder, config)
    heads, has_classifier = config["num_attention_heads"], "head.weight" in encoder
    of_dinov2 = config["model_type"].startswith("dinov2")
    if own := config.get("selfsight"):
        io = ModelIO.of(own | {"classes": read_labels(config)})
        encoder = backbone_for_timm(encoder) if of_dinov2 else encoder
        return own_weights(source, "an export for transformers", encoder, io, has_classifier=has_classifier)
    if of_dinov2:
        # Its classifier reads the class token and the patches' mean side by side, which no timm head does.
        backbone = {name: tensor for name, tensor in encoder.items() if not name.startswith("head.")}
        weights = dinov2_weights(source, "transformers' DINOv2", backbone, heads)
        weights.settings |= read_processor(config) | {"img_size": weights.settings["img_size"]}
        weights.resizing = "antialias" if "reg_token" in weights.encoder else "size"
        weights.method_state |= {name: encoder[name] for name in encoder.keys() - backbone.keys()}
        weights.mere_defaults = ("crop_pct",)
        return weights
    settings = read_processor(config) | {"model": vit_like(encoder, heads=heads)}
    if settings["model"] is None:
        shape = {"embed_dim": config["hidden_size"], "depth": config["num_hidden_layers"], "num_heads": heads}
        shape["mlp_ratio"] = (config["intermediate_size"] + 0.5) / config["hidden_size"]  # timm rounds down
        settings |= {"model": "vit_base_patch16_224", "model_args": json.dumps(shape, sort_keys=True)}
    weights = Weights(source, "a transformers model", encoder, settings, heads=heads)
    if has_classifier:
        weights.classes, weights.task = read_labels(config), _task_of(config, len(encoder["head.weight"]))
    else:
        weights.mere_defaults = ("crop_pct", "crop_mode", "interpolation")  # of its processor's class
    add_mae_decoder(weights, decoder, config.get("decoder_num_attention_heads"), config.get("norm_pix_loss"))
    return weights


def _task_of(config: Mapping[str, Any], outputs: int) -> TaskRecord | None:
    """None for plain classification. As in transformers, a single output is a number unless the config says more."""
    problem_type = config.get("problem_type") or ("regression" if outputs == 1 else None)
    name = next((name for name, kind in TASKS.items() if problem_type and kind.problem_type == problem_type), None)
    return TaskRecord(name=name, state={}, flags={}, head=None) if name else None
