"""The flags that several scripts share, each declared once."""

import argparse
import json
import os
from functools import partial
from typing import Any

from selfsight.utils.errors import UserError
from selfsight.utils.optim import OPTIMIZERS
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.runs.write_checks import inputs_of
from selfsight.utils.settings import cli, types
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.settings import Scope, Settings

LAUNCH, MACHINE, FIXED, INPUT_PATH = Scope.LAUNCH, Scope.MACHINE, Scope.FIXED, Scope.INPUT_PATH
MODEL_INPUT, MODEL_SHAPE = Scope.MODEL_INPUT, Scope.MODEL_INPUT | Scope.FIXED
TASK = "task (a flag of another task is an error)"
IMAGES = "images (what the weights say comes before these defaults, and then what a built-in data set says)"


def _json_object(text: str) -> str:
    try:
        return json.dumps(dict(json.loads(text)), sort_keys=True)
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'{text!r} is no JSON object, such as {{"act_layer": "silu"}}') from None


def _model_name(text: str) -> str:
    """MoCo v3's own names for its ViTs, which timm does not have."""
    return f"moco_{text}" if text in ("vit_small", "vit_base", "vit_conv_small", "vit_conv_base") else text


def _optimizer_name(text: str) -> str:
    return "adamw" if text.lower() == "adam" else text.lower()


def _momentum_defaults() -> str:
    known = {name: kind.defaults["momentum"] for name, kind in OPTIMIZERS.items() if "momentum" in kind.defaults}
    return "; ".join(f"{value} for {name}" for name, value in known.items())


def _time_zone(text: str) -> str:
    import pytz

    try:
        return str(pytz.timezone(text))
    except pytz.UnknownTimeZoneError:
        raise argparse.ArgumentTypeError(f"{text!r} is no time zone; write one such as Europe/Paris or UTC") from None


def required(settings: Settings, flag: str) -> str:
    if getattr(settings, flag) is None:
        raise UserError(f"--{flag} is needed. See --help.")
    return getattr(settings, flag)


def add_output(parser: Parser, what: str) -> None:
    """For the tools."""
    parser.group("output").add("--output", type=types.path, metavar="PATH", help=what)
    parser.group("output").switch("--overwrite", help="replace an earlier result")


def free_output(settings: Settings, flag: str = "output") -> ToolOutput:
    return ToolOutput(required(settings, flag), f"--{flag}", overwrite=settings.overwrite, inputs=inputs_of(settings))


def add_root(parser: Parser, *, workers: str = "decoding processes, capped by the cores") -> None:
    add = parser.group("data").add
    add(
        "--root",
        type=types.path,
        metavar="PATH",
        scope=INPUT_PATH,
        help="a folder of images, a list file or tar shards",
    )
    add("--num_workers", type=types.count, default=4, metavar="N", scope=MACHINE, help=workers)
    add = partial(
        parser.group("a table as --root (a column is given by its heading, or by its number from 1)").add,
        metavar="COLUMN",
    )
    add("--image_column", help="paths, or ids without a suffix (default: the first with an image's suffix)")
    add(
        "--label_column",
        nargs="+",
        help="the labels; several for multilabel and regress (default: 'label', or the only other)",
    )
    add("--split_column", help="train, val or test (default: 'split', 'subset', 'is_valid' and the like)")
    add("--group_column", help="such as a patient's id: a held-out split keeps each group whole")
    add(
        "--image_root",
        type=types.path,
        metavar="DIR",
        scope=INPUT_PATH,
        help="where its paths start (default: beside it, or below)",
    )


def add_val_root(parser: Parser) -> None:
    add = parser.group("data").add
    add("--val_root", type=types.path, metavar="PATH", scope=INPUT_PATH, help="validation data kept elsewhere")


def add_pixel_format(parser: Parser) -> None:
    add = parser.group(IMAGES).add
    add("--img_dim", type=types.up_to(4096), fallback=3, metavar="N", scope=MODEL_SHAPE, help="channels")
    add(
        "--value_range",
        type=types.real,
        nargs="+",
        metavar="LO HI",
        scope=MODEL_INPUT,
        help="stored values that map to 0 and 1, for all channels or for each in turn "
        "(default: all that an integer type holds; 0 1 for floats)",
    )
    add(
        "--bands",
        type=types.up_to(65535),
        nargs="+",
        metavar="N",
        scope=MODEL_SHAPE,
        help="take these of a file's bands, counted from 1, in this order (default: all)",
    )


def add_encoder(parser: Parser) -> None:
    add_pixel_format(parser)
    add = parser.group(IMAGES).add
    size: dict[str, Any] = {"type": types.up_to(16384), "metavar": "N", "scope": MODEL_SHAPE}
    add("--img_size", nargs="+", fallback=[224], help="one side, or height and width", **size)
    add("--patch_size", fallback=16, help="side of a ViT's patches; a timm name has its own", **size)
    each: dict[str, Any] = {"nargs": "+", "metavar": "X", "scope": MODEL_INPUT}
    add("--mean", type=types.real, fallback=[0.485, 0.456, 0.406], help="subtracted: one, or one per channel", **each)
    add("--std", type=types.positive, fallback=[0.229, 0.224, 0.225], help="divisor: one, or one per channel", **each)
    add = parser.group("model").add
    add(
        "--model",
        "-m",
        type=_model_name,
        metavar="NAME",
        scope=MODEL_SHAPE,
        help="vit_nano, vit_t, vit_s, vit_b, vit_l, vit_h, moco_vit_small, moco_vit_base, moco_vit_conv_small, "
        "moco_vit_conv_base or a timm name (default: the weights', else vit_t)",
    )
    add(
        "--model_args",
        type=_json_object,
        metavar="JSON",
        scope=MODEL_SHAPE,
        help="further keywords for timm.create_model (default: those in the weights' config.json)",
    )
    add(
        "--pretrained",
        type=types.path,
        metavar="SOURCE",
        scope=INPUT_PATH,
        help="weights: a file, an export or hf-hub:OWNER/NAME",
    )
    add(
        "--plugin",
        type=os.path.abspath,
        action="append",
        metavar="FILE.py",
        scope=MACHINE,  # so that no checkpoint can name code to run
        help="import this file first, for a model, method, task or optimiser of your own; may be given again",
    )


def add_evaluation_view(parser: Parser) -> None:
    add = partial(parser.group(IMAGES).add, scope=MODEL_INPUT)
    add(
        "--crop_pct",
        type=types.positive_fraction,
        fallback=0.875,
        metavar="X",
        help="of each side, what evaluation keeps",
    )
    add(
        "--crop_mode",
        choices=["center", "squash"],
        default="center",
        help="fit an image to --img_size by cutting off its longer side, or by changing its aspect ratio",
    )
    add("--interpolation", choices=["bicubic", "bilinear", "nearest"], default="bicubic", help="resizing filter")


def add_inference(parser: Parser) -> None:
    """For whatever runs a trained model over images."""
    add_encoder(parser)
    add_evaluation_view(parser)
    add_pool(parser)
    parser.group("hardware").add(
        "--batch_size", type=types.positive_count, default=64, metavar="N", help="images at a time"
    )


def add_random_view(parser: Parser) -> None:
    group = parser.group("augmentation")
    group.add(
        "--crop_min",
        type=types.positive_fraction,
        fallback=0.08,
        metavar="X",
        help="least fraction of the area in a random crop. At 1 no crop is random, and --crop_mode fits the image",
    )
    group.add("--hflip", type=types.fraction, default=0.5, metavar="X", help="chance of a left-right flip")
    group.add(
        "--vflip",
        type=types.fraction,
        nargs="?",
        const=0.5,
        metavar="X",
        help="chance of an up-down flip; 0.5 if X is left out (default: none)",
    )
    group.switch("--rot90", default=None, help="turn each view by a random multiple of 90 degrees")


def add_device(parser: Parser) -> None:
    add = partial(parser.group("hardware").add, scope=MACHINE)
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
        type=types.positive_fraction,
        default=1.0,
        metavar="X",
        help="train on a fixed, class-balanced fraction of the labels",
    )
    add_pool(parser)
    add_targets(parser)
    group = parser.group(TASK)
    add = group.add
    add(
        "--metric",
        type=str.lower,
        fallback="acc1",
        metavar="NAME",
        help="which one chooses the best checkpoint; each task has its own first",
    )
    group.switch(
        "--balance_classes",
        default=None,
        help="classify, multilabel: weigh the loss so that rare classes or labels count as much as others",
    )
    add(
        "--scale_to",
        choices=["fit", "native"],
        fallback="fit",
        help="segment, depth: shrink an image to cover --img_size, or keep its pixels and work in windows",
    )


def add_targets(parser: Parser) -> None:
    add = parser.group(TASK).add
    add(
        "--task",
        type=str.lower,
        fallback="classify",
        scope=FIXED,
        help="classify, multilabel, regress, segment or depth",
    )
    add("--label_separator", metavar="MARK", help="multilabel: between the labels in a cell (default: |, ; or a comma)")
    add(
        "--ignore_index",
        type=types.integer,
        metavar="N",
        help="segment: a mask's value for no class (default: 255, unless masks are of 0 and 255)",
    )
    add(
        "--depth_scale",
        type=types.positive,
        metavar="X",
        help="depth: stored units in a metre (default: 1000 for integers, 1 for floats)",
    )
    add(
        "--depth_range",
        type=types.amount,
        nargs=2,
        fallback=[0.001, 1000.0],
        metavar=("LO", "HI"),
        help="depth: what is valid, in metres",
    )


def add_pool(parser: Parser) -> None:
    parser.group("model").add(
        "--pool",
        choices=["avg", "token"],
        scope=FIXED,
        help="a ViT's output: the mean of its patches, or its class token. Weights that pool keep their way",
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
    add(
        "--num_classes",
        type=types.up_to(1_000_000),
        metavar="N",
        scope=FIXED,
        help="size of the head (default: counted)",
    )
    add_encoder(parser)
    add_evaluation_view(parser)
    parser.group("model").add(
        "--drop_path",
        type=types.below_one,
        fallback=0.0,
        metavar="X",
        help="chance that a block is skipped in training",
    )
    add_random_view(parser)
    _add_optimisation(parser, several_rates)
    _add_hardware(parser)
    _add_ranks(parser)


def _add_run(parser: Parser) -> None:
    group = parser.group("run")
    add, switch = partial(group.add, scope=LAUNCH), partial(group.switch, scope=LAUNCH)
    add(
        "--config",
        type=types.path,
        metavar="FILE",
        scope=LAUNCH | INPUT_PATH,
        help="YAML of flag values, or a recipe's name; flags override it",
    )
    add("--resume", type=types.path, metavar="FILE", help="continue this checkpoint's run; auto: the run folder's")
    switch("--overwrite", help="replace the run that the folder holds")
    switch(
        "--accept_changed_data", help="let a resumed run go on, though images have been added, removed or relabelled"
    )
    switch("--eval", help="only evaluate --pretrained or --resume")
    switch("--dry_run", help="check everything, take a few steps, print what the run will need, and write nothing")
    add("--stop_file", type=types.path, metavar="FILE", help="save and stop once FILE exists, then write FILE.saved")
    add = partial(group.add, scope=MACHINE)
    add("--output_dir", type=types.path, metavar="DIR", help="the run folder (default: PATH_TO_SAVE/DATASET/MODEL)")
    add("--path_to_save", type=types.path, default="weights", metavar="DIR", help="where run folders are made")
    add("--save_steps", type=types.count, default=0, metavar="N", help="also save every N steps; 0 for never")
    add("--save_minutes", type=types.amount, default=15.0, metavar="X", help="also save this often; 0 for never")
    add(
        "--stall_minutes",
        type=types.amount,
        default=30.0,
        metavar="X",
        help="end a job that gets no further for this long; 0 for never",
    )
    add("--max_hours", type=types.positive, metavar="X", help="save and stop after this long")
    add("--print_freq", type=types.positive_count, fallback=20, metavar="N", help="steps between printed lines")
    add("--timezone", type=_time_zone, metavar="ZONE", help="zone of the time stamps (default: local)")
    group.add(
        "--keep_checkpoints",
        type=types.count,
        metavar="N",
        help="keep only the newest N numbered checkpoints (default: all)",
    )
    group.add("--seed", type=types.up_to(2**64 - 1, least=0), default=42, metavar="N", help="source of all randomness")
    group.add(
        "--eval_epoch", type=types.positive_count, metavar="N", help="evaluate every N epochs, and after the last"
    )
    group.switch("--tfboard", help="write TensorBoard events")
    group.switch("--wandb", default=None, help="also log to Weights & Biases, in $WANDB_PROJECT or else selfsight")


def _add_optimisation(parser: Parser, several_rates: bool) -> None:
    group = parser.group("optimisation")
    add = group.add
    add("--batch_size", type=types.up_to(10_000_000), metavar="N", help="images in a micro-batch, over all ranks")
    add("--grad_accumulate", "-accu", type=types.up_to(100_000), metavar="N", help="micro-batches in an optimiser step")
    add(
        "--max_batch_per_gpu",
        type=types.positive_count,
        metavar="N",
        help="split the effective batch into the fewest equal micro-batches of at most N images on a rank",
    )
    add(
        "--base_lr",
        type=types.positive if several_rates else types.amount,
        nargs="+" if several_rates else None,
        metavar="X",
        help="peak learning rate at an effective batch of 256 (dinov2, distill: 1,024)"
        + ("; each trains a head" if several_rates else ""),
    )
    add("--min_lr", type=types.amount, default=0.0, metavar="X", help="final learning rate")
    add("--max_epoch", type=types.up_to(1_000_000), metavar="N", help="epochs to train")
    add(
        "--wp_epoch",
        type=types.amount,
        metavar="X",
        help="epochs of warm-up; a default shrinks to a tenth of a shorter run",
    )
    add("--start_epoch", type=types.count, default=0, metavar="N", help="begin the schedule at this epoch")
    add(
        "--optimizer",
        "-opt",
        type=_optimizer_name,
        choices=cli.OpenChoices(OPTIMIZERS),
        scope=FIXED,
        help="the update rule",
    )
    add(
        "--momentum", type=types.below_one, metavar="X", help=f"of sgd, lars and muon (default: {_momentum_defaults()})"
    )
    add(
        "--betas",
        type=types.below_one,
        nargs=2,
        metavar=("B1", "B2"),
        help="Adam's two decay rates, in adamw, lamb and muon",
    )
    add(
        "--lr_scheduler",
        "-lrs",
        choices=["cosine", "step", "onecycle", "constant"],
        default="cosine",
        help="how the learning rate moves after warm-up",
    )
    add(
        "--lr_milestones",
        type=types.positive_fraction,
        nargs="+",
        metavar="X",
        help="fractions of the run at which -lrs step divides the learning rate by 10 (default: a third, two thirds)",
    )
    add("--lr_update", choices=["step", "epoch"], fallback="step", help="how often the learning rate changes")
    add("--weight_decay", "-wd", type=types.amount, metavar="X", help="spares biases, norms, tokens and positions")
    add("--weight_decay_end", type=types.amount, metavar="X", help="move the weight decay to this value on a cosine")
    group.switch("--decay_all", help="let weight decay spare no parameter, as MoCo v3's AdamW does")
    add("--max_grad_norm", type=types.amount, fallback=0.0, metavar="X", help="clip the gradient's norm; 0 for off")
    add("--max_grad_value", type=types.amount, fallback=0.0, metavar="X", help="clip each gradient value; 0 for off")
    add("--ema", type=types.below_one, fallback=0.0, metavar="DECAY", help="also keep EMA weights; 0 for off")


def _add_hardware(parser: Parser) -> None:
    add_device(parser)
    group = parser.group("hardware")
    switch = partial(group.switch, scope=MACHINE)
    switch("--cuda", help="use a GPU; without one, warn and use the CPU")
    group.add("--gpu", type=types.count, nargs="+", metavar="ID", scope=MACHINE, help="GPU ids, by local rank")
    switch("--compile", help="run the step through torch.compile")
    switch("--grad_checkpoint", help="recompute activations to save memory")
    switch("--fsdp", help="shard weights and optimiser state over the ranks")
    switch("--deterministic", help="deterministic GPU kernels")
    group.switch("--sbn", default=None, fallback=False, help="SyncBatchNorm: statistics over all ranks")


def _add_ranks(parser: Parser) -> None:
    group = parser.group("ranks (torchrun and srun are detected without these)")
    add = partial(group.add, scope=LAUNCH)
    group.switch("--distributed", "-dist", scope=LAUNCH, help="expect several ranks")
    add("--dist_url", default="env://", metavar="URL", help="address of the ranks' rendezvous")
    add("--dist_backend", choices=["nccl", "gloo"], help="library for collectives (default: nccl on GPUs, else gloo)")
    add("--world_size", type=types.integer, metavar="N", help="number of ranks, without a launcher")
    add("--rank", type=types.integer, metavar="N", help="this rank, without a launcher")
    add("--local_rank", type=types.integer, metavar="N", help="this rank on its node, without a launcher")
