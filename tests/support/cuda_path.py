"""Runs scripts under one of pretend_cuda.py's mocks. Arguments: its name, a JSON file of runs, a result file."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import pretend_cuda
from pretend_cuda import timeline
from running import _capture

from selfsight.models.objective import Normalise
from selfsight.utils.training.loop import Loop
from selfsight.utils.training.trainer import Trainer

# Faults to plant in every forward pass, to show that the checks can fail.
PLANTED = {
    "read": lambda images: images.sum().item(),
    "upload": lambda images: torch.ones(2).to(images.device),
    "mix": lambda images: images + torch.ones(images.shape),
    # The CPU's own autocast would widen the source for this, and CUDA's does not.
    "dtype": lambda images: torch.zeros(1, 2).index_copy(0, torch.tensor([0]), torch.ones(1, 2) @ torch.ones(2, 2)),
}


def marked(owner, name, mark):
    function = getattr(owner, name)

    def call(*args, **kwargs):
        timeline.append(f"begin {mark}")
        try:
            return function(*args, **kwargs)
        finally:
            timeline.append(f"end {mark}")

    return mock.patch.object(owner, name, call)


def without_backward(stack):
    backward, forward = torch.Tensor.backward, Trainer._backward

    def forward_alone(self, batch, weight):
        with torch.no_grad():
            outputs = forward(self, batch, weight)
        pretend_cuda.constant_gradients(self)
        return outputs

    stack.enter_context(mock.patch("torch.Tensor.backward", lambda self: backward(self) if self.is_meta else None))
    stack.enter_context(mock.patch.object(Trainer, "_backward", forward_alone))
    stack.enter_context(mock.patch.object(Trainer, "_wrap_in_ddp", lambda self: self.objective))
    stack.enter_context(marked(Trainer, "step", "step"))
    stack.enter_context(marked(Loop, "_train_epoch", "epoch"))


def perform(script, flags, faults):
    timeline.clear()
    normalise, plant = Normalise.forward, PLANTED.get(faults.pop("plant", None), lambda images: None)

    def faulty(self, images):
        if not images.is_meta:
            plant(images)
        return normalise(self, images)

    with mock.patch.object(Normalise, "forward", faulty):
        status, printed = _capture(script, flags, faults)
    return {"status": status, "printed": printed, "timeline": list(timeline)}


def main(mock_name, runs, results):
    with contextlib.ExitStack() as stack:
        leave = os._exit  # as a rank does that has failed, which would take its captured message with it
        stack.enter_context(
            mock.patch("os._exit", lambda status: (os.write(2, sys.stdout.getvalue().encode()), leave(status)))
        )
        try:
            stack.enter_context(getattr(pretend_cuda, mock_name)())
        except (AttributeError, NotImplementedError, OSError, TypeError) as error:
            found = f"{mock_name} does not load with torch {torch.__version__}: {error}"
        else:
            if mock_name == "pretend_device":
                without_backward(stack)
            found = {name: perform(*run) for name, run in json.loads(Path(runs).read_text()).items()}
    if os.environ.get("RANK", "0") == "0":
        Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
