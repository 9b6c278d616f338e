"""A kilobyte for each image, by which its copies can be recognised."""

import contextlib
import hashlib
from dataclasses import dataclass

import cv2
import imagehash
import numpy as np
from PIL import Image

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decoded import Decoded
from selfsight.data.loading.workers import map_in_workers
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.value_range import Span
from selfsight.utils.cache import cached_array
from selfsight.utils.log import log, progress_bar

SIDE, CHUNK_IMAGES = 32, 64
DECODED_SIDE = 256  # a large JPEG is decoded at a fraction of its size, down to this
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),  # of the pixels
        ("phash", "<u8"),
        ("side", "<u4"),  # the short one; 0 for an image that cannot be read
        ("colour", "<f4", 3),  # the mean, from 0 to 255
        ("thumbnail", "u1", (SIDE, SIDE)),  # grey
    ]
)


def signatures_of(images: ImageSet, channels: int | None, workers: int) -> np.ndarray:
    """(N,) of SIGNATURE. `channels` tells a bare array's band axis."""

    def compute() -> np.ndarray:
        found = np.zeros(len(images), SIGNATURE)
        chunks = [range(start, min(start + CHUNK_IMAGES, len(images))) for start in range(0, len(images), CHUNK_IMAGES)]
        with (
            map_in_workers(_Signer(images, channels), chunks, workers=min(workers, len(chunks) - 1)) as parts,
            progress_bar(len(images), "looking for copies") as bar,
        ):
            for chunk, part in zip(chunks, parts, strict=True):
                log.debug("looking for copies")
                found[chunk.start : chunk.stop] = np.frombuffer(part, SIGNATURE)
                bar.update(len(chunk))
        return found

    return (
        cached_array("signatures", (images.files_key(), channels, SIGNATURE), compute)
        if images.has_files
        else compute()
    )


def sign(pixels: np.ndarray) -> np.ndarray:
    """The SIGNATURE of (H, W, C) pixels of any type."""
    found = np.zeros((), SIGNATURE)
    digest = hashlib.blake2b(repr(pixels.shape).encode(), digest_size=8)
    digest.update(np.ascontiguousarray(pixels).data)
    found["digest"], found["side"] = int.from_bytes(digest.digest()), min(pixels.shape[:2])
    bands = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]
    if pixels.dtype != np.uint8:  # or a stuck pixel or a fill value that images share would be all that is seen
        bands = np.nan_to_num(bands.astype(np.float32))
        bands = bands.clip(*Span.of(Decoded(bands)).meant)
    small = cv2.resize(bands.astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    small = np.broadcast_to(small.reshape(SIDE, SIDE, -1), (SIDE, SIDE, 3))
    if pixels.dtype != np.uint8:  # a high bit depth has no range of its own
        small = _stretched(small)
    grey = small @ LUMA
    found["colour"], found["thumbnail"] = small.mean((0, 1)), grey.round()
    # Stretched, or the rounding to 8 bits would decide the hash of a plain image.
    bits = imagehash.phash(Image.fromarray(_stretched(grey).astype(np.uint8))).hash
    found["phash"] = np.packbits(bits).view("<u8")[0]
    return found


def _stretched(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values).astype(np.float64)
    return (values - values.min()) * (255 / max(float(np.ptp(values)), 1e-30))


@dataclass(frozen=True)
class _Signer:
    images: ImageSet
    channels: int | None

    def __getitem__(self, items: range) -> bytes:
        found = np.zeros(len(items), SIGNATURE)
        for row, item in enumerate(items):
            with contextlib.suppress(UnreadableImage):  # training and evaluation name it
                found[row] = sign(self.images.decode(item, channels=self.channels, enough_side=DECODED_SIDE).pixels)
        return found.tobytes()
