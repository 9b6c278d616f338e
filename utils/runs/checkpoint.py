"""What a checkpoint holds, and `upgrade`, the one place that knows how earlier releases stored it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypedDict, TypeGuard, TypeVar

from torch import Tensor

from selfsight.utils.errors import UserError
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.progress import Meter, Progress, Score

FORMAT_VERSION = 1
SPLIT_EDITION = 2  # The first had no test sets, no search for copies, and no groups without a flag.
FIRST_DECODING = "plain"  # how the images of weights that store no --decoding were read
Part = TypeVar("Part")


@dataclass(frozen=True)
class DataRecord:
    """The training images."""

    fingerprint: str
    images: int
    held_out_of: str | None = None  # the fingerprint of the whole set, if a tenth of it was held out
    sizes: str | None = None  # a digest of some files' sizes
    contents: str | None = None  # and of their contents
    digests: str | None = None  # of each labelled image's pixels
    inherited: str | None = None  # those of the digests that came with the starting weights
    split_edition: int = 1
    pool: str | None = None  # the fingerprint of the unlabelled images that it learns from


class TaskRecord(TypedDict):
    """A plain dict, since exports hold it as JSON."""

    name: str
    state: dict[str, Any]  # what the task took from the training targets
    flags: dict[str, Any]  # how the targets are read
    head: str | None  # if it lies outside timm's model


class Familiarity(TypedDict):
    """A plain dict, since exports hold it as JSON."""

    gaussian: str  # (1 + C, D) in half precision, as base64. See models/tasks/familiarity.py.
    width: int  # D
    threshold: float


@dataclass(frozen=True)
class Calibration:
    """Fitted to the checkpoint's very weights, on images that they were not trained on."""

    temperature: float | None  # that divides the logits; None for a task without probabilities
    familiarity: Familiarity


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What stays the same from one of a run's checkpoints to the next."""

    script: str
    run_id: str
    settings: dict[str, Any]
    data: DataRecord
    classes: list[str]
    pool: str | None = None
    task: TaskRecord | None = None  # None in pre-training, and for plain classification
    teacher: str | None = None  # a digest of its weights
    recipe_edition: int
    chosen: list[str] | None = None  # the flags that its latest whole command gave

    @property
    def method(self) -> str | None:
        """None for a run that learns from labels."""
        return self.settings.get("method")


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    model: dict[str, Tensor]
    ema: dict[str, Tensor] | None
    optimizer: dict[str, dict[str, Any]]
    scaler: dict[str, Any]
    syncs_on_cpu: bool  # whether --sbn applies there


@dataclass(frozen=True)
class Checkpoint:
    run: RunRecord
    progress: Progress
    state: TrainerState
    calibration: Calibration | None = None  # A run adds it when it has ended.

    def content(self) -> dict[str, Any]:
        """As it is stored: one flat dict, which torch.load opens without any class of ours."""
        progress = asdict(self.progress)
        del progress["latest"]
        scores = {"winner": _stored_score(self.progress.latest), "best": _stored_score(self.progress.best)}
        fitted = {"calibration": self.calibration and asdict(self.calibration)}
        return {
            "format_version": FORMAT_VERSION,
            **asdict(self.run),
            **progress,
            **scores,
            **fitted,
            **vars(self.state),
        }


def is_checkpoint(content: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(content, dict) and "format_version" in content


def upgrade(content: Mapping[str, Any], path: Path) -> Checkpoint:
    """From what any release has stored at `path`."""
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this selfsight reads up to "
            f"{FORMAT_VERSION}. Upgrade selfsight."
        )
    # The first release had only one edition of the recipes, and --sbn had no effect on a CPU.
    values = {"recipe_edition": 1, "syncs_on_cpu": False, **content}
    values |= {
        "settings": {"decoding": FIRST_DECODING} | content["settings"],
        "data": _part(DataRecord, content["data"]),
        "meter": Meter(**content["meter"]),
        "latest": _score(content["winner"], path.parent),
        "best": _score(content["best"], path.parent),
    }
    calibration = Calibration(**content["calibration"]) if content.get("calibration") else None
    return Checkpoint(_part(RunRecord, values), _part(Progress, values), _part(TrainerState, values), calibration)


def _part(kind: type[Part], values: Mapping[str, Any]) -> Part:
    """A key that a release did not yet store takes the field's default."""
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})  # type: ignore[arg-type]


def _stored_score(score: Score | None) -> dict[str, Any] | None:
    if score is None:
        return None
    stored = asdict(score)
    return {score.metric: stored.pop("value"), **stored}


def _score(stored: Mapping[str, Any] | None, folder: Path) -> Score | None:
    if stored is None:
        return None
    metric = stored.get("metric", "acc1")  # the first release had no other
    values = {**stored, "metric": metric, "value": stored[metric]}
    if "val_images" not in stored:  # and it had their number only in metrics.jsonl
        lines = (line for line in read_metrics(folder) if line["epoch"] == stored.get("epoch") and not line.get("eval"))
        values["val_images"] = next(lines, {}).get("val_images")
    return _part(Score, values)
