"""A small network in each format of other code, with the function that gives its features there."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import timm
import torch
import torchvision
import transformers
from building import shake
from timm.models._hub import save_for_hf
from torchvision.models.convnext import CNBlockConfig

from selfsight.models.weights.model_io import IMAGENET_MEAN, IMAGENET_STD

IMAGENET, HALF = (IMAGENET_MEAN, IMAGENET_STD), ([0.5] * 3, [0.5] * 3)
NANO = {"embed_dim": 96, "depth": 4, "num_heads": 4, "img_size": 32, "num_classes": 0}
SMALL_CONVNEXT = {"depths": [1, 1, 1, 1], "dims": [8, 16, 24, 32]}
HF_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16}


@dataclass
class Foreign:
    state: dict[str, torch.Tensor]
    features: Callable[[torch.Tensor], torch.Tensor]  # of normalised images
    flags: dict = field(default_factory=dict)  # what the file cannot tell
    statistics: tuple = IMAGENET
    save_config: Callable | None = None  # into the folder of the weights


def prefixed(state, prefix, factor=1):
    return {prefix + name: factor * tensor for name, tensor in state.items()}


def renamed(state, *rules):
    for pattern, new in rules:
        state = {re.sub(pattern, new, name): tensor for name, tensor in state.items()}
    return state


def create(name, **arguments):
    return shake(timm.create_model(name, **{"num_classes": 0} | arguments)).eval()


def mean_of_map(model):
    return lambda images: model.forward_features(images).mean((2, 3))


def timm_vit():
    model = create("vit_tiny_patch16_224", **NANO)
    return Foreign(model.state_dict(), model, {"mean": 0.5, "std": 0.5}, HALF)


def timm_resnet():
    model = create("resnet10t", channels=(8, 8, 16, 16))
    flags = {"model": "resnet10t", "model_args": {"channels": [8, 8, 16, 16]}}
    return Foreign(model.state_dict(), model, flags)


def timm_folder():
    model = create("test_resnet")
    statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    return Foreign(model.state_dict(), model, {}, statistics, lambda folder: save_for_hf(model, folder))


def mae():
    model = create("vit_tiny_patch16_224", **NANO)
    decoder = {"mask_token": torch.zeros(1, 1, 8), "decoder_embed.weight": torch.zeros(8, 96)}
    return Foreign(model.state_dict() | decoder, model)


def fastmim():
    case = mae()
    return Foreign(case.state | {"mask_token": torch.zeros(1, 3, 1, 1)}, case.features)


def moco():
    model = create("vit_tiny_patch16_224", **NANO)
    state = prefixed(model.state_dict(), "base_encoder.") | prefixed(model.state_dict(), "momentum_encoder.", 2)
    return Foreign(state | {"predictor.0.weight": torch.zeros(8, 4)}, model, {"model": "vit_nano"})


def convnext_by_its_authors(name="convnext_tiny", **arguments):
    model = create(name, **arguments)
    rules = (r"^stages\.(\d)\.downsample", r"downsample_layers.\1"), ("^stem", "downsample_layers.0"), (r"\.blocks", "")
    return model, renamed(model.state_dict(), *rules, ("conv_dw", "dwconv"), (r"mlp\.fc", "pwconv"), (r"^head\.", ""))


def spark():
    model, state = convnext_by_its_authors(**SMALL_CONVNEXT)
    state = prefixed(state, "sparse_encoder.sp_cnn.") | {"dense_decoder.proj.weight": torch.zeros(3, 8, 1, 1)}
    return Foreign(state, mean_of_map(model), {"model": "convnext_tiny", "model_args": SMALL_CONVNEXT})


def dinov3_convnext():
    model, state = convnext_by_its_authors(**SMALL_CONVNEXT)
    state |= {f"norms.3.{name}": state[f"norm.{name}"] for name in ("weight", "bias")}
    return Foreign(state, mean_of_map(model), {"model": "convnext_tiny", "model_args": SMALL_CONVNEXT})


def torchvision_convnext():
    widths = SMALL_CONVNEXT["dims"]
    stages = [CNBlockConfig(width, following, 1) for width, following in zip(widths, [*widths[1:], None], strict=True)]
    model = shake(torchvision.models.ConvNeXt(stages, layer_scale=1.0, num_classes=2)).eval()
    flags = {"model": "convnext_tiny", "model_args": SMALL_CONVNEXT}
    return Foreign(model.state_dict(), lambda images: model.features(images).mean((2, 3)), flags)


def torchvision_vit():
    model = shake(torchvision.models.VisionTransformer(32, 16, 4, 4, 96, 384)).eval()
    model.heads = torch.nn.Identity()
    return Foreign(model.state_dict(), model, {"model": "vit_nano"})


def dinov2():
    model = create("vit_small_patch14_dinov2", embed_dim=64, depth=1, num_heads=1, img_size=32, patch_size=16)
    return Foreign(model.state_dict() | {"mask_token": torch.zeros(1, 64)}, model)


def dinov2_training():
    case = dinov2()
    return Foreign(
        prefixed(case.state, "student.backbone.", 2) | prefixed(case.state, "teacher.backbone."), case.features
    )


def dinov3():
    model = create("vit_small_patch16_dinov3", depth=1, global_pool="token")
    state = renamed(model.state_dict(), ("reg_token", "storage_tokens"), (r"gamma_(\d)", r"ls\1.gamma"))
    extras = {"mask_token": (1, 384), "rope_embed.periods": (16,), "blocks.0.attn.qkv.bias": (1152,)}
    return Foreign(state | {name: torch.zeros(shape) for name, shape in extras.items()}, model)


def transformers_vit():
    config = transformers.ViTConfig(intermediate_size=64, layer_norm_eps=1e-6, **HF_SIZES)
    model = shake(transformers.ViTForImageClassification(config)).eval()
    processor = transformers.ViTImageProcessor()  # which is not saved
    return Foreign(
        model.state_dict(),
        lambda images: model.vit(images).last_hidden_state[:, 0],
        statistics=(processor.image_mean, processor.image_std),
        save_config=config.save_pretrained,
    )


def transformers_dinov2():
    model = shake(transformers.Dinov2Model(transformers.Dinov2Config(**HF_SIZES))).eval()
    return Foreign(
        model.state_dict(), lambda images: model(images).pooler_output, save_config=model.config.save_pretrained
    )


FORMATS = (timm_vit, timm_resnet, timm_folder, mae, fastmim, moco, spark, torchvision_convnext, torchvision_vit)
FORMATS += (dinov2, dinov2_training, dinov3, dinov3_convnext, transformers_vit, transformers_dinov2)
