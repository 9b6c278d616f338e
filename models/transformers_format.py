"""Between timm's names for a plain ViT and those of the transformers library."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .errors import ModelError

State = dict[str, Tensor]
PARTS = ("query", "key", "value")
OUTER_NAMES = {  # timm's: transformers'
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "fc_norm": "pooler.layernorm",
}
BLOCK_NAMES = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
    **{f"attn.{part}": f"attention.attention.{part}" for part in PARTS},
}


def _swap_start(name: str, table: Mapping[str, str]) -> str:
    for old, new in table.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def from_transformers(source: str, state: State, config: Mapping[str, Any]) -> tuple[State, State]:
    """The encoder with its classifier, and an MAE's decoder."""
    if not config:
        raise ModelError(f"{source} is a transformers model without its config.json. Give the folder that has both.")
    is_own_export = config.get("model_type") == "beit" and "selfsight" in config
    if not (config.get("model_type") in ("vit", "vit_mae") or is_own_export) or config.get("hidden_act") != "gelu":
        raise ModelError(
            f"{source} is a transformers model of type {config.get('model_type')}; selfsight reads only its plain "
            "ViTs and ViTMAE. Use the timm version of these weights (hf-hub:timm/...)."
        )
    outer = {theirs: ours for ours, theirs in OUTER_NAMES.items()} | {"classifier": "head"}
    inner = {theirs: ours for ours, theirs in BLOCK_NAMES.items()}
    encoder: State = {}
    decoder: State = {}
    for name, tensor in state.items():
        target = decoder if name.startswith("decoder.") else encoder
        name = re.sub(r"^(vit\.|beit\.|decoder\.(decoder_)?)", "", name)
        if block := re.match(r"(?:encoder\.layer|layers)\.(\d+)\.(.*)", name):
            target[f"blocks.{block[1]}.{_swap_start(block[2], inner)}"] = tensor
        elif not name.startswith(("pooler.dense", "embeddings.mask_token")):
            target[_swap_start(name, outer)] = tensor
    for target in (encoder, decoder):
        for name in [name for name in target if ".attn.query." in name]:
            zeros = torch.zeros_like(target[name])  # BEiT has no key bias
            parts = [target.pop(name.replace("query", part), zeros) for part in PARTS]
            target[name.replace("query", "qkv")] = torch.cat(parts)
    return encoder, decoder


def to_transformers(state: State, prefix: str) -> State:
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
                    renamed[f"{prefix}encoder.layer.{block[1]}.{_swap_start(part, BLOCK_NAMES)}"] = value
    return renamed
