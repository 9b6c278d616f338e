"""The names of the files that runs and tools write."""

import re
from pathlib import Path

METRICS = "metrics.jsonl"
SCORES, REPLICATES = "scores.json", "jackknife.json"  # the second lies in a report
REPORTS = {"validation": "report", "cross_validation": "report_folds", "test": "report_test"}
EVAL_SCORES = "scores_eval.json"  # of --eval, in a folder that holds a run
EVAL_REPORTS = ("report_eval", "report_eval_test")  # of its first set, and of a test set that follows
IMAGE_LIST = ".training_images.gz"
WANDB_RUN = ".wandb_run"  # its id, and the folder whose history it shows
ENCODER, EMA_ENCODER, BEST_ENCODER = ENCODERS = ("encoder", "encoder_ema", "encoder_best")
EXPORT_FILES = ("config.json", "model.safetensors", "preprocessor_config.json")
MAP_LIST = "predictions.csv"  # beside the masks or depth that tools.predict writes
LAST, BEST = "checkpoint_last.pth", "checkpoint_best.pth"


def numbered(epoch: int) -> str:
    return f"checkpoint_{epoch:04d}.pth"


def list_checkpoints(folder: Path) -> list[Path]:
    """Those under the names that a run gives them. A user's checkpoint_keep.pth is not among them."""
    named = [path for path in folder.glob("checkpoint_*.pth") if path.name in (LAST, BEST) or epoch_in_name(path) >= 0]
    return sorted(named, key=lambda path: (epoch_in_name(path) < 0, epoch_in_name(path), path.name))


def epoch_in_name(path: Path) -> int:
    """-1 unless it is a numbered checkpoint."""
    found = re.fullmatch(r"checkpoint_(\d+)\.pth", path.name)
    return int(found[1]) if found and numbered(int(found[1])) == path.name else -1
