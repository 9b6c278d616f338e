"""The table of pre-training methods."""

from selfsight.models.encoders.build import family
from selfsight.models.methods.data2vec import Data2vec
from selfsight.models.methods.dinov2 import DINOv2
from selfsight.models.methods.distill import Distill
from selfsight.models.methods.fastmim import FastMIM
from selfsight.models.methods.infonce import InfoNCE
from selfsight.models.methods.lejepa import LeJEPA
from selfsight.models.methods.mae import MAE
from selfsight.models.methods.moco import MoCo
from selfsight.models.methods.simmim import SimMIM
from selfsight.models.methods.spark import SparK
from selfsight.models.objective import Method
from selfsight.utils.errors import UserError

METHODS: dict[str, type[Method]] = {
    "mae": MAE,
    "simmim": SimMIM,
    "spark": SparK,
    "moco": MoCo,
    "fastmim": FastMIM,
    "dinov2": DINOv2,
    "distill": Distill,
    "lejepa": LeJEPA,
    "infonce": InfoNCE,
    "data2vec": Data2vec,
}


def default_method(model: str) -> str:
    if model.startswith(("moco_vit", "data2vec_vit")):
        return model.partition("_")[0]
    return "mae" if family(model) == "vit" else "spark"


def find_method(name: str) -> type[Method]:
    if name not in METHODS:
        raise UserError(
            f"There is no --method {name}. Use one of {', '.join(METHODS)}, or give the --plugin that has it."
        )
    return METHODS[name]
