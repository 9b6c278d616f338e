"""--wandb."""

import contextlib
import os
import re
import shutil
import sys
import threading
import time
from unittest import mock

import pytest
from running import NANO, checkpoint, finish, metrics, plan, refused, run

from selfsight.utils.errors import Stopped
from selfsight.utils.runs.tracking import WeightsAndBiases


def test_a_requeued_job_goes_on_with_one_wandb_run(tiny, tmp_path, monkeypatch):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path), "PYTHONPATH": ""}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    flags = f"{tiny} {NANO} --wandb --print_freq 1 --resume auto --output_dir {tmp_path}/run --num_workers 1"
    printed = finish([sys.executable, *plan(("pretrain", flags, {"stop": 3}), ("pretrain", flags))])
    assert "wandb has failed" not in printed
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert [len(re.findall(rb"train/loss", file.read_bytes())) > 0 for file in files] == [True, True]
    assert b"epoch/knn_acc1" in files[-1].read_bytes() and list(files[-1].parent.glob("files/media/images/*.png"))

    monkeypatch.setenv("WANDB_PROJECT", "no/such:name")
    assert "The run goes on without it" in finish([sys.executable, *plan(("pretrain", f"{flags} --max_epoch 3"))])
    assert metrics(tmp_path / "run")[-1]["epoch"] == 3
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refused("pretrain", flags)


@pytest.fixture
def wandb(monkeypatch):
    library = mock.MagicMock(__spec__=mock.Mock())
    library.init.return_value.offline = False
    monkeypatch.setitem(sys.modules, "wandb", library)
    return library


def test_a_restart_keeps_its_wandb_run_and_a_branch_gets_its_own(wandb, pretrained, tmp_path):
    def id_of(flags):
        run("pretrain", f"{flags} --wandb --num_workers 0 --max_hours 1e-9")
        return wandb.init.call_args.kwargs["id"]

    first, released = shutil.copytree(pretrained, tmp_path / "first"), checkpoint(pretrained)["run_id"]
    (first / "wandb" / f"run-20260101_000000-{released}").mkdir(parents=True)
    restart = f"--resume auto --output_dir {first}"
    assert id_of(restart) == id_of(restart) == released
    elsewhere = id_of(f"--resume {first}/checkpoint_0001.pth --output_dir {tmp_path}/elsewhere")
    copied = id_of(f"--resume auto --output_dir {shutil.copytree(first, tmp_path / 'copy')}")
    gone_back = id_of(f"--resume {first}/checkpoint_0001.pth")
    assert len({released, elsewhere, copied, gone_back}) == 4 and id_of(restart) == gone_back


@pytest.mark.parametrize(
    ("error", "is_signalled", "status"),
    [(None, False, None), (None, True, 0), (Stopped, False, 0), (OSError, False, 1)],
)
def test_only_a_stop_or_an_error_cuts_the_upload_short(error, is_signalled, status, wandb, tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.utils.runs.tracking.FINISH_WAIT_S", 0.01)
    uploaded = threading.Event()
    wandb.init.return_value.finish = lambda: (time.sleep(0.5 if status is None else 5), uploaded.set())
    with mock.patch("atexit.register") as at_exit, contextlib.suppress(Stopped, OSError), contextlib.ExitStack() as job:
        job.callback(WeightsAndBiases(tmp_path, "id", {}, lambda: is_signalled).close)
        if error:
            raise error
    assert "finish_timeout" not in wandb.Settings.call_args.kwargs
    assert uploaded.is_set() == (status is None)
    assert at_exit.call_args == (None if status is None else mock.call(os._exit, status))
