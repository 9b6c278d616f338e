"""Recognises the checkpoint format that weights come in, and renames their tensors to ours."""

import json
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .classifiers import fold_head
from .dino_format import backbone_for_timm, describe_backbone, dinov3_for_timm, head_settings, heads_for_us
from .encoders import POOLS, VITS, Encoder, EncoderSpec, build_encoder, family, timm_config, timm_tag_config
from .errors import ModelError
from .methods import METHODS
from .model_io import DEFAULT_CROP_PCT, IMAGENET_MEAN, IMAGENET_STD, ModelIO
from .tensor_names import renamed, under, unwrapped, with_timm_names
from .transformers_format import from_transformers, read_labels, read_processor

log = logging.getLogger("selfsight")

State = dict[str, Tensor]
DINOV2_SIZE = 224  # its files are for 518 pixels, and its authors evaluate at this size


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
    guessed: set[str] = field(default_factory=set)  # of "model", "mean" and "pool": what the file does not say
    mere_defaults: tuple[str, ...] = ()  # flags whose values nobody chose, so that a recipe's come first
    task: dict[str, Any] | None = None  # see ModelIO
    is_own: bool = False  # selfsight wrote them
    trained_size: list[int] | None = None  # that the position embedding is for, where it is not their img_size
    resizing: str = "size"  # of the position embedding: a rule of models.positions.resize_grid

    @property
    def io(self) -> ModelIO:
        return ModelIO.of(
            self.settings
            | {"pool": self.pool, "classes": self.classes, "held_out_of": self.held_out_of, "task": self.task}
        )

    def with_classes(self, classes: Sequence[str], model: str) -> "Weights | None":
        """The same, with the classifier's rows in the order of `classes`. None unless it names just those."""
        if self.classes is None or sorted(self.classes) != sorted(classes):
            return None
        row_of = {name: row for row, name in enumerate(self.classes)}
        rows, heads = [row_of[name] for name in classes], classifier_prefixes(model)
        state = {name: tensor[rows] if name.startswith(heads) else tensor for name, tensor in self.encoder.items()}
        return replace(self, encoder=state, classes=list(classes))

    def head_size(self, model: str) -> int:
        """The number of classes of the classifier; 0 if there is none."""
        weight = self.encoder.get(f"{_first(timm_config(model).classifier)}.weight")
        return 0 if weight is None else len(weight)

    def channels(self, model: str) -> int | None:
        first = _first(timm_config(model).first_conv)
        weight = self.encoder.get(f"{first}.weight", self.encoder.get(f"{first}.0.weight"))
        return weight.shape[1] if weight is not None and weight.ndim == 4 else None


def classifier_prefixes(model: str) -> tuple[str, ...]:
    names = timm_config(model).classifier or ()
    return tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))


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
        keys = ("model", "state_dict", "module", "model_state_dict", "teacher")
        inner = next((content[key] for key in keys if isinstance(content.get(key), Mapping)), content)
    items = inner.items() if isinstance(inner, Mapping) else ()
    state = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in items if isinstance(v, Tensor)}
    if not state:
        raise ModelError(f"{source} holds no named tensors. Give a state dict, or a checkpoint with one under 'model'.")
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in state.items()}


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


def _own_weights(source: str, kind: str, encoder: State, io: ModelIO, *, has_classifier: bool) -> Weights:
    classes = list(io.classes) if io.classes and has_classifier else None
    weights = Weights(source, kind, encoder, io.flags(), pool=io.pool, classes=classes, held_out_of=io.held_out_of)
    weights.is_own, weights.task = True, dict(io.task) if io.task else None
    if not has_classifier and io.crop_pct == DEFAULT_CROP_PCT:
        weights.mere_defaults = ("crop_pct",)
    return weights


def _from_checkpoint(source: str, checkpoint: Mapping[str, Any]) -> Weights:
    winner, settings, script = checkpoint["winner"] or {}, checkpoint["settings"], checkpoint["script"]
    is_ema = winner.get("weights") == "ema" and checkpoint["ema"]
    state = checkpoint["ema"] if is_ema else checkpoint["model"]
    kind = f"a {script} checkpoint at step {checkpoint['step']}" + (", EMA weights" if is_ema else "")
    outputs = {"pool": checkpoint["pool"], "classes": checkpoint["classes"], "task": checkpoint.get("task")}
    io = ModelIO.of(settings | outputs | {"held_out_of": checkpoint["data"]["held_out_of"]})
    method = METHODS.get(settings.get("method"))  # a plugin's may not be loaded
    prefix = method.result_prefix if method else "encoder."
    weights = _own_weights(source, kind, under(state, prefix), io, has_classifier=script != "pretrain")
    weights.trained_for = checkpoint["epoch"], checkpoint["step"]
    if script == "pretrain":
        weights.method = settings["method"]
        weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
        weights.method_settings = {flag: settings.get(flag) for flag in (method.flags if method else ())}
    elif weights.task and weights.task["head"]:
        head = under(state, f"heads.{winner.get('head', 0)}." if script == "lincls" else "head.")
        weights.method_state = {f"head.{name}": tensor for name, tensor in head.items()}
        return weights
    name = _first(timm_config(settings["model"]).classifier)
    if script == "lincls":
        weights.encoder[f"{name}.weight"], weights.encoder[f"{name}.bias"] = fold_head(state, winner.get("head", 0))
    if weights.task and weights.task["name"] == "regress":  # so that every export gives numbers in their own units
        mean, std = (torch.tensor(weights.task["state"][key]) for key in ("mean", "std"))
        weight, bias = (weights.encoder[f"{name}.{part}"] for part in ("weight", "bias"))
        weights.encoder |= {
            f"{name}.weight": weight * std.view(-1, *[1] * (weight.ndim - 1)),
            f"{name}.bias": bias * std + mean,
        }
        weights.task["state"] = {"loss_unit": std.tolist()}
    return weights


def _from_state_dict(file: _File) -> Weights:
    prefix = unwrapped(file.state)
    state = under(file.state, prefix)
    weights = Weights(file.source, "a state dict", with_timm_names(state), {"model": _named_model(file.content)})
    if state.keys() & {"class_token", "features.1.0.layer_scale"}:  # torchvision's
        weights.settings |= {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    if prefix:
        is_teacher = isinstance(file.content, Mapping) and "teacher" in file.content
        weights.kind = f"the {prefix.rstrip('.')} of a {'teacher' if is_teacher else 'training checkpoint'}"
        weights.method_state = {name: tensor for name, tensor in file.state.items() if not name.startswith(prefix)}
        if not weights.settings["model"]:
            _guess_model(weights)
    return weights


def _guess_model(weights: Weights) -> None:
    weights.settings["model"] = _vit_like(weights.encoder)
    weights.guessed.add("model")


def _from_timm(file: _File) -> Weights:
    source, state, _, config = file
    if own := config.get("selfsight"):
        io = ModelIO.of(own | {"classes": config.get("label_names")})
        weights = _own_weights(source, "an export", state, io, has_classifier=bool(own["num_classes"]))
        weights.method = config.get("method")
        return weights
    arguments = dict(config.get("model_args") or {})
    settings = _timm_preparation(config.get("pretrained_cfg", config)) | {"model": config["architecture"]}
    if size := arguments.pop("img_size", None):
        settings["img_size"] = size if isinstance(size, list) else [size]
    if isinstance(arguments.get("patch_size"), int) and family(config["architecture"]) == "vit":
        settings["patch_size"] = arguments.pop("patch_size")
    arguments = {name: value for name, value in arguments.items() if name not in ("in_chans", "num_classes")}
    settings["model_args"] = json.dumps(arguments, sort_keys=True) if arguments else None
    weights = Weights(source, "a timm model", state, settings, heads=arguments.get("num_heads"))
    names = config.get("label_names", config.get("labels"))
    if isinstance(names, list) and len(names) == weights.head_size(config["architecture"]):
        weights.classes = [str(name) for name in names]
    if config.get("global_pool") == "avg" and "cls_token" in state and "norm.weight" in state:
        weights.pool = "norm_avg"
    if config["architecture"].endswith("_dinov2"):
        weights.method, weights.resizing = "dinov2", "antialias" if "reg_token" in state else "offset"
    return weights


def _timm_preparation(config: Mapping[str, Any]) -> dict[str, Any]:
    """The flag values that one of timm's pretrained configs gives."""
    settings = {flag: config.get(flag) for flag in ("mean", "std", "crop_pct")}
    if (settings["crop_pct"] or 0) > 1:
        log.warning(f"These weights ask for a crop_pct of {settings['crop_pct']}, which pads. selfsight uses 1.")
        settings["crop_pct"] = 1.0
    if config.get("input_size"):
        settings["img_size"] = list(config["input_size"][1:])
    for flag, known in (("interpolation", ("bicubic", "bilinear", "nearest")), ("crop_mode", ("center", "squash"))):
        if config.get(flag) in known:
            settings[flag] = config[flag]
        elif config.get(flag):
            log.warning(f"These weights ask for the {flag} {config[flag]}, which selfsight lacks. See --{flag}.")
    return settings


def _is_transformers(file: _File) -> bool:
    return "model_type" in file.config or any("patch_embeddings" in name for name in file.state)


def _from_transformers(file: _File) -> Weights:
    source, state, _, config = file
    encoder, decoder = from_transformers(source, state, config)
    heads, has_classifier = config["num_attention_heads"], "head.weight" in encoder
    is_dinov2 = config["model_type"].startswith("dinov2")
    if own := config.get("selfsight"):
        io = ModelIO.of(own | {"classes": read_labels(config)})
        encoder = backbone_for_timm(encoder) if is_dinov2 else encoder
        return _own_weights(source, "an export for transformers", encoder, io, has_classifier=has_classifier)
    if is_dinov2:
        # Its classifier reads the class token and the patches' mean side by side, which no timm head does.
        backbone = {name: tensor for name, tensor in encoder.items() if not name.startswith("head.")}
        weights = _dinov2_weights(source, "transformers' DINOv2", backbone, heads)
        weights.settings |= read_processor(config) | {"img_size": weights.settings["img_size"]}
        weights.resizing = "antialias" if "reg_token" in weights.encoder else "size"
        weights.method_state |= {name: encoder[name] for name in encoder.keys() - backbone.keys()}
        weights.mere_defaults = ("crop_pct",)
        return weights
    settings = read_processor(config) | {"model": _vit_like(encoder, heads=heads)}
    if settings["model"] is None:
        shape = {"embed_dim": config["hidden_size"], "depth": config["num_hidden_layers"], "num_heads": heads}
        shape["mlp_ratio"] = (config["intermediate_size"] + 0.5) / config["hidden_size"]  # timm rounds down
        settings |= {"model": "vit_base_patch16_224", "model_args": json.dumps(shape, sort_keys=True)}
    weights = Weights(source, "a transformers model", encoder, settings, heads=heads)
    if has_classifier:
        weights.classes = read_labels(config)
    else:
        weights.mere_defaults = ("crop_pct", "crop_mode", "interpolation")  # of its processor's class
    _add_mae_decoder(weights, decoder, config.get("decoder_num_attention_heads"), config.get("norm_pix_loss"))
    return weights


def _is_mae(file: _File) -> bool:
    return "cls_token" in file.state and ("model" in file.content or "decoder_embed.weight" in file.state)


def _from_mae(file: _File) -> Weights:
    source, state, content, _ = file
    encoder = {name: tensor for name, tensor in state.items() if not name.startswith(("decoder_", "mask_token"))}
    weights = Weights(source, "a ViT in MAE's format", encoder, {"mean": IMAGENET_MEAN, "std": IMAGENET_STD})
    _guess_model(weights)
    decoder = under(state, "decoder_") | {name: state[name] for name in state.keys() & {"mask_token"}}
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
    state = renamed(state, (*rules, (r"^momentum_encoder\.", "momentum.encoder.")))
    encoder = under(state, "base_encoder.")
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
    encoder = with_timm_names(under(state, "sparse_encoder.sp_cnn."))
    weights = Weights(source, "a SparK checkpoint", encoder, {"model": _named_model(content)}, method="spark")
    state = renamed(state, ((r"^dense_decoder\.dec\.", "decoder."), (r"^dense_decoder\.proj\.", "pred.")))
    weights.method_state = {name: tensor for name, tensor in state.items() if not name.startswith("sparse_encoder.")}
    if "decoder.0.up_sample.weight" in state:
        weights.method_settings["decoder_dim"] = len(state["decoder.0.up_sample.weight"])
    if "norm_black" in state:
        weights.settings["img_size"] = list(state["norm_black"].shape[2:])
    return weights


def _dinov2_weights(source: str, kind: str, backbone: State, heads: int | None = None) -> Weights:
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


def _is_dinov2(file: _File) -> bool:
    """LayerScale and a mask token, bare or in a backbone; or the shards of one."""
    names = [name for name in file.state if re.match(r"((teacher|student)\.)?backbone\.", name)] or list(file.state)
    has_parts = all(any(name.endswith(part) for name in names) for part in ("mask_token", "ls1.gamma", "pos_embed"))
    return (has_parts and not file.has("decoder")) or (
        file.has("teacher.") and any("flat_param" in name for name in names)
    )


def _from_dinov2(file: _File) -> Weights:
    source, state, _, _ = file
    if any("flat_param" in name for name in state):
        raise ModelError(f"{source} holds one rank's FSDP shards. Give that run's eval/*/teacher_checkpoint.pth.")
    teacher, student = under(state, "teacher.") or state, under(state, "student.")
    if not under(teacher, "backbone."):
        return _dinov2_weights(source, "a DINOv2 backbone", state)
    weights = _dinov2_weights(source, "a DINOv2 teacher", under(teacher, "backbone."))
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
    weights.method_state |= {ours: state[theirs].flatten() for ours, theirs in centres.items() if theirs in state}
    return weights


def _from_dinov3(file: _File) -> Weights:
    model, encoder = dinov3_for_timm(file.source, file.state)
    settings = {"model": model, "model_args": '{"global_pool": "token"}', "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    return Weights(file.source, "a DINOv3 backbone", encoder, settings)


# How to recognise each format, and how to read it. The first that fits is taken.
FORMATS: tuple[tuple[Callable[[_File], bool], Callable[[_File], Weights]], ...] = (
    (_is_transformers, _from_transformers),
    (lambda file: file.has("base_encoder."), _from_moco),
    (lambda file: file.has("sparse_encoder."), _from_spark),
    (lambda file: "architecture" in file.config, _from_timm),
    (lambda file: "storage_tokens" in file.state, _from_dinov3),
    (_is_dinov2, _from_dinov2),
    (_is_fastmim, _from_fastmim),
    (_is_mae, _from_mae),
    (lambda file: True, _from_state_dict),
)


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
    """Replaces guesses by what timm knows of `model`: how it pools, and with a tag, how its images are prepared."""
    if "mean" in weights.guessed and "." in model:
        told = _timm_preparation(timm_tag_config(model))
        weights.settings = {flag: value for flag, value in told.items() if value is not None} | {
            flag: value for flag, value in weights.settings.items() if flag not in ("mean", "std")
        }
        weights.guessed.discard("mean")
    if model.partition(".")[0].endswith("_dinov2") and weights.kind == "a state dict":
        weights.method, weights.resizing = "dinov2", "antialias" if "reg_token" in weights.encoder else "offset"
    if "pool" in weights.guessed and model not in VITS and family(model) == "vit":
        vit = _empty_vit(model, model_args)
        own = {"global_pool": vit.global_pool, "fc_norm": not isinstance(vit.fc_norm, torch.nn.Identity)}
        if own["fc_norm"] == ("fc_norm.weight" in weights.encoder):
            weights.pool = next((name for name, arguments in POOLS.items() if arguments == own), None)
        weights.guessed.discard("pool")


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
