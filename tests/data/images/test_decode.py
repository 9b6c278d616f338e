"""Each form of image file, and the pixels that it must give."""

import io
import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
import tifffile
import timm
from PIL import Image, ImageOps
from running import NANO, ROOT, SMALL_CONVNEXT, checkpoint, finish, metrics, refused, run

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decode import decode
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.readers.layouts import open_everything

ROWS, COLUMNS = np.mgrid[:24, :40]
RGB = np.stack([ROWS * 10, COLUMNS * 6, 250 - ROWS * 5 - COLUMNS * 3], axis=-1).astype(np.uint8)
GREY = np.asarray(Image.fromarray(RGB).convert("L"))
WIDE = (RGB.astype(np.uint16) * 257) ^ 0x55  # needs all 16 bits


def load(path, channels=3, value_range=None):
    return PixelFormat(channels, value_range).convert(open_everything(str(path)).decode(0, channels=channels))


def distance(found, expected):
    assert found.shape == expected.shape
    return np.abs(found.astype(float) - expected).mean()


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.jpg", "RGB", {"quality": 95}, 2),
        ("a.JPG", "RGB", {"quality": 95, "progressive": True}, 2),
        ("a.jpeg", "L", {"quality": 95}, 1),
        ("a.jpg", "CMYK", {"quality": 95}, 2),
        ("a.png", "RGB", {}, 0),
        ("a.png", "P", {}, 0),
        ("a.png", "1", {}, 0),
        ("a.JPEG", "RGB", {"format": "PNG"}, 0),
        ("фото 写真.WebP", "RGB", {"lossless": True}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("a.ppm", "RGB", {}, 0),
        ("a.avif", "RGB", {"quality": 95}, 3),
        ("a.gif", "P", {"save_all": True, "append_images": [Image.new("P", (40, 24))]}, 0),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}, 0),
        ("a.tif", "RGB", {"compression": "jpeg", "quality": 95}, 2),
        ("a.tiff", "P", {}, 0),
        ("a.tif", "1", {"compression": "group4"}, 0),
        ("a.tif", "CMYK", {}, 0),
    ],
)
def test_ordinary_formats(name, mode, options, tolerance, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / name, **options)
    found = load(tmp_path)
    assert found.dtype == np.uint8 and distance(found, np.asarray(image.convert("RGB"))) <= tolerance


def test_grey_and_colour_are_converted_to_each_other(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "colour.png")
    Image.fromarray(GREY).save(tmp_path / "grey.png")
    assert distance(load(tmp_path / "colour.png", 1), GREY[..., None]) < 0.05
    assert np.array_equal(load(tmp_path / "grey.png"), np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(tmp_path / f"a.{suffix}", exif=exif, quality=98)
    reference = Image.fromarray(RGB)
    reference.info["exif"] = exif.tobytes()
    assert distance(load(tmp_path), np.asarray(ImageOps.exif_transpose(reference))) < 3


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_transparency_is_composited_on_white_unless_it_is_a_channel(name, tmp_path):
    drawing = Image.fromarray(np.dstack([RGB // 4, np.linspace(1, 255, 40, dtype=np.uint8) + 0 * GREY]))
    if name == "a.tif":  # whose fourth band must be mostly opaque or clear, or it may be infrared
        drawing.putalpha(drawing.getchannel("A").point(lambda value: min(4 * value, 255)))
    drawing.save(tmp_path / name, lossless=True)
    on_white = Image.alpha_composite(Image.new("RGBA", drawing.size, "white"), drawing).convert("RGB")
    assert distance(load(tmp_path), np.asarray(on_white)) < 0.1
    assert np.array_equal(load(tmp_path, 4), np.asarray(drawing))


def test_transparency_of_palettes_grey_and_16_bits(tmp_path):
    Image.new("P", (2, 2), 0).save(tmp_path / "palette.png", transparency=0)
    Image.new("LA", (2, 2), (0, 51)).save(tmp_path / "grey.png")
    cv2.imwrite(str(tmp_path / "wide.png"), np.full((2, 2, 4), (0, 0, 65535, 13107), np.uint16))
    assert (load(tmp_path / "palette.png") == 255).all()
    assert (load(tmp_path / "grey.png", 1) == 204).all() and (load(tmp_path / "grey.png", 2) == (0, 51)).all()
    assert load(tmp_path / "wide.png")[0, 0] == pytest.approx([1, 0.8, 0.8])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_are_all_kept(name, channels, tmp_path):
    pixels = WIDE[..., :channels]
    if name == "a.npy":
        np.save(tmp_path / name, np.asfortranarray(pixels.squeeze().astype(">u2")))
    else:
        cv2.imwrite(str(tmp_path / name), pixels[..., ::-1])
    assert np.array_equal(np.round(load(tmp_path, channels) * 65535), pixels)
    assert distance(load(tmp_path, channels, (1000, 41000)), ((pixels - 1000.0) / 40000).clip(0, 1)) < 1e-6


def test_a_wide_range_leaves_8_bit_files_alone(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    assert np.array_equal(load(tmp_path, 3, (0, 4095)), RGB)
    assert distance(load(tmp_path, 3, (0, 250)), RGB / 250) < 1e-6


def test_a_tiff_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY, photometric="miniswhite")
    assert np.array_equal(load(tmp_path, 1)[..., 0], 255 - GREY)


@pytest.mark.parametrize("write", [tifffile.imwrite, np.save], ids=["tif", "npy"])
def test_floats(write, tmp_path):
    path = tmp_path / ("a.npy" if write is np.save else "a.tif")
    write(path, np.float32(GREY / 255))
    assert distance(load(path, 1), GREY[..., None] / 255) < 1e-6
    write(path, np.float32(GREY) - 80)
    assert distance(load(path, 1, (-80, 175)), GREY[..., None] / 255) < 1e-6
    with pytest.raises(WrongFormat, match=r"far outside 0 to 1.*--value_range"):
        load(path, 1)
    with pytest.raises(WrongFormat, match="far outside"):
        load(path, 1, (5000, 6000))
    write(path, np.where(GREY > 100, np.nan, 0).astype(np.float32))
    with pytest.raises(UnreadableImage, match="not finite"):
        load(path, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("bands", [4, 13])
@pytest.mark.parametrize("form", ["interleaved", "planar", "pages", "plain", "npy", "npy-planar"])
def test_bands_are_kept_or_named_and_never_dropped(bands, form, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 65536, (24, 40, bands), np.uint16)
    stored = np.moveaxis(pixels, 2, 0) if form in ("planar", "pages", "npy-planar") else pixels
    if form.startswith("npy"):
        np.save(tmp_path / "a.npy", stored)
    elif form == "plain":
        tifffile.imwrite(tmp_path / "a.tif", stored)
    else:
        layout = {"interleaved": "contig", "planar": "separate"}.get(form)
        tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=layout, metadata=None)
    assert np.array_equal(np.round(load(tmp_path, bands) * 65535), pixels)
    with pytest.raises(WrongFormat, match=f"--img_dim {bands}"):
        load(tmp_path, 3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "gif", "avif", "npy"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_half_copied_files_are_unreadable(suffix, kept, tmp_path):
    noise, path = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), tmp_path / f"a.{suffix}"
    np.save(path, noise) if suffix == "npy" else Image.fromarray(noise).save(path)
    whole = path.read_bytes()
    part = whole[: int(len(whole) * kept)]
    for content in (part, part.ljust(len(whole), b"\0")) if suffix in ("jpg", "png") else (part,):
        with pytest.raises(UnreadableImage):
            decode(io.BytesIO(content))


def test_a_pickle_in_an_npy_file_is_not_opened(tmp_path):
    np.save(tmp_path / "a.npy", np.full((2, 2), None))
    with pytest.raises(UnreadableImage, match="object"):
        load(tmp_path)


def test_a_large_jpeg_is_shrunk_while_decoding_only_as_far_as_asked(tmp_path):
    large = Image.fromarray(RGB).resize((1600, 960), Image.BICUBIC)
    large.save(tmp_path / "a.jpg", quality=95)
    found = open_everything(str(tmp_path)).decode(0, enough_side=200).pixels
    assert distance(found, np.asarray(large.resize((400, 240), Image.BOX))) < 1


MEASURE_REFUSALS = """
import resource, sys
from selfsight.data.errors import UnreadableImage
from selfsight.data.readers.layouts import open_everything
images = open_everything(sys.argv[1])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for item in range(len(images)):
    try:
        images.decode(item)
    except UnreadableImage as error:
        print(error)
print("growth", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_huge_images_are_refused_from_their_headers(tmp_path):
    side = 50_000
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    png = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    for name, size in (("b.jpg", side), ("c.jpg", 13_500)):  # the second is only just over
        Image.new("L", (8, 8)).save(tmp_path / name)
        jpeg = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(jpeg.replace(b"\x08\x00\x08\x00\x08", b"\x08" + struct.pack(">HH", size, size)))
    tifffile.imwrite(tmp_path / "d.tif", shape=(side, side), dtype=np.uint8)  # sparse files of 2.5 GB
    np.lib.format.open_memmap(tmp_path / "e.npy", "w+", np.uint8, (side, side))
    printed = finish([sys.executable, "-c", MEASURE_REFUSALS, tmp_path], cwd=ROOT)
    assert printed.count("180 megapixels") == 5 and int(printed.split()[-1]) < 50_000  # kB


def write_set(root, make, count=16, suffix="tif"):
    for number in range(count):
        (root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels, path = make(np.random.default_rng(number)), root / f"class{number % 2}" / f"{number}.{suffix}"
        cv2.imwrite(str(path), pixels) if suffix == "png" else tifffile.imwrite(path, pixels, photometric="minisblack")
    return f"--root {root} --batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"


def test_the_start_of_a_run_names_a_wrong_range_or_channel_count(tmp_path):
    flags = write_set(tmp_path / "data", lambda rng: rng.integers(0, 4096, (13, 16, 16), np.uint16))
    flags += f" {NANO} --img_size 16 --output_dir {tmp_path}/run --overwrite"
    assert "--img_dim 13" in refused("pretrain", flags)
    assert "Consider --value_range 0 4095" in run("pretrain", f"{flags} --img_dim 13 --value_range 0 65535")
    assert "They are clipped" in run("pretrain", f"{flags} --img_dim 13 --value_range 0 1000")
    assert "WARNING" not in run("pretrain", f"{flags} --img_dim 13 --value_range 0 4095")


@pytest.mark.parametrize("bands", [1, 13])
@pytest.mark.parametrize("method", ["mae", "simmim", "spark", "moco"])
def test_deep_and_many_band_sets_go_all_the_way(bands, method, tmp_path):
    shape = (64, 96) if bands == 1 else (13, 70, 90)
    data = write_set(
        tmp_path / "data", lambda rng: rng.integers(0, 4096, shape, np.uint16), suffix="png" if bands == 1 else "tif"
    )
    model = {"spark": f"{SMALL_CONVNEXT} --decoder_dim 32", "moco": "-m vit_nano --moco_mlp_dim 32"}.get(
        method, "-m vit_nano"
    )
    form = f"--img_dim {bands} --img_size 64 96 --value_range 0 4095 --mean 0.5 --std 0.3"
    printed = run("pretrain", f"{data} {model} {form} --method {method} --output_dir {tmp_path}/pretrain")
    assert ("no meaning" in printed and "grey, hue, saturation" in printed) == (method == "moco")
    assert "equalize, posterize, saturation" in run(
        "finetune", f"{data} --pretrained {tmp_path}/pretrain/encoder --folds 0 --output_dir {tmp_path}/finetune"
    )
    run(
        "lincls",
        f"{data} --pretrained {tmp_path}/pretrain/checkpoint_last.pth --folds 0 --output_dir {tmp_path}/lincls",
    )
    for stage in ("finetune", "lincls"):
        settings = checkpoint(tmp_path / stage)["settings"]
        assert (settings["img_size"], settings["value_range"], settings["std"]) == ([64, 96], [0, 4095], [0.3] * bands)
        assert metrics(tmp_path / stage)[-1]["val_images"] == 2
    run("export", f"--pretrained {tmp_path}/finetune/checkpoint_best.pth --output {tmp_path}/export")
    exported = timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True)
    assert (tuple(exported.pretrained_cfg["input_size"]), exported.num_classes) == ((bands, 64, 96), 2)


def test_unreadable_training_images_are_named_once_and_stop_the_run_past_one_percent(tmp_path):
    flags = write_set(tmp_path / "data", lambda rng: rng.integers(0, 256, (8, 8), np.uint8), 128, "png")
    flags += f" {NANO} --img_size 16 --batch_size 32 --max_epoch 2 --knn_images 0 --output_dir {tmp_path}"
    (tmp_path / "data" / "class0" / "2.png").write_bytes(b"")
    assert run("pretrain", f"{flags}/a").count("class0/2.png") == 1
    run("pretrain", f"{flags}/b --num_workers 2")
    assert [(line["loss"], 1) for line in metrics(tmp_path / "a")] == [
        (line["loss"], line["unreadable"]) for line in metrics(tmp_path / "b")
    ]
    (tmp_path / "data" / "class1" / "3.png").write_bytes(b"<html>")
    message = refused("pretrain", f"{flags}/c")
    assert "2 of 128" in message and f"Step {checkpoint(tmp_path / 'c')['step']} is saved" in message
