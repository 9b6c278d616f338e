"""The search for copies: python -m benchmarks.copies FOLDER ... [--scale 250000 500000 1000000]

In each folder, it plants copies at half the size and JPEG quality 60. --scale times the search among so many images.
"""

import argparse
import io
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image

from selfsight.data.readers.layouts import open_everything
from selfsight.data.splits.copies import find_copies
from selfsight.data.splits.signatures import SIGNATURE, sign

CHUNK = 10_000


def shrunk(pixels: np.ndarray) -> np.ndarray:
    image, file = Image.fromarray(pixels.squeeze()).convert("RGB"), io.BytesIO()
    image.resize((image.width // 2, image.height // 2)).save(file, "JPEG", quality=60)
    return np.asarray(Image.open(file))


def planted(folder: str) -> np.ndarray:
    """Prints how many are found, and returns the originals' signatures."""
    images = open_everything(folder)
    pixels = (images.decode(item).pixels for item in range(len(images)))
    originals, copies = np.array([(sign(own), sign(shrunk(own))) for own in pixels]).T
    alone, both = find_copies(originals), find_copies(np.concatenate([originals, copies])).reshape(2, -1)
    print(
        f"{folder}: {(both[0] == both[1]).mean():.1%} of {len(images)} planted copies are found; without them, "
        f"{(np.bincount(alone)[alone] > 1).mean():.2%} of the images are taken for copies"
    )
    return originals


def at_scale(count: int, real: np.ndarray) -> str:
    """Blends of two real signatures lie as densely as real ones. Every hundredth is repeated under another digest."""
    rng, signatures = np.random.default_rng(0), np.zeros(count, SIGNATURE)
    for part in np.split(signatures, range(CHUNK, count, CHUNK)):
        (one, other), weights = real[rng.integers(len(real), size=(2, len(part)))], rng.random(len(part))
        for name in ("thumbnail", "colour"):
            part[name] = (one[name].T * weights + other[name].T * (1 - weights)).T
        part["side"], part["phash"] = one["side"], rng.integers(2**63, size=len(part))
        part[1::100] = part[::100][: len(part[1::100])]
        part["digest"] = rng.integers(2**63, size=len(part))
    began = time.perf_counter()
    found = find_copies(signatures)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    repeats = (found[::100] == found[1::100]).mean()
    return f"{count:,} images: {seconds:.0f} s, {peak:.2f} GB, {repeats:.1%} of repeats found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--scale", type=int, nargs="*", default=[])
    options = parser.parse_args()
    real = np.concatenate([planted(folder) for folder in options.folders])
    for count in options.scale:
        with ProcessPoolExecutor(1) as pool:  # for a peak of its own
            print(pool.submit(at_scale, count, real).result(), flush=True)


if __name__ == "__main__":
    main()
