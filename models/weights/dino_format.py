"""Reads DINOv2's checkpoints: their tensors in timm's terms, and the timm model that they belong to."""

import json
import math
import re
from typing import Any

from selfsight.models.encoders.build import VITS
from selfsight.models.weights.model_io import IMAGENET_MEAN, IMAGENET_STD
from selfsight.models.weights.tensor_names import State, count_blocks, renamed, under
from selfsight.models.weights.weights import WeightFile, Weights

SIZES = {384: ("small", 12), 768: ("base", 12), 1024: ("large", 24)}  # by width, with the depth
GIANT = (1536, 40)
HEAD_WIDTH = 64
DINOV2_SIZE = 224  # its files are for 518 pixels, and its authors evaluate at this size
BACKBONE_NAMES = (
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # in chunks, for FSDP
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
    (r"^register_tokens$", "reg_token"),
)
HEAD_NAMES = (
    (r"^dino_head\.", "class_head."),
    (r"^ibot_head\.", "patch_head."),
    (r"\.last_layer\.", "."),
    (r"parametrizations\.weight\.original0$", "weight_g"),  # of torch's newer weight norm
    (r"parametrizations\.weight\.original1$", "weight_v"),
)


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
    settings: dict[str, Any] = {}
    for head, flag_prefix in (("class_head", ""), ("patch_head", "patch_")):
        if {f"{head}.weight_v", f"{head}.mlp.0.weight"} <= heads.keys():
            prototypes, bottleneck = heads[f"{head}.weight_v"].shape
            sizes = {
                "head_dim": len(heads[f"{head}.mlp.0.weight"]),
                "bottleneck_dim": bottleneck,
                "prototypes": prototypes,
            }
            settings |= {flag_prefix + flag: size for flag, size in sizes.items()}
            settings["separate_heads"] = head == "patch_head"
    return settings


def describe_backbone(state: State, heads: int | None = None) -> tuple[str, str, int]:
    """timm's nearest model, the --model_args that make it fit, and its number of attention heads."""
    width = state["cls_token"].shape[-1]
    depth = count_blocks(state, "blocks.")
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


def dinov2_weights(source: str, kind: str, backbone: State, heads: int | None = None) -> Weights:
    encoder = backbone_for_timm(backbone)
    model, model_args, heads = describe_backbone(encoder, heads)
    patch, side = encoder["patch_embed.proj.weight"].shape[-1], math.isqrt(encoder["pos_embed"].shape[1])
    size = min(side, max(DINOV2_SIZE // patch, 1)) * patch
    settings = {
        "model": model,
        "model_args": model_args,
        "img_size": [size],
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
    }
    weights = Weights(source, kind, encoder, settings, method="dinov2", heads=heads, trained_size=[side * patch])
    weights.resizing = "antialias" if "reg_token" in encoder else "offset"
    if "mask_token" in backbone:
        weights.method_state["mask_token"] = backbone["mask_token"]
    return weights


def is_dinov2(file: WeightFile) -> bool:
    has_layer_scale = any(name.endswith("ls1.gamma") for name in file.state)
    return has_layer_scale and {"mask_token", "pos_embed"} <= file.state.keys() and not file.has("decoder")


def read_dinov2(file: WeightFile) -> Weights:
    teacher, training = file.of_holder("backbone"), file.of_holder(r"teacher\.backbone")
    student = under(training, "student.")
    weights = dinov2_weights(file.source, "a DINOv2 backbone", file.state)
    heads = heads_for_us(teacher)
    weights.method_settings = head_settings(heads)
    weights.method_state |= {f"teacher.{name}": tensor for name, tensor in heads.items()} | (
        heads_for_us(student) or heads
    )
    if student:
        backbone = backbone_for_timm(under(student, "backbone."))
        weights.method_state |= {f"encoder.{name}": tensor for name, tensor in backbone.items()}
        weights.method_state["mask_token"] = student["backbone.mask_token"]
    centres = {"class_centre": "dino_loss.center", "patch_centre": "ibot_patch_loss.center"}
    weights.method_state |= {ours: training[theirs].flatten() for ours, theirs in centres.items() if theirs in training}
    return weights
