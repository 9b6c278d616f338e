"""Files that a run computes once and keeps in its folder, so that a restart need not compute them again."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from selfsight.utils.atomic import PARTIAL
from selfsight.utils.errors import UserError
from selfsight.utils.runs.manifest import Entry, Role
from selfsight.utils.training.job import Job


@dataclass
class CacheFiles:
    """A file is named after all that went into it, so a stale one is never read. Every method is a collective."""

    job: Job
    is_guest: bool = False  # in the folder of another run, whose files it leaves alone
    _wanted: set[Path] = field(default_factory=set)

    def path_for(self, *inputs: object) -> Path:
        """Rank 0's `inputs` count. From now on the file is no longer stale."""
        digest = self.job.world.from_main(hashlib.sha256(repr(inputs).encode()).hexdigest()[:16])
        self._wanted.add(path := self.job.folder.path / f"features_{digest}.bin")
        return path

    def provide(self, path: Path, size: int, fill: Callable[[Path], None]) -> None:
        """Unless the file is whole, each rank writes its part by `fill`."""
        job, partial = self.job, path.with_suffix(PARTIAL)
        if not job.world.from_main(path.exists() and path.stat().st_size == size):
            self._remove([partial, *(stale for stale in self.listed() if not (self.is_guest or stale in self._wanted))])
            if job.world.is_main:
                job.folder.manifest.add(Entry(each.name, Role.FEATURES) for each in (path, partial))
            fill(partial)
            job.world.barrier()
            if job.world.is_main:
                partial.rename(path)
        job.world.barrier()
        if not all(job.world.gather(path.exists())):
            raise UserError(f"Not every node sees {path}. Cached features need a run folder on a shared file system.")

    def clear(self) -> None:
        self._remove([path for path in self.listed() if not self.is_guest or path in self._wanted])

    def listed(self) -> list[Path]:
        """On rank 0. It is no collective."""
        return self.job.folder.manifest.listed(Role.FEATURES) if self.job.folder.writes else []

    def _remove(self, paths: list[Path]) -> None:
        self.job.world.barrier()
        for path in paths if self.job.folder.writes else ():
            path.unlink(missing_ok=True)
        self.job.world.barrier()


def tensor_digests(module: nn.Module) -> dict[str, str]:
    tensors = module.state_dict().items()
    return {name: hashlib.sha256(tensor.cpu().contiguous().numpy().tobytes()).hexdigest() for name, tensor in tensors}
