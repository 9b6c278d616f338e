"""DICOM and HEIC, whose libraries are optional."""

import importlib.util
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decoded import Decoded, Header, check_size, white_of

LIBRARIES = {".dcm": "pydicom", ".dicom": "pydicom", ".ima": "pydicom", ".heic": "pillow_heif", ".heif": "pillow_heif"}
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def missing_libraries() -> dict[str, str]:
    """For each suffix that cannot be read, the cure."""
    return {
        suffix: f"pip install {name.replace('_', '-')}"
        for suffix, name in LIBRARIES.items()
        if importlib.util.find_spec(name) is None
    }


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in HEIC_BRANDS and b"avif" not in start[:40]


def _require(suffix: str, name: str) -> None:
    if cure := missing_libraries().get(suffix):
        raise WrongFormat(f"it is {name}, which needs a library; run: {cure}")


def dicom_patient(stream: BinaryIO) -> str:
    """Empty for any other file, and for one that cannot be read."""
    if not is_dicom(stream.read(132)) or ".dcm" in missing_libraries():
        return ""
    import pydicom

    stream.seek(0)
    try:
        return str(pydicom.dcmread(stream, specific_tags=["PatientID"], stop_before_pixels=True).get("PatientID") or "")
    except Exception:  # decoding it will say why
        return ""


def decode_dicom(stream: BinaryIO) -> Decoded:
    """In the modality's units, such as Hounsfield's, with the highest value white. A viewer's window is not applied."""
    _require(".dcm", "DICOM")
    import pydicom
    from pydicom.pixels import apply_color_lut, get_decoder

    scan = pydicom.dcmread(stream)
    if "Rows" not in scan:
        raise UnreadableImage("it is a DICOM file without an image")
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"it has {frames} frames; save each as a file of its own")
    check_size(scan.Rows, scan.Columns, scan.SamplesPerPixel)
    syntax = scan.file_meta.TransferSyntaxUID
    try:
        stored = scan.pixel_array  # with YBR as RGB
    except RuntimeError:
        if syntax.is_compressed and get_decoder(syntax).missing_dependencies:
            raise WrongFormat(
                f"it is damaged, or its {syntax.name} needs a library; run: pip install 'pylibjpeg[all]'"
            ) from None
        raise
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return Decoded(apply_color_lut(stored, scan)[..., :3])
    if scan.SamplesPerPixel > 1:
        return Decoded(stored, header=Header(white_of(scan.BitsStored, stored.dtype)))
    return _grey_dicom(scan, stored)


def _grey_dicom(scan: Any, stored: np.ndarray) -> Decoded:
    groups = (*scan.get("PerFrameFunctionalGroupsSequence", ()), *scan.get("SharedFunctionalGroupsSequence", ()))
    modality = next((item for group in groups for item in group.get("PixelValueTransformationSequence", ())), scan)
    slope, intercept = float(modality.get("RescaleSlope") or 1), float(modality.get("RescaleIntercept") or 0)
    if table := modality.get("ModalityLUTSequence"):
        from pydicom.pixels import apply_modality_lut

        values, slope, intercept = apply_modality_lut(stored, modality), 1.0, 0.0
        bits, is_signed = table[0].LUTDescriptor[2], False
    else:
        values, bits, is_signed = stored, scan.get("BitsStored", 0), stored.dtype.kind == "i"
    header = Header(white_of(bits, values.dtype) if (slope, intercept) == (1, 0) else None)
    if scan.PhotometricInterpretation == "MONOCHROME1":  # the lowest value is white
        if stored.dtype.kind == "f":
            raise UnreadableImage("it says that its lowest value is white, and floats have no highest")
        both_ends = -1 if is_signed else 2**bits - 1
        values, header = both_ends - values, replace(header, mirror=both_ends * slope + 2 * intercept)
    values = _rescaled(values, slope, intercept)

    if (padding := scan.get("PixelPaddingValue")) is None or values.dtype == np.uint8:
        return Decoded(values[..., None], header=header)
    limit = scan.get("PixelPaddingRangeLimit")
    ends = sorted((padding, padding if limit is None else limit))
    is_padding = (stored >= ends[0]) & (stored <= ends[1])
    nodata = {"f": np.nan, "i": np.iinfo(np.int16).min, "u": np.iinfo(np.uint16).max}[values.dtype.kind]
    if not is_padding.any() or (values[~is_padding] == nodata).any():
        return Decoded(np.where(is_padding, values.min(), values)[..., None], header=header)
    return Decoded(np.where(is_padding, values.dtype.type(nodata), values)[..., None], nodata=nodata, header=header)


def _rescaled(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """The type follows from the tags where it can, so that a series has one."""
    if (slope, intercept) == (1, 0):
        return values
    values = values.astype(np.float64) * slope + intercept
    is_whole = slope.is_integer() and intercept.is_integer() and np.abs(values).max() < 2**15
    return values.astype(np.int16 if is_whole else np.float32)


def decode_heic(stream: BinaryIO) -> Decoded:
    """Upright. 10 and 12 bits come scaled to 16."""
    _require(".heic", "HEIC")
    import pillow_heif

    picture = pillow_heif.open_heif(stream, convert_hdr_to_8bit=False)
    check_size(picture.size[1], picture.size[0])
    return Decoded(np.atleast_3d(np.array(picture)), picture.has_alpha)
