"""One optimiser step, for every script and method. Nothing else calls backward."""

import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from selfsight.data.loading.upload import Uploader
from selfsight.models.objective import Objective
from selfsight.utils.batch import Batch
from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.cluster.sharding import local, shard, whole
from selfsight.utils.cluster.sync_batch_norm import has_batch_norm, synchronise_batch_norms
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.optim import OPTIMIZERS, OptimizerOptions
from selfsight.utils.optim.averaging import move_towards
from selfsight.utils.optim.optimizer import (
    build_optimizer,
    load_optimizer_state,
    optimizer_state,
    set_lr_and_decay,
)
from selfsight.utils.optim.schedule import Schedule
from selfsight.utils.optim.skipping import Snapshot, step_unless
from selfsight.utils.runs.checkpoint import TrainerState
from selfsight.utils.training.compiling import compile_objective
from selfsight.utils.training.step_result import QueuedResult, Report, StepResult


@dataclass(frozen=True)
class TrainerOptions:
    seed: int = 42
    max_grad_norm: float = 0.0
    max_grad_value: float = 0.0
    ema: float = 0.0
    sbn: bool = False
    compile: bool = False
    fsdp: bool = False


class Trainer:
    def __init__(
        self,
        objective: Objective,
        schedule: Schedule,
        optimizer: OptimizerOptions,
        options: TrainerOptions,
        world: World,
        compute: Compute,
        *,
        resumed: TrainerState | None = None,
    ) -> None:
        self.schedule, self.options, self.world, self.compute = schedule, options, world, compute
        if options.fsdp:
            _require_shardable(objective, optimizer, world, compute)
        objective.total_steps = schedule.total_steps
        if resumed:
            objective.load_state_dict(resumed.model)
        objective.train()  # its own way: some of its parts stay in eval mode
        self.ema = copy.deepcopy(objective).eval().requires_grad_(False) if options.ema else None
        if self.ema and resumed and resumed.ema:
            self.ema.load_state_dict(resumed.ema)
        # Ranks evaluate different numbers of batches, which a sharded model cannot do: they use a plain copy.
        self._plain = copy.deepcopy(objective).eval() if options.fsdp else None
        self._syncs_on_cpu = resumed is None or resumed.syncs_on_cpu
        self._sync_batch_norm(objective)
        self.objective = self._place(objective)
        if self.ema:
            self._place(self.ema)
        if options.compile:
            compile_objective(self.objective)
        self._replica = self._replicate()
        self._buckets_are_final = world.size <= 2 or options.fsdp

        self.optimizer = build_optimizer(self.objective, as_declared_by(objective, optimizer))
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        if resumed:
            load_optimizer_state(self.optimizer, resumed.optimizer)
            if resumed.scaler:
                self.scaler.load_state_dict(resumed.scaler)
        self._parts = _clipped_together(self.optimizer, objective.clipped_apart)
        self._statistics = Snapshot(self.objective.buffers())
        self._upload = Uploader(compute.device)

    def _sync_batch_norm(self, objective: Objective) -> None:
        if not (self.options.sbn and self.world.size > 1 and has_batch_norm(objective)):
            return
        if self._syncs_on_cpu or self.compute.device.type == "cuda":
            synchronise_batch_norms(objective, self.world.size)
        else:
            log.info("This run began without SyncBatchNorm on the CPU, so BatchNorm's statistics stay per process.")

    def _place(self, module: Objective) -> Objective:
        if self.options.fsdp:
            shard(module, self.compute.device, self.compute.precision, module.forward_methods)
            return module
        return module.to(self.compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _replicate(self) -> nn.Module:
        return self.objective if self.world.size == 1 or self.options.fsdp else self._wrap_in_ddp()

    def _wrap_in_ddp(self) -> nn.Module:
        # Buffers are broadcast before evaluation, not for every micro-batch. Later torch releases renamed the option.
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        return DistributedDataParallel(self.objective, gradient_as_bucket_view=True, **options)

    def step(self, micro_batches: Sequence[Batch], step: int, flags: Sequence[bool] = ()) -> StepResult:
        """`flags` ride on the step's one small all-reduce, so that ranks can agree on a stop at no extra cost.

        On a GPU this only queues work, and the first look at the result waits for it. The step before is still
        running there, so the copy of the batches takes no time of its own.
        """
        if not self.objective.training:
            self.objective.train()
        self._statistics.take()
        sums = self._accumulate(list(map(self._upload, micro_batches)), step)
        self.scaler.unscale_(self.optimizer)
        gradients = [
            [local(parameter.grad) for parameter in part if parameter.grad is not None] for part in self._parts
        ]
        totals = self._all_reduce(sums, gradients, flags)
        squared_norms, totals = totals[: len(gradients)], totals[len(gradients) :]
        squared_norm, loss = squared_norms.sum(0, keepdim=True), totals[list(sums).index("loss")]
        message = torch.cat([squared_norm, totals, self.scaler.scale(totals.new_ones(1))])

        learning_rate, total_steps = self.schedule.lr(step), self.schedule.total_steps
        set_lr_and_decay(self.optimizer, learning_rate, self.schedule.decay(step), (step + 0.5) / total_steps)
        self._update(gradients, squared_norms, step / total_steps, skip=~(squared_norm[0].isfinite() & loss.isfinite()))
        report = Report(list(sums), len(micro_batches) * self.world.size, learning_rate)
        return QueuedResult(report, message) if message.is_cuda else report.unpack(message.tolist())

    @torch.no_grad()
    def _update(self, gradients: list[list[Tensor]], squared_norms: Tensor, progress: float, skip: Tensor) -> None:
        for part, squared_norm in zip(gradients, squared_norms, strict=True):
            self._clip(part, squared_norm)
        step_unless(self.optimizer, skip)
        self._statistics.restore_if(skip)  # the forward pass may have written NaN into BatchNorm's averages
        self.objective.after_step(progress, skip)
        self._update_ema(skip)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _accumulate(self, micro_batches: Sequence[Batch], step: int) -> dict[str, Tensor]:
        self._seed(step, len(micro_batches))
        with self.compute.autocast():
            self.objective.before_step(micro_batches, step / self.schedule.total_steps)
        if not self._buckets_are_final:
            self._rehearse(micro_batches[0])
        sums: dict[str, Tensor] = {}
        for index, batch in enumerate(micro_batches):
            self._seed(step, index)
            # FSDP reduces after every micro-batch: waiting would keep whole gradients on each rank.
            waits = index < len(micro_batches) - 1 and isinstance(self._replica, DistributedDataParallel)
            with self._replica.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
                outputs = self._backward(batch, 1 / len(micro_batches))
            for name, value in outputs.items():
                sums[name] = sums[name] + value.detach().float() if index else value.detach().float()
        return sums

    def _backward(self, batch: Batch, weight: float) -> dict[str, Tensor]:
        batch = self.objective.augment(batch)
        with self.compute.autocast():
            outputs = self._replica(batch)
        self.scaler.scale(outputs["loss"] * weight).backward()
        return outputs

    def _rehearse(self, batch: Batch) -> None:
        """DDP regroups its buckets after the first micro-batch. From three ranks on, that reorders the sums.

        A discarded micro-batch at every start gives a resumed run the very bits of an unbroken one.
        """
        statistics = Snapshot(self.objective.buffers())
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

    def _all_reduce(self, sums: dict[str, Tensor], gradients: list[list[Tensor]], raised: Sequence[bool]) -> Tensor:
        """Each part's squared gradient norm, then `sums` and the `raised` flags over all ranks."""
        device = self.compute.device
        squared_norms = [torch.stack(torch._foreach_norm(part)).float().square().sum() for part in gradients]
        if not (self.options.fsdp or self.world.is_main):  # replicas hold the same gradients: count them once
            squared_norms = [torch.zeros_like(norm) for norm in squared_norms]
        flags = torch.tensor(raised, dtype=torch.float32, pin_memory=device.type == "cuda").to(
            device, non_blocking=True
        )
        return self.world.sum_(torch.cat([torch.stack([*squared_norms, *sums.values()]), flags]))

    def _clip(self, gradients: list[Tensor], squared_norm: Tensor) -> None:
        if limit := self.options.max_grad_norm:
            norm = (squared_norm if squared_norm.is_mps else squared_norm.double()).sqrt()
            torch._foreach_mul_(gradients, torch.where(norm > limit, limit / (norm + 1e-6), 1).float())
        if limit := self.options.max_grad_value:
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)

    def _update_ema(self, skip: Tensor) -> None:
        if self.ema:
            averages, online = (
                [local(tensor) for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
                for module in (self.ema, self.objective)
            )
            move_towards(averages, online, ~skip * (1 - self.options.ema))

    def calibrate(self, micro_batches: Iterable[Batch]) -> None:
        self._seed(self.schedule.total_steps, 0)  # a step that is never taken
        with self.compute.autocast():
            self.objective.calibrate(map(self._upload, micro_batches))

    def uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        """For evaluation, which would compile the blocks again for each of its batch sizes."""
        return torch.compiler.set_stance("force_eager") if self.options.compile else contextlib.nullcontext()

    def weights_to_evaluate(self) -> Iterator[tuple[str, Objective]]:
        """("model", the objective) and perhaps ("ema", its average): unsharded, in eval mode, alike on all ranks."""
        for name, module in (("model", self.objective), ("ema", self.ema)):
            if module is None:
                continue
            self.world.broadcast_buffers(module)
            if self._plain is None:
                yield name, module.eval()
            else:
                self._plain.load_state_dict(_whole_state(module))
                yield name, self._plain.to(self.compute.device)
                self._plain.cpu()

    def state(self) -> TrainerState:
        """The trainer's own tensors, not copies. Under FSDP every rank must call this, which gathers them."""
        gathers = self.options.fsdp

        def state_of(module: nn.Module) -> dict[str, Tensor]:
            return _whole_state(module) if gathers else dict(module.state_dict())

        return TrainerState(
            model=state_of(self.objective),
            ema=state_of(self.ema) if self.ema else None,
            optimizer=optimizer_state(self.optimizer, gathers=gathers),
            scaler=self.scaler.state_dict(),
            syncs_on_cpu=self._syncs_on_cpu,
        )


def as_declared_by(objective: Objective, options: OptimizerOptions) -> OptimizerOptions:
    """With what the objective says about its own parameters."""
    own, given = objective.lr_scales(), options.lr_scales
    lr_scales = {name: given.get(name, 1.0) * own.get(name, 1.0) for name in {*own, *given}}
    return replace(options, lr_scales=lr_scales, undecayed=objective.undecayed(), frozen_until=objective.frozen_until())


def _clipped_together(optimizer: torch.optim.Optimizer, prefixes: Sequence[str]) -> list[list[Tensor]]:
    parts: dict[str | None, list[Tensor]] = {}
    for group in optimizer.param_groups:
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            parts.setdefault(next(filter(name.startswith, prefixes), None), []).append(parameter)
    return list(parts.values())


def _whole_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: whole(tensor).contiguous() for name, tensor in module.state_dict().items()}


def _require_shardable(objective: Objective, optimizer: OptimizerOptions, world: World, compute: Compute) -> None:
    if reason := objective.fsdp_obstacle:
        raise UserError(
            f"--fsdp does not support this run: {reason}. Leave it out; --grad_checkpoint also saves memory."
        )
    if needed := OPTIMIZERS[optimizer.optimizer].fsdp_obstacle:
        raise UserError(
            f"{optimizer.optimizer} needs the {needed} of whole tensors, which --fsdp splits. Use -opt adamw or sgd."
        )
    if compute.precision == "fp16":
        raise UserError("--fsdp cannot synchronise fp16's loss scale across shards. Use --precision bf16 or fp32.")
    if world.launcher is None:
        raise UserError("--fsdp shards over several processes, and there is only one. Start the run with torchrun.")
