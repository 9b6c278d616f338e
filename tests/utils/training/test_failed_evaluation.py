"""An evaluation that fails loses no training."""

from unittest import mock

import pytest
import torch
from running import NANO, assert_same_run, checkpoint, refused, resumed_steps, run

from selfsight.models.tasks.classify import Classify


class Killed(BaseException):
    """As by the kernel, which leaves no time to save."""


def failing_in(number, failure):
    """Each evaluation records two batches."""
    record, calls = Classify.record, []

    def failing(*arguments):
        calls.append(None)
        return failure() if len(calls) == 2 * number else record(*arguments)

    return mock.patch.object(Classify, "record", failing)


@pytest.fixture
def flags(tiny, tmp_path):
    return f"{tiny} {NANO} --eval_epoch 1 --output_dir {tmp_path}"


def test_a_shortage_in_evaluation_is_named_and_the_run_goes_on_from_there(flags, tmp_path):
    with failing_in(2, lambda: torch.empty(2**60, dtype=torch.uint8)):
        assert "Out of memory in an evaluation" in refused("finetune", f"{flags}/broken")
    assert resumed_steps(run("finetune", f"{flags}/broken --resume auto")) == [8]
    run("finetune", f"{flags}/whole")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_kill_in_the_evaluation_of_a_long_epoch_finds_it_saved(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.utils.training.loop.MOST_UNSAVED_S", 0, raising=False)
    with failing_in(1, mock.Mock(side_effect=Killed)), pytest.raises(Killed):
        run("finetune", flags)
    assert checkpoint(tmp_path)["step"] == 4
