"""Checkpoints are written beside training, and nothing ends before the write in flight has."""

import threading
import time

import torch
from running import NANO, assert_same_run, checkpoint, refused, run, torchrun

from selfsight.utils.errors import UserError
from selfsight.utils.runs.checkpoint_files import save_checkpoint
from selfsight.utils.training.trainer import Trainer


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(tiny, pretrained, tmp_path, monkeypatch):
    step, trained_on = Trainer.step, threading.Event()

    def watched_step(self, micro_batches, number, flags):
        result = step(self, micro_batches, number, flags)
        if number == 6:
            trained_on.set()
        return result

    def late_save(*arguments):
        assert trained_on.wait(60)
        save_checkpoint(*arguments)

    monkeypatch.setattr(Trainer, "step", watched_step)
    monkeypatch.setattr("selfsight.utils.runs.checkpoint_writer.save_checkpoint", late_save)
    run("pretrain", f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}")
    for part in ("model", "optimizer"):
        torch.testing.assert_close(*(checkpoint(run, "0001")[part] for run in (tmp_path, pretrained)), rtol=0, atol=0)
    assert_same_run(pretrained, tmp_path)


def test_a_stop_and_an_error_wait_for_the_write(tiny, tmp_path):
    flags = f"{tiny} {NANO} --knn_images 0 --save_steps 2 --output_dir {tmp_path}"
    assert "Saved step 3" in run("pretrain", f"{flags}/stopped", stop=3, slow_save=0.5)
    assert checkpoint(tmp_path / "stopped")["step"] == 3
    assert "Out of memory" in refused("pretrain", f"{flags}/failed", out_of_memory=2, slow_save=0.5)
    assert checkpoint(tmp_path / "failed")["step"] == 2


def test_another_ranks_failure_waits_for_the_write(tiny, tmp_path):
    """The write takes longer than the three seconds in which a rank leaves once another has failed."""
    flags = f"{tiny} {NANO} --knn_images 0 --save_steps 2 --output_dir {tmp_path}"
    printed = torchrun(2, ("pretrain", flags, {"crash": 3, "rank": 1, "hang": 3, "slow_save": 6}), succeeds=False)
    assert "planted in a test" in printed and checkpoint(tmp_path)["step"] == 2


def test_a_failed_write_ends_the_run_before_the_next_save(tiny, tmp_path, monkeypatch):
    step, steps = Trainer.step, []

    def fail(*_):
        raise UserError("The disk is full.")

    def counted_step(self, micro_batches, number, flags):
        steps.append(number)
        while any(thread.name.startswith("writer") for thread in threading.enumerate()):
            time.sleep(0.01)
        return step(self, micro_batches, number, flags)

    monkeypatch.setattr("selfsight.utils.runs.checkpoint_writer.save_checkpoint", fail)
    monkeypatch.setattr(Trainer, "step", counted_step)
    assert "The disk is full" in refused("pretrain", f"{tiny} {NANO} --knn_images 0 --output_dir {tmp_path}")
    assert steps == [0, 1, 2, 3, 4]
