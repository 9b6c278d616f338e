"""The manual's code runs as it is printed."""

import re

import pytest
from running import NANO, ROOT, assert_same_losses, metrics, run, torchrun

from models.methods import METHODS


def example(page, start):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if start in block)


@pytest.fixture
def rotation(tmp_path):
    (tmp_path / "rotation.py").write_text(example("architecture.md", "class Rotation"))
    yield tmp_path / "rotation.py"
    METHODS.pop("rotation", None)


def test_the_rotation_method_trains_alone_and_under_fsdp(rotation, tiny, tmp_path):
    flags = f"{tiny} {NANO} --method rotation --plugin {rotation} --output_dir {tmp_path}"
    run("pretrain", f"{flags}/alone")
    torchrun(
        2, ("pretrain", f"{flags}/sharded --fsdp"), ("pretrain", f"{tiny} {MEAN_POOLING} --output_dir {tmp_path}/mae")
    )
    assert_same_losses(tmp_path / "alone", tmp_path / "sharded")
    assert (tmp_path / "alone" / "encoder" / "config.json").exists() and metrics(tmp_path / "mae")[-1]["step"] == 8


MEAN_POOLING = "-m test_vit2 --patch_size 8 --decoder_dim 32 --decoder_depth 1"  # DDP must not wait for its fc_norm
