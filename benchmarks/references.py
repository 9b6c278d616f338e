"""What selfsight is measured against, each with its usual best settings."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from timm.data import create_transform
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from selfsight.benchmarks.measure import MEAN, STD
from selfsight.models.methods.spark import SparK
from selfsight.utils.cluster.device import Compute

TO_INPUT = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def crop_transform(least_area: float) -> transforms.Compose:
    crop = transforms.RandomResizedCrop(224, (least_area, 1), interpolation=transforms.InterpolationMode.BICUBIC)
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *TO_INPUT])


def finetune_transform() -> Any:
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel", "interpolation": "bicubic"}
    return create_transform(224, is_training=True, **options)


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * float(torch.rand(()))))


class MoCoViews:
    def __init__(self) -> None:
        crop, flip = crop_transform(0.08).transforms[:2]
        jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        start = [crop, jitter, transforms.RandomGrayscale(0.2)]
        second = [transforms.RandomApply([_blur], 0.1), transforms.RandomSolarize(128, 0.2)]
        self.views = [transforms.Compose([*start, *own, flip, *TO_INPUT]) for own in ([_blur], second)]

    def __call__(self, image: Image.Image) -> list[Tensor]:
        return [view(image) for view in self.views]


def image_folder_loader(root: Path, transform: Any, batch_size: int, workers: int = 0, pin: bool = False) -> DataLoader:
    return DataLoader(
        ImageFolder(root, transform),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=pin,
    )


class TransformersMAE(nn.Module):
    def __init__(self) -> None:
        from transformers import ViTMAEConfig, ViTMAEForPreTraining

        super().__init__()
        self.model = ViTMAEForPreTraining(ViTMAEConfig(norm_pix_loss=True, attn_implementation="sdpa"))

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).loss


class TransformersSimMIM(nn.Module):
    def __init__(self) -> None:
        from transformers import ViTConfig, ViTForMaskedImageModeling

        super().__init__()
        self.model = ViTForMaskedImageModeling(ViTConfig(attn_implementation="sdpa"))

    def forward(self, images: Tensor) -> Tensor:
        squares = (torch.rand(len(images), 49, device=images.device).argsort(1) < 30).view(-1, 7, 7)
        return self.model(
            images, bool_masked_pos=squares.repeat_interleave(2, 1).repeat_interleave(2, 2).flatten(1)
        ).loss


class DenseSparK(nn.Module):
    """SparK for a ConvNeXt as its definition reads: every layer on the whole map, and then a mask."""

    def __init__(self, parts: SparK) -> None:
        super().__init__()
        self.parts: Any = copy.deepcopy(parts)

    def forward(self, images: Tensor, ids_shuffle: Tensor | None = None) -> Tensor:
        parts, batch = self.parts, len(images)
        if ids_shuffle is None:
            ids_shuffle = torch.rand(batch, parts.mask_cells, device=images.device).argsort(1)
        shown = torch.zeros_like(ids_shuffle, dtype=images.dtype).scatter_(
            1, ids_shuffle[:, : parts.visible], 1
        )  # (B, cells)

        def mask_for(maps: Tensor) -> Tensor:
            return F.interpolate(shown.view(batch, 1, *parts.grid), maps.shape[2:]).to(maps.dtype)

        maps = parts.encoder.stem(images * mask_for(images))
        stages: list[tuple[Tensor, Tensor]] = []
        for stage in parts.encoder.stages:
            maps = stage.downsample(maps)
            mask = mask_for(maps)
            maps = maps * mask
            for block in stage.blocks:
                maps = block(maps) * mask
            stages.insert(0, (maps, mask))
        decoded: Any = 0
        for level, block in enumerate(parts.decoder):
            if level < 4:
                maps, mask = stages[level]
                filled = torch.where(mask.bool(), parts.densify_norms[level](maps), parts.mask_tokens[level])
                decoded = decoded + parts.densify_projs[level](filled)
            decoded = block(decoded)
        prediction, target = (F.pixel_unshuffle(pixels, 32).flatten(2) for pixels in (parts.pred(decoded), images))
        target = (target - target.mean(1, keepdim=True)) / (target.var(1, keepdim=True) + 1e-6).sqrt()
        return ((prediction - target).square().mean(1) * (1 - shown)).sum() / (1 - shown).sum()


class LightlyMoCo(nn.Module):
    def __init__(self) -> None:
        os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it goes online
        from lightly.loss import NTXentLoss
        from lightly.models.modules import MoCoProjectionHead
        from lightly.models.utils import update_momentum

        super().__init__()
        encoder = timm.create_model("vit_small_patch16_224", num_heads=12, num_classes=0)
        encoder.patch_embed.requires_grad_(False)
        encoder.pos_embed.requires_grad_(False)
        self.online = nn.Sequential(encoder, MoCoProjectionHead(384, 4096, 256, num_layers=3, batch_norm=True))
        self.momentum = copy.deepcopy(self.online).requires_grad_(False)
        self.predictor = MoCoProjectionHead(256, 4096, 256, num_layers=2, batch_norm=True)
        self.criterion, self.update_momentum = NTXentLoss(temperature=0.2), update_momentum

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        self.update_momentum(self.online, self.momentum, 0.99)
        return self._contrast(first, second) + self._contrast(second, first)

    def _contrast(self, query: Tensor, key: Tensor) -> Tensor:
        return self.criterion(self.predictor(self.online(query)), self.momentum(key))


def multi_crop_transform() -> Any:
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
    from lightly.transforms import DINOTransform

    areas = {"global_crop_scale": (0.32, 1), "local_crop_scale": (0.05, 0.32)}
    return DINOTransform(n_local_views=8, gaussian_blur=(0.0, 0.9, 0.5), **areas)


class LightlyDINOv2(nn.Module):
    """ViT-S/16 with one head and centring, put together from lightly's parts."""

    def __init__(self, drop_path: float = 0) -> None:
        os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
        from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
        from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
        from lightly.models.utils import update_drop_path_rate

        super().__init__()
        vit = timm.create_model("vit_small_patch16_224", init_values=1e-5, dynamic_img_size=True, num_classes=0)
        backbone = MaskedVisionTransformerTIMM(vit, antialias=False, pos_embed_initialization="skip")
        self.student: Any = nn.ModuleDict({"backbone": backbone, "head": DINOv2ProjectionHead(384)})
        self.teacher: Any = nn.ModuleDict({"backbone": copy.deepcopy(backbone), "head": DINOv2ProjectionHead(384)})
        self.teacher.requires_grad_(False)
        update_drop_path_rate(vit, drop_path, mode="uniform")  # the student's alone
        self.dino, self.ibot, self.koleo = DINOLoss(), IBOTPatchLoss(), KoLeoLoss()

    def forward(self, *views: Tensor) -> Tensor:
        from lightly.models.utils import random_block_mask, update_momentum

        update_momentum(self.student, self.teacher, 0.992)
        whole, student, teacher = torch.cat(views[:2]), self.student, self.teacher
        blocks = random_block_mask((len(whole), 14, 14), device=whole.device)
        mask = F.pad(blocks.flatten(1), (1, 0))  # (2·B, 1 + N)
        with torch.no_grad():
            tokens = teacher.backbone.encode(whole)
            class_targets, patch_targets = teacher.head(tokens[:, 0]), teacher.head(tokens[mask])
        tokens, of_local = student.backbone.encode(whole, mask=mask), student.backbone.encode(torch.cat(views[2:]))
        logits = student.head(torch.cat([tokens[:, 0], of_local[:, 0]]))
        return (
            self.dino(class_targets.chunk(2), logits.chunk(len(views)), teacher_temp=0.07)
            + self.ibot(patch_targets, student.head(tokens[mask]), blocks, teacher_temp=0.07)
            + 0.1 * sum(self.koleo(view) for view in tokens[:, 0].chunk(2))
        )


class PlainDistillation(nn.Module):
    """The same networks and loss, as one would first write them with timm."""

    def __init__(self, parts: Any) -> None:
        super().__init__()
        self.student, self.heads = (
            copy.deepcopy(parts.encoder),
            copy.deepcopy(nn.ModuleList([parts.summary_head, parts.map_head])),
        )
        self.teacher = copy.deepcopy(parts.teacher.network["encoder"])

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            tokens = self.teacher.forward_features(images)
        maps = self.student.forward_features(images)
        summary, maps = self.heads[0](maps.mean((2, 3))), self.heads[1](maps.permute(0, 2, 3, 1))
        patches = F.interpolate(maps.permute(0, 3, 1, 2), 16, mode="bicubic").flatten(2).mT
        cosines = (
            F.cosine_similarity(summary, tokens[:, 0]).mean(),
            F.cosine_similarity(patches, tokens[:, 1:], -1).mean(),
        )
        return 1.9 - cosines[0] - 0.9 * cosines[1] + 0.1 * F.smooth_l1_loss(patches, tokens[:, 1:])


class PlainPartialTuning(nn.Module):
    """A timm ViT, of which only the last blocks, the final norm and the head train."""

    def __init__(self, vit: Any, train_blocks: int) -> None:
        super().__init__()
        self.vit = copy.deepcopy(vit).requires_grad_(False)
        for part in (self.vit.blocks[-train_blocks:], self.vit.norm, self.vit.head):
            part.requires_grad_()

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.vit(images), labels, label_smoothing=0.1)


def plain_step(
    model: nn.Module, compute: Compute, *, lamb: bool = False, compiled: bool = False
) -> Callable[..., None]:
    """The textbook step, with channels-last weights and the fastest form of the recipe's optimiser."""
    from timm.optim import Lamb

    model.to(compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = Lamb(trainable, 1e-4, max_grad_norm=5) if lamb else torch.optim.AdamW(trainable, 1e-4, fused=True)
    forward = torch.compile(model) if compiled else model

    def step(*inputs: Tensor) -> None:
        with compute.autocast():
            loss = forward(*inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
