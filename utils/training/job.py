"""What a running script has around it: its ranks, its device, its folder and the request to stop."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.errors import Stopped
from selfsight.utils.runs.run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    world: World
    compute: Compute
    folder: RunFolder
    stop: StopRequest
    resources: ExitStack = field(default_factory=ExitStack)  # closed when the script ends

    def stop_if_asked(self) -> None:
        """A collective: if any rank was asked to stop, all raise."""
        if any(self.world.gather(self.stop.requested())):
            raise Stopped

    def stop_if_failed(self) -> None:
        """Likewise, but only for an error."""
        if any(self.world.gather(self.stop.failure)):
            raise Stopped
