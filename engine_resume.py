"""What a resumed run takes from its checkpoint, and which changes it refuses."""

from collections.abc import Mapping
from typing import Any

from engine_inputs import height_and_width
from utils.checkpoint import Checkpoint
from utils.errors import JobError
from utils.flags import LAUNCH_FLAGS, MACHINE_FLAGS
from utils.log import log
from utils.settings import Settings

# These shape the weights or the optimiser's state.
FIXED_FLAGS = [
    "model",
    "method",
    "img_size",
    "img_dim",
    "patch_size",
    "num_classes",
    "pool",
    "head",
    "optimizer",
    "decoder",
    "decoder_dim",
    "decoder_depth",
    "decoder_heads",
    "moco_dim",
    "moco_mlp_dim",
]
DATA_FLAGS = ("dataset", "root", "val_root")
CURE = "Use the checkpoint's, or start a new run from its weights with --pretrained and another --output_dir."


def inherit(settings: Settings, checkpoint: Checkpoint, script: str) -> None:
    """Flags that the command leaves out keep the values that the run had."""
    if checkpoint["script"] != script:
        raise JobError(
            f"--resume names a checkpoint of main_{checkpoint['script']}.py, and this is main_{script}.py. "
            "Use --pretrained to start from its weights."
        )
    saved = {flag: value for flag, value in checkpoint["settings"].items() if flag not in LAUNCH_FLAGS | MACHINE_FLAGS}
    if settings.given & {"dataset", "root"}:
        saved = {flag: value for flag, value in saved.items() if flag not in DATA_FLAGS}
    effective = saved["batch_size"] * saved["grad_accumulate"]
    for flag, other in (("batch_size", "grad_accumulate"), ("grad_accumulate", "batch_size")):
        if flag in settings.given and effective % getattr(settings, flag) == 0:
            saved[other] = effective // getattr(settings, flag)
    is_from_config = "max_batch_per_gpu" in settings.given - settings.on_command_line
    if is_from_config and "max_batch_per_gpu" not in saved:
        log.info("This run began without --max_batch_per_gpu, and keeps its split. To change that, type the flag.")
        settings.replace(max_batch_per_gpu=None)
    if not settings.eval:
        _require_same_model(settings, saved)
    settings.suggest(saved)


def _require_same_model(settings: Settings, saved: Mapping[str, Any]) -> None:
    for flag in filter(settings.is_set, FIXED_FLAGS):
        value = height_and_width(settings.img_size) if flag == "img_size" else getattr(settings, flag)
        if value != saved.get(flag, value):
            raise JobError(f"The checkpoint has --{flag} {_show(saved[flag])}, and this command {_show(value)}. {CURE}")
    if isinstance(rates := settings.base_lr, list) and len(rates) != len(saved["base_lr"]):
        raise JobError(f"The checkpoint has heads for --lr {_show(saved['base_lr'])}, not {_show(rates)}. {CURE}")


def require_same_stream(settings: Settings, data: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """The step is the clock only while it stands for the same samples."""
    saved, before = checkpoint["settings"], checkpoint["data"]
    if data["fingerprint"] != before["fingerprint"]:
        old, new = (
            f"{values.get('root') or values['dataset']} ({facts['images']} images, fingerprint {facts['fingerprint']})"
            for values, facts in ((saved, before), (settings.as_dict(), data))
        )
        raise JobError(f"The checkpoint was trained on {old}, and this command has {new}. {CURE}")
    batches = [values["batch_size"] * values["grad_accumulate"] for values in (saved, settings.as_dict())]
    if batches[0] != batches[1]:
        raise JobError(
            f"The checkpoint has an effective batch of {batches[0]}, and this command {batches[1]}. "
            f"Make --batch_size × --grad_accumulate equal {batches[0]}."
        )


def log_changes(settings: Settings, checkpoint: Checkpoint) -> None:
    saved = checkpoint["settings"]
    for flag, value in settings.as_dict().items():
        if flag not in LAUNCH_FLAGS and value != saved.get(flag):
            log.info(f"  --{flag} was {_show(saved.get(flag))} and is now {_show(value)}")


def _show(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else "not set" if value is None else str(value)
