"""From the names that other code gives its tensors to timm's."""

import re
from typing import Any

from torch import Tensor

State = dict[str, Tensor]
CONVNEXT_NAMES = (  # the authors' to timm's
    (r"^downsample_layers\.0\.", "stem."),
    (r"^stages\.(\d)\.(\d+)\.", r"stages.\1.blocks.\2."),
    (r"^downsample_layers\.(\d)\.", r"stages.\1.downsample."),
    (r"\.dwconv\.", ".conv_dw."),
    (r"\.pwconv(\d)\.", r".mlp.fc\1."),
    (r"^(?:head|fc)\.", "head.fc."),
    (r"^norm\.", "head.norm."),
)
TORCHVISION_CONVNEXT_NAMES = (  # torchvision's to the authors'
    (r"^features\.([0246])\.", lambda found: f"downsample_layers.{int(found[1]) // 2}."),
    (r"^features\.([1357])\.", lambda found: f"stages.{int(found[1]) // 2}."),
    (
        r"\.block\.([0235])\.",
        lambda found: {"0": ".dwconv.", "2": ".norm.", "3": ".pwconv1.", "5": ".pwconv2."}[found[1]],
    ),
    (r"\.layer_scale$", ".gamma"),
    (r"^classifier\.0\.", "norm."),
    (r"^classifier\.2\.", "head."),
)
TORCHVISION_VIT_NAMES = (
    (r"^class_token$", "cls_token"),
    (r"^conv_proj\.", "patch_embed.proj."),
    (r"^encoder\.pos_embedding$", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"\.ln_(\d)\.", r".norm\1."),
    (r"\.self_attention\.in_proj_", ".attn.qkv."),
    (r"\.self_attention\.out_proj\.", ".attn.proj."),
    (r"\.mlp\.(0|linear_1)\.", ".mlp.fc1."),
    (r"\.mlp\.(3|linear_2)\.", ".mlp.fc2."),
    (r"^encoder\.ln\.", "norm."),
    (r"^heads\.head\.", "head."),
)


def under(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def count_blocks(state: State, prefix: str) -> int:
    return len({name.partition(".")[0] for name in under(state, prefix)})


def renamed(state: State, rules: Any) -> State:
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def with_timm_names(state: State) -> State:
    if "features.1.0.layer_scale" in state:
        state = renamed(state, TORCHVISION_CONVNEXT_NAMES)
    if "class_token" in state:
        state = renamed(state, TORCHVISION_VIT_NAMES)
    return renamed(state, CONVNEXT_NAMES) if "downsample_layers.0.0.weight" in state else state
