"""Segmentation that also learns from images without masks: UniMatch V2 (Yang et al. 2025).

A moving average of the model labels a weak view. Where it is confident, the model must say the same of two strong
views, each with a box of another image pasted in, and with half of the encoder's channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsight.models.encoders.build import Encoder, EncoderSpec
from selfsight.models.methods.teachers import EmaTeacher
from selfsight.models.objective import Normalise
from selfsight.models.tasks.heads import MapHead, enlarged
from selfsight.models.tasks.supervised import HeadedModel
from selfsight.models.tasks.task import Task
from selfsight.utils.batch import Batch

CONFIDENT, MOST_DECAY = 0.95, 0.996


class UniMatch(HeadedModel):
    fsdp_obstacle = "the teacher for unlabelled images is not sharded"

    def __init__(self, encoder: Encoder, normalise: Normalise, task: Task, *, head: MapHead, spec: EncoderSpec) -> None:
        super().__init__(encoder, normalise, task, head=head, spec=spec)
        self.teacher = EmaTeacher({"encoder": encoder, "head": head})

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if "weak_images" not in batch:  # a fold that holds out the groups of all unlabelled images
            return super().forward(batch)
        with torch.no_grad():
            weak = self.normalise(batch["weak_images"])
            outputs = self.teacher["head"](self.head.read(self.teacher["encoder"], weak)).float()
            confidence, guesses = enlarged(outputs, weak.shape[2:]).softmax(1).max(1)
            guesses = torch.where(confidence >= CONFIDENT, guesses, -1)  # (B, H, W)
        boxes = batch["boxes"].unbind(1)
        views = (self.normalise(batch[name]) for name in ("strong_images", "second_strong_images"))
        strong = [_paste(view, box[:, None]) for view, box in zip(views, boxes, strict=True)]
        pseudo_labels = torch.cat([_paste(guesses, box) for box in boxes])

        # One pass, so that BatchNorm sees both kinds of images.
        pyramid = self.head.read(self.encoder, torch.cat([self.normalise(batch["images"]), *strong]))
        logits = self.head([maps * _channel_scales(maps) for maps in pyramid]).float()
        of_labelled, of_strong = logits.tensor_split([len(batch["images"])])
        labelled = self.task.training_loss(of_labelled[:, None], batch)
        unlabelled = F.cross_entropy(
            enlarged(of_strong, weak.shape[2:]), pseudo_labels, ignore_index=-1, reduction="none"
        ).mean()
        confident = (guesses >= 0).float().mean()
        return {"loss": (labelled + unlabelled) / 2, "labelled_loss": labelled, "confident": confident}

    @torch.no_grad()
    def after_step(self, progress: float, skip: Tensor) -> None:
        self.teacher.follow(self, ~skip * max(1 / (round(progress * self.total_steps) + 1), 1 - MOST_DECAY))
        for name, statistic in self.teacher.named_buffers():
            statistic.copy_(self.get_buffer(name))


def _paste(values: Tensor, boxes: Tensor) -> Tensor:
    return torch.where(boxes, values.roll(1, 0), values)


def _channel_scales(maps: Tensor) -> Tensor:
    """(3·B, D, 1, 1) for the labelled images and the two strong views, which get complementary halves, doubled."""
    count, width = len(maps) // 3, maps.shape[1]
    signs = torch.randint(2, (count, width, 1, 1), device=maps.device) * 2 - 1
    signs[: count // 2] = 0  # Half of the images keep all channels.
    return 1 + torch.cat([torch.zeros_like(signs), signs, -signs]).to(maps.dtype)
