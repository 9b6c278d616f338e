"""The sections that the tools share. Each tool declares its own flags in its file."""

from dataclasses import dataclass
from typing import Any

from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, Section, flag, switch
from selfsight.utils.settings.input_flags import DeviceFlags, ModelSettings, PooledEncoderFlags, RootFlags


def output_flag(what: str) -> Any:
    return flag(what, type=types.path, metavar="PATH", title="output")


@dataclass(frozen=True)
class OverwriteFlags(Section):
    title = "output"

    overwrite: bool = switch("replace an existing output")


@dataclass(frozen=True)
class WorkerFlags(Section):
    title = "data"

    num_workers: int = flag(
        "number of processes that decode images, at most one per core",
        4,
        type=types.count,
        metavar="N",
        scope=Scope.MACHINE,
    )

    @property
    def count(self) -> int:
        import joblib  # --help does without

        return min(self.num_workers, joblib.cpu_count())


@dataclass(frozen=True)
class InferenceSettings(ModelSettings):
    """Of whatever runs a trained model over images. These are the keywords of `selfsight.load` too."""

    encoder: PooledEncoderFlags = PooledEncoderFlags()
    batch_size: int = flag(
        "maximum number of images in a batch", 64, type=types.positive_count, metavar="N", title="hardware"
    )


@dataclass(frozen=True)
class ImageToolSettings(InferenceSettings):
    """Of a tool that runs a trained model over the images of --root."""

    data: RootFlags = RootFlags()
    workers: WorkerFlags = WorkerFlags()
    hardware: DeviceFlags = DeviceFlags()
    replacing: OverwriteFlags = OverwriteFlags()
