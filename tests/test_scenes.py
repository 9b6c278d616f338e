"""Tiles of large scenes, Parquet data sets, bands and turns, and check_data's advice."""

import io
import json
import re
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image
from running import NANO, ROOT, checkpoint, finish, metrics, refused, run

from selfsight.data.dense import DenseView
from selfsight.data.layouts import open_everything, open_splits
from selfsight.data.multi_crop import MultiCrop
from selfsight.data.table_options import TableOptions
from selfsight.data.transforms import RandomView, TwoViews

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
        assert np.array_equal(tiles.read_target(item), masks[place])
        covered[place] = 1
    assert covered.all()

    flags = f"--root {tmp_path}/pack {NANO} --img_size 32 --img_dim 5 --value_range 0 4095 {STEP} --vflip --rot90"
    run("finetune", f"{flags} --task segment --output_dir {tmp_path}/run")
    sides = [line.rsplit(",", 1) for line in (tmp_path / "run" / "split.csv").read_text().splitlines()[1:]]
    assert len({(place_of(name)[0], side) for name, side in sides}) == 4 and len({side for _, side in sides}) == 2

    Image.fromarray(masks[0, :60]).save(tmp_path / "data" / "masks" / "1.png")
    assert "and its mask 60 × 90" in refused("pack", f"--root {tmp_path}/data --output {tmp_path}/other --tile 32")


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


def as_cell(value, path=None):
    stream = io.BytesIO()
    Image.fromarray(np.full((16, 16), value, np.uint8)).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": path}


def write_parquet(path, values, names=("zebra", "ant", "cat"), **columns):
    """As the datasets library writes it."""
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"image": [as_cell(value, f"{value}.png" if value % 2 else None) for value in values], **columns})
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path, row_group_size=3)


def test_parquet_is_packed_with_its_splits_and_class_names(tmp_path):
    root, parts = tmp_path / "hub", {"train-0": range(7), "train-1": range(7, 12), "validation-0": range(20, 24)}
    for name, values in parts.items():
        write_parquet(root / "data" / f"{name}.parquet", values, label=[value % 3 for value in values])
    write_parquet(root / "data" / "test-0.parquet", range(30, 32), label=[-1, -1])
    for place in (root, root / "data" / "train-0.parquet"):
        assert f"tools.pack --root {place}" in refused("pretrain", f"--root {place} {NANO} --output_dir {tmp_path}/run")
    run("pack", f"--root {root} --output {tmp_path}/pack --num_workers 2")
    splits = open_splits(str(tmp_path / "pack"))
    for images, values in ((splits.train, range(12)), (splits.val, range(20, 24))):
        assert [images.decode(item).pixels[0, 0, 0] for item in range(len(images))] == list(values)
        assert [images.classes[label] for label in images.labels] == [("zebra", "ant", "cat")[n % 3] for n in values]

    write_parquet(root / "data" / "train-2.parquet", [1], names=("ant", "zebra"), label=[0])
    assert "other columns or classes" in refused("pack", f"--root {root} --output {tmp_path}/other")
    (root / "data" / "train-2.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git-lfs" in refused("pack", f"--root {root} --output {tmp_path}/other")


def test_parquet_is_split_by_its_column_and_patients_are_pointed_out(tmp_path):
    splits = ["train", "val", "train", "test", "Validation", "train"]
    write_parquet(tmp_path / "a.parquet", range(6), label=[0, 1, -1, 0, 2, 1], split=splits)
    run("pack", f"--root {tmp_path}/a.parquet --output {tmp_path}/a --num_workers 0")
    packed = open_splits(str(tmp_path / "a"))
    for images, expected in ((packed.train, {0: "zebra", 5: "ant"}), (packed.val, {1: "ant", 4: "cat"})):
        found = {images.decode(n).pixels[0, 0, 0]: images.classes[images.labels[n]] for n in range(len(images))}
        assert found == expected
    write_parquet(tmp_path / "b.parquet", range(2), label=[0, 1], patient_id=[7, 7])
    assert "--group_column patient_id" in run("pack", f"--root {tmp_path}/b.parquet --output {tmp_path}/b")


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


def test_masks_and_groups_of_parquet_and_of_a_table_survive_packing(tmp_path):
    write_parquet(tmp_path / "a.parquet", range(6), annotation=[as_cell(n % 2) for n in range(6)], site=[*"aabbcc"])
    run("pack", f"--root {tmp_path}/a.parquet --output {tmp_path}/pack --group_column site --num_workers 0")
    images = open_splits(str(tmp_path / "pack"), table=TableOptions(holds="mask")).train
    assert [images.read_target(item)[0, 0] for item in range(6)] == [0, 1] * 3

    for number in range(6):
        (tmp_path / f"{number}.png").write_bytes(as_cell(number)["bytes"])
    (tmp_path / "a.csv").write_text("path,label,site\n" + "".join(f"{n}.png,cat,{n // 2}\n" for n in range(6)))
    run("pack", f"--root {tmp_path}/a.csv --output {tmp_path}/listed --group_column site --num_workers 2")
    for groups in (images.groups, open_splits(str(tmp_path / "listed")).train.groups):
        assert (groups[::2] == groups[1::2]).all() and len(set(groups)) == 3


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


def test_bands_and_their_ranges_go_from_check_data_through_training_to_an_export(tmp_path):
    import torch
    import transformers

    rng, tops = np.random.default_rng(0), np.array([16383, 255, 9, 4095, 127])
    cubes = rng.integers(0, tops + 1, (8, 16, 16, 5)).astype(np.uint16)
    for number, cube in enumerate(cubes):
        (tmp_path / "data" / "ab"[number == 7]).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "data" / "ab"[number == 7] / f"{number}.npy", cube)
    data = f"--root {tmp_path}/data --num_workers 0"
    printed = run("check_data", f"{data} --bands 4 1 2 --sheet {tmp_path}/sheet.png --img_size 16 --rot90")
    flags = printed.splitlines()[-1].partition("training: ")[2]
    scaled = cubes[..., [3, 0, 1]] / tops[[3, 0, 1]]
    mean, std = (
        " ".join(f"{value:.4g}" for value in values) for values in (scaled.mean((0, 1, 2)), scaled.std((0, 1, 2)))
    )
    assert flags == f"--img_dim 3 --bands 4 1 2 --value_range 0 4095 0 16383 0 255 --mean {mean} --std {std}"
    assert "uneven: a has 7 times" in printed and "WARNING" not in printed
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert np.abs(sheet[22:166:9, 2:146:9] - scaled[0] * 255).max() <= 0.51

    assert "WARNING" not in run(
        "pretrain", f"{data} {flags} {NANO} --img_size 16 --crop_pct 1 {STEP} --output_dir {tmp_path}/run"
    )
    run("predict", f"{data} --pretrained {tmp_path}/run/encoder --output {tmp_path}/features.npz")
    run("export", f"--pretrained {tmp_path}/run/encoder --format transformers --output {tmp_path}/export")
    processor = json.loads((tmp_path / "export" / "preprocessor_config.json").read_text())
    inputs = (cubes[..., [3, 0, 1]] * processor["rescale_factor"] - processor["image_mean"]) / processor["image_std"]
    model = transformers.AutoModel.from_pretrained(tmp_path / "export", add_pooling_layer=False)
    expected = model(torch.from_numpy(inputs).float().permute(0, 3, 1, 2)).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(np.load(tmp_path / "features.npz")["features"], expected, atol=1e-4)
    run("lincls", f"{tmp_path}/data --pretrained {tmp_path}/export {STEP} --output_dir {tmp_path}/probe")
    assert checkpoint(tmp_path / "probe")["settings"]["bands"] == [4, 1, 2] and metrics(tmp_path / "probe")

    assert "for each of the 3 channels" in refused("check_data", f"{data} --bands 1 2 3 --value_range 0 1 0 1")
    assert "--bands asks for number 6" in refused(
        "pretrain", f"{data} {NANO} --bands 6 {STEP} --output_dir {tmp_path}/b"
    )
    Image.new("L", (4, 4)).save(tmp_path / "mine.png")
    assert "no result of selfsight's" in refused("check_data", f"{data} --sheet {tmp_path}/mine.png --overwrite")
    run("check_data", f"{data} --sheet {tmp_path}/sheet.png --overwrite --img_size 16")


def test_the_advised_mean_is_for_the_advised_range(tmp_path):
    """The one image of 14 bits is not among those that are looked at first."""
    images = np.random.default_rng(0).integers(0, 4096, (100, 4, 4), np.uint16)
    images[1, 0, 0] = 16000
    for number, image in enumerate(images):
        np.save(tmp_path / f"{number:03d}.npy", image)
    printed = run("check_data", f"--root {tmp_path} --num_workers 0")
    assert printed.endswith(
        f"--value_range 0 16383 --mean {images.mean() / 16383:.4g} --std {images.std() / 16383:.4g}\n"
    )
