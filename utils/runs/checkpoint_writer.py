"""Writes checkpoints beside training. Training waits only until the state is copied."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfsight.utils.activity import waiting_for
from selfsight.utils.atomic import WRITER_THREAD
from selfsight.utils.cluster.rendezvous import announce_write
from selfsight.utils.runs.checkpoint_files import save_checkpoint
from selfsight.utils.runs.file_names import LAST


class CheckpointWriter:
    """One write at a time, in order. A write's error is raised by the next call of any method."""

    def __init__(self, folder: Path, after_save: Callable[[Sequence[str]], None] = lambda names: None) -> None:
        self.folder, self._after_save = folder, after_save
        self._copies: list[Tensor] = []  # kept from save to save: touching fresh memory costs more than copying
        self._in_flight: Future[None] | None = None

    def start(self, content: Mapping[str, Any], also_as: Sequence[str] = ()) -> None:
        self.wait()
        earlier, self._copies = iter(self._copies), []
        copy = self._copy(content, earlier)
        on_gpu = torch.cuda.is_initialized()
        copied = torch.cuda.current_stream().record_event() if on_gpu else None

        def write() -> None:
            try:
                if copied:
                    copied.synchronize()
                save_checkpoint(copy, self.folder, also_as)
                self._after_save([*also_as, LAST])
            finally:
                announce_write(in_flight=False)

        announce_write(in_flight=True)
        thread = ThreadPoolExecutor(1, WRITER_THREAD)
        self._in_flight = thread.submit(write)
        thread.shutdown(wait=False)

    def check(self) -> None:
        if self._in_flight and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            with waiting_for(f"a checkpoint to be written to {self.folder}"):
                in_flight.result()

    def _copy(self, value: Any, earlier: Iterator[Tensor]) -> Any:
        if isinstance(value, dict):
            return {key: self._copy(item, earlier) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        copy = next(earlier, None)
        if copy is None or (copy.shape, copy.dtype) != (value.shape, value.dtype):
            copy = torch.empty(value.shape, dtype=value.dtype, pin_memory=value.is_cuda)
        self._copies.append(copy)
        # A GPU copies in the order of its stream, so before the next step changes anything.
        return copy.copy_(value.detach(), non_blocking=value.is_cuda)
