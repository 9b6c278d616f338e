"""What the loop trains: a module that turns a batch into a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .encoders import Encoder, EncoderSpec, blank_image, features
from .errors import ModelError

Batch = dict[str, Tensor]


class Normalise(nn.Module):
    """From a loader's images (uint8, or float from 0 to 1) to a model's input."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        white = 255 if images.dtype == torch.uint8 else 1
        return torch.addcmul(-self.mean / self.std, images.to(self.std.dtype), 1 / (white * self.std))

    def undo(self, images: Tensor) -> Tensor:
        return images * self.std + self.mean


class Objective(nn.Module):
    """`forward` returns "loss" and other scalars to log. It reads no value back from the device."""

    fsdp_obstacle: ClassVar[str] = ""  # why --fsdp cannot shard it, if so
    calls_blocks: ClassVar[bool] = True  # as modules, so that --compile can take them one by one

    def __init__(self, encoder: Encoder, normalise: Normalise) -> None:
        super().__init__()
        self.encoder = encoder
        self.normalise = normalise
        self.recompute = False

    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        """Sees a step's batches before the first is trained on, and may add to them. `progress` is from 0 to 1."""

    def use_grad_checkpointing(self) -> None:
        self.recompute = True
        try:
            self.encoder.set_grad_checkpointing()
        except (AssertionError, AttributeError):
            raise ModelError(
                "timm has no gradient checkpointing for this model. Leave out --grad_checkpoint."
            ) from None

    def embed(self, images: Tensor) -> Tensor:
        """(B, D) for k-NN, from a loader's images."""
        return features(self.encoder, self.normalise(images))


class Method(Objective):
    """A way to pre-train. Its constructor takes an encoder, its spec, a Normalise, and its `flags` as keywords."""

    flags: ClassVar[tuple[str, ...]] = ()
    needs_two_views: ClassVar[bool] = False
    default_img_size: ClassVar[int] = 224  # where neither the command, the weights nor the data set give one
    mask_cells = 0  # the number of mask units, whose ids_shuffle each sample brings as "order"
    rate_factor = 1.0

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The published value of each of `flags` and of the training flags, given what the user has chosen."""
        raise NotImplementedError

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        """Changes the random start of an encoder that gets no weights."""

    @classmethod
    def create(cls, encoder: Encoder, spec: EncoderSpec, normalise: Normalise, chosen: Mapping[str, Any]) -> "Method":
        """With the recipe's value for each flag that is not among `chosen`."""
        values = cls.recipe(spec, chosen) | dict(chosen)
        constructor: Callable[..., Method] = cls
        return constructor(encoder, spec, normalise, **{flag: values[flag] for flag in cls.flags})


def freeze_unused(encoder: Encoder, spec: EncoderSpec, output: Callable[[Tensor], Tensor]) -> Tensor:
    """Freeze what `output` does not depend on, so that DDP need not search for it. Returns a sample output."""
    trainable = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    encoder.eval()
    sample = output(blank_image(spec))
    gradients = torch.autograd.grad(sample.sum(), trainable, allow_unused=True)
    encoder.train()
    for parameter, gradient in zip(trainable, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    return sample.detach()
