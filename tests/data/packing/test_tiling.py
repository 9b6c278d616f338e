"""Tiles of large scenes, and shrinking with masks and depth."""

import re
import sys
import zlib

import numpy as np
import tifffile
from PIL import Image
from running import NANO, ROOT, finish, refused, run

from selfsight.data.readers.layouts import open_everything, open_splits
from selfsight.data.readers.table_options import TableOptions

STEP = "--batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"


def place_of(name):
    scene, top, left = re.search(r"_(\d+)_y(\d+)_x(\d+)\.", name).groups()
    return int(scene), slice(int(top), int(top) + 32), slice(int(left), int(left) + 32)


def test_tiles_cover_each_scene_with_its_mask_and_stay_on_one_side(tmp_path):
    rng, layouts = np.random.default_rng(0), [{"tile": (16, 48), "compression": "zlib"}, {"rowsperstrip": 7}, {}, None]
    scenes, masks = rng.integers(0, 4096, (4, 70, 90, 5), np.uint16), rng.integers(0, 3, (4, 70, 90), np.uint8)
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for number, layout in enumerate(layouts):
        path = tmp_path / "data" / "images" / f"{number}.tif"
        if layout is None:
            np.save(path.with_suffix(".npy"), scenes[number])
        else:
            tifffile.imwrite(path, np.moveaxis(scenes[number], 2, 0), photometric="minisblack", **layout)
        Image.fromarray(masks[number]).save(tmp_path / "data" / "masks" / f"{number}.{'png' if number % 2 else 'tif'}")
    assert "36 tiles of 4 images" in run("pack", f"--root {tmp_path}/data --output {tmp_path}/pack --tile 32")
    tiles, covered = open_splits(str(tmp_path / "pack"), table=TableOptions(holds="mask")).train, masks * 0
    for item in range(len(tiles)):
        place = place_of(tiles.name(item))
        assert np.array_equal(tiles.decode(item).pixels, scenes[place]) and scenes[place].shape == (32, 32, 5)
        assert np.array_equal(tiles.targets.read(item), masks[place])
        covered[place] = 1
    assert covered.all()

    flags = f"--root {tmp_path}/pack {NANO} --img_size 32 --img_dim 5 --value_range 0 4095 {STEP} --vflip --rot90"
    run("finetune", f"{flags} --task segment --folds 0 --output_dir {tmp_path}/run")
    sides = [line.rsplit(",", 1) for line in (tmp_path / "run" / "split.csv").read_text().splitlines()[1:]]
    assert len({(place_of(name)[0], side) for name, side in sides}) == 4 and len({side for _, side in sides}) == 2

    Image.fromarray(masks[0, :60]).save(tmp_path / "data" / "masks" / "1.png")
    assert "it is 60 × 90, and the image 70 × 90" in refused(
        "pack", f"--root {tmp_path}/data --output {tmp_path}/other --tile 32"
    )


def test_empty_tiles(tmp_path):
    rng = np.random.default_rng(0)
    glass, tissue = rng.integers(235, 250, (32, 32, 3), np.uint8), rng.integers(0, 200, (32, 32, 3), np.uint8)
    (tmp_path / "data").mkdir()
    Image.fromarray(np.hstack([glass, tissue, glass * 0, np.vstack([glass[8:], tissue[:8]])])).save(
        tmp_path / "data/0.png"
    )
    flags = f"--root {tmp_path}/data --output {tmp_path}/pack --skip_empty --num_workers 0"
    assert "Add --tile" in refused("pack", flags)
    assert "2 tiles of 1 images, without 2 empty" in run("pack", f"{flags} --tile 32")
    tiles = open_everything(str(tmp_path / "pack"))
    assert [place_of(tiles.name(item))[2].start for item in range(2)] == [32, 96]


PACK_UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
from selfsight.tools.pack import main
main(sys.argv[1:])
"""


def test_a_scene_of_900_megapixels_is_packed_in_2_gb(tmp_path):
    noise = np.random.default_rng(0).integers(0, 200, (512, 512, 3), np.uint8)
    full, blank = (zlib.compress(tile.tobytes()) for tile in (noise, noise * 0))
    tiles = (full if number % 500 == 0 else blank for number in range(59 * 59))
    (tmp_path / "data").mkdir()
    form = {"shape": (30_000, 30_000, 3), "dtype": np.uint8, "tile": (512, 512), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "data" / "scene.tif", tiles, **form)
    flags = [
        "--root",
        tmp_path / "data",
        "--output",
        tmp_path / "pack",
        "--tile",
        512,
        "--skip_empty",
        "--num_workers",
        0,
    ]
    assert "7 tiles of 1 images, without 3474 empty" in finish(
        [sys.executable, "-c", PACK_UNDER_A_CAP, *flags], cwd=ROOT
    )
    assert np.array_equal(open_everything(str(tmp_path / "pack")).decode(6).pixels, noise)


def test_shrinking_keeps_sparse_depth_and_a_missing_target_is_named(tmp_path):
    for folder in ("images", "depth"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    image = np.random.default_rng(0).random((64, 64, 4), np.float32)
    image[..., 3] = np.where(image[..., 3] < 0.1, 0.5, 0)
    for name, array in (("images/a", image), ("images/b", image), ("depth/a", image[..., 0])):
        np.save(tmp_path / "data" / f"{name}.npy", array)
    printed = run("pack", f"--root {tmp_path}/data --output {tmp_path}/pack --short_side 32 --num_workers 0")
    assert "b.npy, have no depth" in printed
    packed = open_splits(str(tmp_path / "pack")).train.decode(0, channels=4).pixels
    assert np.array_equal(packed[..., 3], image[1::2, 1::2, 3])
