"""A run whose settings are resolved, and what tells the three scripts apart."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from selfsight.models.weights.weights import Weights
from selfsight.utils.log import copy_log_to, log, optional_output
from selfsight.utils.runs import occupancy
from selfsight.utils.runs.checkpoint import Checkpoint
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.training_flags import RunFlags, TrainingSettings
from selfsight.utils.setup.opening import DataOpener
from selfsight.utils.setup.resume import require_scores_to_follow
from selfsight.utils.training.job import Job

Settings = TypeVar("Settings", bound=TrainingSettings, covariant=True)


@dataclass(frozen=True)
class StartingPoint:
    """What a script's rules go by, besides the flags."""

    weights: Weights | None = None
    is_resumed: bool = False
    ranks: int = 1
    opener: DataOpener | None = None


@dataclass(frozen=True)
class Script(Generic[Settings]):
    name: str  # as checkpoints store it
    settings: type[Settings]
    rules: Callable[[Sources, StartingPoint], Sources]  # they follow those for the data, the model and its input
    subfolder: str = ""  # of PATH_TO_SAVE/DATASET/MODEL
    exports: Collection[str] = ()  # the folders that it writes encoders to
    keeps_numbered: bool = True  # checkpoints

    def require_free(self, folder: RunFolder, flags: RunFlags, resumed: Checkpoint | None) -> bool:
        """Returns whether the folder holds another run, which --overwrite replaces."""
        if flags.eval:
            occupancy.require_own_metrics(folder)
            return False
        return occupancy.require_free(folder, resumed, self.exports, overwrite=flags.overwrite)


@dataclass
class Run(Generic[Settings]):
    """Nothing is written before `claim_folder`, so a command that fails a check leaves its folder as it was."""

    script: Script[Settings]
    settings: Settings
    sources: Sources  # from which `settings` were resolved
    job: Job
    opener: DataOpener
    workers: int  # loader processes on each rank
    weights: Weights | None  # to start from, or to evaluate
    resumed: Checkpoint | None
    resumed_file: Path | None
    has_claimed_folder: bool = False

    def __post_init__(self) -> None:
        if self.resumed:
            require_scores_to_follow(self.sources, self.resumed)

    def claim_folder(self) -> None:
        """The first write to the run folder, and under --overwrite the end of the run that it held."""
        job, flags = self.job, self.settings.run
        self.has_claimed_folder = True
        job.world.barrier()
        job.folder.lock()
        job.folder.must_stop = job.stop.requested
        if job.world.is_main:
            if self.script.require_free(job.folder, flags, self.resumed):  # a twin job may have been quicker
                occupancy.clear(job.folder)
            occupancy.remove_partial_checkpoints(job.folder)
        self.log_setup()
        log_file = job.world.from_main(job.folder.start_log(self.sources.command))
        if log_file and not job.world.is_main:
            with optional_output("The log file"):
                copy_log_to(log_file)
        if flags.tfboard:
            first_step = self.resumed.progress.step + 1 if self.resumed else 0
            job.folder.open_tensorboard(None if flags.eval else first_step)
        job.stop.starting_up = False

    def log_setup(self) -> None:
        for line in self.sources.describe():
            log.info(line)
        log.info(f"Device: {self.job.compute}; ranks: {self.job.world.size}; loader workers on each: {self.workers}")
        log.info(f"Run folder: {self.job.folder.path}")

    def record_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """The line that --eval adds. Its mark keeps a later resume from dropping it."""
        epoch, step = self.weights.trained_for if self.weights else (0, 0)
        source = self.weights.source if self.weights else "random"
        self.job.folder.add_metrics({"epoch": epoch, "step": step, "eval": True, "weights": source, **metrics})
