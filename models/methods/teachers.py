"""Teachers: a moving average of the student, or a frozen network. Both are always in eval mode."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, without_memory
from selfsight.models.encoders.feature_maps import summary_and_map
from selfsight.models.objective import MethodOptions, Normalise
from selfsight.utils.optim.averaging import move_towards
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, flag


class EmaTeacher(nn.ModuleDict):
    """Copies of some of the student's modules, under their names."""

    def __init__(self, parts: Mapping[str, nn.Module]) -> None:
        super().__init__(copy.deepcopy(dict(parts)))
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "EmaTeacher":
        return super().train(False)

    @torch.no_grad()
    def follow(self, student: nn.Module, weight: Tensor) -> None:
        """teacher ← (1 - weight) × teacher + weight × student. Under FSDP, each rank moves its own shards."""
        pairs = [(own, student.get_parameter(name)) for name, own in self.named_parameters()]
        own, theirs = (
            [getattr(tensor, "to_local", tensor.detach)() for tensor in side] for side in zip(*pairs, strict=True)
        )
        move_towards(own, theirs, weight)


@dataclass(frozen=True)
class TeacherOptions(MethodOptions):
    """A method with these gets a FrozenTeacher as the last argument of its constructor."""

    title = "distillation"

    teacher: str = flag(
        "the teacher's weights, in any form that --pretrained takes. Giving this flag selects --method distill",
        "hf-hub:timm/vit_base_patch14_reg4_dinov2.lvd142m",
        type=types.path,
        metavar="SOURCE",
        scope=Scope.INPUT_PATH,
    )
    teacher_model: str | None = flag(
        "the teacher's architecture, named as for --model, if its weights do not specify it",
        metavar="NAME",
        scope=Scope.THIS_RUN,
    )
    teacher_size: int | None = flag(
        "short side of the teacher's input in pixels (default: the size stored with its weights; 224 for DINOv2)",
        type=types.up_to(16384),
        metavar="N",
        scope=Scope.FIXED | Scope.THIS_RUN,
    )


class FrozenTeacher:
    """No nn.Module, so that it is never saved, averaged, sharded or converted to SyncBatchNorm with its student."""

    def __init__(self, encoder: Encoder, spec: EncoderSpec, normalise: Normalise) -> None:
        self.spec = spec
        self.network = nn.ModuleDict({"encoder": encoder, "normalise": normalise}).requires_grad_(False).eval()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenTeacher":
        return self

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From images of its own size, with values from 0 to 1, to its summary and its map."""
        network = without_memory(self.network) if images.is_meta else self.network
        if next(network.parameters()).device != images.device:
            network.to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = images.expand(-1, self.spec.img_dim, -1, -1)  # a teacher for colour sees grey as three channels
        return summary_and_map(network["encoder"], network["normalise"](images))

    def digest(self) -> str:
        """Tells this teacher from any other, wherever its file lies."""
        digest = hashlib.sha256(repr((self.spec.img_size, self.spec.model_args)).encode())
        for tensor in (*self.network.state_dict().values(), *self.network["normalise"].buffers()):
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]
