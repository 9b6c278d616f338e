"""Encoders by name. Each is a timm model with timm's parameter names."""

import copy
import difflib
import functools
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import timm
import torch
from timm.models import ConvNeXt, VisionTransformer, is_model_in_modules, split_model_name_tag
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from selfsight.models.conv_stem import ConvStem
from selfsight.models.encoders.partial_block import PartialBlock
from selfsight.models.encoders.post_norm import is_post_norm
from selfsight.models.encoders.sizes import require_divisible
from selfsight.models.encoders.vit import class_token, init_vit, is_vit
from selfsight.utils.errors import UserError

MAX_PATCHES = 2**16
Encoder = Any  # a timm model; they share conventions, but no base class that says so


class ViTSize(NamedTuple):
    architecture: str  # the nearest of timm's, which an export names
    width: int
    depth: int
    heads: int
    has_conv_stem: bool = False


VITS = {
    "vit_nano": ViTSize("vit_tiny_patch16_224", 96, 4, 4),
    "vit_t": ViTSize("vit_tiny_patch16_224", 192, 12, 3),
    "vit_s": ViTSize("vit_small_patch16_224", 384, 12, 6),
    "vit_b": ViTSize("vit_base_patch16_224", 768, 12, 12),
    "vit_l": ViTSize("vit_large_patch16_224", 1024, 24, 16),
    "vit_h": ViTSize("vit_huge_patch14_224", 1280, 32, 16),
    "moco_vit_small": ViTSize("vit_small_patch16_224", 384, 12, 12),
    "moco_vit_base": ViTSize("vit_base_patch16_224", 768, 12, 12),
    "moco_vit_conv_small": ViTSize("vit_small_patch16_224", 384, 11, 12, has_conv_stem=True),
    "moco_vit_conv_base": ViTSize("vit_base_patch16_224", 768, 11, 12, has_conv_stem=True),
    "data2vec_vit_nano": ViTSize("post_norm_vit", 96, 4, 4),
    "data2vec_vit_s": ViTSize("post_norm_vit", 384, 12, 6),
    "data2vec_vit_b": ViTSize("post_norm_vit", 768, 12, 12),
    "data2vec_vit_l": ViTSize("post_norm_vit", 1024, 24, 16),
    "data2vec_vit_h": ViTSize("post_norm_vit", 1280, 32, 16),
}
POOLS = {
    "token": {"global_pool": "token", "fc_norm": False},
    "avg": {"global_pool": "avg", "fc_norm": True},  # the mean of the patches, then a norm: for fine-tuning
    "norm_avg": {"global_pool": "avg", "fc_norm": False},  # the pre-trained norm, then the mean: for probing
}


@dataclass(frozen=True)
class EncoderSpec:
    model: str
    img_size: tuple[int, int] = (224, 224)
    img_dim: int = 3
    patch_size: int | None = None  # None for a ConvNet, or for the patch in a timm name
    pool: str | None = None  # None for the model's own
    num_classes: int = 0
    model_args: str | None = None  # further keywords for timm, as JSON


def family(model: str) -> str:
    """One of vit, resnet, convnext and other."""
    if model in VITS:
        return "vit"
    if not timm.is_model(model):
        nearest = difflib.get_close_matches(model, [*VITS, *timm.list_models()], n=3)
        advice = f"Did you mean {' or '.join(nearest)}?" if nearest else f"Use {', '.join(VITS)} or a timm name."
        raise UserError(f"There is no model {model!r}. {advice} For your own model, add its --plugin.")
    modules = {"vision_transformer": "vit", "post_norm": "vit", "resnet": "resnet", "convnext": "convnext"}
    return next((name for module, name in modules.items() if is_model_in_modules(model, [module])), "other")


def timm_config(model: str) -> Any:
    architecture = VITS[model].architecture if model in VITS else split_model_name_tag(model)[0]
    return timm.get_pretrained_cfg(architecture) or _inferred_config(architecture)


def timm_tag_config(model: str) -> dict[str, Any]:
    """timm's record of the published weights that NAME.TAG stands for."""
    try:
        return timm.get_pretrained_cfg(model).to_dict()
    except (RuntimeError, AttributeError):
        architecture = split_model_name_tag(model)[0]
        raise UserError(f"timm has no weights named {model}. Check the tag, or use --model {architecture}.") from None


def published_means(model: str) -> set[tuple[float, ...]]:
    """The means that timm's weights for this architecture were trained with."""
    architecture = VITS[model].architecture if model in VITS else split_model_name_tag(model)[0]
    return {tuple(timm.get_pretrained_cfg(name).mean) for name in timm.list_pretrained(f"{architecture}.*")}


@functools.cache
def _inferred_config(architecture: str) -> Any:
    """For a model that a user has registered without a config, which would name its first and last layers."""
    with torch.device("meta"):
        model = timm.create_model(architecture, num_classes=2)
    layers, head = dict(model.named_modules()), model.get_classifier() if hasattr(model, "get_classifier") else None
    return timm.models.PretrainedCfg(
        first_conv=next((name for name, layer in layers.items() if isinstance(layer, nn.Conv2d)), None),
        classifier=next((name for name, layer in layers.items() if layer is head), None),
    )


def timm_arguments(spec: EncoderSpec) -> tuple[str, dict[str, Any]]:
    """What timm.create_model needs to build the encoder, short of a conv stem. All of it fits in JSON."""
    arguments: dict[str, Any] = json.loads(spec.model_args or "{}")
    if reads_files := sorted(name for name in arguments if name.startswith(("pretrained", "checkpoint"))):
        raise UserError(f"--model_args cannot have {reads_files[0]}. Give weights with --pretrained.")
    arguments |= {"in_chans": spec.img_dim, "num_classes": spec.num_classes}
    has_patches = family(spec.model) == "vit"
    if has_patches or timm_config(spec.model).fixed_input_size:
        arguments["img_size"] = list(spec.img_size)
    if has_patches:
        arguments |= POOLS[spec.pool] if spec.pool else {}
        arguments |= {"patch_size": spec.patch_size} if spec.patch_size else {}
    if spec.model not in VITS:
        return split_model_name_tag(spec.model)[0], arguments
    size = VITS[spec.model]
    shape = {"embed_dim": size.width, "depth": size.depth, "num_heads": size.heads}
    for name, value in shape.items():
        if arguments.get(name, value) != value:
            raise UserError(
                f"{spec.model} has a {name} of {value}, and --model_args gives {arguments[name]}. For a shape of your "
                f"own, use --model {size.architecture}."
            )
    return size.architecture, {"patch_size": 16} | arguments | shape


def has_conv_stem(model: str) -> bool:
    return model in VITS and VITS[model].has_conv_stem


def build_encoder(spec: EncoderSpec, drop_path: float = 0.0) -> Encoder:
    architecture, arguments = timm_arguments(spec)
    if has_conv_stem(spec.model):
        if arguments["patch_size"] != 16:
            raise UserError(f"The stem of {spec.model} has a stride of 16. Use --patch_size 16.")
        arguments["embed_layer"] = ConvStem
    if "patch_size" in arguments:
        require_divisible(spec.img_size, arguments["patch_size"], "--patch_size")
        if (patches := spec.img_size[0] * spec.img_size[1] // arguments["patch_size"] ** 2) > MAX_PATCHES:
            raise UserError(
                f"--img_size and --patch_size give {patches:,} patches, above the limit of {MAX_PATCHES:,}. "
                "Lower --img_size, or raise --patch_size."
            )
    has_our_start = spec.model in VITS and architecture != "post_norm_vit"
    if has_our_start:
        arguments |= {"weight_init": "skip", "block_fn": PartialBlock}
    if drop_path:
        arguments["drop_path_rate"] = drop_path
    try:
        encoder = timm.create_model(architecture, **arguments)
    except (TypeError, AssertionError, KeyError) as error:
        raise UserError(f"timm cannot build {spec.model} with {arguments}: {error}. Change those flags.") from None
    if has_our_start:
        init_vit(encoder, as_moco=spec.model.startswith("moco_"))
    elif isinstance(encoder, VisionTransformer) and hasattr(encoder.patch_embed, "patch_size"):
        require_divisible(spec.img_size, encoder.patch_embed.patch_size[0], "the patch size")
    if isinstance(encoder, VisionTransformer) and spec.num_classes and not is_post_norm(encoder):
        nn.init.trunc_normal_(encoder.head.weight, std=2e-5)
    return encoder


def features(encoder: Encoder, images: Tensor) -> Tensor:
    """(B, D). A ViT's pooled and normed tokens; a ConvNet's mean over its last map, before any final norm."""
    if is_vit(encoder) and encoder.global_pool == "token":
        return encoder.fc_norm(class_token(encoder, images))
    return pooled(encoder, encoder.forward_features(images))


def pooled(encoder: Encoder, last: Tensor) -> Tensor:
    """`features`, from the output of timm's forward_features."""
    if isinstance(encoder, ConvNeXt):
        return encoder.head.global_pool(last).flatten(1) if _pools_otherwise(encoder) else last.mean((2, 3))
    return encoder.forward_head(last, pre_logits=True)


def _pools_otherwise(convnext: Encoder) -> bool:
    return convnext.head.global_pool.pool_type != "avg"


def blank_image(spec: EncoderSpec) -> Tensor:
    return torch.zeros(1, spec.img_dim, *spec.img_size)


def without_memory(module: nn.Module) -> Encoder:
    """A twin on the meta device."""
    on_meta: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in module.buffers()}
    on_meta |= {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in module.parameters()}
    return copy.deepcopy(module, on_meta)


@torch.no_grad()
def count_gflops(encoder: Encoder, spec: EncoderSpec) -> float:
    """For one whole image, counting a multiply-add as one, as the papers do."""
    was_training = encoder.training
    try:
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # the fused one goes uncounted
            if is_vit(encoder):  # without memory, since this kernel holds all of an attention matrix
                without_memory(encoder).eval().forward_features(blank_image(spec).to("meta"))
            else:
                encoder.eval().forward_features(blank_image(spec))
    except (RuntimeError, AssertionError) as error:
        size = " × ".join(map(str, spec.img_size))
        raise UserError(f"{spec.model} cannot take images of {size}: {error}. Use another --img_size.") from None
    encoder.train(was_training)
    return counter.get_total_flops() / 2e9
