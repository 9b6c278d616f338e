"""--wandb."""

import re
import sys

from running import NANO, checkpoint, finish, metrics, plan, refused


def test_a_requeued_job_goes_on_with_one_wandb_run(tiny, tmp_path, monkeypatch):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path), "PYTHONPATH": ""}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    flags = f"{tiny} {NANO} --wandb --print_freq 1 --resume auto --output_dir {tmp_path}/run --num_workers 1"
    printed = finish([sys.executable, *plan(("pretrain", flags, {"stop": 3}), ("pretrain", flags))])
    assert "wandb has failed" not in printed
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{checkpoint(tmp_path / 'run')['run_id']}.wandb"}
    assert [len(re.findall(rb"train/loss", file.read_bytes())) > 0 for file in files] == [True, True]
    assert b"epoch/knn_acc1" in files[-1].read_bytes() and list(files[-1].parent.glob("files/media/images/*.png"))

    monkeypatch.setenv("WANDB_PROJECT", "no/such:name")
    assert "The run goes on without it" in finish([sys.executable, *plan(("pretrain", f"{flags} --max_epoch 3"))])
    assert metrics(tmp_path / "run")[-1]["epoch"] == 3
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refused("pretrain", flags)
