"""Tiny image files for the readers' tests, and what a reader made of them."""

import io
import tarfile

import numpy as np
import pydicom
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, RLELossless, SecondaryCaptureImageStorage


def png(value):
    stream = io.BytesIO()
    Image.new("L", (1, 1), value).save(stream, "PNG")
    return stream.getvalue()


def make(root, *names):
    """Image n is one pixel of value n."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(number))
    return str(root)


def contents(images):
    """Pixel value: class name."""
    values = [images.decode(item).pixels.item() for item in range(len(images))]
    assert len(set(values)) == len(values)
    return dict(
        zip(
            values,
            [None] * len(values) if images.labels is None else np.array(images.classes)[images.labels],
            strict=True,
        )
    )


def shard(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(path)


def texture(seed, side):
    """A smooth random picture, unlike that of any other seed."""
    coarse = np.random.default_rng(seed).integers(30, 226, (6, 6, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=12, compressed=False, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = SecondaryCaptureImageStorage, "1.2.3"
    scan.set_pixel_data(pixels, photometric, bits, generate_instance_uid=False)
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    for name, value in tags.items():
        setattr(scan, name, value)
    if compressed:
        scan.compress(RLELossless, generate_instance_uid=False)
    scan.save_as(path, enforce_file_format=True)
