"""The objectives that learn from labels: fine-tuning, and linear heads on a frozen encoder."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsight.models.encoders.build import VITS, Encoder, family
from selfsight.models.objective import Normalise, Objective, sum_over_ranks
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.heads import enlarged, in_windows
from selfsight.models.tasks.task import Task
from selfsight.utils.batch import Batch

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


def fine_tuning_recipe(model: str) -> dict[str, Any]:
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


def probing_recipe(model: str, head: str) -> dict[str, Any]:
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


class Supervised(Objective):
    """Its `logits` are (B, heads, K), or for a dense task (B, heads, K, h, w). Without a task it classifies."""

    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task | None = None) -> None:
        super().__init__(encoder, normalise)
        self.task, self.classifies = task, task is None or task.kind == "class"
        self.is_balanced = task is not None and "class_weights" in task.state
        self.encoder_frozen_until = 0.0
        self.freezes_norm = False  # the encoder's BatchNorm keeps the statistics that it came with

    def logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def outputs(self, batch: Batch, window: Sequence[int], shape: Sequence[int] | None = None) -> Tensor:
        """The logits. With the `shape` of a dense target, those of one whole image, (1, heads, K, *shape)."""
        if shape is None or self.task is None:
            return self.logits(batch)
        outputs = in_windows(lambda images: self.logits({"images": images}).flatten(1, 2), batch["images"], window)
        return enlarged(outputs, shape).unflatten(1, (-1, len(self.task.names)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.encoder.modules() if self.freezes_norm else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self

    def task_for(self, classes: Sequence[str]) -> Task:
        """A classifier's classes may go by the data's names."""
        return Classify(classes) if self.task is None or self.classifies else self.task

    def frozen_until(self) -> dict[str, float]:
        return dict.fromkeys(self.body_parameters(), self.encoder_frozen_until)

    def body_parameters(self) -> list[str]:
        """The names of the encoder's, without timm's head."""
        head = self.encoder.get_classifier() if getattr(self.encoder, "num_classes", 0) else None
        of_head = set(head.parameters()) if isinstance(head, nn.Module) else set()
        return [f"encoder.{name}" for name, weight in self.encoder.named_parameters() if weight not in of_head]

    @torch.no_grad()
    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        """Each known target of a step weighs the same, in whichever micro-batch and on whichever rank it lies."""
        if self.task is not None and not self.classifies:
            counts = torch.stack([self.task.is_known(batch["targets"]).sum() for batch in micro_batches])
            known, parts = sum_over_ranks(torch.stack([counts.sum(), counts.new_full((), len(counts))]))
            for batch in micro_batches:
                batch["loss_scale"] = parts / known.clamp(min=1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The sum over the heads, so that each learns as it would alone."""
        logits, task = self.logits(batch), self.task
        heads = logits.shape[1]
        if task is None or self.classifies:
            labels = batch["targets"].repeat_interleave(heads)
            if task is not None and self.is_balanced:
                return {"loss": heads * (task.losses(logits.flatten(0, 1), labels) * task.class_weights[labels]).mean()}
            return {"loss": heads * F.cross_entropy(logits.flatten(0, 1), labels)}
        targets = batch["targets"]
        outputs = [enlarged(one, targets.shape[1:]) if task.is_dense else one for one in logits.unbind(1)]
        return {
            "loss": torch.stack([task.loss_sums(one, targets).sum() for one in outputs]).sum() * batch["loss_scale"]
        }


class Classifier(Supervised):
    """A timm model with its head. It classifies by the soft "targets" of a batch."""

    def __init__(self, encoder: Encoder, normalise: Normalise, *, loss: str = "ce", task: Task | None = None) -> None:
        super().__init__(encoder, normalise, task)
        self.criterion = F.binary_cross_entropy_with_logits if loss == "bce" else F.cross_entropy

    def logits(self, batch: Batch) -> Tensor:
        return self.encoder(self.normalise(batch["images"]))[:, None].float()  # (B, 1 head, classes)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if not self.classifies:
            return super().forward(batch)
        logits, targets = self.logits(batch)[:, 0], batch["targets"]
        if self.task is not None and self.is_balanced:
            losses = self.criterion(logits, targets, reduction="none").reshape(len(logits), -1).mean(1)
            return {"loss": (losses * (targets * self.task.class_weights).sum(1)).mean()}
        return {"loss": self.criterion(logits, targets)}


class LinearProbe(Supervised):
    """Several heads on one frozen encoder. Each learns exactly as it would alone."""

    fsdp_obstacle = "a probe trains only its heads, which leaves nothing worth sharding"

    def __init__(
        self,
        encoder: Encoder,
        normalise: Normalise,
        *,
        classes: int,
        heads: int,
        batch_norm: bool,
        task: Task | None = None,
    ) -> None:
        super().__init__(encoder.requires_grad_(False).eval(), normalise, task)
        self.width = getattr(encoder, "head_hidden_size", encoder.num_features)
        self.norm = nn.BatchNorm1d(self.width, eps=1e-6, affine=False) if batch_norm else nn.Identity()
        first = nn.Linear(self.width, classes)
        nn.init.normal_(first.weight, std=0.01)
        nn.init.zeros_(first.bias)
        self.heads = nn.ModuleList(copy.deepcopy(first) for _ in range(heads))

    def train(self, mode: bool = True) -> "LinearProbe":
        super().train(mode)
        self.encoder.eval()  # or its BatchNorm statistics would move
        return self

    def embed(self, images: Tensor) -> Tensor:
        """What timm's own head would be given, so that a probed model exports as a plain timm classifier."""
        return self.encoder(self.normalise(images))

    def logits(self, batch: Batch) -> Tensor:
        features = batch["features"] if "features" in batch else self.embed(batch["images"])
        weight, bias = (torch.cat([getattr(head, name) for head in self.heads]) for name in ("weight", "bias"))
        logits = F.linear(self.norm(features.float()), weight, bias)
        return logits.unflatten(1, (len(self.heads), -1)).float()  # (B, heads, classes)

    def head_lr_scales(self, lrs: Sequence[float]) -> dict[str, float]:
        """Each head's learning rate as a multiple of the first, by parameter name."""
        return {f"heads.{name}": lrs[int(name.split(".")[0])] / lrs[0] for name, _ in self.heads.named_parameters()}

    def encoder_digests(self) -> dict[str, str]:
        """A checksum of each of the encoder's tensors, to show that none has changed."""
        return {
            name: hashlib.sha256(tensor.cpu().contiguous().numpy().tobytes()).hexdigest()
            for name, tensor in self.encoder.state_dict().items()
        }


def fold_head(state: Mapping[str, Tensor], head: int) -> tuple[Tensor, Tensor]:
    """Weight and bias of one head of a LinearProbe's state, with its BatchNorm folded in."""
    weight, bias = state[f"heads.{head}.weight"], state[f"heads.{head}.bias"]
    if "norm.running_mean" not in state:
        return weight, bias
    weight = weight / (state["norm.running_var"] + 1e-6).sqrt()
    return weight, bias - weight @ state["norm.running_mean"]
