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
        "a YAML file of flag values, or the name of a recipe in configs/. Flags on the command line override it",
        type=types.path,
        metavar="FILE",
        scope=LAUNCH | Scope.INPUT_PATH,
    )
    resume: str | None = flag(
        "continue a run from this checkpoint; auto continues the run in the run folder, if there is one",
        type=types.path,
        metavar="FILE",
        scope=LAUNCH,
    )
    overwrite: bool = switch("replace an existing run in the run folder", scope=LAUNCH)
    accept_changed_data: bool = switch("resume even though images have been added, removed or relabelled", scope=LAUNCH)
    eval: bool = switch("evaluate the weights of --pretrained or --resume, without training", scope=LAUNCH)
    dry_run: bool = switch(
        "check the settings and the data, time a few steps, and estimate the run's time, memory and disk. Nothing is "
        "written",
        scope=LAUNCH,
    )
    stop_file: str | None = flag(
        "save a checkpoint and stop as soon as FILE exists, then create FILE.saved",
        type=types.path,
        metavar="FILE",
        scope=LAUNCH,
    )
    output_dir: str | None = flag(
        "the run folder, for checkpoints and logs (default: PATH_TO_SAVE/DATASET/MODEL)",
        type=types.path,
        metavar="DIR",
        scope=MACHINE,
    )
    path_to_save: str = flag(
        "the folder in which run folders are made, if --output_dir is not given",
        "weights",
        type=types.path,
        metavar="DIR",
        scope=MACHINE,
    )
    save_steps: int = flag(
        "save an extra checkpoint every N steps; 0 for never", 0, type=types.count, metavar="N", scope=MACHINE
    )
    save_minutes: float = flag(
        "save an extra checkpoint every X minutes; 0 for never", 15.0, type=types.amount, metavar="X", scope=MACHINE
    )
    stall_minutes: float = flag(
        "end the job if it makes no progress for X minutes; 0 for never",
        30.0,
        type=types.amount,
        metavar="X",
        scope=MACHINE,
    )
    max_hours: float | None = flag(
        "save a checkpoint and stop after X hours", type=types.positive, metavar="X", scope=MACHINE
    )
    print_freq: int = flag(
        "print a progress line every N steps", 20, type=types.positive_count, metavar="N", scope=MACHINE
    )
    timezone: str | None = flag(
        "time zone of the log's time stamps, such as Europe/Paris (default: local)",
        type=types.time_zone,
        metavar="ZONE",
        scope=MACHINE,
    )
    keep_checkpoints: int | None = flag(
        "keep only the newest N numbered checkpoints (default: all)", type=types.count, metavar="N"
    )
    seed: int = flag("the seed of all random numbers", 42, type=types.up_to(2**64 - 1, least=0), metavar="N")
    eval_epoch: int = flag("evaluate every N epochs, and after the last epoch", type=types.positive_count, metavar="N")
    tfboard: bool = switch("write TensorBoard events")
    wandb: bool = switch("also log to Weights & Biases. The project is $WANDB_PROJECT, or selfsight if that is not set")


@dataclass(frozen=True)
class DataFlags(SplitFlags):
    dataset: str = flag(
        "a built-in data set, or custom for your own data. Downloads go into --root (default: custom with --root, "
        "otherwise cifar10)",
        choices=["sample", "cifar10", "cifar100", "fashion_mnist", "imagenet_1k", "custom"],
    )
    num_classes: int | None = flag(
        "number of classes that the head predicts (default: counted in the data)",
        type=types.up_to(1_000_000),
        metavar="N",
        scope=Scope.FIXED,
    )


@dataclass(frozen=True)
class BatchFlags(Section):
    title = "optimisation"

    batch_size: int = flag(
        "number of images in one forward pass (a micro-batch), summed over all processes",
        type=types.up_to(10_000_000),
        metavar="N",
    )
    grad_accumulate: int = flag(
        "number of micro-batches in each optimiser step. The effective batch is --batch_size times N",
        aliases=["-accu"],
        type=types.up_to(100_000),
        metavar="N",
    )
    max_batch_per_gpu: int | None = flag(
        "limit each process to N images at a time. The effective batch stays the same, and is split into more "
        "micro-batches as needed",
        type=types.positive_count,
        metavar="N",
    )

    @property
    def effective(self) -> int:
        return self.batch_size * self.grad_accumulate


@dataclass(frozen=True)
class ScheduleFlags(Section):
    title = "optimisation"

    max_epoch: int = flag("number of epochs to train", type=types.up_to(1_000_000), metavar="N")
    wp_epoch: float = flag(
        "epochs of learning rate warm-up. In a shortened run, the default is at most a tenth of --max_epoch",
        type=types.amount,
        metavar="X",
    )
    start_epoch: int = flag("start the learning rate schedule at this epoch", 0, type=types.count, metavar="N")
    min_lr: float = flag("learning rate at the end of the schedule", 0.0, type=types.amount, metavar="X")
    lr_scheduler: str = flag(
        "the learning rate schedule after warm-up",
        "cosine",
        aliases=["-lrs"],
        choices=["cosine", "step", "onecycle", "constant"],
    )
    lr_milestones: tuple[float, ...] = flag(
        "with --lr_scheduler step, the fractions of the run at which the learning rate is divided by 10 (default: one "
        "third and two thirds)",
        (),
        type=types.positive_fraction,
        nargs="+",
        metavar="X",
    )
    lr_update: str = flag(
        "whether the learning rate changes at every step, or once per epoch", "step", choices=["step", "epoch"]
    )
    weight_decay: float = flag(
        "strength of the weight decay. Biases and norm layers are not decayed. Nor are learned tokens and position "
        "embeddings, except in dinov2",
        aliases=["-wd"],
        type=types.amount,
        metavar="X",
    )
    weight_decay_end: float | None = flag(
        "final weight decay, reached from --weight_decay on a cosine schedule", type=types.amount, metavar="X"
    )


@dataclass(frozen=True)
class UpdateFlags(Section):
    title = "optimisation"

    optimizer: str = flag(
        "the optimiser: adamw, sgd, lamb, lars or muon",
        aliases=["-opt"],
        type=types.optimizer_name,
        metavar="NAME",
        scope=Scope.FIXED,
    )
    momentum: float | None = flag(
        "momentum of the optimisers sgd, lars and muon (default: 0.9; 0.95 for muon)", type=types.below_one, metavar="X"
    )
    betas: tuple[float, float] | None = flag(
        "Adam's beta1 and beta2, for the optimisers adamw, lamb and muon",
        type=types.below_one,
        nargs=2,
        metavar=("B1", "B2"),
    )
    decay_all: bool = switch(
        "apply weight decay to every parameter, including biases and norm layers, as MoCo v3's AdamW does"
    )
    max_grad_norm: float = flag(
        "clip the gradient's norm to X; 0 turns clipping off", 0.0, type=types.amount, metavar="X"
    )
    max_grad_value: float = flag(
        "clip each gradient value to between -X and X; 0 turns clipping off", 0.0, type=types.amount, metavar="X"
    )
    ema: float = flag(
        "also keep an exponential moving average (EMA) of the weights, with this decay; 0 turns it off",
        0.0,
        type=types.below_one,
        metavar="DECAY",
    )
    sbn: bool = switch("use SyncBatchNorm, which computes BatchNorm's statistics over all processes")


@dataclass(frozen=True)
class HardwareFlags(DeviceFlags):
    num_workers: int | None = flag(
        "number of data loader workers for each training process (default: one fewer than its cores, or as many as "
        "shared memory allows)",
        type=types.count,
        metavar="N",
        scope=MACHINE,
    )
    cuda: bool = switch("use a GPU if there is one; otherwise warn and use the CPU", scope=MACHINE)
    gpu: tuple[int, ...] = flag(
        "ids of the GPUs to use, one for each process on a node",
        (),
        type=types.count,
        nargs="+",
        metavar="ID",
        scope=MACHINE,
    )
    compile: bool = switch("compile the model with torch.compile", scope=MACHINE)
    grad_checkpoint: bool = switch(
        "gradient checkpointing: save memory by recomputing activations in the backward pass", scope=MACHINE
    )
    fsdp: bool = switch(
        "save memory by sharding the weights and the optimiser's state over the processes (FSDP)", scope=MACHINE
    )
    deterministic: bool = switch("use only deterministic GPU kernels", scope=MACHINE)


@dataclass(frozen=True)
class RankFlags(Section):
    title = "distributed training (under torchrun or srun, none of these flags is needed)"

    distributed: bool = switch(
        "warn if the script was not started by a launcher such as torchrun or srun", aliases=["-dist"], scope=LAUNCH
    )
    dist_url: str = flag(
        "address at which the processes meet (torch.distributed's init_method)", "env://", metavar="URL", scope=LAUNCH
    )
    dist_backend: str | None = flag(
        "the backend of torch.distributed (default: nccl on GPUs, otherwise gloo)",
        choices=["nccl", "gloo"],
        scope=LAUNCH,
    )
    world_size: int | None = flag(
        "total number of processes, if you start them without a launcher", type=types.integer, metavar="N", scope=LAUNCH
    )
    rank: int | None = flag(
        "number of this process, from 0, if you start it without a launcher",
        type=types.integer,
        metavar="N",
        scope=LAUNCH,
    )
    local_rank: int | None = flag(
        "number of this process on its node, from 0, if you start it without a launcher",
        type=types.integer,
        metavar="N",
        scope=LAUNCH,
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
        "stochastic depth: the probability that a block is skipped in training",
        0.0,
        type=types.below_one,
        metavar="X",
        title="model",
    )
