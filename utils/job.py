"""What a running script has around it: its ranks, its device, its folder and the request to stop."""

from dataclasses import dataclass

from .device import Compute
from .distributed import World
from .errors import Stopped
from .preemption import StopRequest
from .run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    world: World
    compute: Compute
    folder: RunFolder
    stop: StopRequest

    def stop_if_asked(self) -> None:
        """A collective: if any rank was asked to stop, all raise."""
        if any(self.world.gather(self.stop.requested())):
            raise Stopped
