"""Runs a script with something going wrong at a chosen step. As a program, it takes a JSON list of such runs."""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

CONFUSION_PICTURE = "selfsight.utils.evaluation.report_files.confusion_picture"


def perform(script, argv, faults):
    """`faults` maps a kind to the steps at which it strikes, on `rank` alone if that is among them."""
    name = f"selfsight.main_{script}" if script in ("pretrain", "finetune", "lincls") else f"selfsight.tools.{script}"
    gc.set_threshold(50_000)  # as the script would before it imports torch, which a fault does sooner
    with contextlib.ExitStack() as stack:
        rank = int(os.environ.get("RANK", 0))
        is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if faults and is_first_attempt and (faults.get("rank", rank) == rank or "hang" in faults):
            _inject(stack, faults if faults.get("rank", rank) == rank else {"sleep": faults["hang"]})
        if "slow_save" in faults:  # seconds, on whichever rank saves
            _slow_down_saves(stack, faults["slow_save"])
        if "stall_data" in faults:  # after so many batches of each worker
            _stall_data(stack, faults["stall_data"])
        if "torch" in sys.modules and not faults.get("draws_confusion"):  # matplotlib would take a sixth of a run
            blank = sys.modules["numpy"].zeros((1, 1, 3), "u1")
            stack.enter_context(mock.patch(CONFUSION_PICTURE, lambda *_: blank))
        importlib.import_module(name).main(argv)


def _stall_data(stack, batches):
    from selfsight.data.loading.loader import BatchMaker

    make, made = BatchMaker.__getitem__, []

    def stalling(self, request):
        made.extend([request] if self.replaces_unreadable else [])
        if len(made) > batches:
            time.sleep(3600)
        return make(self, request)

    stack.enter_context(mock.patch.object(BatchMaker, "__getitem__", stalling))


def _slow_down_saves(stack, seconds):
    from selfsight.utils.runs.checkpoint_files import save_checkpoint

    def slow_save(*arguments):
        time.sleep(seconds)
        save_checkpoint(*arguments)

    stack.enter_context(mock.patch("selfsight.utils.runs.checkpoint_writer.save_checkpoint", slow_save))


def _inject(stack, faults):
    import torch

    from selfsight.utils.cluster.preemption import StopRequest
    from selfsight.utils.evaluation.loader import EvaluationLoader
    from selfsight.utils.training.trainer import Trainer

    step, batches, requested, asked = Trainer.step, EvaluationLoader.batches, StopRequest.requested, []

    def strikes(kind, number):
        steps = faults.get(kind, [])
        return number in (steps if isinstance(steps, list) else [steps])

    def faulty_step(self, micro_batches, number, flags=()):
        if strikes("force_ddp", number):  # which a lone rank otherwise goes without
            self._replica = self._wrap_in_ddp()
        if strikes("nan", number):
            micro_batches[0]["images"] = micro_batches[0]["images"].float() * torch.nan
        if strikes("crash", number):
            raise ZeroDivisionError("planted in a test")
        if strikes("out_of_memory", number):
            torch.empty(2**60, dtype=torch.uint8)
        if strikes("kill", number):
            os.kill(os.getpid(), signal.SIGKILL)
        if strikes("sleep", number):
            time.sleep(3600)  # as a rank does in an NCCL collective whose peer is gone
        result = step(self, micro_batches, number, flags)
        if strikes("spoil_weights", number):
            next(self.objective.parameters()).data.fill_(torch.inf)
        if strikes("stop", number + 2):  # the next step's flag carries it, so that many steps are done in all
            asked.append(True)
        asked.extend([False] * strikes("stop_in_evaluation", number + 1))
        return result

    def faulty_batches(self, *args, **kwargs):
        for batch in batches(self, *args, **kwargs):
            yield batch
            asked.extend([True] * bool(asked))

    stack.enter_context(mock.patch.object(Trainer, "step", faulty_step))
    stack.enter_context(mock.patch.object(EvaluationLoader, "batches", faulty_batches))
    stack.enter_context(mock.patch.object(StopRequest, "requested", lambda self: any(asked) or requested(self)))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    for job in json.loads(sys.argv[1]):
        perform(*job)
