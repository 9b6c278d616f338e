import contextlib
import gc
import os

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}  # before torch loads; children inherit them
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # which has no bf16, so that --precision auto is fp32 on any x86 machine
os.environ.pop("PYTHONUNBUFFERED", None)  # users run without it, and it hides what a lost stdout does
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "support", "without_wandb")

import numpy as np
import pytest
import torch
from PIL import Image

from selfsight.data.readers.builtin import open_built_in

with contextlib.suppress(ModuleNotFoundError):  # the GPU's tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    gc.set_threshold(50_000)  # as the scripts do, since imports make millions of lasting objects
    if config.option.markexpr != "gpu":  # the other tests start more ranks than a machine has GPUs
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The slow files first, so that no worker is left alone with one at the end."""
    slow = (
        "test_race",
        "test_distributed",
        "test_known_answers",
        "test_sync_batch_norm",
        "test_install",
        "test_every_task",
    )
    items.sort(key=lambda item: slow.index(item.path.stem) if item.path.stem in slow else len(slow))


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and -m gpu")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SELFSIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sample():
    return open_built_in("sample")


@pytest.fixture(scope="session")
def clothes(tmp_path_factory, sample):
    """Real images as train/ and val/ folders of five classes: 65 and 25 PNG files."""
    root = tmp_path_factory.mktemp("clothes")
    for split, images, count in (("train", sample.train, 13), ("val", sample.val, 5)):
        for label, name in {1: "trouser", 3: "dress", 5: "sandal", 8: "bag", 9: "boot"}.items():
            (root / split / name).mkdir(parents=True)
            for item in np.flatnonzero(images.labels == label)[:count]:
                Image.fromarray(images.decode(item).pixels[..., 0]).save(root / split / name / f"{item}.png")
    return root


@pytest.fixture(scope="session")
def tiny(clothes):
    """Flags for a run of two epochs of four steps."""
    return f"--root {clothes} --img_dim 1 --img_size 32 --batch_size 16 -accu 1 --max_epoch 2 --num_workers 0"


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, tiny):
    """The folder of a finished MAE run."""
    from running import NANO, run

    folder = tmp_path_factory.mktemp("pretrained")
    run("pretrain", f"{tiny} {NANO} --output_dir {folder} --tfboard --eval_epoch 1")
    return folder


@pytest.fixture(scope="session")
def finetuned(tmp_path_factory, tiny, pretrained):
    from running import run

    folder = tmp_path_factory.mktemp("finetuned")
    run("finetune", f"{tiny} --pretrained {pretrained}/encoder --output_dir {folder} --base_lr 0.02 --max_epoch 3")
    return folder


@pytest.fixture
def unset_weights(monkeypatch):
    """New weights are NaN in place of random. That is quicker, and shows any that a file fails to replace."""
    for sampler in ("uniform_", "normal_"):
        monkeypatch.setattr(torch.Tensor, sampler, lambda tensor, *_, **__: tensor.fill_(torch.nan))


@pytest.fixture
def hub():
    """Fetches a model's files, or skips."""
    from selfsight.models.weights.sources import read_source
    from selfsight.utils.errors import UserError

    def fetch(name):
        try:
            read_source(f"hf-hub:{name}")
        except UserError as error:
            pytest.skip(f"the model hub is out of reach: {error}")
        return f"hf-hub:{name}"

    return fetch
