"""One optimiser step, for every script and method. Nothing else calls backward."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .device import Compute
from .distributed import World
from .errors import JobError
from .log import log
from .optimizer import OptimizerOptions, build_optimizer, load_optimizer_state, optimizer_state, set_rates
from .optimizer_table import OPTIMIZERS
from .schedule import Schedule
from .sharding import local, shard, whole

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class TrainerOptions:
    seed: int = 42
    max_grad_norm: float = 0.0
    max_grad_value: float = 0.0
    ema: float = 0.0
    sbn: bool = False
    compile: bool = False
    fsdp: bool = False


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    scalars: dict[str, float]  # "loss" and whatever else the objective returned, averaged over the step
    grad_norm: float
    rate: float
    votes: list[bool]  # for each vote passed in: did any rank raise it?
    applied: bool
    overflowed: bool  # only fp16's loss scale was too large, which is routine


class Trainer:
    """Steps an objective: a module that maps a batch to a dict with "loss", and has a `before_step` hook."""

    def __init__(
        self,
        objective: nn.Module,
        schedule: Schedule,
        optimizer: OptimizerOptions,
        options: TrainerOptions,
        world: World,
        compute: Compute,
        *,
        resumed: Mapping[str, Any] | None = None,
        augment: Callable[[Batch], Batch] | None = None,
    ) -> None:
        self.schedule, self.options, self.world, self.compute, self.augment = schedule, options, world, compute, augment
        if options.fsdp:
            _require_shardable(objective, optimizer, world, compute)
        if resumed:
            objective.load_state_dict(resumed["model"])
        self.ema = copy.deepcopy(objective).eval().requires_grad_(False) if options.ema else None
        if self.ema and resumed and resumed["ema"]:
            self.ema.load_state_dict(resumed["ema"])
        # Ranks evaluate different numbers of batches, which a sharded model cannot do: they use a plain copy.
        self._plain = copy.deepcopy(objective).eval() if options.fsdp else None
        self.objective = self._place(self._sync_batch_norm(objective))
        if self.ema:
            self._place(self.ema)
        if options.compile:
            self.objective.compile(dynamic=False)
        self._replica = self._replicate()
        self._buckets_are_final = world.size <= 2 or options.fsdp

        self.optimizer = build_optimizer(self.objective, optimizer)
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        if resumed:
            load_optimizer_state(self.optimizer, resumed["optimizer"])
            if resumed["scaler"]:
                self.scaler.load_state_dict(resumed["scaler"])
        self._parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._statistics = _Snapshot(self.objective)

    def _sync_batch_norm(self, objective: nn.Module) -> nn.Module:
        norms = [part for part in objective.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
        if not (self.options.sbn and norms and self.world.size > 1):
            return objective
        if self.compute.device.type != "cuda":
            log.info("SyncBatchNorm needs GPUs, so each rank normalises its own part of the batch.")
            return objective
        from timm.layers import convert_sync_batchnorm  # unlike torch's, it keeps a fused activation

        return convert_sync_batchnorm(objective)

    def _place(self, module: nn.Module) -> nn.Module:
        if self.options.fsdp:
            shard(module, self.compute.device)
            return module
        return module.to(self.compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _replicate(self) -> nn.Module:
        if self.world.size == 1 or self.options.fsdp:
            return self.objective
        # Buffers are shared before evaluation, not at every pass. Later torch releases renamed that option.
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        return DistributedDataParallel(self.objective, gradient_as_bucket_view=True, **options)

    def step(self, micro_batches: Sequence[Batch], step: int, votes: Sequence[bool] = ()) -> StepResult:
        """`votes` ride on the step's one small collective, so that ranks can agree on a stop at no extra cost."""
        if not self.objective.training:
            self.objective.train()
        self._statistics.take()
        sums = self._accumulate(micro_batches, step)
        self.scaler.unscale_(self.optimizer)
        gradients = [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        scalars, grad_norm, agreed = self._agree(sums, len(micro_batches), gradients, votes)

        rate = self.schedule.rate(step)
        loss_is_finite = math.isfinite(scalars["loss"])
        applied = loss_is_finite and math.isfinite(grad_norm)
        if applied:
            self._clip(gradients, grad_norm)
            set_rates(self.optimizer, rate, self.schedule.decay(step))
            self.optimizer.step()
            self._update_ema()
        else:
            self._statistics.restore()  # the forward pass may have written NaN into BatchNorm's averages
        overflowed = not applied and loss_is_finite and self.scaler.get_scale() > 1
        self.scaler.update()
        self.optimizer.zero_grad()
        return StepResult(scalars, grad_norm, rate, agreed, applied, overflowed)

    def _accumulate(self, micro_batches: Sequence[Batch], step: int) -> dict[str, Tensor]:
        self._seed(step, len(micro_batches))
        with self.compute.autocast():
            self.objective.before_step(micro_batches, step / self.schedule.total_steps)  # type: ignore[operator]
        if not self._buckets_are_final:
            self._rehearse(micro_batches[0])
        sums: dict[str, Tensor] = {}
        for index, batch in enumerate(micro_batches):
            self._seed(step, index)
            # FSDP reduces after every pass: waiting would keep whole gradients on each rank.
            waits = index < len(micro_batches) - 1 and isinstance(self._replica, DistributedDataParallel)
            with self._replica.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
                outputs = self._backward(batch, 1 / len(micro_batches))
            for name, value in outputs.items():
                sums[name] = sums[name] + value.detach().float() if index else value.detach().float()
        return sums

    def _backward(self, batch: Batch, weight: float) -> dict[str, Tensor]:
        batch = self.augment(batch) if self.augment else batch
        with self.compute.autocast():
            outputs = self._replica(batch)
        self.scaler.scale(outputs["loss"] * weight).backward()
        return outputs

    def _rehearse(self, batch: Batch) -> None:
        """DDP regroups its buckets after the first pass, and from three ranks on that changes the order of the sums.

        A discarded pass at every start gives a resumed run the very bits of an unbroken one.
        """
        statistics = _Snapshot(self.objective)
        self._backward(batch, 1.0)
        self.optimizer.zero_grad()
        statistics.restore()
        self._buckets_are_final = True

    def _seed(self, step: int, micro_step: int) -> None:
        """For drop path and mixup. torch.manual_seed would visit every backend, at far more cost."""
        entropy = np.random.SeedSequence([self.options.seed, step, micro_step, self.world.rank])
        seed = int(entropy.generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(seed)
        if self.compute.device.type != "cpu":
            torch.get_device_module(self.compute.device).manual_seed(seed)

    def _agree(
        self, sums: dict[str, Tensor], passes: int, gradients: list[Tensor], votes: Sequence[bool]
    ) -> tuple[dict[str, float], float, list[bool]]:
        """The step's only collective besides the gradients, and its only wait for the device."""
        device = self.compute.device
        squared_norm = torch.stack(torch._foreach_norm(gradients)).float().square().sum()
        if not (self.options.fsdp or self.world.is_main):  # replicas hold the same gradients: count them once
            squared_norm = torch.zeros_like(squared_norm)
        ballots = torch.tensor(votes, dtype=torch.float32, pin_memory=device.type == "cuda")
        packed = torch.cat([torch.stack([squared_norm, *sums.values()]), ballots.to(device, non_blocking=True)])
        squared, *values = self.world.sum_(packed).tolist()
        scalars = {name: value / (passes * self.world.size) for name, value in zip(sums, values, strict=False)}
        return scalars, math.sqrt(squared), [value > 0 for value in values[len(sums) :]]

    @torch.no_grad()
    def _clip(self, gradients: list[Tensor], norm: float) -> None:
        if 0 < self.options.max_grad_norm < norm:
            torch._foreach_mul_(gradients, self.options.max_grad_norm / (norm + 1e-6))
        if limit := self.options.max_grad_value:
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)

    @torch.no_grad()
    def _update_ema(self) -> None:
        if self.ema:
            averages, current = (
                [local(tensor) for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
                for module in (self.ema, self.objective)
            )
            torch._foreach_lerp_(averages, current, 1 - self.options.ema)

    def weights_to_evaluate(self) -> Iterator[tuple[str, nn.Module]]:
        """("model", the objective) and perhaps ("ema", its average): unsharded, in eval mode, alike on all ranks."""
        for name, module in (("model", self.objective), ("ema", self.ema)):
            if module is None:
                continue
            self.world.share_buffers(module)
            if self._plain is None:
                yield name, module.eval()
            else:
                self._plain.load_state_dict(_whole_state(module))
                yield name, self._plain.to(self.compute.device)
                self._plain.cpu()

    def state(self) -> dict[str, Any]:
        """Under FSDP every rank must call this."""
        return {
            "model": _whole_state(self.objective),
            "ema": _whole_state(self.ema) if self.ema else None,
            "optimizer": optimizer_state(self.optimizer),
            "scaler": self.scaler.state_dict(),
        }


class _Snapshot:
    """A copy of a module's buffers, to undo a forward pass."""

    def __init__(self, module: nn.Module) -> None:
        # Grouped by type, since only then is a foreach copy one kernel.
        buffers = list(module.buffers())
        self._groups = [[b for b in buffers if b.dtype == dtype] for dtype in {b.dtype for b in buffers}]
        self._copies = [[buffer.clone() for buffer in group] for group in self._groups]

    def take(self) -> None:
        for copies, buffers in zip(self._copies, self._groups, strict=True):
            torch._foreach_copy_(copies, buffers)

    def restore(self) -> None:
        for copies, buffers in zip(self._copies, self._groups, strict=True):
            torch._foreach_copy_(buffers, copies)


def _whole_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: whole(tensor).contiguous() for name, tensor in module.state_dict().items()}


def _require_shardable(objective: nn.Module, optimizer: OptimizerOptions, world: World, compute: Compute) -> None:
    if reason := objective.fsdp_obstacle:
        raise JobError(f"--fsdp cannot serve this run: {reason}. Leave it out; --grad_checkpoint also saves memory.")
    if needed := OPTIMIZERS[optimizer.optimizer].fsdp_obstacle:
        raise JobError(f"--fsdp splits the tensors whose {needed} {optimizer.optimizer} needs. Use -opt adamw or sgd.")
    if compute.precision == "fp16":
        raise JobError("--fsdp cannot keep fp16's loss scale in step across shards. Use --precision bf16 or fp32.")
    if world.launcher is None:
        raise JobError("--fsdp shards over ranks, and this is a lone process. Start it with torchrun.")
