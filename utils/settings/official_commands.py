"""Answers a command written for the authors' MAE, MoCo v3 or SparK with the equivalent one."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from selfsight.utils.paths import RECIPES

# Their flag: ours. No flag means another thing in another of the three.
RENAMED = {
    "root": "data_path",
    "output_dir": "exp_dir job_dir",
    "model": "a arch",
    "img_size": "input_size",
    "batch_size": "b bs",
    "grad_accumulate": "accum_iter",
    "base_lr": "blr lr learning_rate",
    "max_epoch": "epochs ep",
    "wp_epoch": "warmup_epochs wp_ep",
    "optimizer": "opt",
    "weight_decay": "wd",
    "weight_decay_end": "wde",
    "max_grad_norm": "clip_grad clip",
    "mask_ratio": "mask",
    "drop_path": "dp",
    "layer_decay": "lr_scale",
    "num_classes": "nb_classes",
    "num_workers": "j workers dataloader_workers",
    "pretrained": "finetune init_weight",
    "print_freq": "p",
}
OUR_NAME = {theirs: ours for ours, names in RENAMED.items() for theirs in names.split()}
SIGNS = {
    "SparK": {"exp_name", "exp_dir", "bs", "ep", "wp_ep", "resume_from", "dataloader_workers"},
    "MAE": {"blr", "accum_iter", "data_path", "job_dir", "finetune", "dist_eval"},
    "MoCo v3": {"a", "arch", "moco_m_cos", "stop_grad_conv1", "multiprocessing_distributed"},
}
# A command with one of these is written for selfsight, whatever else has slipped into it.
ONLY_OURS = {"config", "method", "teacher", "task", "m", "pretrained", "max_epoch", "wp_epoch", "val_root"}
SWITCHES = {"norm_pix_loss", "eval", "dist_eval", "pin_mem", "no_pin_mem", "global_pool", "cls_token", "resplit"}
SWITCHES |= {"dist_on_itp", "use_volta32", "moco_m_cos", "stop_grad_conv1", "multiprocessing_distributed"}
# The launcher's business, or always on.
NEEDLESS = {"world_size", "rank", "local_rank", "dist_url", "dist_backend"}
NEEDLESS |= {"dist_on_itp", "multiprocessing_distributed"}
NEEDLESS |= {"nodes", "ngpus", "use_volta32", "partition", "timeout", "comment", "exp_name", "gpu"}
NEEDLESS |= {"dist_eval", "pin_mem", "no_pin_mem", "moco_m_cos", "stop_grad_conv1"}
MODELS = {"vit_base_patch16": "vit_b", "vit_large_patch16": "vit_l", "vit_huge_patch14": "vit_h"}
# What their scripts take where a command is silent, and ours might not.
DEFAULTS = {
    ("MAE", "pretrain"): "--method mae --model mae_vit_large_patch16 --batch_size 64 --grad_accumulate 1 "
    "--base_lr 1e-3 --max_epoch 400 --wp_epoch 40 --seed 0",
    ("MAE", "finetune"): "--model vit_large_patch16 --batch_size 64 --grad_accumulate 1 --base_lr 1e-3 --min_lr 1e-6 "
    "--max_epoch 50 --wp_epoch 5 --layer_decay 0.75 --drop_path 0.1 --mixup 0 --cutmix 0 --seed 0",
    ("MAE", "lincls"): "--head bn_linear --model vit_large_patch16 --pool token --batch_size 512 --grad_accumulate 1 "
    "--base_lr 0.1 --max_epoch 90 --wp_epoch 10 --seed 0",
    ("MoCo v3", "pretrain"): "--method moco --model resnet50 --batch_size 4096 --grad_accumulate 1 --optimizer lars "
    "--base_lr 0.6 --weight_decay 1e-6 --max_epoch 100 --wp_epoch 10 --moco_t 1.0 --crop_min 0.08 --sbn "
    "--interpolation bilinear",
    ("SparK", "pretrain"): "--method spark --model resnet50 --batch_size 4096 --grad_accumulate 1 --base_lr 2e-4 "
    "--max_epoch 1600 --wp_epoch 40 --sbn",
    ("SparK", "finetune"): "",
}


@dataclass(frozen=True)
class Translation:
    origin: str
    words: list[str]
    remarks: list[str]

    def describe(self, program: str) -> str:
        command = f"{shlex.quote(program)} {shlex.join(self.words)}"
        return "\n".join([f"This command is written for official {self.origin}. Here it is:", command, *self.remarks])


def translate(words: Sequence[str], script: str, ours: Collection[str]) -> Translation | None:
    """None unless the command is one of theirs. `ours` are the names that the script takes, in any spelling."""
    typed = _read(words)
    strange = typed.keys() - set(ours)
    origin = next((name for name, signs in SIGNS.items() if signs & strange), "")
    if (origin, script) not in DEFAULTS or ONLY_OURS & typed.keys() or ("root" in typed and origin != "MoCo v3"):
        return None
    values, remarks = _read(DEFAULTS[origin, script].split()), []
    for name, value in typed.items():
        if name == "resume_from":
            values["resume" if "method" in ours else "pretrained"] = value
        elif name not in NEEDLESS:
            values[OUR_NAME.get(name, name) if name else "root"] = value
    _convert_models_and_switches(values)
    try:
        if origin == "MAE":
            remarks += _convert_mae(values, typed)
        elif origin == "MoCo v3":
            remarks += _convert_moco(values, typed)
        else:
            _convert_spark(values, fine_tunes="task" in ours)
        if "max_epoch" in values and float(values.get("wp_epoch", ["0"])[0]) > (
            epochs := float(values["max_epoch"][0])
        ):
            values["wp_epoch"] = [f"{epochs / 10:g}"]
            remarks.append("Their warm-up would outlast this run, so it is a tenth of it.")
    except (ValueError, IndexError, ZeroDivisionError):
        return None  # it would not run there either
    if values.get("resume") and values["resume"] != [""]:
        values["pretrained"] = values.pop("resume")
        if "eval" not in values:
            remarks.append("Their checkpoints cannot be resumed, so --pretrained starts from those weights.")
    if lost := [name for name in values if name not in ours]:
        remarks.append(f"Left out, as there is no such flag here: {', '.join(f'--{name}' for name in lost)}.")
    kept = [word for name, value in values.items() if name in ours and value != [""] for word in (f"--{name}", *value)]
    return Translation(origin, kept, remarks)


def _read(words: Sequence[str]) -> dict[str, list[str]]:
    """The empty name holds a word that belongs to no flag."""
    typed: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if found := re.fullmatch(r"--?([A-Za-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            name = found[1].replace("-", "_")
            typed[name] = [] if found[2] is None else [found[2]]
        elif name and name not in SWITCHES and (not typed[name] or re.fullmatch(r"[\d.]+", word)):
            typed[name].append(word)
        else:
            typed[""] = [word]
    return typed


def _convert_models_and_switches(values: dict[str, list[str]]) -> None:
    if model := values.get("model"):
        values |= {"patch_size": ["14"]} if model[0].endswith("vit_huge_patch14") else {}
        values["model"] = [MODELS.get(model[0].removeprefix("mae_"), model[0])]
    if sbn := values.get("sbn"):
        values["sbn"] = []
        if sbn[0].lower() in ("0", "false"):
            del values["sbn"]


def _convert_mae(values: dict[str, list[str]], typed: dict[str, list[str]]) -> list[str]:
    """Its batch is that of one GPU, and its --lr is absolute."""
    if "nodes" in typed or "ngpus" in typed or "job_dir" in typed:  # submitit's
        gpus, known = int(typed.get("nodes", ["2"])[0]) * int(typed.get("ngpus", ["8"])[0]), True
    else:
        launched = os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS")
        gpus, known = int(launched or 1), bool(launched)
    each = int(values["batch_size"][0])
    values["batch_size"] = [str(each * gpus)]
    remarks = [f"--batch_size counts all GPUs here: {each} on each of {gpus}."]
    if not known:
        remarks[0] += " Multiply it by the GPUs that you will use."
    if "lr" in typed:
        effective = each * gpus * int(values["grad_accumulate"][0])
        values["base_lr"] = [f"{float(typed['lr'][0]) * 256 / effective:.6g}"]
        remarks.append(f"--base_lr gives --lr {typed['lr'][0]} at the effective batch of {effective}.")
        remarks[-1] += "" if known else " Divide it by the GPUs."
    for name, pool in (("global_pool", "avg"), ("cls_token", "token")):
        if values.pop(name, None) is not None:
            values["pool"] = [pool]
    if folder := values.pop("log_dir", None):
        values.setdefault("output_dir", folder)
        values["tfboard"] = []
    return remarks


def _convert_moco(values: dict[str, list[str]], typed: dict[str, list[str]]) -> list[str]:
    remarks = []
    if values["optimizer"] == ["adamw"]:
        values["decay_all"] = []
        values.pop("momentum", None)
    if "multiprocessing_distributed" in typed:
        nodes = max(int(typed.get("world_size", ["1"])[0]), 1)
        remarks.append(f"Start it with torchrun --nnodes={nodes} --nproc_per_node=GPUS.")
    if "moco_m_cos" not in typed:
        remarks.append("The momentum always rises to 1 here, as with --moco-m-cos.")
    if values["model"][0] in ("vit_small", "vit_base") and "stop_grad_conv1" not in typed:
        remarks.append("The patch projection is always frozen here, as with --stop-grad-conv1.")
    if values.pop("num_workers", None):
        remarks.append("-j is left out: it counts a node's workers, which here follow from its cores.")
    return remarks


def _convert_spark(values: dict[str, list[str]], *, fine_tunes: bool) -> None:
    """There, 0 stands for a flag that is not given."""
    if (beta := values.pop("ada", None)) and float(beta[0]):
        values["betas"] = ["0.9", *beta]
    if float(values.get("weight_decay_end", ["1"])[0]) == 0:
        values["weight_decay_end"] = values.get("weight_decay", ["0.04"])
    if fine_tunes:  # its defaults go by the model, as these recipes do
        recipes = RECIPES.glob("finetune_*ep.yaml")
        values["config"] = [path.stem for path in recipes if [path.stem[9:].rpartition("_")[0]] == values.get("model")]
        values["config"] = values["config"][:1] or [""]
        if "batch_size" in values:
            values["grad_accumulate"] = ["1"]
