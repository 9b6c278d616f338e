"""What describes a model's input and output. It goes whole from a checkpoint to every export, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from selfsight.utils.runs.checkpoint import Familiarity, TaskRecord

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DEFAULT_CROP_PCT = 0.875


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The values of the flags that travel with weights. None where the weights do not say."""

    model: str | None = None
    model_args: str | None = None  # JSON
    img_size: Sequence[int] | None = None
    img_dim: int | None = None
    patch_size: int | None = None
    value_range: Sequence[float] | None = None
    decoding: str | None = None
    bands: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelIO(ModelFlags):
    pool: str | None = None
    classes: Sequence[str] | None = None
    task: TaskRecord | None = None  # None for plain classification
    held_out_of: str | None = None  # fingerprint of the data of which training kept a tenth aside
    trained_on: str | None = None  # digests of the training images
    familiarity: Familiarity | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "ModelIO":
        """From a checkpoint's settings or an export's description, which hold other things too."""
        return cls(**{field.name: values.get(field.name) for field in fields(cls)})

    def flags(self) -> dict[str, Any]:
        values = asdict(self)
        return {field.name: values[field.name] for field in fields(ModelFlags) if values[field.name] is not None}
