"""The GPU's benchmarks, tried out on the CPU with small models, since a GPU's time is too scarce for finding faults."""

from dataclasses import replace

import pytest
import torch

from selfsight.benchmarks import gpu, steps
from selfsight.benchmarks.measure import Bench
from selfsight.models.methods import METHODS
from selfsight.utils.cluster.device import Compute

SMALL = {
    "data2vec": ("data2vec_vit_nano", {"masks_per_image": 2, "decoder_depth": 1}),
    "lejepa": ("vit_nano", {"local_crops": 1, "head_dim": 8}),
    "infonce": ("vit_nano", {}),
}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(Bench, "matrix_rate", lambda _: 1e11)
    return Bench(gpu.make_photos(tmp_path / "photos", 2), tmp_path, Compute(torch.device("cpu")), 1, 2)


def test_every_method_has_a_step_and_an_epoch():
    assert {*METHODS, *(f"{name}_epoch" for name in METHODS), "frozen_trunk"} <= gpu.plan(1).keys()


@pytest.mark.parametrize("name", SMALL)
def test_a_step_without_a_reference_is_measured_alone(name, bench, monkeypatch):
    contest, (model, chosen) = steps.CONTESTS[name], SMALL[name]
    monkeypatch.setitem(steps.CONTESTS, name, replace(contest, model=model, chosen=contest.chosen | chosen))
    monkeypatch.setattr(METHODS[name], "default_img_size", 64)
    result = gpu.plan(1)[name](bench)
    assert min(result["ours"], result["ours_gflop_per_image"], result["ours_memory_mb"]) > 0 and "ratio" not in result


def test_the_frozen_trunk_runs_in_the_fresh_step_and_not_in_the_cached_one(bench, monkeypatch):
    monkeypatch.setattr(Bench, "compare", lambda _, *sides: dict(enumerate(map(steps.count_flops, sides[:2]))))
    monkeypatch.setattr(Bench, "alone", lambda _, work, images: steps.count_flops(work))
    ours, reference, cached = steps.frozen_trunk(bench, "vit_nano", 1).values()
    block = 2 * (12 * 96 + 2 * 197) * 96 * 197 * bench.batch_size
    patch_embedding = 2 * 768 * 96 * 196 * bench.batch_size
    assert ours - cached == 3 * block + patch_embedding and ours < reference < 7 * block
