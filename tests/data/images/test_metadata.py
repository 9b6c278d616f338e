"""What a file says about its own samples is honoured, or the file is refused."""

import io
import shutil
import sys

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from image_files import write_dicom
from PIL import Image
from running import NANO, ROOT, attempt, refused, run

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decode import decode
from selfsight.data.images.pixels import PixelFormat
from selfsight.data.packing.scenes import windowed_tiff
from selfsight.data.readers.layouts import open_everything
from selfsight.utils.errors import UserError

FILES = ROOT / "tests" / "files"
RAMP = np.arange(24 * 40).reshape(24, 40)


def first(path, **options):
    return open_everything(str(path)).decode(0, **options)


def checked(root, flags=""):
    return run("check_data", f"--root {root} --num_workers 0 {flags}")


@pytest.mark.parametrize(("name", "white"), [("int16", 2047), ("uint16", 4095), ("float", 1), ("nan", 1)])
def test_nodata_counts_in_no_range_or_mean_and_becomes_zero(name, white, tmp_path):
    root = FILES / "geotiff-nodata" / name
    stored = tifffile.imread(root / "tile.tif").astype(float)
    is_valid = (stored >= 0) & (stored <= white)
    assert not is_valid.all()
    flags = checked(root).splitlines()[-1].partition("from scratch: ")[2]
    scale = "" if white == 1 else f" --value_range 0 {white}"
    valid = stored[is_valid] / white
    assert flags == f"--img_dim 1{scale} --mean {valid.mean():.4g} --std {valid.std():.4g}"
    form = PixelFormat(1, (0, white))
    assert form.convert(first(root))[..., 0] == pytest.approx(np.where(is_valid, stored / white, 0))

    run("pack", f"--root {root} --output {tmp_path}/raw --encoding raw --num_workers 0")
    assert np.array_equal(form.convert(first(tmp_path / "raw")), form.convert(first(root)))
    run("pack", f"--root {root} --output {tmp_path}/small --short_side 8 --num_workers 0")
    low, high = first(tmp_path / "small").band_spans()[:, 0]
    assert stored[is_valid].min() <= low < high <= white


def test_nodata_in_8_bits_needs_every_band(tmp_path):
    pixels = np.array([[[255, 255, 255], [255, 200, 0]]], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extratags=[(42113, "s", 0, "255")])
    assert PixelFormat().convert(first(tmp_path)).tolist() == [[[0, 0, 0], [255, 200, 0]]]


def test_deep_colour_keeps_its_bits(tmp_path):
    root = FILES / "deep-colour-cut-to-8-bits"
    expected = tifffile.imread(root / "tif" / "tile.tif")
    for name in ("ppm", "jp2"):
        assert np.array_equal(first(root / name).pixels, expected)
    assert first(root / "signed_jp2").band_spans().ravel().tolist() == [-1024, 3071]
    bands = np.dstack([RAMP * number for number in range(1, 6)]).astype(np.uint16)
    for pixels in (bands, bands[..., :1]):  # Sentinel-2 declares 15 bits, which Pillow would double
        content = imagecodecs.jpeg2k_encode(pixels.squeeze(), bitspersample=15, reversible=True)
        assert np.array_equal(decode(io.BytesIO(content)).pixels, pixels)
    twelve = expected.astype(">u2")
    grey, colour = b"P5 16 16 4095\n" + twelve[..., 0].tobytes(), b"P6 16 16 4095\n" + twelve.tobytes()
    assert np.array_equal(decode(io.BytesIO(colour)).pixels[..., :1], decode(io.BytesIO(grey)).pixels)


def test_infrared_is_a_band(tmp_path):
    root = FILES / "8bit-infrared-as-alpha" / "data"
    stored = tifffile.imread(root / "tile.tif")
    assert "--img_dim 4" in checked(root) and np.array_equal(PixelFormat(4).convert(first(root)), stored)
    Image.fromarray(stored).save(tmp_path / "a.jp2")
    for place in (root, tmp_path):
        with pytest.raises(UnreadableImage, match="--img_dim 4, or choose among them with --bands"):
            PixelFormat(3).convert(first(place))


def test_a_fax_and_a_png_with_a_long_history():
    expected = np.asarray(Image.open(FILES / "fax-tiff-garbled" / "expected.png").convert("L"))
    assert np.array_equal(first(FILES / "fax-tiff-garbled" / "data").pixels[..., 0], expected)
    file = FILES / "png-large-metadata" / "data" / "tile.png"
    assert np.array_equal(PixelFormat().convert(first(file)), cv2.imread(str(file))[..., ::-1])


def test_planes_in_other_files_are_refused_from_any_folder(monkeypatch):
    root = FILES / "ome-sibling-files-zeroed" / "data"
    for folder in (ROOT, root):
        monkeypatch.chdir(folder)
        with pytest.raises(UnreadableImage, match="other files"):
            first(root)


def test_a_stack_is_refused_before_training(tmp_path):
    root = FILES / "stack-read-as-colour"
    for number in range(2):
        shutil.copy(root / "data" / "stack.tif", tmp_path / f"{number}.tif")
    flags = f"--root {tmp_path} {NANO} --img_size 16 --batch_size 2 -accu 1 --max_epoch 1 --num_workers 0"
    assert "3 slices would pass for colours" in refused("pretrain", f"{flags} --output_dir {tmp_path}/run")
    with pytest.raises(UnreadableImage, match="not one image"):
        first(root / "colour_pages")


@pytest.mark.parametrize("flags", ["", "--encoding raw", "--short_side 4", "--tile 8"])
def test_more_bands_than_rows(flags, tmp_path):
    root = FILES / "more-bands-than-rows" / "data"
    assert "--img_dim 24" in checked(root)
    run("pack", f"--root {root} --output {tmp_path} --num_workers 0 {flags}")
    packed = first(tmp_path).pixels
    assert packed.shape == (4, 4, 24) if "side" in flags else np.array_equal(packed, np.load(root / "cube0.npy"))


def test_whatever_is_left_out_is_counted(tmp_path):
    root = shutil.copytree(FILES / "suffixes-dropped-silently" / "data", tmp_path / "data")
    (root / "f.czi").touch()
    (root / "notes.txt").touch()
    for place in (root, shutil.make_archive(tmp_path / "data", "tar", root)):
        printed = checked(place)
        assert "4 images" in printed and "1 .nii.gz files are left out" in printed and "left out: 1 .czi\n" in printed
    images = open_everything(str(root))
    for item in range(4):
        expected = np.asarray(Image.open(images.name(item)).convert("RGB"), float)
        assert np.abs(PixelFormat().convert(images.decode(item)) - expected).max() <= 1


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (RAMP.astype(np.uint16), {}, RAMP),
        (RAMP.astype(np.uint16), {"photometric": "MONOCHROME1"}, 4095 - RAMP),
        (RAMP.astype(np.int16) - 500, {"compressed": True}, RAMP - 500),
        (RAMP.astype(np.int16) - 500, {"photometric": "MONOCHROME1"}, 499 - RAMP),
        (RAMP.astype(np.uint16), {"RescaleSlope": 2, "RescaleIntercept": -1024}, 2 * RAMP - 1024),
        (RAMP.astype(np.uint16), {"RescaleSlope": 0.25, "RescaleIntercept": 0}, RAMP / 4),
        (np.dstack([RAMP % 256] * 3).astype(np.uint8), {"photometric": "RGB", "bits": 8}, np.dstack([RAMP % 256] * 3)),
    ],
)
def test_dicom(stored, options, expected, tmp_path):
    write_dicom(tmp_path / "IM0001", stored, **options)
    assert np.array_equal(first(tmp_path).pixels, np.atleast_3d(expected))
    run("pack", f"--root {tmp_path} --output {tmp_path}.pack --num_workers 0")
    assert np.array_equal(first(f"{tmp_path}.pack").pixels, np.atleast_3d(expected))


def test_dicom_padding_frames_and_converted_copies(tmp_path):
    stored = np.where(RAMP < 40, -2000, RAMP).astype(np.int16)
    write_dicom(tmp_path / "a.dcm", stored, PixelPaddingValue=-2000, RescaleSlope=1, RescaleIntercept=-1024)
    assert first(tmp_path).band_spans().ravel().tolist() == [40 - 1024, 959 - 1024]
    write_dicom(tmp_path / "b.dcm", np.stack([stored] * 3))
    assert "it has 3 frames" in attempt("check_data", f"--root {tmp_path} --num_workers 0")[1]
    Image.new("L", (4, 4)).save(tmp_path / "b.png")
    assert "1 DICOM or HEIC files are left out" in checked(tmp_path)


def test_heic_is_upright_and_keeps_its_bits(tmp_path):
    picture = Image.fromarray(np.dstack([*np.mgrid[:64, :96] * 2, np.full((64, 96), 99)]).astype(np.uint8))
    exif = Image.Exif()
    exif[274] = 6
    pillow_heif.from_pillow(picture).save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    assert np.abs(first(tmp_path).pixels - np.rot90(np.asarray(picture, float), -1)).mean() < 2
    sixteen_bit = np.asarray(picture).astype(np.uint16) * 257
    pillow_heif.from_bytes("RGB;16", picture.size, sixteen_bit.tobytes()).save(tmp_path / "a.heic", quality=95)
    assert np.abs(first(tmp_path).pixels - sixteen_bit.astype(float)).mean() < 2 * 257


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    write_dicom(tmp_path / "a.dcm", RAMP.astype(np.uint16))
    assert len(open_everything(str(tmp_path))) == 1
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match="pip install pydicom"):
        open_everything(str(tmp_path))
    assert "pip install pydicom" in refused(
        "predict", f"--root {tmp_path}/a.dcm --output {tmp_path}/a.npz --pretrained {ROOT}/tests/format_1/export"
    )
    Image.new("L", (4, 4)).save(tmp_path / "b.png")
    assert "1 .dcm files are left out. To read them, run: pip install pydicom" in checked(tmp_path)


SAMPLES = [("?", 1), ("u1", 2), ("u1", 4), ("u1", 8), ("u2", 12), ("u2", 16), ("u4", 32), ("i1", 8), ("i2", 16)]
SAMPLES += [("i4", 32), ("f2", 16), ("f4", 32), ("f8", 64), ("c8", 64)]
COLOURS = {"minisblack": 1, "miniswhite": 1, "rgb": 3, "palette": 1, "separated": 4, "cfa": 1}


def what_it_shows(stored, bits, photometric, extras, palette):
    """By TIFF 6.0. None if it may be refused."""
    kind, top = stored.dtype.kind, 2**bits - 1
    values = stored.astype(np.complex128 if kind == "c" else np.float64)
    if kind == "c" or photometric == "cfa" or (photometric, kind) == ("miniswhite", "f"):
        return None
    if photometric == "separated":
        return (
            (255 - values[..., :3]) * (255 - values[..., 3:]) / 255
            if stored.dtype == np.uint8 and bits == 8 and not extras
            else None
        )
    if photometric == "palette":
        return None if extras or palette is None else palette.T[stored[..., 0].astype(int)] // 256
    if photometric == "miniswhite":
        values[..., 0] = (-1 if kind == "i" else top) - values[..., 0]
    return values * 255 / top if bits < 8 else values


@settings(max_examples=500)
@given(
    st.sampled_from(SAMPLES),
    st.sampled_from(list(COLOURS)),
    st.sampled_from([(), ("unspecified",), ("unassalpha",), ("assocalpha",), ("unspecified",) * 3]),
    st.sampled_from(["contig", "separate"]),
    st.sampled_from([{}, {"rowsperstrip": 5}, {"tile": (16, 16)}, {"bigtiff": True, "byteorder": ">"}]),
    st.sampled_from(
        [
            {},
            *({"compression": name} for name in ("lzw", "zlib", "packbits", "zstd")),
            {"compression": "zlib", "predictor": True},
        ]
    ),
)
def test_any_tiff_gives_its_pixels_or_a_clear_refusal(sample, photometric, extras, planes, layout, compression):
    (dtype, bits), rng = sample, np.random.default_rng(0)
    shape, dtype = (24, 40, COLOURS[photometric] + len(extras)), np.dtype(dtype)
    lowest = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
    stored = (rng.random(shape) if dtype.kind in "fc" else rng.integers(lowest, lowest + 2**bits, shape)).astype(dtype)
    has_palette = photometric == "palette" and bits <= 16
    palette = rng.integers(0, 65536, (3, 256**dtype.itemsize), np.uint16) if has_palette else None
    array = stored[..., 0] if shape[2] == 1 else np.moveaxis(stored, 2, 0) if planes == "separate" else stored
    options = {"photometric": photometric, "extrasamples": extras or None, "colormap": palette, **layout, **compression}
    options |= {"planarconfig": planes if shape[2] > 1 else None, "bitspersample": bits, "metadata": None}
    stream = io.BytesIO()
    try:
        tifffile.imwrite(stream, array, **options)
        stream.seek(0)
        is_whole = np.array_equal(tifffile.imread(stream), array)
    except Exception:
        is_whole = False
    assume(is_whole)  # there is no such TIFF
    stream.seek(0)
    expected = what_it_shows(stored, bits, photometric, extras, palette)
    try:
        found = decode(stream).pixels
    except UnreadableImage as error:
        assert "damaged" not in str(error) and (expected is None or photometric == "separated")
        return
    assert expected is not None and found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1 if photometric == "separated" else 0)
    stream.seek(0)
    if tiff := windowed_tiff(stream):
        assert np.array_equal(tiff.read_window(range(7, 21), range(13, 35)).pixels, found[7:21, 13:35])


def test_premultiplied_transparency(tmp_path):
    pixels = np.array([[[200, 100, 0, 255], [100, 50, 0, 128], [0, 0, 0, 0]]], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    on_white = pixels[..., :3] + (255.0 - pixels[..., 3:])
    assert np.abs(PixelFormat().convert(first(tmp_path)) - on_white).max() <= 1


def test_forms_from_the_field(tmp_path):
    """Each as a whole, and as one tile."""
    rgb = np.dstack([RAMP % 200, RAMP // 5, 200 - RAMP // 6]).astype(np.uint8)
    infrared = np.dstack([rgb, np.minimum(RAMP // 3, 255).astype(np.uint8)])
    ycbcr, lowest = np.asarray(Image.fromarray(rgb).convert("YCbCr")), np.finfo(np.float32).min
    (data := tmp_path / "data").mkdir()
    tile = imagecodecs.jpeg2k_encode(
        np.pad(ycbcr, ((0, 24), (0, 8), (0, 0))), codecformat="j2k", mct=False, reversible=True
    )
    tifffile.imwrite(
        data / "a.svs", iter([tile]), shape=rgb.shape, dtype="u1", tile=(48, 48), compression=33003, photometric="rgb"
    )
    tifffile.imwrite(data / "b.tif", infrared, photometric="rgb", extratags=[(33550, "d", 3, (1, 1, 0))])
    tifffile.imwrite(
        data / "c.tif", np.where(RAMP < 9, lowest, RAMP / 960).astype("f4"), extratags=[(42113, "s", 0, "-3.40282e+38")]
    )
    rescale, group = pydicom.Dataset(), pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept, group.PixelValueTransformationSequence = 1, -1024, [rescale]
    write_dicom(data / "d.IMA", RAMP.astype(np.uint16), SharedFunctionalGroupsSequence=[group])
    (data / "d.IMA").write_bytes(b"II*\0" + (data / "d.IMA").read_bytes()[4:])
    shutil.copy(FILES / "stack-read-as-colour" / "data" / "stack.tif", data / "e.tif")
    run("pack", f"--root {data} --output {tmp_path}/pack --tile 64 --num_workers 0")
    for images in map(open_everything, (str(data), str(tmp_path / "pack"))):
        slide, aerial, scene, scan = map(images.decode, range(4))
        assert np.abs(slide.pixels - rgb.astype(int)).max() <= 3
        assert np.array_equal(aerial.pixels, infrared) and not aerial.has_alpha
        assert scene.band_spans().ravel() == pytest.approx([9 / 960, 959 / 960])
        assert np.array_equal(scan.pixels[..., 0], RAMP - 1024)


def test_a_hot_pixel_sets_no_range_and_a_masks_nodata_is_ignored(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number in range(4):
        tifffile.imwrite(tmp_path / "images" / f"{number}.tif", np.where(RAMP + number, RAMP, 65535).astype("u2"))
        tifffile.imwrite(
            tmp_path / "masks" / f"{number}.tif", (RAMP % 3).astype("u1"), extratags=[(42113, "s", 0, "0")]
        )
    assert "--value_range 0 1023" in (printed := checked(tmp_path)) and "The images have masks" in printed
    assert "indices: 0 0.00%" in run("check_data", f"--root {tmp_path} --task segment --num_workers 0")
