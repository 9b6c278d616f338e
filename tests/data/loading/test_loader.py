"""Sampling, batching and loader workers."""

import contextlib
import itertools
import multiprocessing
import os
import sys
import time
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from running import NANO, ROOT, finish, refused

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.loading.loader import BatchMaker
from selfsight.data.loading.sampler import Request, Sampler, sample_rng
from selfsight.data.loading.workers import map_in_workers
from selfsight.data.readers.layouts import open_splits
from selfsight.data.views.transforms import RandomView
from selfsight.utils.errors import UserError


@given(
    ranks=st.integers(1, 4), share=st.integers(1, 4), passes=st.integers(1, 3), spare=st.integers(0, 50),
    start=st.integers(0, 6), seed=st.integers(0, 2**40), repeats=st.integers(1, 3),
)  # fmt: skip
def test_the_stream_is_the_same_however_it_is_cut(ranks, share, passes, spare, start, seed, repeats):
    step = ranks * share * passes

    def stream(samplers, first):
        requests = zip(*(sampler.requests(first, 8) for sampler in samplers), strict=True)
        parts = itertools.chain.from_iterable(requests)
        return [(part.epoch, part.first_position + n, item) for part in parts for n, item in enumerate(part.items)]

    whole = Sampler(step + spare, step, 1, seed, repeats)
    cut = [Sampler(step + spare, ranks * share, passes, seed, repeats, rank, ranks) for rank in range(ranks)]
    assert stream(cut, start) == stream([whole], 0)[start * step :]
    counts = np.bincount(whole.order(0))
    assert (
        counts.sum() == step + spare and counts.max() <= repeats and (counts > 0).sum() == -(-(step + spare) // repeats)
    )


def test_order_and_draws_differ_between_epochs_seeds_and_positions():
    orders = {tuple(Sampler(50, 5, seed=seed).order(epoch)) for seed in range(3) for epoch in range(3)}
    draws = {sample_rng(*key).random() for key in itertools.product(range(3), repeat=3)}
    assert (len(orders), len(draws)) == (9, 27)


def test_batches_are_8_bit_unless_a_file_is_wider_and_cropping_keeps_the_depth(tmp_path):
    Image.new("L", (9, 9), 51).save(tmp_path / "a.png")
    Image.fromarray(np.full((9, 9), 1001, np.uint16)).save(tmp_path / "b.png")
    maker = BatchMaker(open_splits(str(tmp_path)).train, PixelFormat(3), RandomView(size=(4, 6), mask_cells=5))
    narrow, mixed = (maker[Request(np.array(items), 0, 0)].batch for items in ([0, 0], [0, 1]))
    assert narrow["images"].dtype == torch.uint8 and narrow["images"].is_contiguous(memory_format=torch.channels_last)
    assert (
        mixed["images"].shape == (2, 3, 4, 6) and mixed["ids_shuffle"].sort().values.tolist() == [[0, 1, 2, 3, 4]] * 2
    )
    assert (mixed["images"].mean((1, 2, 3)) * 65535).tolist() == pytest.approx([51 * 257, 1001], abs=0.01)


def test_too_little_shared_memory_is_named_at_the_start(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(10_000))
    assert "--shm-size" in refused("pretrain", f"{tiny} {NANO} --num_workers 1 --output_dir {tmp_path}/run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("hangs", [1, 100])
def test_workers_that_hang_in_the_fork_are_started_again(hangs, monkeypatch):
    fork, forks = os.fork, []

    def faulty_fork():
        forks.append(None)
        if (child := fork()) == 0 and 1 < len(forks) <= 1 + hangs:
            time.sleep(3600)
        return child

    monkeypatch.setattr("multiprocessing.context._default_context._actual_context", multiprocessing.get_context("fork"))
    monkeypatch.setattr("os.fork", faulty_fork)
    monkeypatch.setattr("selfsight.data.loading.workers.START_WAIT_S", 2 if hangs == 1 else 0.1)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    outcome = contextlib.nullcontext() if hangs == 1 else pytest.raises(UserError, match="do not start")
    with outcome, map_in_workers("abcdefghij", iter(range(10)), workers=2) as results:
        assert "".join(results) == "abcdefghij"
    assert len(forks) > 2 and not multiprocessing.active_children()


def test_workers_stack_read_only_pixels_without_a_warning(clothes, tmp_path):
    """Pillow's arrays are read-only, and an image of the right size reaches the batch as it is."""
    flags = f"--root {clothes} --img_dim 1 --img_size 28 --patch_size 7 -m vit_nano --crop_min 1 --batch_size 16"
    flags += f" -accu 1 --max_epoch 1 --num_workers 1 --output_dir {tmp_path}"
    assert "Warning" not in finish([sys.executable, ROOT / "main_pretrain.py", *flags.split()])
