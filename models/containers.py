"""Recognises the checkpoint format that weights come in, and renames their tensors to ours."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .classifiers import fold_head
from .encoders import VITS, EncoderSpec, build_encoder, family, timm_config
from .errors import ModelError
from .methods import METHODS
from .transformers_format import from_transformers

State = dict[str, Tensor]
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
INPUT_FLAGS = ("model", "img_size", "img_dim", "patch_size", "mean", "std", "value_range", "interpolation")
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


@dataclass
class Weights:
    source: str
    kind: str  # for the log
    encoder: State  # timm's names; the classifier is among them if there is one
    settings: dict[str, Any] = field(default_factory=dict)  # the flag values that they were made with
    method: str | None = None
    method_state: State = field(default_factory=dict)  # decoder, projector and the like, by our names
    method_settings: dict[str, Any] = field(default_factory=dict)
    heads: int | None = None  # of attention; no tensor's shape tells it
    pool: str | None = None
    classes: list[str] | None = None
    held_out_of: str | None = None  # fingerprint of the data of which training kept a tenth aside
    trained_for: tuple[int, int] = (0, 0)  # epoch and step, for our own checkpoints

    def head_size(self, model: str) -> int:
        """The number of classes of the classifier; 0 if there is none."""
        weight = self.encoder.get(f"{_first(timm_config(model).classifier)}.weight")
        return 0 if weight is None else len(weight)

    def channels(self, model: str) -> int | None:
        first = _first(timm_config(model).first_conv)
        weight = self.encoder.get(f"{first}.weight", self.encoder.get(f"{first}.0.weight"))
        return weight.shape[1] if weight is not None and weight.ndim == 4 else None


def _first(names: str | tuple[str, ...] | None) -> str | None:
    return names[0] if isinstance(names, tuple | list) else names


class _File(NamedTuple):
    source: str
    state: State  # its tensors, without wrappers' prefixes
    content: Mapping[str, Any]  # all that it holds
    config: Mapping[str, Any]  # the JSON beside it

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.state)


def interpret(source: str, content: Any, config: Mapping[str, Any]) -> Weights:
    """`content` is what the file held; `config` is the JSON beside it, if any."""
    if isinstance(content, Mapping) and "format_version" in content:
        return _from_checkpoint(source, content)
    file = _File(source, _tensors(source, content), content, config)
    weights = next(read for recognises, read in FORMATS if recognises(file))(file)
    _add_what_shapes_tell(weights)
    return weights


def _tensors(source: str, content: Any) -> State:
    inner = content
    if isinstance(content, Mapping):
        keys = ("model", "state_dict", "module", "model_state_dict")
        inner = next((content[key] for key in keys if isinstance(content.get(key), Mapping)), content)
    items = inner.items() if isinstance(inner, Mapping) else ()
    state = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in items if isinstance(v, Tensor)}
    if not state:
        raise ModelError(f"{source} holds no named tensors. Give a state dict, or a checkpoint with one under 'model'.")
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in state.items()}


def _under(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _renamed(state: State, rules: Any) -> State:
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def _with_timm_names(state: State) -> State:
    if "features.1.0.layer_scale" in state:
        state = _renamed(state, TORCHVISION_CONVNEXT_NAMES)
    if "class_token" in state:
        state = _renamed(state, TORCHVISION_VIT_NAMES)
    return _renamed(state, CONVNEXT_NAMES) if "downsample_layers.0.0.weight" in state else state


def _named_model(content: Mapping[str, Any]) -> str | None:
    """MoCo, SparK and timm's training script record the architecture."""
    name = content.get("arch")
    if not isinstance(name, str):
        return None
    name = f"moco_{name}" if f"moco_{name}" in VITS else name
    try:
        family(name)
    except ModelError:
        return None
    return name


def _vit_like(state: State, *, of_moco: bool = False, heads: int | None = None) -> str | None:
    """Our name for a ViT of this width and depth."""
    depth = len({name.split(".")[1] for name in state if name.startswith("blocks.")})
    shape = (state["cls_token"].shape[-1] if "cls_token" in state else 0, depth)
    for name, size in VITS.items():
        if (size.width, size.depth) == shape and (size.heads == heads if heads else name.startswith("moco") == of_moco):
            return name
    return None


def _from_checkpoint(source: str, checkpoint: Mapping[str, Any]) -> Weights:
    winner, settings = checkpoint["winner"] or {}, checkpoint["settings"]
    state = checkpoint["ema"] if winner.get("weights") == "ema" and checkpoint["ema"] else checkpoint["model"]
    averaged = ", averaged weights" if state is checkpoint["ema"] else ""
    kind = f"a {checkpoint['script']} checkpoint at step {checkpoint['step']}{averaged}"
    weights = Weights(source, kind, _under(state, "encoder."), {flag: settings.get(flag) for flag in INPUT_FLAGS})
    weights.pool, weights.held_out_of = checkpoint["pool"], checkpoint["data"]["held_out_of"]
    weights.trained_for = checkpoint["epoch"], checkpoint["step"]
    if checkpoint["script"] == "pretrain":
        weights.method = settings["method"]
        weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith("encoder.")}
        weights.method_settings = {flag: settings.get(flag) for flag in METHODS[settings["method"]].flags}
        return weights
    weights.classes, weights.settings["crop_pct"] = checkpoint["classes"], settings["crop_pct"]
    if checkpoint["script"] == "lincls":
        name = _first(timm_config(settings["model"]).classifier)
        weights.encoder[f"{name}.weight"], weights.encoder[f"{name}.bias"] = fold_head(state, winner.get("head", 0))
    return weights


def _from_state_dict(file: _File) -> Weights:
    return Weights(file.source, "a state dict", _with_timm_names(file.state), {"model": _named_model(file.content)})


def _from_timm(file: _File) -> Weights:
    source, state, _, config = file
    if own := config.get("selfsight"):
        settings = {flag: own.get(flag) for flag in (*INPUT_FLAGS, "crop_pct")}
        classes = config.get("label_names")
        return Weights(
            source, "an export", state, settings, pool=own["pool"], classes=classes, held_out_of=own["held_out_of"]
        )
    data = config.get("pretrained_cfg", config)
    settings = {flag: data.get(flag) for flag in ("mean", "std", "crop_pct")} | {"model": config["architecture"]}
    if data.get("interpolation") in ("bicubic", "bilinear", "nearest"):
        settings["interpolation"] = data["interpolation"]
    if "input_size" in data:
        settings["img_size"] = list(data["input_size"][1:])
    heads = (config.get("model_args") or {}).get("num_heads")
    weights = Weights(source, "a timm model", state, settings, heads=heads)
    if config.get("global_pool") == "avg" and "cls_token" in state and "norm.weight" in state:
        weights.pool = "norm_avg"
    return weights


def _is_transformers(file: _File) -> bool:
    return "model_type" in file.config or any("patch_embeddings" in name for name in file.state)


def _from_transformers(file: _File) -> Weights:
    source, state, _, config = file
    encoder, decoder = from_transformers(source, state, config)
    heads, size = config["num_attention_heads"], config["image_size"]
    settings = {"model": _vit_like(encoder, heads=heads), "img_size": size if isinstance(size, list) else [size]}
    settings |= {"mean": config.get("image_mean"), "std": config.get("image_std")} | config.get("selfsight", {})
    weights = Weights(source, "a transformers model", encoder, settings, heads=heads)
    if "head.weight" in encoder and "id2label" in config and "selfsight" in config:
        weights.classes = [config["id2label"][str(number)] for number in range(len(config["id2label"]))]
    _add_mae_decoder(weights, decoder, config.get("decoder_num_attention_heads"), config.get("norm_pix_loss"))
    return weights


def _is_mae(file: _File) -> bool:
    return "cls_token" in file.state and ("model" in file.content or "decoder_embed.weight" in file.state)


def _from_mae(file: _File) -> Weights:
    source, state, content, _ = file
    encoder = {name: tensor for name, tensor in state.items() if not name.startswith(("decoder_", "mask_token"))}
    weights = Weights(source, "an MAE checkpoint", encoder, {"model": _vit_like(encoder)})
    decoder = _under(state, "decoder_") | {name: state[name] for name in state.keys() & {"mask_token"}}
    _add_mae_decoder(weights, decoder, None, getattr(content.get("args"), "norm_pix_loss", None))
    return weights


def _add_mae_decoder(weights: Weights, decoder: State, heads: int | None, norm_pix_loss: bool | None) -> None:
    if "embed.weight" in decoder:
        weights.method, weights.method_state = "mae", {f"decoder.{name}": tensor for name, tensor in decoder.items()}
        weights.method_settings = {
            "decoder": "self",
            "decoder_dim": len(decoder["embed.weight"]),
            "decoder_depth": len({name.split(".")[1] for name in decoder if name.startswith("blocks.")}),
            "decoder_heads": heads,
            "norm_pix_loss": norm_pix_loss,
        }


def _is_fastmim(file: _File) -> bool:
    """Saved as MAE's are, but its mask token is a colour, (1, C, 1, 1)."""
    return _is_mae(file) and "mask_token" in file.state and file.state["mask_token"].ndim == 4


def _from_fastmim(file: _File) -> Weights:
    weights = _from_mae(file)
    weights.kind = "a FastMIM checkpoint"
    if weights.method:
        weights.method = "fastmim"
        weights.method_state["mask_token"] = weights.method_state.pop("decoder.mask_token")
        weights.method_settings = {flag: weights.method_settings[flag] for flag in ("decoder_dim", "decoder_depth")}
    return weights


def _from_moco(file: _File) -> Weights:
    source, state, content, _ = file
    rules = ((r"^base_encoder\.(head|fc)\.", "projector."), (r"^momentum_encoder\.(head|fc)\.", "momentum.projector."))
    state = _renamed(state, (*rules, (r"^momentum_encoder\.", "momentum.encoder.")))
    encoder = _under(state, "base_encoder.")
    model = _vit_like(encoder, of_moco=True) or _named_model(content)
    weights = Weights(source, "a MoCo v3 checkpoint", encoder, {"model": model}, method="moco")
    weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith("base_encoder.")}
    if "predictor.0.weight" in state:
        weights.method_settings = dict(
            zip(("moco_mlp_dim", "moco_dim"), state["predictor.0.weight"].shape, strict=True)
        )
    return weights


def _from_spark(file: _File) -> Weights:
    source, state, content, _ = file
    encoder = _with_timm_names(_under(state, "sparse_encoder.sp_cnn."))
    weights = Weights(source, "a SparK checkpoint", encoder, {"model": _named_model(content)}, method="spark")
    state = _renamed(state, ((r"^dense_decoder\.dec\.", "decoder."), (r"^dense_decoder\.proj\.", "pred.")))
    weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith("sparse_encoder.")}
    if "decoder.0.up_sample.weight" in state:
        weights.method_settings["decoder_dim"] = len(state["decoder.0.up_sample.weight"])
    if "norm_black" in state:
        weights.settings["img_size"] = list(state["norm_black"].shape[2:])
    return weights


# How to recognise each format, and how to read it. The first that fits is taken.
FORMATS: tuple[tuple[Callable[[_File], bool], Callable[[_File], Weights]], ...] = (
    (_is_transformers, _from_transformers),
    (lambda file: file.has("base_encoder."), _from_moco),
    (lambda file: file.has("sparse_encoder."), _from_spark),
    (lambda file: "architecture" in file.config, _from_timm),
    (_is_fastmim, _from_fastmim),
    (_is_mae, _from_mae),
    (lambda file: True, _from_state_dict),
)


def _add_what_shapes_tell(weights: Weights) -> None:
    state, settings = weights.encoder, {name: value for name, value in weights.settings.items() if value is not None}
    told: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    if "cls_token" in state and "pos_embed" in state:
        projection = state.get("patch_embed.proj.weight")
        told["patch_size"] = 16 if projection is None else projection.shape[-1]
        side = math.isqrt(state["pos_embed"].shape[1])
        if state["pos_embed"].shape[1] - side**2 <= 1:
            told["img_size"] = [side * told["patch_size"]]
        if "fc_norm.weight" in state or "head.weight" in state:
            weights.pool = weights.pool or ("avg" if "fc_norm.weight" in state else "token")
    weights.settings = told | settings


def attention_heads(weights: Weights) -> int | None:
    """How many heads the weights were trained with, where their container tells."""
    model = weights.settings.get("model")
    if weights.heads or not model or family(model) != "vit":
        return weights.heads
    if model in VITS:
        return VITS[model].heads
    with torch.device("meta"):
        size = timm_config(model).input_size
        return build_encoder(EncoderSpec(model, (size[1], size[2]))).blocks[0].attn.num_heads
