"""Small models and batches for tests that need no script."""

import torch

from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.methods import METHODS
from selfsight.models.methods.teachers import FrozenTeacher
from selfsight.models.objective import Normalise

NANO = EncoderSpec("vit_nano", (32, 48), 2, 8)
MOCO = {"moco_dim": 16, "moco_mlp_dim": 32}
DINO = {"prototypes": 32, "head_dim": 32, "bottleneck_dim": 16, "local_crops": 2, "drop_path": 0}
LEJEPA = {"head_dim": 32, "projection_dim": 8}
MASKED = {
    "mae": ("mae", NANO, {"decoder_depth": 2, "norm_pix_loss": True}),
    "cross": ("mae", NANO, {"decoder": "cross"}),
    "simmim-vit": ("simmim", EncoderSpec("vit_nano", (56, 64), 2, 4), {}),
    "simmim-resnet": ("simmim", EncoderSpec("resnet10t", (64, 96), 2), {}),
    "simmim-mobilenet": ("simmim", EncoderSpec("mobilenetv3_small_050", (64, 96), 2), {}),
    "fastmim-vit": ("fastmim", NANO, {"decoder_dim": 32}),
    "fastmim-resnet": ("fastmim", EncoderSpec("resnet10t", (64, 96), 2), {"decoder_dim": 32}),
    "spark-resnet": ("spark", EncoderSpec("resnet18", (64, 96), 2), {"decoder_dim": 32}),
    "spark-resnet-d": ("spark", EncoderSpec("resnet26d", (64, 96), 2), {"decoder_dim": 32}),
    "spark-convnext": ("spark", EncoderSpec("convnext_atto", (64, 96), 2), {"decoder_dim": 32}),
}
ALL = MASKED | {
    "moco-vit": ("moco", NANO, MOCO),
    "moco-resnet": ("moco", EncoderSpec("resnet10t", (32, 48), 2), MOCO),
    "dinov2-centring": ("dinov2", NANO, DINO),
    "dinov2-sinkhorn": ("dinov2", NANO, DINO | {"targets": "sinkhorn", "separate_heads": True}),
    "distill": ("distill", NANO, {"teacher": EncoderSpec("test_convnext", (64, 96), 2)}),
    "lejepa-vit": ("lejepa", NANO, LEJEPA | {"local_crops": 2}),
    "lejepa-resnet": ("lejepa", EncoderSpec("test_resnet", (32, 48), 2), LEJEPA),
    "infonce-vit": ("infonce", NANO, {"pretrained": "given"}),
    "infonce-resnet": ("infonce", EncoderSpec("test_resnet", (64, 96), 2), {"pretrained": "given"}),
}


def frozen_teacher(spec):
    return FrozenTeacher(shake(build_encoder(spec)), spec, Normalise([0.5], [0.25]))


def build_method(name, spec, chosen, encoder=None):
    identity = Normalise([0.0] * spec.img_dim, [1.0] * spec.img_dim)
    teachers = [frozen_teacher(own) if isinstance(own, EncoderSpec) else own for own in [chosen.get("teacher")] if own]
    kind = METHODS[name]
    return kind.create(encoder or build_encoder(spec), spec, identity, kind.options_for(spec, chosen), *teachers)


def make_batch(method, spec, size=4):
    def images(sides=spec.img_size):
        return torch.rand(size, *sides, spec.img_dim).permute(0, 3, 1, 2)

    if method.views == "many":
        local = {name: images([method.local_size] * 2) for name in method.local_views}
        return {name: images() for name in method.global_views} | local
    if method.views == "whole_and_crop":
        return {"images": images(), "second_images": images(method.crop_size)}
    if method.views == "multi_crop":
        masks = torch.rand(size, 2, method.grid[0] * method.grid[1]).argsort(2) < torch.tensor([[0], [6]])
        local = torch.rand(size, spec.img_dim, method.local_crops * method.local_size, method.local_size)
        return {"images": images(), "second_images": images(), "local_images": local, "masks": masks}
    if method.views == "two":
        return {"images": images(), "second_images": images()}
    return {"images": images(), "ids_shuffle": torch.rand(size, method.mask_cells).argsort(1)}


def shake(module):
    """Fresh residual branches are scaled to nothing, which would hide whatever goes wrong inside them."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def gradient_norm(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]).double().norm().item()
