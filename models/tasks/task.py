"""What a supervised task declares: its targets, its views, its loss, its predictions and its metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from selfsight.data.sets.targets import TargetOptions, Targets
from selfsight.data.views.transforms import CentreView, RandomView, Transform
from selfsight.models.objective import sum_over_ranks
from selfsight.models.tasks import recipes
from selfsight.models.tasks.mixup import Mixer
from selfsight.utils.batch import Batch
from selfsight.utils.errors import NOT_FINITE, UserError
from selfsight.utils.settings.declaration import Scope, Section, switch
from selfsight.utils.settings.input_flags import TaskFlags

Records = dict[str, np.ndarray]  # by name, a row for each image. A name that starts with "total_" is summed instead
Table = tuple[Sequence[str], Iterable[Sequence[Any]]]  # header and rows
State = dict[str, Any]  # what a task takes from the training targets: plain data, which travels with the weights
HIGHER, LOWER = 1, -1


@dataclass(frozen=True)
class TaskOptions(Section):
    """A task's own flags."""

    title = TaskFlags.title

    def for_reading(self) -> TargetOptions:
        return TargetOptions()


@dataclass(frozen=True)
class BalancedOptions(TaskOptions):
    balance_classes: bool = switch(
        "classify, multilabel: weight the loss so that rare classes or labels count as much as common ones",
        scope=Scope.THIS_RUN,
    )


OwnOptions = TypeVar("OwnOptions", bound=TaskOptions)


class Task(nn.Module, Generic[OwnOptions]):
    """A task with K outputs for each image, so that `outputs` are (B, K). `DenseTask` has them for each pixel."""

    kind: ClassVar[str]  # of its targets: ClassLabels.kind, or a key of TARGET_READERS
    directions: ClassVar[Mapping[str, int]]  # of each metric that may decide, the default first
    Options: ClassVar[type[TaskOptions]] = TaskOptions
    recipe: ClassVar[Mapping[str, Any]] = {}  # where it departs from classification, in both scripts
    refuses: ClassVar[tuple[str, ...]] = ()  # flags of the scripts that do not apply to it
    fine_tuning_head: ClassVar[str | None] = None  # a key of HEADS; None for the classifier within timm's model
    reuses_head: ClassVar[bool] = True  # fine-tuning may go on from a head that was trained for the same names
    learns_in_state: ClassVar[bool] = False  # its head's outputs are in units of its state, so a resume keeps that
    output_name: ClassVar[str] = "logits"  # in ONNX. Anything but logits is what `predict` gives
    problem_type: ClassVar[str | None] = None  # in a config of transformers
    is_calibrated: ClassVar[bool] = False  # It predicts probabilities, whose logits a temperature divides.
    up_to_one: ClassVar[
        tuple[str, ...]
    ] = ()  # metrics such as R². Any other is percent, or an error if lower is better
    class_weights: Tensor

    def __init__(self, names: Sequence[str], state: State | None = None, options: OwnOptions | None = None) -> None:
        super().__init__()
        self.names, self.state = list(names), dict(state or {})
        self.options = options or cast(OwnOptions, self.Options())
        self.register_buffer("class_weights", torch.tensor(self.state.get("class_weights", [1.0])), persistent=False)

    @classmethod
    def study(cls, targets: np.ndarray, names: Sequence[str], options: OwnOptions) -> State:
        """Its `state`, from the training targets."""
        return {}

    @classmethod
    def fine_tuning_recipe(cls, model: str) -> dict[str, Any]:
        return {**recipes.fine_tuning(model), **cls.recipe}

    @classmethod
    def probing_recipe(cls, model: str, head: str) -> dict[str, Any]:
        """The published protocols for classes do not suit other targets, which take that for masks."""
        protocol = recipes.probing(model, "attentive" if head == "attentive" else "linear_map")
        return {**protocol, "head": "bn_linear", **cls.recipe}

    @classmethod
    def probing_head(cls, head: str) -> str | None:
        """The key of HEADS that --head stands for; None for a linear layer on pooled features."""
        return "attentive" if head == "attentive" else None

    @classmethod
    def fold_state(cls, weight: Tensor, bias: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """May move its state into the last layer, so that an export is right without it."""
        return weight, bias, state

    def offset_from(self, state: State) -> float:
        """What to add to the outputs of a head that was trained with `state`, so that here it predicts as it did."""
        return 0.0

    # Each view is made from the one that a classifier would get, for images of `channels`.

    def training_view(self, view: RandomView, channels: int) -> Transform:
        return view

    def evaluation_view(self, view: CentreView, channels: int) -> Transform:
        return view

    def cached_view(self, view: CentreView, channels: int) -> Transform:
        """For --cache_features."""
        return view

    def mixer(self, rep_aug: int) -> Mixer | None:
        """What mixes the images of a batch in fine-tuning. `rep_aug` copies of each stand side by side."""
        return None

    @torch.no_grad()
    def before_step(self, micro_batches: Sequence[Batch]) -> None:
        """Each known target of a step weighs the same, in whichever micro-batch and on whichever rank it lies."""
        counts = torch.stack([self.is_known(batch["targets"]).sum() for batch in micro_batches])
        known, parts = sum_over_ranks(torch.stack([counts.sum(), counts.new_full((), len(counts))]))
        for batch in micro_batches:
            batch["loss_scale"] = parts / known.clamp(min=1)

    def training_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Of `logits` (B, heads, K, ...). It is the sum over the heads, so that each learns as it would alone."""
        targets = batch["targets"]
        sums = [self.loss_sums(self.at_size(own, targets.shape[1:]), targets).sum() for own in logits.unbind(1)]
        return torch.stack(sums).sum() * batch["loss_scale"]

    def at_size(self, outputs: Tensor, size: Sequence[int]) -> Tensor:
        """One head's outputs for targets, or images, of this size."""
        return outputs

    def infer(self, logits_of: Callable[[Batch], Tensor], batch: Batch, window: Sequence[int]) -> Tensor:
        """(B, heads, K, ...) for a batch of `evaluation_view`. `window` is the size that the model takes."""
        return logits_of(batch)

    def is_known(self, targets: Tensor) -> Tensor:
        return targets >= 0

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each target value. Where that is unknown it may be anything finite."""
        raise NotImplementedError

    def loss_sums(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(B,), over the known values."""
        outputs = outputs * self.state["temperature"] if "temperature" in self.state else outputs  # as in training
        return (self.losses(outputs, targets) * self.is_known(targets)).reshape(len(outputs), -1).sum(1)

    def predict(self, outputs: Tensor) -> Tensor:
        """What users want: probabilities, values in their own units, class indices or metres."""
        raise NotImplementedError

    def prediction_table(self, predicted: Tensor) -> Table:
        """For tools.predict: a row for each image, from what `predict` gave."""
        rows = ([float(f"{value:.7g}") for value in row] for row in predicted.tolist())
        return [f"{name}_predicted" for name in self.names], rows

    def record(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What `metrics` needs of a batch."""
        return {"predicted": self.predict(outputs), "truth": targets}

    def metrics(self, records: Records) -> dict[str, float]:
        raise NotImplementedError

    def image_scores(self, records: Records) -> Records:
        """For each metric that is the percentage of images that are right: whether each one is."""
        return {}

    def unscored(self, records: Records) -> list[str]:
        """The names that these images cannot score, and that no mean covers."""
        return []

    def class_scores(self, records: Records) -> dict[str, float]:
        """Each class's IoU, for the log."""
        return {}

    def require_scorable(self, targets: Targets, count: int, title: str) -> None:
        """Refuses the targets of `count` images if it can tell at once that they give no score."""

    def calibration_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of targets that are smoothed as Platt does, so that it has a finite minimum."""
        raise NotImplementedError

    def per_class(self, records: Records) -> Table | None:
        return None

    def per_image(self, records: Records) -> Table:
        """Each image's prediction beside its truth."""
        header = [f"{name}_{part}" for name in self.names for part in ("truth", "predicted")]
        pairs = np.stack([records["truth"], records["predicted"]], axis=2).reshape(len(records["truth"]), -1)
        return header, ([None if np.isnan(value) else float(f"{value:.7g}") for value in row] for row in pairs.tolist())

    def confusion(self, records: Records) -> np.ndarray | None:
        """(truth, predicted)."""
        return None


def mean_percent(values: Iterable[float]) -> float:
    """Over the classes that have a value."""
    defined = [value for value in values if not np.isnan(value)]
    return 100 * float(np.mean(defined)) if defined else float("nan")


def finite_outputs(outputs: Tensor) -> Tensor:
    """Returns them unchanged, or refuses: a prediction from NaN would look like any other."""
    if not outputs.isfinite().all():
        raise UserError(NOT_FINITE)
    return outputs
