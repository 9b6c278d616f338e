"""Label smoothing, mixup and CutMix, on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2


class Mixer:
    """Adds soft `targets` to a batch and mixes it, by mixup or by CutMix at even odds."""

    def __init__(self, num_classes: int, *, mixup: float, cutmix: float, smoothing: float) -> None:
        self.num_classes = num_classes
        self.smoothing = smoothing
        self.mixes = [mix(alpha=alpha) for mix, alpha in ((v2.MixUp, mixup), (v2.CutMix, cutmix)) if alpha > 0]

    def __call__(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = batch["images"]  # (B, C, H, W)
        targets = F.one_hot(batch["labels"], self.num_classes).float()  # (B, classes)
        targets = targets * (1 - self.smoothing) + self.smoothing / self.num_classes
        if self.mixes:
            mix = self.mixes[int(torch.randint(len(self.mixes), ()))]  # drawn on the CPU: no wait for the device
            images, targets = mix(images / 255 if images.dtype == torch.uint8 else images, targets)
            images = images.contiguous(memory_format=torch.channels_last)  # one layout, so one compiled graph
        return {"images": images, "targets": targets}
