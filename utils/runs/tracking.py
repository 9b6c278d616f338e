"""--wandb: a copy of the metrics and pictures in Weights & Biases. Losing it never loses a run."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from selfsight.utils.errors import UserError
from selfsight.utils.log import log

FINISH_WAIT_S = 30  # a pre-empted job has little time left


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb needs a library. Run: pip install wandb")


class Tracker:
    """Its id is the checkpoints' run_id, so every restart of a job goes on with one run."""

    def __init__(self, folder: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        self._run: Any = None
        with self._as_by_product():
            import wandb

            # The log's lines stay ours, and wandb's own files stay in the run folder.
            options = wandb.Settings(console="off", silent=True, init_timeout=60, finish_timeout=FINISH_WAIT_S)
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
    def _as_by_product(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of its login, its network or its helper process
            self._run = None
            log.warning(f"wandb has failed: {error}. The run goes on without it; WANDB_MODE=offline needs no network.")

    def add(self, values: Mapping[str, float], step: int) -> None:
        if self._run:
            with self._as_by_product():
                self._run.log({**values, "step": step})

    def add_picture(self, picture: Any, step: int) -> None:
        if self._run:
            with self._as_by_product():
                import wandb

                self._run.log({"pictures": wandb.Image(picture), "step": step})

    def close(self) -> None:
        if self._run:
            with self._as_by_product():
                self._run.finish()
