"""Mixup and CutMix."""

import numpy as np
import pytest
import torch

from selfsight.models.tasks.mixup import Mixer


@pytest.mark.parametrize("size", [1, 2, 5])
def test_mixed_targets_are_the_shares_of_the_pixels(size):
    """Image n is a flat field in channel n, so a mixed image's channel means are its true label."""
    torch.manual_seed(0)
    images = (255 * torch.eye(5)[:size, :, None, None].expand(-1, -1, 12, 20)).byte()
    mixer, cut = Mixer(5, mixup=0.8, cutmix=1.0, smoothing=0.1), []
    for _ in range(200):
        mixed = mixer({"images": images, "targets": torch.arange(size)})
        torch.testing.assert_close(mixed["targets"], 0.9 * mixed["images"].mean((2, 3)) + 0.02)
        cut.append(np.isin(mixed["images"], (0, 1)).all())
    assert size == 1 or 0.4 < np.mean(cut) < 0.6


@pytest.mark.parametrize(("size", "first"), [(64, 0), (64, 64), (9, 1), (10, 2)])
def test_no_image_is_mixed_with_a_copy_of_itself(size, first):
    labels = torch.arange(first, first + size) // 3  # as the sampler repeats them
    mixer = Mixer(50, mixup=50.0, cutmix=0, smoothing=0, rep_aug=3)
    targets = mixer({"images": torch.zeros(size, 1, 2, 2), "targets": labels})["targets"]
    assert ((targets > 0).sum(1) == 2).all()
    torch.testing.assert_close(targets.sum(0), labels.bincount(minlength=50).float())
