"""The objectives whose head reads the encoder's maps: for dense tasks, and the attentive probe."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, blank_image
from selfsight.models.objective import Normalise, freeze_unused
from selfsight.models.tasks.classifiers import LinearProbe, Supervised
from selfsight.models.tasks.heads import HEADS
from selfsight.models.tasks.task import Task
from selfsight.utils.batch import Batch


def build_head(name: str, encoder: Encoder, spec: EncoderSpec, outputs: int) -> Any:
    kind: Any = HEADS[name]
    was_training = encoder.training
    with torch.no_grad():
        sample = kind.read(encoder.eval(), blank_image(spec))
    encoder.train(was_training)
    return kind(sample, outputs)


class HeadedModel(Supervised):
    def __init__(self, encoder: Encoder, normalise: Normalise, *, head: Any, task: Task, spec: EncoderSpec) -> None:
        super().__init__(encoder, normalise, task)
        self.head = head
        if encoder.training:
            freeze_unused(
                encoder, spec, lambda images: torch.stack([maps.sum() for maps in head.read(encoder, images)])
            )

    def logits(self, batch: Batch) -> Tensor:
        return self.head(self.head.read(self.encoder, self.normalise(batch["images"])))[:, None].float()


class MapProbe(LinearProbe):
    """Several such heads on one frozen encoder."""

    def __init__(self, encoder: Encoder, normalise: Normalise, *, head: Any, heads: int, task: Task) -> None:
        super().__init__(encoder, normalise, classes=1, heads=0, batch_norm=False, task=task)
        self.heads, self._read = nn.ModuleList(copy.deepcopy(head) for _ in range(heads)), head.read

    def embed(self, images: Tensor) -> Tensor:
        return self._read(self.encoder, self.normalise(images))  # (B, D, h, w)

    def logits(self, batch: Batch) -> Tensor:
        maps = batch["features"] if "features" in batch else self.embed(batch["images"])
        return torch.stack([head(maps.float()) for head in self.heads], dim=1).float()  # (B, heads, K, ...)
