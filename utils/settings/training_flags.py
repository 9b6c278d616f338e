"""The sections that all three scripts share."""

from dataclasses import dataclass

from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, Section, flag, switch
from selfsight.utils.settings.input_flags import CropFlags, DeviceFlags, ModelSettings, SplitFlags

LAUNCH, MACHINE = Scope.LAUNCH, Scope.MACHINE


@dataclass(frozen=True)
class RunFlags(Section):
    title = "run"

    config: str | None = flag(
        "YAML of flag values, or a recipe's name; flags override it",
        type=types.path,
        metavar="FILE",
        scope=LAUNCH | Scope.INPUT_PATH,
    )
    resume: str | None = flag(
        "continue this checkpoint's run; auto: the run folder's", type=types.path, metavar="FILE", scope=LAUNCH
    )
    overwrite: bool = switch("replace the run that the folder holds", scope=LAUNCH)
    accept_changed_data: bool = switch(
        "let a resumed run go on, though images have been added, removed or relabelled", scope=LAUNCH
    )
    eval: bool = switch("only evaluate --pretrained or --resume", scope=LAUNCH)
    dry_run: bool = switch(
        "check everything, take a few steps, print what the run will need, and write nothing", scope=LAUNCH
    )
    stop_file: str | None = flag(
        "save and stop once FILE exists, then write FILE.saved", type=types.path, metavar="FILE", scope=LAUNCH
    )
    output_dir: str | None = flag(
        "the run folder (default: PATH_TO_SAVE/DATASET/MODEL)", type=types.path, metavar="DIR", scope=MACHINE
    )
    path_to_save: str = flag("where run folders are made", "weights", type=types.path, metavar="DIR", scope=MACHINE)
    save_steps: int = flag("also save every N steps; 0 for never", 0, type=types.count, metavar="N", scope=MACHINE)
    save_minutes: float = flag("also save this often; 0 for never", 15.0, type=types.amount, metavar="X", scope=MACHINE)
    stall_minutes: float = flag(
        "end a job that gets no further for this long; 0 for never", 30.0, type=types.amount, metavar="X", scope=MACHINE
    )
    max_hours: float | None = flag("save and stop after this long", type=types.positive, metavar="X", scope=MACHINE)
    print_freq: int = flag("steps between printed lines", 20, type=types.positive_count, metavar="N", scope=MACHINE)
    timezone: str | None = flag(
        "zone of the time stamps (default: local)", type=types.time_zone, metavar="ZONE", scope=MACHINE
    )
    keep_checkpoints: int | None = flag(
        "keep only the newest N numbered checkpoints (default: all)", type=types.count, metavar="N"
    )
    seed: int = flag("source of all randomness", 42, type=types.up_to(2**64 - 1, least=0), metavar="N")
    eval_epoch: int = flag("evaluate every N epochs, and after the last", type=types.positive_count, metavar="N")
    tfboard: bool = switch("write TensorBoard events")
    wandb: bool = switch("also log to Weights & Biases, in $WANDB_PROJECT or else selfsight")


@dataclass(frozen=True)
class DataFlags(SplitFlags):
    dataset: str = flag(
        "a built-in set downloads into --root (default: custom with --root, else cifar10)",
        choices=["sample", "cifar10", "cifar100", "fashion_mnist", "imagenet_1k", "custom"],
    )
    num_classes: int | None = flag(
        "size of the head (default: counted)", type=types.up_to(1_000_000), metavar="N", scope=Scope.FIXED
    )


@dataclass(frozen=True)
class BatchFlags(Section):
    title = "optimisation"

    batch_size: int = flag("images in a micro-batch, over all ranks", type=types.up_to(10_000_000), metavar="N")
    grad_accumulate: int = flag(
        "micro-batches in an optimiser step", aliases=["-accu"], type=types.up_to(100_000), metavar="N"
    )
    max_batch_per_gpu: int | None = flag(
        "split the effective batch into the fewest equal micro-batches of at most N images on a rank",
        type=types.positive_count,
        metavar="N",
    )

    @property
    def effective(self) -> int:
        return self.batch_size * self.grad_accumulate


@dataclass(frozen=True)
class ScheduleFlags(Section):
    title = "optimisation"

    max_epoch: int = flag("epochs to train", type=types.up_to(1_000_000), metavar="N")
    wp_epoch: float = flag(
        "epochs of warm-up; a default shrinks to a tenth of a shorter run", type=types.amount, metavar="X"
    )
    start_epoch: int = flag("begin the schedule at this epoch", 0, type=types.count, metavar="N")
    min_lr: float = flag("final learning rate", 0.0, type=types.amount, metavar="X")
    lr_scheduler: str = flag(
        "how the learning rate moves after warm-up",
        "cosine",
        aliases=["-lrs"],
        choices=["cosine", "step", "onecycle", "constant"],
    )
    lr_milestones: tuple[float, ...] = flag(
        "fractions of the run at which -lrs step divides the learning rate by 10 (default: a third, two thirds)",
        (),
        type=types.positive_fraction,
        nargs="+",
        metavar="X",
    )
    lr_update: str = flag("how often the learning rate changes", "step", choices=["step", "epoch"])
    weight_decay: float = flag(
        "spares biases, norms, tokens and positions", aliases=["-wd"], type=types.amount, metavar="X"
    )
    weight_decay_end: float | None = flag(
        "move the weight decay to this value on a cosine", type=types.amount, metavar="X"
    )


@dataclass(frozen=True)
class UpdateFlags(Section):
    title = "optimisation"

    optimizer: str = flag(
        "the update rule: adamw, sgd, lamb, lars or muon",
        aliases=["-opt"],
        type=types.optimizer_name,
        metavar="NAME",
        scope=Scope.FIXED,
    )
    momentum: float | None = flag(
        "of sgd, lars and muon (default: 0.9; 0.95 for muon)", type=types.below_one, metavar="X"
    )
    betas: tuple[float, float] | None = flag(
        "Adam's two decay rates, in adamw, lamb and muon", type=types.below_one, nargs=2, metavar=("B1", "B2")
    )
    decay_all: bool = switch("let weight decay spare no parameter, as MoCo v3's AdamW does")
    max_grad_norm: float = flag("clip the gradient's norm; 0 for off", 0.0, type=types.amount, metavar="X")
    max_grad_value: float = flag("clip each gradient value; 0 for off", 0.0, type=types.amount, metavar="X")
    ema: float = flag("also keep EMA weights; 0 for off", 0.0, type=types.below_one, metavar="DECAY")
    sbn: bool = switch("SyncBatchNorm: statistics over all ranks")


@dataclass(frozen=True)
class HardwareFlags(DeviceFlags):
    num_workers: int | None = flag(
        "loader processes for each rank (default: its cores but one, within shared memory)",
        type=types.count,
        metavar="N",
        scope=MACHINE,
    )
    cuda: bool = switch("use a GPU; without one, warn and use the CPU", scope=MACHINE)
    gpu: tuple[int, ...] = flag("GPU ids, by local rank", (), type=types.count, nargs="+", metavar="ID", scope=MACHINE)
    compile: bool = switch("run the step through torch.compile", scope=MACHINE)
    grad_checkpoint: bool = switch("recompute activations to save memory", scope=MACHINE)
    fsdp: bool = switch("shard weights and optimiser state over the ranks", scope=MACHINE)
    deterministic: bool = switch("deterministic GPU kernels", scope=MACHINE)


@dataclass(frozen=True)
class RankFlags(Section):
    title = "ranks (torchrun and srun are detected without these)"

    distributed: bool = switch("expect several ranks", aliases=["-dist"], scope=LAUNCH)
    dist_url: str = flag("address of the ranks' rendezvous", "env://", metavar="URL", scope=LAUNCH)
    dist_backend: str | None = flag(
        "library for collectives (default: nccl on GPUs, else gloo)", choices=["nccl", "gloo"], scope=LAUNCH
    )
    world_size: int | None = flag("number of ranks, without a launcher", type=types.integer, metavar="N", scope=LAUNCH)
    rank: int | None = flag("this rank, without a launcher", type=types.integer, metavar="N", scope=LAUNCH)
    local_rank: int | None = flag(
        "this rank on its node, without a launcher", type=types.integer, metavar="N", scope=LAUNCH
    )
    multiprocessing_distributed: bool = False  # only main_lincls.py declares it


@dataclass(frozen=True)
class TrainingSettings(ModelSettings):
    run: RunFlags = RunFlags()
    data: DataFlags = DataFlags()
    crops: CropFlags = CropFlags()
    batch: BatchFlags = BatchFlags()
    schedule: ScheduleFlags = ScheduleFlags()
    update: UpdateFlags = UpdateFlags()
    hardware: HardwareFlags = HardwareFlags()
    ranks: RankFlags = RankFlags()
    drop_path: float = flag(
        "chance that a block is skipped in training", 0.0, type=types.below_one, metavar="X", title="model"
    )
