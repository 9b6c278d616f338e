"""Which rank this process is, read from the launcher's environment."""

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass

from selfsight.utils.errors import UserError


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str | None = None  # "torchrun", "srun" or "flags"


def find_rank(*, world_size: int | None = None, rank: int | None = None, local_rank: int | None = None) -> RankInfo:
    """A launcher's environment wins over the flags, which job scripts often leave at stale values."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        if "LOCAL_RANK" not in env and "SLURM_STEP_NUM_TASKS" in env and (local_rank is None or local_rank < 0):
            # A job script has exported RANK from SLURM_PROCID, and left the rest to srun.
            return RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["SLURM_LOCALID"]), _tasks_here(), "srun")
        local = int(env.get("LOCAL_RANK", max(local_rank or 0, 0)))
        return RankInfo(
            int(env["RANK"]), int(env["WORLD_SIZE"]), local, int(env.get("LOCAL_WORLD_SIZE", 1)), "torchrun"
        )
    # Only a job step has SLURM_STEP_*; the batch shell does not. An interactive shell is one task whatever it asked.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and "SLURM_PTY_PORT" not in env:
        return RankInfo(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), _tasks_here(), "srun")
    if world_size and world_size > 1:
        if rank is None or not 0 <= rank < world_size:
            raise UserError(
                f"--world_size {world_size} needs a launcher, or a --rank from 0 to {world_size - 1}. "
                f"Start the script with: torchrun --nproc_per_node={world_size}"
            )
        return RankInfo(rank, world_size, max(local_rank or 0, 0), 1, "flags")
    return RankInfo()


def _tasks_here() -> int:
    """SLURM writes the tasks of each node as 8(x2),4."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[min(int(os.environ.get("SLURM_NODEID", 0)), len(counts) - 1)]


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def export_srun_rendezvous() -> None:
    """Set MASTER_ADDR and MASTER_PORT, which srun does not, to the step's first node and a port of this job's."""
    env = os.environ
    env.setdefault("MASTER_PORT", str(20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 10000))
    if "MASTER_ADDR" not in env:
        try:
            first = _scontrol("hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError(f"scontrol cannot name the job's first node ({error}). Export MASTER_ADDR.") from None
        env["MASTER_ADDR"] = first
        with contextlib.suppress(subprocess.CalledProcessError):  # PrivateData=nodes hides the address
            if address := re.search(r"NodeAddr=(\S+)", _scontrol("node", first)):
                env["MASTER_ADDR"] = address[1]


def _scontrol(*words: str) -> str:
    return subprocess.run(["scontrol", "show", *words], capture_output=True, text=True, check=True).stdout
