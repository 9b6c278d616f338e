"""Reads bare state dicts, and the checkpoints of the authors of MAE, FastMIM, MoCo v3 and SparK."""

import json
from collections.abc import Mapping
from typing import Any

from selfsight.models.encoders.build import VITS, family
from selfsight.models.weights.tensor_names import State, count_blocks, renamed, under, with_timm_names
from selfsight.models.weights.weights import IMAGENET_STATISTICS, WeightFile, Weights
from selfsight.utils.errors import UserError


def _named_model(content: Mapping[str, Any]) -> str | None:
    """MoCo, SparK and timm's training script record the architecture."""
    name = content.get("arch")
    if not isinstance(name, str):
        return None
    name = f"moco_{name}" if f"moco_{name}" in VITS else name
    try:
        family(name)
    except UserError:
        return None
    return name


def vit_like(state: State, *, of_moco: bool = False, heads: int | None = None) -> str | None:
    """Our name for a ViT of this width and depth."""
    depth = count_blocks(state, "blocks.")
    shape = (state["cls_token"].shape[-1] if "cls_token" in state else 0, depth)
    for name, size in VITS.items():
        if (size.width, size.depth) == shape and (size.heads == heads if heads else name.startswith("moco") == of_moco):
            return name
    return None


def read_state_dict(file: WeightFile) -> Weights:
    state = file.state
    weights = Weights(file.source, "a state dict", with_timm_names(state), {"model": _named_model(file.content)})
    weights.method_state = file.outside  # so that the log lists them as dropped
    is_of_dino = "head.last_layer.weight_v" in file.of_holder("backbone")
    # Names that only torchvision and ConvNeXt's authors use.
    if is_of_dino or state.keys() & {"class_token", "features.1.0.layer_scale", "downsample_layers.0.0.weight"}:
        weights.settings |= IMAGENET_STATISTICS
    if "cls_token" in state and not weights.settings["model"]:
        _guess_model(weights)
    return weights


def _guess_model(weights: Weights) -> None:
    weights.settings["model"] = vit_like(weights.encoder)
    weights.guessed.add("model")


def is_mae(file: WeightFile) -> bool:
    is_its_container = "model" in file.content and not file.prefix
    return "cls_token" in file.state and (is_its_container or "decoder_embed.weight" in file.state)


def read_mae(file: WeightFile) -> Weights:
    source, state, content = file.source, file.state, file.content
    encoder = {name: tensor for name, tensor in state.items() if not name.startswith(("decoder_", "mask_token"))}
    weights = Weights(source, "a ViT in MAE's format", encoder)
    if _is_of_mae(file):
        weights.settings |= IMAGENET_STATISTICS
    _guess_model(weights)
    decoder = under(state, "decoder_") | {name: state[name] for name in state.keys() & {"mask_token"}}
    add_mae_decoder(weights, decoder, None, getattr(content.get("args"), "norm_pix_loss", None))
    return weights


def _is_of_mae(file: WeightFile) -> bool:
    """Any script may save a ViT under "model". Their own have a decoder, fixed positions, or a norm after pooling."""
    has_fixed_positions = "pos_embed" in file.state and not file.state["pos_embed"][:, 0].any()
    return (
        has_fixed_positions or file.has("decoder_") or file.has("fc_norm.") or hasattr(file.content.get("args"), "blr")
    )


def add_mae_decoder(weights: Weights, decoder: State, heads: int | None, norm_pix_loss: bool | None) -> None:
    if "embed.weight" in decoder:
        weights.method, weights.method_state = "mae", {f"decoder.{name}": tensor for name, tensor in decoder.items()}
        weights.method_settings = {
            "decoder": "self",
            "decoder_dim": len(decoder["embed.weight"]),
            "decoder_depth": count_blocks(decoder, "blocks."),
            "decoder_heads": heads,
            "norm_pix_loss": norm_pix_loss,
        }


def is_fastmim(file: WeightFile) -> bool:
    """Saved as MAE's are, but its mask token is a colour, (1, C, 1, 1)."""
    return "cls_token" in file.state and "mask_token" in file.state and file.state["mask_token"].ndim == 4


def read_fastmim(file: WeightFile) -> Weights:
    weights = read_mae(file)
    weights.kind = "a FastMIM checkpoint"
    weights.settings |= IMAGENET_STATISTICS
    if weights.settings["model"] == "vit_b":  # which its authors' code builds with 6 attention heads, not 12
        weights.settings |= {"model": VITS["vit_b"].architecture, "model_args": json.dumps({"num_heads": 6})}
    if weights.method:
        weights.method = "fastmim"
        weights.method_state["mask_token"] = weights.method_state.pop("decoder.mask_token")
        weights.method_settings = {flag: weights.method_settings[flag] for flag in ("decoder_dim", "decoder_depth")}
    return weights


def read_moco(file: WeightFile) -> Weights:
    source, state, content = file.source, file.state, file.content
    rules = ((r"^base_encoder\.(head|fc)\.", "projector."), (r"^momentum_encoder\.(head|fc)\.", "momentum.projector."))
    state = renamed(state, (*rules, (r"^momentum_encoder\.", "momentum.encoder.")))
    encoder = under(state, "base_encoder.")
    model = vit_like(encoder, of_moco=True) or _named_model(content)
    weights = Weights(source, "a MoCo v3 checkpoint", encoder, {"model": model}, method="moco")
    weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith("base_encoder.")}
    if "predictor.0.weight" in state:
        weights.method_settings = dict(
            zip(("moco_mlp_dim", "moco_dim"), state["predictor.0.weight"].shape, strict=True)
        )
    return weights


def read_spark(file: WeightFile) -> Weights:
    source, state, content = file.source, file.state, file.content
    encoder = with_timm_names(under(state, "sparse_encoder.sp_cnn."))
    weights = Weights(source, "a SparK checkpoint", encoder, {"model": _named_model(content)}, method="spark")
    state = renamed(state, ((r"^dense_decoder\.dec\.", "decoder."), (r"^dense_decoder\.proj\.", "pred.")))
    weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith("sparse_encoder.")}
    if "decoder.0.up_sample.weight" in state:
        weights.method_settings["decoder_dim"] = len(state["decoder.0.up_sample.weight"])
    if "norm_black" in state:
        weights.settings["img_size"] = list(state["norm_black"].shape[2:])
    return weights
