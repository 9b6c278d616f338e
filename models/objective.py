"""What the loop trains: a module that turns a batch into a loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from selfsight.models.encoders.build import Encoder, EncoderSpec, blank_image, features
from selfsight.models.encoders.lora import add_adapters, layers_to_adapt
from selfsight.models.encoders.trunk import Split, freeze, frozen_blocks
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.settings.declaration import Section, field_names, fill
from selfsight.utils.settings.script_flags import METHOD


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
    forward_methods: ClassVar[tuple[str, ...]] = ()  # other methods that use weights, which --fsdp must gather for them
    clipped_apart: ClassVar[tuple[str, ...]] = ()  # prefixes of parameters whose gradients have a norm of their own
    scales_lr_by_root: ClassVar[bool] = False  # the peak is base_lr × √(batch / 1024), not base_lr × batch / 256
    warm_up_reaches_peak: ClassVar[bool] = False  # in its last step, not in the one after
    calibration_steps: ClassVar[int] = 0  # the most steps' batches that `calibrate` sees
    total_steps = 1  # of the run; the trainer sets it

    def __init__(self, encoder: Encoder, normalise: Normalise) -> None:
        super().__init__()
        self.encoder = encoder
        self.normalise = normalise
        self.recompute = False
        self.split = Split()
        self._frozen: list[nn.Module] = []  # in a list, so that they are not registered twice

    def train_partly(self, train_blocks: int, lora_rank: int = 0) -> None:
        """Only the last blocks learn. With `lora_rank`, the others get adapters, and their LayerNorms learn too."""
        # A teacher that follows the encoder needs the same parameters.
        for encoder in [module for name, module in self.named_modules() if name.rpartition(".")[2] == "encoder"]:
            blocks, is_student = frozen_blocks(encoder, train_blocks), encoder is self.encoder
            self._frozen += freeze(encoder, train_blocks)
            if lora_rank and blocks:
                with torch.random.fork_rng(devices=[]):
                    add_adapters(encoder, layers_to_adapt(encoder, blocks), lora_rank)
                for layer in (
                    layer for block in blocks for layer in block.modules() if isinstance(layer, nn.LayerNorm)
                ):
                    layer.requires_grad_()
            if not is_student:
                encoder.requires_grad_(False)
        self.split = Split() if lora_rank else Split.at_first_trained(self.encoder)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:  # It keeps its BatchNorm statistics, and drops no paths.
            module.eval()
        return self

    @property
    def cacheable_views(self) -> Sequence[str]:
        """The entries of a batch that it reads through `trunk_output`, if it needs no other images."""
        return ()

    def trunk_output(self, batch: Batch, view: str = "images") -> Tensor:
        """For `self.split.top`. A batch from the cache brings it along."""
        if (cached := batch.get(f"trunk_{view}")) is not None:
            return cached.to(self.normalise.mean.dtype)
        return self.split.trunk(self.encoder, self.normalise(batch[view]))

    def trunk_entries(self, batch: Batch, views: Sequence[str]) -> Batch:
        """What the cache keeps in place of these views."""
        return {f"trunk_{view}": self.trunk_output(batch, view) for view in views}

    def calibrate(self, micro_batches: Iterable[Batch]) -> None:
        """Measures something on the first batches, once, before training. Its buffers keep the result."""

    def augment(self, batch: Batch) -> Batch:
        """Changes a training batch on the device, before `forward`."""
        return batch

    def before_step(self, micro_batches: Sequence[Batch], progress: float) -> None:
        """Sees a step's batches before the first is trained on, and may add to them. `progress` is from 0 to 1."""

    def after_step(self, progress: float, skip: Tensor) -> None:
        """Follows the optimiser. It must change nothing where `skip`, a boolean on the device, is true."""

    def lr_scales(self) -> dict[str, float]:
        """Factors of the learning rate, by parameter name."""
        return {}

    def frozen_until(self) -> dict[str, float]:
        """By parameter name, the fraction of the run for which its learning rate is 0."""
        return {}

    def undecayed(self) -> set[str] | None:
        """The parameters that weight decay spares. None for the usual ones."""
        return None

    def frozen_networks(self) -> Sequence[nn.Module]:
        """Those that it uses, and that are no part of its state."""
        return ()

    def use_grad_checkpointing(self) -> None:
        self.recompute = True
        try:
            self.encoder.set_grad_checkpointing()
        except (AssertionError, AttributeError):
            raise UserError("timm has no gradient checkpointing for this model. Leave out --grad_checkpoint.") from None

    def embed(self, images: Tensor) -> Tensor:
        """(B, D) for k-NN, from a loader's images."""
        return features(self.encoder, self.normalise(images))


@dataclass(frozen=True)
class MethodOptions(Section):
    """A method's own flags, with their published values as defaults."""

    title = METHOD

    @property
    def lr_factor(self) -> float:
        """Of the peak learning rate."""
        return 1.0

    def warning(self, images_on_rank: int) -> str | None:
        """If a micro-batch of this size is too small for the method."""
        return None


class Method(Objective):
    """A way to pre-train. Its constructor takes an encoder, its spec, a Normalise, and its `Options` if it has any."""

    Options: ClassVar[type[MethodOptions]] = MethodOptions
    selected_by: ClassVar[str | None] = None  # a flag of its own that is enough to choose it
    # Its exports, and timm's models whose names end in this, go on with it under --pretrained.
    encoder_suffix: ClassVar[str | None] = None
    adapts: ClassVar[bool] = False  # It refines published weights, and its result is never one that labels find worse.
    published_size: ClassVar[int | None] = None  # that its authors' weights learnt at, if their files give another
    views: ClassVar[str] = "one"  # a key of data.views.VIEWS
    model_args: ClassVar[str | None] = None  # for a ViT that starts without weights
    result_prefix: ClassVar[str] = "encoder."  # of the encoder that is monitored and exported
    default_img_size: ClassVar[int] = 224  # where neither the command, the weights nor the data set give one
    mask_cells = 0  # the number of mask units, of which each sample brings a permutation as "ids_shuffle"

    @staticmethod
    def recipe(spec: EncoderSpec, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The published values of the training flags, and of options that depend on the model or on `chosen`."""
        raise NotImplementedError

    @staticmethod
    def initialise(encoder: Encoder, chosen: Mapping[str, Any]) -> None:
        """Changes the random start of an encoder that gets no weights. `chosen` has the values of all flags."""

    @property
    def result(self) -> Encoder:
        return self.get_submodule(self.result_prefix.rstrip("."))

    def embed(self, images: Tensor) -> Tensor:
        return features(self.result, self.normalise(images))

    def embed_at_start(self, images: Tensor) -> Tensor:
        """What `embed` gave before training. A method that `adapts` must know."""
        raise NotImplementedError

    def view_options(self) -> dict[str, Any]:
        """Keywords for its `views`."""
        return {"mask_cells": self.mask_cells}

    @classmethod
    def create(
        cls,
        encoder: Encoder,
        spec: EncoderSpec,
        normalise: Normalise,
        options: MethodOptions,
        *teacher: Callable[..., object],
    ) -> "Method":
        constructor: Callable[..., Method] = cls
        return constructor(encoder, spec, normalise, *([options] if field_names(cls.Options) else []), *teacher)

    @classmethod
    def options_for(cls, spec: EncoderSpec, chosen: Mapping[str, Any]) -> MethodOptions:
        """The recipe's, but for what is `chosen`. For a method that is built without a script."""
        return fill(cls.Options, cls.recipe(spec, chosen) | dict(chosen))


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized() and not tensor.is_meta:
        dist.all_reduce(tensor)
    return tensor


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return sum_over_ranks(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks(gradient.clone(memory_format=torch.contiguous_format))


def sum_with_gradients(tensor: Tensor) -> Tensor:
    """Over the ranks. If each then computes the same loss, DDP's mean gradient is that of one rank with all images."""
    return _SumOverRanks.apply(tensor) if dist.is_initialized() else tensor


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@torch.enable_grad()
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
