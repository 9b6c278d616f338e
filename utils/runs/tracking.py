"""--tfboard and --wandb: copies of the metrics and pictures. Losing one never loses a run."""

import atexit
import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from selfsight.utils.activity import waiting_for
from selfsight.utils.errors import Stopped, UserError
from selfsight.utils.log import log, optional_output

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

FINISH_WAIT_S = 30  # after a stop or an error, since a pre-empted job has little time left


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb needs a library. Run: pip install wandb")


class Dashboard(Protocol):
    def add_scalars(self, values: Mapping[str, float], step: int) -> None: ...

    def add_picture(self, picture: np.ndarray, step: int) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, first_step: int | None) -> None:
        """Events of an earlier attempt from `first_step` on are hidden, since those steps will be taken again."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer: SummaryWriter | None = None
        with optional_output("TensorBoard's events"):
            self._writer = SummaryWriter(str(folder), purge_step=first_step)

    def _use(self, action: Callable[["SummaryWriter"], object]) -> None:
        writer, self._writer = self._writer, None  # and so it stays, if this write fails
        if writer:
            with optional_output("TensorBoard's events"):
                action(writer)
                self._writer = writer

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        def add(writer: "SummaryWriter") -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        self._use(add)

    def add_picture(self, picture: np.ndarray, step: int) -> None:
        self._use(lambda writer: writer.add_image("reconstructions", picture, step, dataformats="HWC"))

    def close(self) -> None:
        self._use(lambda writer: writer.close())


class WeightsAndBiases:
    """It goes on with wandb's run of that id, if there is one."""

    def __init__(self, folder: Path, run_id: str, settings: Mapping[str, Any], must_stop: Callable[[], bool]) -> None:
        self._run: Any = None
        self._must_stop = must_stop
        with self._surviving_failure():
            import wandb

            # The log's lines stay ours, and wandb's own files stay in the run folder.
            options = wandb.Settings(console="off", silent=True, init_timeout=60)
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "selfsight"),
                name=os.environ.get("WANDB_NAME", str(folder)),
                dir=os.environ.get("WANDB_DIR", folder),
                id=run_id,
                resume="allow",
                config=dict(settings),
                allow_val_change=True,
                settings=options,
            )
            # wandb's own step may never go back, and ours does after a kill.
            self._run.define_metric("*", step_metric="step")
            log.info(
                f"wandb: {'offline, in ' + str(Path(self._run.dir).parent) if self._run.offline else self._run.url}"
            )

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of its login, its network or its helper process
            self._run = None
            log.warning(f"wandb has failed: {error}. The run goes on without it; WANDB_MODE=offline needs no network.")

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        if self._run:
            with self._surviving_failure():
                self._run.log({**values, "step": step})

    def add_picture(self, picture: np.ndarray, step: int) -> None:
        if self._run:
            with self._surviving_failure():
                import wandb

                self._run.log({"pictures": wandb.Image(picture), "step": step})

    def close(self) -> None:
        """wandb's own timeout is set at its start, and would cut short the upload of a run that ends well too."""
        if not self._run:
            return
        error, upload = sys.exception(), threading.Thread(target=self._finish, daemon=True)
        with waiting_for("wandb's upload", has_own_end=True):
            upload.start()
            while upload.is_alive() and not (error or self._must_stop()):
                upload.join(0.2)
            upload.join(FINISH_WAIT_S)
        if upload.is_alive():
            log.warning("The job ends before wandb has uploaded everything. `wandb sync` sends the rest.")
            # Exit handlers run newest first, and wandb's would wait for the upload again.
            atexit.register(os._exit, 0 if error is None or isinstance(error, Stopped) else 1)

    def _finish(self) -> None:
        with self._surviving_failure():
            self._run.finish()
