"""DINOv2's and DINOv3's tensors in timm's terms, and the timm model that they belong to."""

import json
import re
from typing import Any

import timm
import torch
from timm.models import eva

from .encoders import VITS
from .errors import ModelError
from .tensor_names import State, renamed

SIZES = {384: ("small", 12), 768: ("base", 12), 1024: ("large", 24)}  # by width, with the depth
GIANT = (1536, 40)
HEAD_WIDTH = 64
BACKBONE_NAMES = (
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # in chunks, for FSDP
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
    (r"^register_tokens$", "reg_token"),
)
HEAD_NAMES = ((r"^dino_head\.", "class_head."), (r"^ibot_head\.", "patch_head."), (r"\.last_layer\.", "."))


def backbone_for_timm(state: State) -> State:
    """With registers, timm adds the class token's position into the token itself."""
    state = renamed({name: tensor for name, tensor in state.items() if name != "mask_token"}, BACKBONE_NAMES)
    if "reg_token" in state:
        positions = state["pos_embed"]
        state |= {"cls_token": state["cls_token"] + positions[:, :1], "pos_embed": positions[:, 1:]}
    return state


def heads_for_us(state: State) -> State:
    return renamed({name: tensor for name, tensor in state.items() if re.match("(dino|ibot)_head", name)}, HEAD_NAMES)


def head_settings(heads: State) -> dict[str, Any]:
    if "class_head.weight_v" not in heads:
        return {}
    settings: dict[str, Any] = {
        "head_dim": len(heads["class_head.mlp.0.weight"]),
        "separate_heads": "patch_head.weight_v" in heads,
    }
    settings["prototypes"], settings["bottleneck_dim"] = heads["class_head.weight_v"].shape
    if settings["separate_heads"]:
        settings["patch_prototypes"], settings["patch_bottleneck_dim"] = heads["patch_head.weight_v"].shape
    return settings


def describe_backbone(state: State, heads: int | None = None) -> tuple[str, str, int]:
    """timm's nearest model, the --model_args that make it fit, and its number of attention heads."""
    width = state["cls_token"].shape[-1]
    depth = len({name.split(".")[1] for name in state if name.startswith("blocks.")})
    inner, outer = len(state["blocks.0.mlp.fc1.weight"]), state["blocks.0.mlp.fc2.weight"].shape[1]
    is_swiglu, registers = inner == 2 * outer, state["reg_token"].shape[1] if "reg_token" in state else 0
    if heads is None:
        ours = next((size.heads for size in VITS.values() if size.width == width), 1)
        heads = ours if width % HEAD_WIDTH else width // HEAD_WIDTH
    size, own_depth = ("giant", GIANT[1]) if is_swiglu else SIZES.get(width, ("small", 0))
    arguments: dict[str, Any] = {"init_values": 1e-5}
    if registers:
        arguments |= {"reg_tokens": registers, "no_embed_class": True}
    if depth != own_depth or heads * HEAD_WIDTH != width or (is_swiglu and width != GIANT[0]):
        arguments |= {"embed_dim": width, "depth": depth, "num_heads": heads}
    if is_swiglu or inner != 4 * width:
        arguments["mlp_ratio"] = (inner + 0.5) / width  # timm rounds down
    name = f"vit_{size}_patch14_reg4_dinov2" if registers else f"vit_{size}_patch14_dinov2"
    return name, json.dumps(arguments, sort_keys=True), heads


def dinov3_for_timm(source: str, state: State) -> tuple[str, State]:
    width, is_gated = state["cls_token"].shape[-1], any(".mlp.w1." in name for name in state)
    sizes = {384: "small_plus" if is_gated else "small", 768: "base", 1024: "large", 1280: "huge_plus", 4096: "7b"}
    size = sizes.get(width)
    if size is None:
        raise ModelError(f"{source} is a DINOv3 of width {width}, which timm does not have. Use a published size.")
    has_biases = any(name.endswith("qkv.bias") and tensor.any() for name, tensor in state.items())
    name = f"vit_{size}_patch16_dinov3" + ("_qkvb" if has_biases else "")
    with torch.device("meta"):
        model = timm.create_model(name)
    return name, eva.checkpoint_filter_fn(dict(state), model)
