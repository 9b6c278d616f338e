"""--vflip and --rot90."""

import numpy as np

from selfsight.data.views.dense import DenseView
from selfsight.data.views.multi_crop import MultiCrop
from selfsight.data.views.transforms import RandomView, TwoViews


def test_turns_reach_all_eight_orientations_and_keep_a_mask_aligned():
    image = np.arange(64, dtype=np.uint8).reshape(8, 8, 1).repeat(2, axis=2)
    eight = {np.rot90(side, turns).tobytes() for side in (image, image[::-1]) for turns in range(4)}

    def seen(view):
        return {view(image, np.random.default_rng(seed))["images"].tobytes() for seed in range(80)}

    assert seen(RandomView(size=(8, 8), crop_min=1, rot90=True)) == eight
    assert seen(RandomView(size=(8, 8), crop_min=1, hflip=0, vflip=0.5)) == {image.tobytes(), image[::-1].tobytes()}
    wide = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
    turning = {"size": (8, 16), "vflip": 0.5, "rot90": True}
    for seed in range(20):
        rng = np.random.default_rng(seed)
        pair = DenseView(interpolation="nearest", **turning).pair(wide[..., :2], wide[..., 0], rng)
        assert np.array_equal(pair["images"][..., 0], pair["targets"])
        for view in (
            TwoViews(**turning),
            MultiCrop(local_crops=1, local_size=4, grid=(2, 4), bands=[(0, 0)], **turning),
        ):
            assert view(wide, rng)["second_images"].shape == (8, 16, 3)
