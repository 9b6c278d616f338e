"""How many cores a rank has for its loader workers."""

import os
import socket

import joblib

from selfsight.utils.cluster.distributed import World

MAX_WORKERS = 24  # for each rank: enough for an H100 from JPEG files, and each takes memory


def default_workers(world: World) -> int:
    """One on each of this rank's cores but the one that runs the step. A collective."""
    return min(max(cores_per_rank(world) - 1, 1), MAX_WORKERS)


def cores_per_rank(world: World) -> int:
    """The ranks of a node may have a set of cores in common, as under torchrun, or each have their own."""
    host = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(joblib.cpu_count()))
    neighbours = [cores for name, cores in world.gather((host, own)) if name == host]
    limits = [len(own) // sum(bool(own & cores) for cores in neighbours)]
    # A job may see more cores than it was given.
    if granted := os.environ.get("SLURM_CPUS_ON_NODE", "").strip():
        limits.append(int(granted) // len(neighbours))
    if (quota := joblib.cpu_count()) < len(own):  # docker run --cpus, Kubernetes
        limits.append(quota // len(neighbours))
    return max(min(limits), 1)
