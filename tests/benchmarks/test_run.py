"""The benchmarks of speed report what they timed. How fast anything is, no test asks."""

import json
import logging
import os
import sys
from pathlib import Path

import pytest
from test_manual import benchmark_flags

from selfsight.benchmarks import gpu, loaders, run


def test_the_manuals_command_prints_and_writes_its_ratios(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loaders, "BATCH_SIZE", 2)
    monkeypatch.setattr(loaders, "LEAST_IMAGES", 4)
    monkeypatch.chdir(tmp_path)
    run.main([*benchmark_flags("run", gpu.make_photos(tmp_path / "photos", 2)), "--rounds", "1"])
    results, printed = json.loads(Path("results.json").read_text()), capsys.readouterr().out.splitlines()
    assert list(results) == ["loader", "loader_packed"]
    for name, result in results.items():
        assert result["ratio"] == pytest.approx(result["ours"] / result["reference"])
        assert f"{result['ratio']:.2f}" in next(line for line in printed if line.startswith(f"{name} "))


def test_a_benchmark_names_its_missing_reference_and_leaves_the_log_and_the_cache_as_they_were(
    monkeypatch, capsys, tmp_path
):
    cache = os.environ["SELFSIGHT_CACHE"]
    monkeypatch.setitem(sys.modules, "lightly.transforms", None)
    with pytest.raises(SystemExit):
        run.main(["loader_dinov2", "--root", str(tmp_path)])
    assert 'loader_dinov2 needs lightly.transforms. Run: pip install -e ".[benchmarks]"' in capsys.readouterr().err
    assert logging.root.manager.disable == logging.NOTSET
    assert os.environ["SELFSIGHT_CACHE"] == cache
