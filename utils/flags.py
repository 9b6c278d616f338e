"""The flags that several scripts share, each declared once."""

import argparse
from pathlib import Path

from . import cli
from .cli import Parser
from .errors import JobError
from .optimizer_table import OPTIMIZERS
from .settings import Settings

# How a process was started. These are neither written to config.yaml nor taken from a checkpoint.
LAUNCH_FLAGS = frozenset(
    [
        "config",
        "resume",
        "overwrite",
        "eval",
        "dry_run",
        "show",
        "stop_file",
        "distributed",
        "dist_url",
        "dist_backend",
        "world_size",
        "rank",
        "local_rank",
        "multiprocessing_distributed",
    ]
)
# Where and how fast a run goes. A resumed run takes these from its own command line, not from the checkpoint.
MACHINE_FLAGS = frozenset(
    [
        "device",
        "cuda",
        "gpu",
        "precision",
        "compile",
        "grad_checkpoint",
        "fsdp",
        "num_workers",
        "deterministic",
        "path_to_save",
        "output_dir",
        "save_steps",
        "save_minutes",
        "max_hours",
        "print_freq",
        "timezone",
    ]
)


def _optimizer_name(text: str) -> str:
    return "adamw" if text.lower() == "adam" else text.lower()


def _time_zone(text: str) -> str:
    import pytz

    try:
        return str(pytz.timezone(text))
    except pytz.UnknownTimeZoneError:
        raise argparse.ArgumentTypeError(f"{text!r} is no time zone; write one such as Europe/Paris or UTC") from None


def required(settings: Settings, flag: str) -> str:
    if getattr(settings, flag) is None:
        raise JobError(f"--{flag} is needed. See --help.")
    return getattr(settings, flag)


def add_output(parser: Parser, what: str) -> None:
    """For the tools."""
    parser.group("output").add("--output", type=cli.path, metavar="PATH", help=what)
    parser.group("output").switch("--overwrite", help="replace an earlier result")


def free_output(settings: Settings) -> Path:
    output = Path(required(settings, "output"))
    if output.exists() and not settings.overwrite and (output.is_file() or any(output.iterdir())):
        raise JobError(f"{output} already exists. Choose another --output, or add --overwrite.")
    return output


def add_root(parser: Parser, *, workers: str = "decoding processes, capped by the cores") -> None:
    group = parser.group("data")
    group.add("--root", type=cli.path, metavar="PATH", help="a folder of images, a list file or tar shards")
    group.add("--num_workers", type=cli.count, default=4, metavar="N", help=workers)


def add_val_root(parser: Parser) -> None:
    parser.group("data").add("--val_root", type=cli.path, metavar="PATH", help="validation data kept elsewhere")


def add_pixel_format(parser: Parser) -> None:
    add = parser.group("images (default: the weights', else the data set's)").add
    add("--img_dim", type=cli.positive_count, metavar="N", help="channels; else 3")
    add("--value_range", type=cli.real, nargs=2, metavar=("LO", "HI"), help="stored values that map to 0 and 1")


def add_encoder(parser: Parser) -> None:
    add_pixel_format(parser)
    add = parser.group("images (default: the weights', else the data set's)").add
    add("--img_size", type=cli.positive_count, nargs="+", metavar="N", help="one side, or height and width; else 224")
    add("--patch_size", type=cli.positive_count, metavar="N", help="side of a ViT's patches; else 16")
    add("--mean", type=cli.real, nargs="+", metavar="X", help="one value, or one per channel; else ImageNet's")
    add("--std", type=cli.positive, nargs="+", metavar="X", help="one value, or one per channel; else ImageNet's")
    add = parser.group("model").add
    add(
        "--model",
        "-m",
        metavar="NAME",
        help="vit_nano, vit_t, vit_s, vit_b, vit_l, vit_h, moco_vit_small, moco_vit_base, moco_vit_conv_small, "
        "moco_vit_conv_base or a timm name (default: the weights', else vit_t)",
    )
    add("--pretrained", type=cli.path, metavar="SOURCE", help="weights: a file, an export or hf-hub:OWNER/NAME")


def add_evaluation_view(parser: Parser) -> None:
    add = parser.group("augmentation").add
    add("--crop_pct", type=cli.positive_share, metavar="X", help="share of each side that evaluation keeps")
    add("--interpolation", choices=["bicubic", "bilinear", "nearest"], default="bicubic", help="resizing filter")


def add_device(parser: Parser) -> None:
    add = parser.group("hardware").add
    add("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto", help="where to compute")
    add(
        "--precision",
        choices=["auto", "bf16", "fp16", "fp32"],
        default="auto",
        help="auto is bf16 on GPUs that have it, fp16 on older ones and fp32 elsewhere",
    )


def add_labels(parser: Parser) -> None:
    """For the two scripts that learn from labels."""
    parser.group("data").add(
        "--label_fraction",
        type=cli.positive_share,
        default=1.0,
        metavar="X",
        help="train on a fixed, class-balanced part of the labels",
    )
    parser.group("model").add(
        "--pool", choices=["avg", "token"], help="a ViT's output: the mean of its patches, or its class token"
    )


def add_training(parser: Parser, *, several_rates: bool = False) -> None:
    """Everything that all three scripts take."""
    _add_run(parser)
    add = parser.group("data").add
    add(
        "--dataset",
        choices=["sample", "cifar10", "cifar100", "fashion_mnist", "imagenet_1k", "custom"],
        help="a built-in set downloads into --root (default: custom with --root, else cifar10)",
    )
    add_root(parser, workers="loader processes for each rank (default: its cores but one, within shared memory)")
    add_val_root(parser)
    add("--num_classes", type=cli.positive_count, metavar="N", help="size of the head (default: counted)")
    add_encoder(parser)
    parser.group("model").add("--drop_path", type=cli.below_one, metavar="X", help="stochastic depth")
    add = parser.group("augmentation").add
    add("--crop_min", type=cli.positive_share, metavar="X", help="least share of the area in a crop; 1 for no cropping")
    add("--hflip", type=cli.share, default=0.5, metavar="X", help="chance of a left-right flip")
    add_evaluation_view(parser)
    _add_optimisation(parser, several_rates)
    _add_hardware(parser)
    _add_ranks(parser)


def _add_run(parser: Parser) -> None:
    group = parser.group("run")
    add, switch = group.add, group.switch
    add("--config", type=cli.path, metavar="FILE", help="YAML of flag values, or a recipe's name; flags override it")
    add("--output_dir", type=cli.path, metavar="DIR", help="the run folder (default: PATH_TO_SAVE/DATASET/MODEL)")
    add("--path_to_save", type=cli.path, default="weights", metavar="DIR", help="where run folders are made")
    add("--resume", type=cli.path, metavar="FILE", help="continue this checkpoint's run; auto: the run folder's")
    switch("--overwrite", help="replace the run that the folder holds")
    switch("--eval", help="only evaluate --pretrained or --resume")
    switch("--dry_run", help="check everything, take a few steps, print what the run will need, and write nothing")
    add("--seed", type=cli.count, default=42, metavar="N", help="source of all randomness")
    add("--eval_epoch", type=cli.positive_count, metavar="N", help="evaluate every N epochs, and after the last")
    add("--save_steps", type=cli.count, default=0, metavar="N", help="also save every N steps; 0 for never")
    add("--save_minutes", type=cli.amount, default=15.0, metavar="X", help="also save this often; 0 for never")
    add("--max_hours", type=cli.positive, metavar="X", help="save and stop after this long")
    add("--stop_file", type=cli.path, metavar="FILE", help="save and stop once FILE exists, then write FILE.saved")
    add("--print_freq", type=cli.positive_count, metavar="N", help="steps between printed lines")
    switch("--tfboard", help="write TensorBoard events")
    add("--timezone", type=_time_zone, metavar="ZONE", help="zone of the time stamps (default: local)")


def _add_optimisation(parser: Parser, several_rates: bool) -> None:
    add = parser.group("optimisation (default: the recipe's)").add
    add("--batch_size", type=cli.positive_count, metavar="N", help="images in a micro-batch, over all ranks")
    add("--grad_accumulate", "-accu", type=cli.positive_count, metavar="N", help="micro-batches in an optimiser step")
    add(
        "--max_batch_per_gpu",
        type=cli.positive_count,
        metavar="N",
        help="split the effective batch into the fewest equal micro-batches of at most N images on a rank",
    )
    add(
        "--base_lr",
        type=cli.positive if several_rates else cli.amount,
        nargs="+" if several_rates else None,
        metavar="X",
        help="peak rate per 256 images of effective batch" + "; each value trains one head" * several_rates,
    )
    add("--min_lr", type=cli.amount, default=0.0, metavar="X", help="final rate")
    add("--max_epoch", type=cli.positive_count, metavar="N", help="length of the run")
    add("--wp_epoch", type=cli.amount, metavar="X", help="warm-up; at most a tenth of a shortened recipe")
    add("--start_epoch", type=cli.count, default=0, metavar="N", help="epochs of the schedule to pass over")
    add(
        "--optimizer",
        "-opt",
        type=_optimizer_name,
        choices=list(OPTIMIZERS),
        help="the update rule",
    )
    add("--momentum", type=cli.below_one, metavar="X", help="for sgd and lars (default: 0.9), and for muon (0.95)")
    add("--betas", type=cli.below_one, nargs=2, metavar=("B1", "B2"), help="for adamw, lamb and muon")
    add("--lr_scheduler", "-lrs", choices=["cosine", "step", "onecycle", "constant"], default="cosine", help="shape")
    add("--lr_update", choices=["step", "epoch"], help="how often the rate changes after warm-up")
    add("--weight_decay", "-wd", type=cli.amount, metavar="X", help="never on biases, norms, tokens or positions")
    add("--weight_decay_end", type=cli.amount, metavar="X", help="move the decay to this value on a cosine")
    add("--max_grad_norm", type=cli.amount, metavar="X", help="clip the gradient's norm; 0 for off")
    add("--max_grad_value", type=cli.amount, metavar="X", help="clip each gradient value; 0 for off")
    add("--ema", type=cli.below_one, metavar="DECAY", help="also keep averaged weights; 0 for off")


def _add_hardware(parser: Parser) -> None:
    add_device(parser)
    group = parser.group("hardware")
    group.switch("--cuda", help="use a GPU; without one, warn and use the CPU")
    group.add("--gpu", type=cli.count, nargs="+", metavar="ID", help="GPU ids, by local rank")
    group.switch("--compile", help="run the step through torch.compile")
    group.switch("--grad_checkpoint", help="recompute activations to save memory")
    group.switch("--fsdp", help="shard weights and optimiser state over the ranks")
    group.switch("--sbn", default=None, help="SyncBatchNorm: statistics over all ranks (default: the recipe's)")
    group.switch("--deterministic", help="deterministic GPU kernels")


def _add_ranks(parser: Parser) -> None:
    group = parser.group("ranks (torchrun and srun are detected without these)")
    group.switch("--distributed", "-dist", help="expect several ranks")
    group.add("--dist_url", default="env://", metavar="URL", help="where the ranks meet")
    group.add("--dist_backend", choices=["nccl", "gloo"], help="(default: nccl on GPUs, else gloo)")
    group.add("--world_size", type=cli.integer, metavar="N", help="number of ranks, without a launcher")
    group.add("--rank", type=cli.integer, metavar="N", help="this rank, without a launcher")
    group.add("--local_rank", type=cli.integer, metavar="N", help="this rank on its node, without a launcher")
