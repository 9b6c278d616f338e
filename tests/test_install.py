"""The package as users install it, outside the checkout."""

import shutil
import site
import subprocess
import sys
import venv

import pytest
from running import ROOT, finish, metrics

BESIDE_THE_USERS_MODULES = """
import numpy as np
import utils

import selfsight
from selfsight.models.conv_stem import ConvStem

assert selfsight.load("weights/sample/vit_nano/encoder").embed(np.zeros((28, 28), np.uint8)).shape == (1, 96)
import data, models
assert utils.OWNER == data.OWNER == models.OWNER == "user"
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_commands_run_and_add_no_top_level_names(source, tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "env"
    leave_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    outputs = {"build", "weights", "runs"}  # only at the top: models/weights and utils/runs are source
    shutil.copytree(
        ROOT,
        checkout,
        ignore=lambda folder, names: leave_out(folder, names) | (outputs if folder == str(ROOT) else set()),
    )
    # The new environment borrows torch and the rest from this one, though not its selfsight.
    venv.create(home)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    if source == "wheel":
        finish([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, checkout])
        target = next(tmp_path.glob("*.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            subprocess.run(["git", *command], cwd=checkout, check=True, capture_output=True)
        target = f"git+file://{checkout}"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", target]
    finish([home / "bin" / "python", "-m", "pip", *install])
    shutil.rmtree(checkout)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"selfsight", "borrowed.pth"}

    for name in ("finetune", "lincls", "export", "predict", "pack", "pick", "check_data", "compare", "visualize"):
        assert f"usage: selfsight-{name}" in finish([home / "bin" / f"selfsight-{name}", "--help"], cwd=tmp_path)
    if source == "git":
        assert (packages / "selfsight" / "configs" / "quickstart.yaml").exists()
        return
    flags = "--config quickstart --max_epoch 1 --batch_size 500 --patch_size 14 --knn_images 0 --num_workers 1"
    finish([home / "bin" / "selfsight-pretrain", *flags.split()], cwd=tmp_path)
    assert metrics(tmp_path / "weights" / "sample" / "vit_nano")[-1]["step"] == 12
    for name in ("utils", "data", "models"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    finish([home / "bin" / "python", "-c", BESIDE_THE_USERS_MODULES], cwd=tmp_path)
