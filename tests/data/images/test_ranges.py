"""Images reach the model with their full contrast, as their own libraries would show them."""

import shutil

import numpy as np
import pydicom
import pytest
import tifffile
from image_files import texture, write_dicom
from PIL import Image
from pydicom.pixels import apply_modality_lut
from running import NANO, ROOT, attempt, checkpoint, refused, run

import selfsight
from selfsight.data.errors import WrongFormat
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.packing.scenes import windowed_tiff
from selfsight.data.readers.layouts import open_everything
from selfsight.data.sets.inspection import measure_values

RAMP = np.arange(24 * 40).reshape(24, 40)
QUICK = f"{NANO} --img_dim 1 --img_size 16 --max_epoch 1 --batch_size 4 -accu 1 --num_workers 0"


def seen(path, **options):
    """(H, W) from 0 to 1."""
    return PixelFormat(1, **options).convert(open_everything(str(path)).decode(0))[..., 0]


def write_set(root, save):
    """`save` gets a path without a suffix, values from 0 to 1, and the image's number."""
    for number in range(8):
        (folder := root / ("val" if number > 5 else "train") / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        grey = texture(number, 16)[..., 0].astype(float)
        save(folder / str(number), (grey - grey.min()) / np.ptp(grey), number)
    return root


def as_tiff(low, high, dtype):
    return lambda path, values, _: tifffile.imwrite(f"{path}.tif", (low + values * (high - low)).astype(dtype))


def with_hot_pixel(path, values, number):
    pixels = np.kron(values * 4095, np.ones((4, 4))).astype(np.uint16)
    pixels[0, 0] = 65535
    tifffile.imwrite(f"{path}.tif", pixels)


def with_border(fill, low, high, dtype):
    def save(path, values, number):
        pixels = (low + values * (high - low)).astype(dtype)
        tifffile.imwrite(f"{path}.tif", pixels if number % 4 else np.pad(pixels, 2, constant_values=fill))

    return save


def of_mixed_depths(path, values, number):
    bits = (10, 12, 14)[number % 3]
    write_dicom(f"{path}.dcm", (values * (2**bits - 1)).astype(np.uint16), bits=bits)


def as_ct(path, values, _):
    write_dicom(f"{path}.dcm", (values * 2500).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024)


@pytest.mark.parametrize(
    "save",
    [
        as_tiff(0, 4095, "u2"),
        as_tiff(29000, 31000, "u2"),
        as_tiff(0, 255, "f4"),
        as_tiff(0, 0.01, "f4"),
        as_tiff(-0.2, 1, "f4"),
        with_border(-9999, 0, 0.2, "f4"),
        with_border(0, 29000, 29600, "u2"),
        with_hot_pixel,
        of_mixed_depths,
        as_ct,
    ],
)
def test_every_image_fills_the_range_that_is_measured(save, tmp_path):
    images = open_everything(str(write_set(tmp_path, save)))
    pixel_format = PixelFormat(1, measure_values(images, PixelFormat(1)).advised_range())
    for item in range(len(images)):
        low, high = np.percentile(pixel_format.convert(images.decode(item)), (0, 99.5))
        assert low < 0.01 and high > 0.85


@pytest.mark.parametrize("script", ["pretrain", "lincls --pretrained random"])
def test_the_measured_range_is_stored_and_serves_one_image_too(script, tmp_path):
    root = write_set(tmp_path / "data", as_tiff(0, 4095, "u2"))
    name, _, flags = script.partition(" ")
    assert "nearly blank" not in run(name, f"--root {root} {QUICK} {flags} --output_dir {tmp_path}/run")
    model, pixels = selfsight.load(tmp_path / "run" / "checkpoint_last.pth"), tifffile.imread(root / "val/a/6.tif")
    assert model.embed(pixels) == pytest.approx(model.embed(np.uint8(np.round(pixels / 4095 * 255))), abs=0.05)


def test_a_std_that_was_measured_in_the_types_range_keeps_that_range(tmp_path):
    root = write_set(tmp_path / "data", as_tiff(0, 4095, "u2"))
    run("lincls", f"--root {root} {QUICK} --pretrained random --mean 0.03 --std 0.012 --output_dir {tmp_path}/run")
    assert checkpoint(tmp_path / "run")["settings"]["value_range"] == [0, 65535]


def test_weights_without_a_range_refuse_to_guess_and_released_ones_read_as_they_did(finetuned, tmp_path):
    root = write_set(tmp_path / "data", as_tiff(0, 4095, "u2"))
    flags = f"--root {root} --num_workers 0 --output {tmp_path}/out.csv"
    assert "give --value_range 0 4095" in refused("predict", f"{flags} --pretrained {finetuned}/checkpoint_best.pth")
    write_dicom(scan := tmp_path / "a.dcm", (4 * RAMP).astype(np.uint16), photometric="MONOCHROME1")
    for released in ("export", "finetune/checkpoint_last.pth"):
        model = selfsight.load(ROOT / "tests" / "format_1" / released, value_range=None)
        assert np.array_equal(model.embed(scan), model.embed((4095 - 4 * RAMP).astype(np.uint16)))


@pytest.mark.parametrize("packing", [None, "--encoding raw", "--tile 64"])
@pytest.mark.parametrize("modality", ["none", "empty", "rescale", "table"])
def test_monochrome1_is_inverted_last(modality, packing, tmp_path):
    table = pydicom.Dataset()
    table.LUTDescriptor, table.ModalityLUTType = [4096, 0, 16], "US"
    table.add_new("LUTData", "US", [value**2 // 257 for value in range(4096)])
    tags = {
        "none": {},
        "empty": {"RescaleSlope": None, "RescaleIntercept": None},
        "rescale": {"RescaleSlope": 2, "RescaleIntercept": -1024},
        "table": {"ModalityLUTSequence": [table]},
    }[modality]
    write_dicom(path := tmp_path / "a.dcm", (4 * RAMP).astype(np.uint16), photometric="MONOCHROME1", **tags)
    scan = pydicom.dcmread(path)
    values = scan.pixel_array if modality == "empty" else apply_modality_lut(scan.pixel_array, scan)
    if packing:
        run("pack", f"--root {path} --output {(path := tmp_path / 'pack')} --num_workers 0 {packing}")
    assert seen(path, value_range=(100, 1100)) == pytest.approx(1 - np.clip((values - 100.0) / 1000, 0, 1), abs=1e-6)
    if modality != "rescale":
        assert seen(path) == pytest.approx(1 - values / (65535 if modality == "table" else 4095), abs=1e-6)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_what_a_mask_page_hides_is_nodata(dtype, tmp_path):
    pixels, is_valid = (RAMP % 256).astype(dtype), RAMP % 40 >= 10
    with tifffile.TiffWriter(file := tmp_path / "a.tif") as writer:  # as GDAL lays out a COG
        for step, reduced in ((1, 0), (2, 1)):
            options = {"tile": (16, 16), "compression": "zlib", "metadata": None}
            writer.write(pixels[::step, ::step], subfiletype=reduced, **options)
            writer.write(is_valid[::step, ::step], subfiletype=reduced + 4, photometric="mask", **options)
    assert seen(file, value_range=(0, 254)) == pytest.approx(pixels.clip(max=254) * is_valid / 254, abs=1e-6)
    assert np.array_equal(open_everything(str(file)).decode(0).missing()[..., 0], ~is_valid)
    with file.open("rb") as stream:
        window = windowed_tiff(stream).read_window(range(7, 21), range(3, 35))
    assert np.array_equal(window.missing()[..., 0], ~is_valid[7:21, 3:35])


@pytest.mark.parametrize("packing", [None, "--encoding raw", "--short_side 8"])
@pytest.mark.parametrize("name", ["infrared.tif", "infrared.jp2", "stack.tif"])
def test_bands_in_doubt_are_refused_until_they_are_named(name, packing, tmp_path):
    bands = np.dstack([np.full((24, 40, 3), 50), np.minimum(RAMP // 3, 255)]).astype(np.uint8)
    path = tmp_path / name
    if name == "stack.tif":
        shutil.copy(ROOT / "tests" / "files" / "stack-read-as-colour" / "data" / name, path)
    else:
        Image.fromarray(bands).save(path)
    if packing:
        run("pack", f"--root {path} --output {(path := tmp_path / 'pack')} --num_workers 0 {packing}")
    decoded = open_everything(str(path)).decode(0)
    with pytest.raises(WrongFormat, match="--bands"):
        PixelFormat().convert(decoded)
    named = PixelFormat(bands=(1, 2, 3)).convert(decoded)
    assert named.shape[2] == 3 and (name == "stack.tif" or (named == 50).all())


def test_images_that_a_stored_range_would_blank_are_refused_at_every_stage(tmp_path):
    whole, twelve, ct = (
        write_set(tmp_path / name, save)
        for name, save in (
            ("16", lambda path, values, _: as_tiff(0, 65535, "u2")(path, values.T, _)),
            ("12", of_mixed_depths),
            ("ct", as_ct),
        )
    )
    probe = f"{QUICK} --pretrained random --output_dir {tmp_path}"
    assert "nearly blank" in refused("lincls", f"--root {ct} --test_root {whole}/val {probe}/a")
    run("lincls", f"--root {whole} {probe}/run")
    (twelve / "train" / "a" / "2.dcm").unlink()
    flags = f"--pretrained {tmp_path}/run/checkpoint_best.pth --root {twelve}/train/a --num_workers 0"
    assert "nearly blank" in refused("predict", f"{flags} --output {tmp_path}/a.csv")
    run("predict", f"{flags} --output {tmp_path}/a.csv --value_range 0 65535")


def test_one_dark_file_among_many_gets_no_prediction(finetuned, clothes, tmp_path):
    root = shutil.copytree(clothes, tmp_path / "data")
    tifffile.imwrite(sorted(root.glob("train/bag/*"))[0].with_suffix(".tif"), (4 * RAMP).astype(np.uint16))
    flags = f"--pretrained {finetuned}/checkpoint_best.pth --root {root} --num_workers 0 --output {tmp_path}/a.csv"
    assert "nothing says which is white" in attempt("predict", flags)[1]
    assert not (tmp_path / "a.csv").exists() or ".tif" not in (tmp_path / "a.csv").read_text()


def test_frames_that_share_stuck_pixels_are_no_copies(tmp_path):
    def save(path, values, _):
        pixels = (29000 + 600 * np.kron(values, np.ones((4, 4)))).astype(np.uint16)
        pixels[3, 3], pixels[9, 40] = 0, 65535
        tifffile.imwrite(f"{path}.tif", pixels)

    assert "a copy in train: 0" in run("check_data", f"--root {write_set(tmp_path / 'data', save)} --num_workers 0")


def test_a_window_is_about_the_stored_values_of_a_tiff_whose_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", (4 * RAMP).astype(np.uint16), photometric="miniswhite")
    assert seen(tmp_path, value_range=(0, 4095)) == pytest.approx(1 - 4 * RAMP / 4095, abs=1e-6)
