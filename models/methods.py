"""The table of pre-training methods."""

from .dinov2 import DINOv2
from .distill import Distill
from .encoders import family
from .errors import ModelError
from .fastmim import FastMIM
from .mae import MAE
from .moco import MoCo
from .objective import Method
from .simmim import SimMIM
from .spark import SparK

METHODS: dict[str, type[Method]] = {
    "mae": MAE,
    "simmim": SimMIM,
    "spark": SparK,
    "moco": MoCo,
    "fastmim": FastMIM,
    "dinov2": DINOv2,
    "distill": Distill,
}
METHOD_FLAGS = frozenset(flag for method in METHODS.values() for flag in method.flags)


def default_method(model: str) -> str:
    return "moco" if model.startswith("moco_vit") else "mae" if family(model) == "vit" else "spark"


def find_method(name: str) -> type[Method]:
    if name not in METHODS:
        raise ModelError(f"There is no --method {name}. Use one of {', '.join(METHODS)}.")
    return METHODS[name]
