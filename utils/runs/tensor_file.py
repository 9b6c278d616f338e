"""Reads a file of tensors without running any code from it, and says what a bad file really is."""

import argparse
import errno
import pathlib
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from selfsight.utils.errors import DamagedFile, UserError
from selfsight.utils.memory import is_out_of_memory


def read_tensor_file(path: Path, verify: bool = False) -> Any:
    """The tensors are mapped where the format allows it, so the ranks of a node share one copy."""
    with path.open("rb") as file:
        start = file.read(1024)
    is_zip = start.startswith(b"PK\x03\x04")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless_classes()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        is_damaged = verify and is_zip and not _checksums_match(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        if is_out_of_memory(error):
            size = f"{path.stat().st_size / 2**30:.1f} GB"
            raise UserError(
                f"Out of memory while reading {path} ({size}). The file is not at fault: give the job more memory."
            ) from None
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek before the start
            raise
        raise DamagedFile(f"{path} {_diagnose(path, start, error)}") from None
    if is_damaged:
        raise DamagedFile(
            f"{path} is damaged: its checksums do not match. Copy it again, or use an earlier checkpoint."
        )
    return content


def _checksums_match(path: Path) -> bool:
    """torch.load does not compare them."""
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())  # torch.save can be told to write none
        return not has_checksums or archive.testzip() is None


def _harmless_classes() -> list[Any]:
    """Plain data that training scripts leave beside their tensors."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8", "?")]
    return [
        argparse.Namespace,
        (pathlib.PurePosixPath, "pathlib.PosixPath"),
        (pathlib.PurePosixPath, "pathlib._local.PosixPath"),
        (pathlib.PureWindowsPath, "pathlib.WindowsPath"),
        torch.torch_version.TorchVersion,
        (scalar, "numpy.core.multiarray.scalar"),
        (scalar, "numpy._core.multiarray.scalar"),
        np.dtype,
        *dtypes,
    ]


def _diagnose(path: Path, start: bytes, error: Exception) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download or copy it again."
    if text.startswith(b"<"):
        return "is an HTML page, not weights: the download fetched a web page. Use the file's direct link."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not weights. Run 'git lfs pull' in its repository."
    if start[:1] == b"\x80" and _is_paddle(path, start):
        return "is a PaddlePaddle file, which PyTorch cannot read. Download the PyTorch (.pth) version."
    if isinstance(error, pickle.UnpicklingError) and "ShardedTensor" in str(error):
        return "holds one rank's FSDP shards. Give whole weights, such as DINOv2's eval/*/teacher_checkpoint.pth."
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"holds a pickled Python object ({found[1]}), which could run code when loaded. If you trust the file, "
            "open it with torch.load(weights_only=False) and save only its state dict."
        )
    if "TorchScript" in str(error):
        return "is a TorchScript program. Save its state dict and give that."
    if start[:2] == b"PK" or start[:1] == b"\x80" or start[8:9] == b"{":
        return "is truncated or damaged. Download or copy it again."
    return "is neither a PyTorch nor a safetensors file. Check the path; unpack it first if it is an archive."


def _is_paddle(path: Path, start: bytes) -> bool:
    """Paddle pickles a dict of NumPy arrays, with its table of names at the end."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**20, 0))
        ends = start + file.read()
    return path.suffix in (".pdparams", ".pd") or b"StructuredToParameterName@@" in ends or b"paddle" in ends
