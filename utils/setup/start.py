"""How all three scripts start: join the ranks, find the folder, read the checkpoint or weights, resolve settings."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import joblib
import torch

from selfsight.models.weights.own_format import read_checkpoint
from selfsight.models.weights.weights import Weights
from selfsight.utils.cache import cache_folder
from selfsight.utils.cluster.cores import default_workers
from selfsight.utils.cluster.device import Compute, choose_compute
from selfsight.utils.cluster.distributed import World, join
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.cluster.ranks import find_rank
from selfsight.utils.errors import Stopped, UserError
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.runs.checkpoint_files import find_newest, load_checkpoint
from selfsight.utils.runs.file_names import list_checkpoints
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.runs.tracking import require_wandb
from selfsight.utils.runs.write_checks import inputs_of, require_writable
from selfsight.utils.settings.sources import Sources, naming_origins
from selfsight.utils.settings.training_flags import HardwareFlags, RankFlags, RunFlags
from selfsight.utils.setup.inputs import read_weights
from selfsight.utils.setup.opening import DataOpener
from selfsight.utils.setup.resume import inherit
from selfsight.utils.setup.rules.inputs import (
    chosen_dataset,
    with_dataset,
    with_final_input,
    with_input_of_weights,
    with_model,
)
from selfsight.utils.setup.rules.value_range import with_measured_range
from selfsight.utils.setup.run import Run, Script, Settings, StartingPoint
from selfsight.utils.training.compiling import keep_compiled_code_in
from selfsight.utils.training.job import Job


@contextlib.contextmanager
def start_run(script: Script[Settings], sources: Sources, stop: StopRequest) -> Iterator[Run[Settings]]:
    # No checkpoint, weights or recipe has a say in how the process was launched, so those flags are final already.
    launch, hardware, ranks = sources.resolve(RunFlags), sources.resolve(HardwareFlags), sources.resolve(RankFlags)
    if launch.dry_run and launch.eval:
        raise UserError("--dry_run tries out training, and --eval trains nothing. Keep one of the two.")
    world, compute = _join_ranks(hardware, ranks)
    workers = _count_workers(hardware, ranks, world)
    if hardware.compile and not launch.dry_run:
        keep_compiled_code_in(cache_folder() / "compiled")

    with naming_origins(lambda: sources), contextlib.ExitStack() as resources:
        resumed = weights = None
        named_file = resumed_file = Path(launch.resume) if launch.resume and launch.resume != "auto" else None
        if named_file:
            resumed = load_checkpoint(named_file, verify=world.is_main)
            sources = inherit(sources, resumed, script.name)
        elif not (launch.output_dir or sources["model"]):  # the folder is named after the weights' model
            weights = _starting_weights(sources, world)
            sources = with_model(sources, weights)

        folder = RunFolder(_folder_path(script, sources, named_file), writes=world.is_main and not launch.dry_run)
        resources.callback(folder.close)
        if folder.path.exists():  # a new folder is made only once the settings have passed every check
            folder.lock()
        if world.is_main:
            require_writable(folder.path, "--output_dir")
        if launch.resume == "auto" and (newest := world.from_main(find_newest(folder.path) if world.is_main else None)):
            resumed, resumed_file = load_checkpoint(newest, verify=False), newest
            sources = inherit(sources, resumed, script.name)
        elif launch.resume == "auto" and not (sources["root"] or sources["dataset"]):
            raise UserError(
                f"--resume auto finds no run in {folder.path}, and the command names no data to begin one with. Give "
                "the run's --output_dir; or for a new run, --root or --dataset."
            )
        # A resumed run reads no --pretrained, and the checkpoint that it does read is there to be succeeded.
        folder.inputs = {
            path: flag for path, flag in inputs_of(sources).items() if not resumed or flag != "--pretrained"
        }
        folder.resumed_file = named_file and named_file.resolve()
        if world.is_main:
            script.require_free(folder, launch, resumed)

        if resumed and launch.eval:
            weights, resumed = read_checkpoint(str(resumed_file), resumed), None
        weights = None if resumed else weights or _starting_weights(sources, world)
        if sources["wandb"] and not launch.eval:
            require_wandb()
        sources = with_input_of_weights(with_model(with_dataset(sources), weights), weights, has_recipe=True)
        sources = with_final_input(sources)
        evaluated = weights if launch.eval else None
        task = resumed.run.task if resumed else evaluated.task if evaluated else None
        opener = DataOpener(
            world, _is_first_edition(resumed, evaluated), task["state"].get("mask_rule") if task else None
        )
        start = StartingPoint(weights, resumed is not None, world.size, opener)
        sources = with_measured_range(script.rules(sources, start), start)
        settings = sources.resolve(script.settings)

        torch.manual_seed(settings.run.seed)
        job = Job(world, compute, folder, stop, resources)
        run = Run(script, settings, sources, job, opener, workers, weights, resumed, resumed_file)
        del resumed, weights, evaluated, start  # so that the run can let go of them
        try:
            yield run
        except Stopped:
            _raise_failure(world, stop, has_saved=run.has_claimed_folder and not launch.eval)
            raise


def _join_ranks(hardware: HardwareFlags, ranks: RankFlags) -> tuple[World, Compute]:
    rank_info = find_rank(world_size=ranks.world_size, rank=ranks.rank, local_rank=ranks.local_rank)
    compute = choose_compute(hardware, rank_info)
    world = join(rank_info, compute.device, url=ranks.dist_url, backend=ranks.dist_backend)
    if ranks.distributed and world.launcher is None:
        log.warning("-dist was given, but no launcher started this process, so it runs alone. Use torchrun or srun.")
    return world, compute


def _count_workers(hardware: HardwareFlags, ranks: RankFlags, world: World) -> int:
    if hardware.num_workers is None:
        return default_workers(world)
    workers = min(hardware.num_workers, joblib.cpu_count())
    return math.ceil(workers / world.local_size) if ranks.multiprocessing_distributed else workers  # as MoCo's -j


def _starting_weights(sources: Sources, world: World) -> Weights | None:
    if (source := sources["pretrained"]) in (None, "random"):
        return None
    if source.startswith("hf"):
        return world.in_turn(lambda: read_weights(source, verify=world.is_main))  # one download
    return read_weights(source, verify=world.is_main)


def _is_first_edition(resumed: Checkpoint | None, evaluated: Weights | None) -> bool:
    """Of the splits. Weights of that edition know the tenth that they held out only by how it was drawn."""
    if resumed:
        return resumed.run.data.split_edition == 1
    return bool(evaluated and evaluated.held_out_of and not evaluated.trained_on)


def _folder_path(script: Script, sources: Sources, named_file: Path | None) -> Path:
    if sources["output_dir"]:
        return Path(sources["output_dir"])
    if named_file and not sources.is_given("path_to_save") and (named_file.parent / "config.yaml").exists():
        return named_file.parent
    folder = Path(sources["path_to_save"], chosen_dataset(sources), sources["model"], script.subfolder)
    if sources["eval"] and sources["resume"] != "auto" and list_checkpoints(folder):
        evaluated = Path(named_file or sources["pretrained"] or "").resolve()
        if not evaluated.is_relative_to(folder.resolve()):  # that run has nothing to do with these weights
            return folder / "eval"
    return folder


def _raise_failure(world: World, stop: StopRequest, *, has_saved: bool) -> None:
    """If a rank stopped for an error, that ends the job now. All ranks have raised Stopped, so all come here."""
    for failure, has_stalled in world.gather((stop.failure, stop.has_stalled)):
        if failure:
            stop.has_stalled = has_stalled
            raise UserError(
                failure + (" The run is saved, and goes on with --resume auto." if has_saved else "")
            ) from None
