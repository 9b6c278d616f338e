"""Reads DINOv3's ViTs and ConvNeXts."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import eva

from selfsight.models.weights.tensor_names import count_blocks, with_timm_names
from selfsight.models.weights.weights import IMAGENET_STATISTICS, WeightFile, Weights
from selfsight.utils.errors import UserError

VIT_SIZES = {384: ("small", 12), 768: ("base", 12), 1024: ("large", 24), 1280: ("huge_plus", 32), 4096: ("7b", 40)}
CONVNEXT_SIZES = {(96, 9): "tiny", (96, 27): "small", (128, 27): "base", (192, 27): "large"}
SATELLITE_STATISTICS = {"mean": [0.43, 0.411, 0.296], "std": [0.213, 0.156, 0.143]}


def read_dinov3_vit(file: WeightFile) -> Weights:
    state, width = file.state, file.state["cls_token"].shape[-1]
    if width not in VIT_SIZES:
        raise UserError(f"{file.source} is a DINOv3 of width {width}, which timm does not have. Use a published size.")
    size, depth = VIT_SIZES[width]
    if size == "small" and file.has("blocks.0.mlp.w1."):
        size = "small_plus"
    name = f"vit_{size}_patch16_dinov3"
    if any(key.endswith("qkv.bias") and tensor.any() for key, tensor in state.items()):
        name += "_qkvb"
    else:
        state = {key: tensor for key, tensor in state.items() if not key.endswith("qkv.bias")}
    arguments: dict[str, Any] = {"global_pool": "token"}
    if (found := count_blocks(state, "blocks.")) != depth:
        arguments["depth"] = found
    with torch.device("meta"):
        model = timm.create_model(name, **arguments)
    settings = {"model": name, "model_args": json.dumps(arguments, sort_keys=True)}
    weights = Weights(file.source, "a DINOv3 backbone", eva.checkpoint_filter_fn(state, model), settings)
    weights.method_state = file.outside
    _add_statistics(weights, file)
    return weights


def _add_statistics(weights: Weights, file: WeightFile) -> None:
    """Only a file's name tells its training set. Satellite models have a norm for local crops, but not they alone."""
    name = Path(file.source).name.lower()
    weights.settings |= SATELLITE_STATISTICS if "sat493m" in name else IMAGENET_STATISTICS
    if file.has("local_cls_norm.") and "sat493m" not in name and "lvd1689m" not in name:
        mean, std = (" ".join(map(str, SATELLITE_STATISTICS[flag])) for flag in ("mean", "std"))
        reason = f"may be a satellite DINOv3, whose statistics are --mean {mean} --std {std}, and its name does not say"
        weights.undecided |= {"mean": reason, "std": reason}


def is_dinov3_convnext(file: WeightFile) -> bool:
    return file.has("downsample_layers.") and file.has("norms.3.")


def read_dinov3_convnext(file: WeightFile) -> Weights:
    """Its `norms.3` is a second name of the final norm."""
    encoder = with_timm_names({name: tensor for name, tensor in file.state.items() if not name.startswith("norms.3.")})
    size = CONVNEXT_SIZES.get((len(encoder["stem.0.weight"]), count_blocks(encoder, "stages.2.blocks.")))
    settings = {"model": size and f"convnext_{size}"} | IMAGENET_STATISTICS
    return Weights(file.source, "a DINOv3 ConvNeXt", encoder, settings, method_state=file.outside)
