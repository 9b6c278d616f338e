"""Label smoothing, mixup and CutMix, on the device."""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2


@dataclass
class Mixer:
    """Adds soft `targets` to a batch and mixes it, by mixup or by CutMix at even odds."""

    num_classes: int
    _: KW_ONLY
    mixup: float
    cutmix: float
    smoothing: float
    rep_aug: int = 1  # copies of an image that stand side by side

    def __post_init__(self) -> None:
        self.mixes = [
            mix(alpha=alpha) for mix, alpha in ((v2.MixUp, self.mixup), (v2.CutMix, self.cutmix)) if alpha > 0
        ]

    def __call__(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        targets = F.one_hot(batch["targets"], self.num_classes).float()  # (B, classes)
        targets = targets * (1 - self.smoothing) + self.smoothing / self.num_classes
        if not self.mixes:
            return batch | {"targets": targets}
        images = batch["images"]  # (B, C, H, W)
        if self.rep_aug > 1:  # torchvision mixes each image with its neighbour, so the copies move apart
            images, targets = (
                torch.cat([tensor[copy :: self.rep_aug] for copy in range(self.rep_aug)])
                for tensor in (images, targets)
            )
        mix = self.mixes[int(torch.randint(len(self.mixes), ()))]  # drawn on the CPU: no wait for the device
        images, targets = mix(images / 255 if images.dtype == torch.uint8 else images, targets)
        # One layout, so one compiled graph.
        return {"images": images.contiguous(memory_format=torch.channels_last), "targets": targets}
