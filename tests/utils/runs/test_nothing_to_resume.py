"""A mistyped --output_dir under --resume auto does not begin a run on the default data."""

import pytest
from running import NANO, refused


@pytest.mark.parametrize("script", ["pretrain", "finetune", "lincls"])
def test_resume_auto_without_a_run_or_data_is_refused(script, tmp_path, monkeypatch):
    monkeypatch.setattr("selfsight.utils.setup.opening.DataOpener.open", lambda *_: pytest.fail("data was opened"))
    message = refused(script, f"{NANO} --pretrained random --resume auto --output_dir {tmp_path}/typo")
    assert f"finds no run in {tmp_path}/typo" in message and not (tmp_path / "typo").exists()
