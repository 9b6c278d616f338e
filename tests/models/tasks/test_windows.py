"""Tiles give what enlarging, averaging and resizing whole tensors would."""

import pytest
import torch
import torch.nn.functional as F

from selfsight.models.tasks import windows
from selfsight.models.tasks.windows import in_tiles, stitched


def all_at_once(outputs_of, image, window, size):
    total, counts = 0, torch.zeros(image.shape[2:])
    tops, lefts = (
        {*range(0, whole - side, 2 * side // 3), whole - side} for whole, side in zip(counts.shape, window, strict=True)
    )
    for top in tops:
        for left in lefts:
            place = (..., slice(top, top + window[0]), slice(left, left + window[1]))
            outputs = F.interpolate(outputs_of(image[place]), window, mode="bilinear")
            total += F.pad(outputs, (left, counts.shape[1] - place[2].stop, top, counts.shape[0] - place[1].stop))
            counts[place] += 1
    return F.interpolate(total / counts, size, mode="bilinear"), len(tops) * len(lefts)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((37, 50), (37, 50)), ((16, 61), (101, 333)), ((90, 24), (7, 2)), ((16, 24), (16, 24)), ((130, 70), (130, 70))],
)
@pytest.mark.parametrize("coarse", [(1, 1), (3, 5), (16, 24)])
def test_tiles_join_up_to_the_whole_and_run_each_window_once(shape, size, coarse, monkeypatch):
    monkeypatch.setattr(windows, "LARGEST_TILE", 19)
    image, runs = torch.randn(1, 3, *shape, generator=torch.Generator().manual_seed(0)), []

    def outputs_of(crops):
        runs.append(len(crops))
        return F.adaptive_avg_pool2d(crops, coarse) + crops[..., :1, :1]  # so that windows disagree where they overlap

    with torch.autocast("cpu", torch.bfloat16):
        found, count = stitched(in_tiles(outputs_of, image, (16, 24), size), size), sum(runs)
    expected, windows_needed = all_at_once(outputs_of, image, (16, 24), size)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert count == windows_needed
