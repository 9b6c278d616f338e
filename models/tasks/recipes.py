"""The published recipes for fine-tuning and probing a classifier, from which each task starts."""

from typing import Any

from selfsight.models.encoders.build import VITS, family

# Model: base learning rate, layer decay, weight decay, drop path, epochs, warm-up. A size without a published recipe
# takes its family's first.
VIT_RECIPES = {
    "vit_b": (5e-4, 0.65, 0.05, 0.1, 100, 5),
    "vit_l": (1e-3, 0.75, 0.05, 0.2, 50, 5),
    "vit_h": (1e-3, 0.75, 0.05, 0.3, 50, 5),
}
RESNET_RECIPES = {
    "resnet50": (2e-3, 0.7, 0.02, 0.05, 300, 5),
    **dict.fromkeys(("resnet101", "resnet152", "resnet200"), (1e-3, 0.8, 0.02, 0.2, 300, 5)),
}
CONVNEXT_RECIPES = {
    "convnext_small": (2e-4, 0.7, 0.01, 0.3, 400, 20),
    "convnext_base": (1e-4, 0.7, 0.01, 0.4, 400, 20),
    "convnext_large": (1e-4, 0.7, 0.02, 0.5, 200, 10),
}


def fine_tuning(model: str) -> dict[str, Any]:
    convnet = {"aa": "trivial", "crop_pct": 0.95, "sbn": True, "ema": 0.9999}
    transformer = {"optimizer": "adamw", "mixup": 0.8, "aa": "rand-m9-mstd0.5-inc1", "crop_pct": 0.875}
    table, own = {
        "vit": (VIT_RECIPES, transformer | {"pool": "avg" if model in VITS else None}),
        "resnet": (RESNET_RECIPES, convnet | {"optimizer": "lamb", "mixup": 0.1}),
        "convnext": (CONVNEXT_RECIPES, convnet | {"optimizer": "adamw", "mixup": 0.8, "rep_aug": 3}),
        # Layers and stochastic depth differ too much between the other families for a default.
        "other": (VIT_RECIPES, transformer | {"layer_decay": 1.0, "drop_path": 0.0, "sbn": True}),
    }[family(model)]
    names = ("base_lr", "layer_decay", "weight_decay", "drop_path", "max_epoch", "wp_epoch")
    return dict(zip(names, table.get(model.partition(".")[0], next(iter(table.values()))), strict=True)) | own


def probing(model: str, head: str) -> dict[str, Any]:
    shared = {"max_epoch": 90, "weight_decay": 0.0, "crop_pct": 0.875}
    if head == "attentive":
        return shared | {
            "optimizer": "adamw",
            "betas": (0.9, 0.95),
            "base_lr": [1e-4, 1e-3, 1e-2],
            "wp_epoch": 9,
            "weight_decay": 1e-3,
        }
    if head == "linear_map":  # DINOv3's, for masks and depth
        return shared | {
            "optimizer": "adamw",
            "base_lr": [0.016],
            "max_epoch": 30,
            "wp_epoch": 1,
            "weight_decay": 1e-3,
            "sbn": True,
        }
    if head == "bn_linear":  # MAE's protocol
        return shared | {"optimizer": "lars", "base_lr": [0.1], "wp_epoch": 10, "lr_update": "step"}
    base_lr = 3.0 if family(model) == "vit" else 0.1
    return shared | {"optimizer": "sgd", "base_lr": [base_lr], "wp_epoch": 0, "lr_update": "epoch"}
