"""Copies batches to the device."""

import torch

from selfsight.utils.batch import Batch


class Uploader:
    """On a GPU, copies run on a stream of their own, beside whatever is being computed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copier = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch) -> Batch:
        return self.claim(*self.begin(batch))

    def begin(self, batch: Batch) -> tuple[Batch, torch.Event | None]:
        """What it returns may be used only through `claim`."""
        if self._copier is None:
            return {name: tensor.to(self._device) for name, tensor in batch.items()}, None
        with torch.cuda.stream(self._copier):
            batch = {name: tensor.to(self._device, non_blocking=True) for name, tensor in batch.items()}
        return batch, self._copier.record_event()

    def claim(self, batch: Batch, copied: torch.Event | None) -> Batch:
        """The device waits for the copy, and the host does not."""
        if copied is not None:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_event(copied)
            for tensor in batch.values():
                tensor.record_stream(computing)  # or the copier could reuse the memory while it is being read
        return batch
