"""A plain ViT in the transformers library's terms, both ways: its tensors, labels and image processor."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsight.models.weights.model_io import IMAGENET_MEAN, IMAGENET_STD, ModelIO
from selfsight.utils.errors import UserError

State = dict[str, Tensor]
RESAMPLE = {"nearest": 0, "bilinear": 2, "bicubic": 3}  # Pillow's numbers
MAX_EPSILON = 1e-5  # of LayerNorm. Up to this, ours of 1e-6 gives nearly the same outputs
PARTS = ("query", "key", "value")
OUTER_NAMES = {  # timm's: transformers'
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "fc_norm": "pooler.layernorm",
    "register_tokens": "embeddings.register_tokens",
}
BLOCK_NAMES = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
    **{f"attn.{part}": f"attention.attention.{part}" for part in PARTS},
}
DINOV2_TYPES = ("dinov2", "dinov2_with_registers")
DINOV2_BLOCK_NAMES = {
    "attn.proj": "attention.output.dense",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
    **{f"attn.{part}": f"attention.attention.{part}" for part in PARTS},
}
OTHER_BLOCK_NAMES = {  # transformers': timm's. SwiGLU, and a state dict that was taken from a model in memory
    "mlp.weights_in": "mlp.fc1",
    "mlp.weights_out": "mlp.fc2",
    "attention.o_proj": "attn.proj",
    **{f"attention.{part[0]}_proj": f"attn.{part}" for part in PARTS},
}


def _swap_start(name: str, table: Mapping[str, str]) -> str:
    for old, new in table.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def from_transformers(source: str, state: State, config: Mapping[str, Any]) -> tuple[State, State]:
    """The encoder with its classifier, and an MAE's decoder."""
    if not config:
        raise UserError(f"{source} is a transformers model without its config.json. Give the folder that has both.")
    is_own_export = config.get("model_type") == "beit" and "selfsight" in config
    if not (config.get("model_type") in ("vit", "vit_mae", *DINOV2_TYPES) or is_own_export):
        raise UserError(
            f"{source} is a transformers model of type {config.get('model_type')}; selfsight reads only its plain "
            "ViTs, ViTMAE and DINOv2. Use the timm version of these weights (hf-hub:timm/...)."
        )
    if config.get("hidden_act") != "gelu" or config.get("layer_norm_eps", 0) > MAX_EPSILON:
        raise UserError(
            f"{source} has the activation {config.get('hidden_act')} and a layer_norm_eps of "
            f"{config.get('layer_norm_eps')}. selfsight computes gelu and 1e-6, so use a timm version of these weights."
        )
    outer = {theirs: ours for ours, theirs in OUTER_NAMES.items()} | {"classifier": "head"}
    inner = {theirs: ours for ours, theirs in (*BLOCK_NAMES.items(), *DINOV2_BLOCK_NAMES.items())} | OTHER_BLOCK_NAMES
    encoder: State = {}
    decoder: State = {}
    for name, tensor in state.items():
        target = decoder if name.startswith("decoder.") else encoder
        name = re.sub(r"^decoder\.(decoder_)?", "", name)
        if block := re.match(r"(?:encoder\.layer|layers)\.(\d+)\.(.*)", name):
            target[f"blocks.{block[1]}.{_swap_start(block[2], inner)}"] = tensor
        elif name == "embeddings.mask_token":
            if config["model_type"] in DINOV2_TYPES:
                target["mask_token"] = tensor
        elif not name.startswith("pooler.dense"):
            target[_swap_start(name, outer)] = tensor
    for target in (encoder, decoder):
        for name in [name for name in target if ".attn.query." in name]:
            if name.endswith(".bias"):  # BEiT has no key bias
                target.setdefault(name.replace("query", "key"), torch.zeros_like(target[name]))
            parts = [target.pop(name.replace("query", part)) for part in PARTS]
            target[name.replace("query", "qkv")] = torch.cat(parts)
    return encoder, decoder


def to_transformers(state: State, prefix: str, block_names: Mapping[str, str] = BLOCK_NAMES) -> State:
    """`prefix` is "vit." or "beit." for a classifier, and empty for a bare encoder."""
    renamed: State = {}
    for name, tensor in state.items():
        block = re.match(r"blocks\.(\d+)\.(.*)", name)
        if name.startswith("head."):
            renamed[name.replace("head", "classifier")] = tensor
        elif not block:
            renamed[prefix + _swap_start(name, OUTER_NAMES)] = tensor
        else:
            parts = {block[2]: tensor}
            if "qkv" in name:
                parts = {
                    block[2].replace("qkv", part): third for part, third in zip(PARTS, tensor.chunk(3), strict=True)
                }
            for part, value in parts.items():
                # A key bias shifts all of a query's scores alike, so BEiT loses nothing without it.
                if not (prefix == "beit." and part == "attn.key.bias"):
                    renamed[f"{prefix}encoder.layer.{block[1]}.{_swap_start(part, block_names)}"] = value
    return renamed


def dinov2_for_transformers(state: State) -> tuple[State, dict[str, Any]]:
    """Its tensors, and what its config has beyond a ViT's."""
    state, config = dict(state), {"model_type": "dinov2", "architectures": ["Dinov2Model"], "mlp_ratio": 4}
    state["embeddings.mask_token"] = torch.zeros_like(state["cls_token"][0])
    if "reg_token" in state:
        state["register_tokens"] = state.pop("reg_token")
        state["pos_embed"] = torch.cat([torch.zeros_like(state["cls_token"]), state["pos_embed"]], dim=1)
        config |= {"model_type": DINOV2_TYPES[1], "architectures": ["Dinov2WithRegistersModel"]}
        config["num_register_tokens"] = state["register_tokens"].shape[1]
    return to_transformers(state, "", DINOV2_BLOCK_NAMES), config


def read_labels(config: Mapping[str, Any]) -> list[str] | None:
    """None for the LABEL_0, LABEL_1 and so on that transformers makes up."""
    by_number = config.get("id2label", {})
    names = [by_number[number] for number in sorted(by_number, key=int)]
    return None if names == [f"LABEL_{number}" for number in range(len(names))] else names


def read_processor(config: Mapping[str, Any]) -> dict[str, Any]:
    """The flag values that prepare images as the model's image processor does."""
    settings: dict[str, Any] = {"img_size": _sides(config["image_size"])}
    if "image_mean" not in config:
        if config["model_type"] != "vit":  # the authors of MAE and DINOv2 use these
            return settings | {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
        config = {"image_mean": 0.5, "image_std": 0.5, **config}  # ViTImageProcessor's own, like the defaults below
    mean, std = (np.ravel(config[name]) for name in ("image_mean", "image_std"))
    if not config.get("do_normalize", True):
        mean, std = np.zeros(1), np.ones(1)
    white = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    settings |= {"mean": (mean / white).round(12).tolist(), "std": (std / white).round(12).tolist()}
    settings["interpolation"] = {number: name for name, number in RESAMPLE.items()}.get(config.get("resample", 2))
    size = config.get("size", config["image_size"])
    short_side = size.get("shortest_edge") if isinstance(size, dict) else None
    resized = short_side or _sides(size)[0]
    kept = _sides(config["crop_size"])[0] if config.get("do_center_crop") else resized
    settings["crop_mode"] = "center" if short_side else "squash"
    settings["crop_pct"] = 1.0 if kept >= resized else kept / (resized + 0.5)  # the half keeps int() from rounding down
    return settings


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]]
    return size if isinstance(size, list) else [size]


def describe_processor(io: ModelIO) -> dict[str, Any]:
    """preprocessor_config.json."""
    assert io.img_size and io.crop_pct and io.mean and io.std and io.interpolation
    height, width = (int(side / io.crop_pct) for side in io.img_size)
    ends = io.value_range or (0, 255)
    lows, widths = ends[::2], [high - low for low, high in zip(ends[::2], ends[1::2], strict=True)]
    # It has one factor for all channels, so mean and std take up what differs between their ranges.
    ranges = list(zip(itertools.cycle(lows), itertools.cycle(widths), io.mean, io.std, strict=False))
    is_by_short_side = io.crop_mode == "center" and height == width
    return {
        "image_processor_type": "ViTImageProcessor",
        "size": {"shortest_edge": height} if is_by_short_side else {"height": height, "width": width},
        "do_center_crop": True,
        "crop_size": {"height": io.img_size[0], "width": io.img_size[1]},
        "resample": RESAMPLE[io.interpolation],
        "do_convert_rgb": io.img_dim == 3,
        "rescale_factor": 1 / widths[0],
        "image_mean": [mean * (width / widths[0]) + low / widths[0] for low, width, mean, _ in ranges],
        "image_std": [std * (width / widths[0]) for _, width, _, std in ranges],
    }


def processor_must_squash(io: ModelIO) -> bool:
    """It cannot make an image cover a box that is not square."""
    return io.crop_mode == "center" and len(set(io.img_size or ())) > 1
