"""The objectives that fine-tune an encoder with a head, for any task."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from selfsight.models.encoders.block_features import top_features, trunk_features
from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.objective import Normalise, Objective, at_least_fp32, freeze_unused, without_autocast
from selfsight.models.tasks.familiarity import summaries_of
from selfsight.models.tasks.heads import MapHead
from selfsight.models.tasks.mixup import Mixer
from selfsight.models.tasks.task import Task
from selfsight.utils.batch import Batch


class Supervised(Objective):
    """An encoder with heads. Its task computes the loss."""

    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task) -> None:
        super().__init__(encoder, normalise)
        self.task = task
        self.encoder_frozen_until = 0.0
        self.mixer: Mixer | None = None
        self.freezes_norm = False  # the encoder's BatchNorm keeps the statistics that it came with

    def logits(self, batch: Batch) -> Tensor:
        """(B, heads, K), or for a dense task (B, heads, K, h, w)."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.task.training_loss(self.logits(batch), batch)}

    def outputs(self, batch: Batch, window: Sequence[int]) -> Tensor:
        """The logits for a batch of the task's evaluation view."""
        return self.task.infer(self.logits, batch, window)

    def summarised(self, batch: Batch, window: Sequence[int]) -> tuple[Tensor, Tensor]:
        """`outputs`, and each image's (B, D) summary for `familiarity`, averaged over its windows."""
        with summaries_of(self.encoder) as seen:
            outputs = self.outputs(batch, window)
        return outputs, torch.cat(seen).unflatten(0, (len(outputs), -1)).mean(1)

    def augment(self, batch: Batch) -> Batch:
        return self.mixer(batch) if self.mixer else batch

    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        self.task.before_step(micro_batches)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.encoder.modules() if self.freezes_norm else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self

    def frozen_until(self) -> dict[str, float]:
        return dict.fromkeys(self.body_parameters(), self.encoder_frozen_until)

    def body_parameters(self) -> list[str]:
        """The names of the encoder's, without timm's head."""
        head = self.encoder.get_classifier() if getattr(self.encoder, "num_classes", 0) else None
        of_head = set(head.parameters()) if isinstance(head, nn.Module) else set()
        return [f"encoder.{name}" for name, weight in self.encoder.named_parameters() if weight not in of_head]


class Classifier(Supervised):
    """A timm model with its own head."""

    def logits(self, batch: Batch) -> Tensor:
        if self.split.depth:
            last = self.split.top(self.encoder, self.trunk_output(batch), recompute=self.recompute)
        else:
            last = self.encoder.forward_features(self.normalise(batch["images"]))
        # In bf16, a target near 2000 could only be a multiple of 8. A few of timm's models give a list of maps.
        with without_autocast(self.normalise.mean.device):
            last = at_least_fp32(last) if isinstance(last, Tensor) else [at_least_fp32(part) for part in last]
            return self.encoder.forward_head(last)[:, None]

    @property
    def cacheable_views(self) -> Sequence[str]:
        return () if self.mixer and self.mixer.mixes else ("images",)


class HeadedModel(Supervised):
    """A timm model without a head, and one that reads its maps."""

    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task, *, head: MapHead, spec: EncoderSpec) -> None:
        super().__init__(encoder, normalise, task)
        self.head = head
        if encoder.training:
            freeze_unused(
                encoder, spec, lambda images: torch.stack([maps.sum() for maps in head.read(encoder, images)])
            )

    def logits(self, batch: Batch) -> Tensor:
        return self.head(self.head.read(self.encoder, self.normalise(batch["images"])))[:, None].float()


class BlocksClassifier(HeadedModel):
    """With a BlocksHead. The blocks that it reads in a frozen trunk are cached with the trunk's output."""

    cacheable_views = Classifier.cacheable_views

    def trunk_entries(self, batch: Batch, views: Sequence[str]) -> Batch:
        hidden, summaries = trunk_features(self.encoder, self.split.depth, self.normalise(batch["images"]))
        return {"trunk_images": hidden, "trunk_summaries": summaries}

    def logits(self, batch: Batch) -> Tensor:
        below = batch if "trunk_images" in batch else self.trunk_entries(batch, ["images"])
        hidden, summaries = self.trunk_output(below), below["trunk_summaries"]
        return self.head(top_features(self.encoder, self.split.depth, hidden, summaries, recompute=self.recompute))[
            :, None
        ]
