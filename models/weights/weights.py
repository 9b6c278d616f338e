"""Weights as they were read from any format, with all that their file tells about them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from selfsight.models.encoders.build import timm_config
from selfsight.models.weights.model_io import IMAGENET_MEAN, IMAGENET_STD, ModelIO
from selfsight.models.weights.tensor_names import State, under
from selfsight.utils.runs.checkpoint import Familiarity, TaskRecord
from selfsight.utils.settings.input_flags import TaskFlags

IMAGENET_STATISTICS = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}


@dataclass
class Weights:
    source: str
    kind: str  # for the log
    encoder: State  # timm's names; the classifier is among them if there is one
    settings: dict[str, Any] = field(default_factory=dict)  # the flag values that they were made with
    method: str | None = None
    method_state: State = field(default_factory=dict)  # decoder, projector and the like, by our names
    method_settings: dict[str, Any] = field(default_factory=dict)
    heads: int | None = None  # of attention; no tensor's shape tells it
    pool: str | None = None
    classes: list[str] | None = None
    held_out_of: str | None = None  # fingerprint of the data of which training kept a tenth aside
    trained_on: str | None = None  # digests of the training images
    familiarity: Familiarity | None = None
    trained_for: tuple[int, int] = (0, 0)  # epoch and step, for our own checkpoints
    guessed: set[str] = field(default_factory=set)  # of "model", "mean" and "pool": what the file does not say
    undecided: dict[str, str] = field(default_factory=dict)  # flags that the user must give, each with the reason
    mere_defaults: tuple[str, ...] = ()  # flags whose values nobody chose, so that a recipe's come first
    task: TaskRecord | None = None  # None for plain classification
    is_own: bool = False  # selfsight wrote them
    trained_size: list[int] | None = None  # that the position embedding is for, where it is not their img_size
    resizing: str = "size"  # of the position embedding: a rule of models.positions.resize_grid
    file: "WeightFile | None" = None  # of other code, in which a model's name may yet find the encoder

    @property
    def io(self) -> ModelIO:
        return ModelIO.of(
            self.settings
            | {"pool": self.pool, "classes": self.classes, "held_out_of": self.held_out_of, "task": self.task}
        )

    @property
    def task_name(self) -> str:
        return self.task["name"] if self.task else TaskFlags.task

    @property
    def head_name(self) -> str | None:
        """The key of HEADS, if they have a head outside the encoder."""
        return self.task["head"] if self.task else None

    def head_size(self, model: str) -> int:
        """The number of classes of the classifier; 0 if there is none."""
        weight = self.encoder.get(f"{first_name(timm_config(model).classifier)}.weight")
        return 0 if weight is None else len(weight)

    def channels(self, model: str) -> int | None:
        first = first_name(timm_config(model).first_conv)
        weight = self.encoder.get(f"{first}.weight", self.encoder.get(f"{first}.0.weight"))
        return weight.shape[1] if weight is not None and weight.ndim == 4 else None


def classifier_prefixes(model: str) -> tuple[str, ...]:
    names = timm_config(model).classifier or ()
    return tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))


def first_name(names: str | tuple[str, ...] | None) -> str | None:
    return names[0] if isinstance(names, tuple | list) else names


@dataclass(frozen=True)
class WeightFile:
    source: str
    whole: State  # all its tensors, by dotted names
    prefix: str  # of the network among them
    content: Mapping[str, Any]  # all that it holds
    config: Mapping[str, Any]  # the JSON beside it

    @cached_property
    def state(self) -> State:
        """The network's tensors, without the prefix."""
        return under(self.whole, self.prefix)

    @property
    def outside(self) -> State:
        return {name: tensor for name, tensor in self.whole.items() if not name.startswith(self.prefix)}

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.state)

    def of_holder(self, attribute: str) -> State:
        """The tensors of the module that holds the network as `attribute`, a pattern. Empty if there is none."""
        found = re.search(rf"(?<![A-Za-z0-9])({attribute})\.$", self.prefix)
        return under(self.whole, self.prefix[: found.start()]) if found else {}
