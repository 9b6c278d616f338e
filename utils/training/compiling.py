"""torch.compile for a training step."""

import os
import tempfile
from pathlib import Path

import torch

from selfsight.models.objective import Objective
from selfsight.utils.blocks import find_blocks
from selfsight.utils.cache import temporary_cache_folder


def compile_objective(objective: Objective) -> None:
    """Block by block where that covers the model: equal blocks then share one graph, which compiles far sooner."""
    blocks = find_blocks(objective) if objective.calls_blocks else []
    if blocks:
        blocks += [block for network in objective.frozen_networks() for block in find_blocks(network)]
    # Blocks of one class that differ in shape or drop path count as recompilations, and past the limit run uncompiled.
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 4 * len(blocks))
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 4 * len(blocks))
    for module in blocks or [objective]:
        module.compile(dynamic=False)


def keep_compiled_code_in(folder: Path) -> None:
    """torch's own choice is the node's temporary folder, which a requeued job does not find again."""
    # Triton's cache would follow, and nodes race on its files over NFS. Inductor's own entries hold the kernels too.
    os.environ.setdefault("TRITON_CACHE_DIR", str(temporary_cache_folder() / "triton"))
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # importing torch's compiler writes its default here
    if chosen is None or chosen.startswith(os.path.join(tempfile.gettempdir(), "torchinductor_")):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
