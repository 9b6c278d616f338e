"""Start-up time and memory for long lists, and what hostile files cost: python -m benchmarks.scale"""

import argparse
import multiprocessing
import resource
import struct
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from selfsight.benchmarks.measure import scratch_folder
from selfsight.data.loading.sampler import Request, Sampler
from selfsight.data.loading.workers import map_in_workers
from selfsight.data.readers.layouts import open_everything, open_splits
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.errors import UserError
from selfsight.utils.settings.config_file import read_config

BATCH_SIZE = 1000


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@dataclass
class LookUp:
    """All that a loader worker does with the index. It returns the memory that is the worker's alone."""

    images: ImageSet

    def __getitem__(self, request: Request) -> int:
        assert self.images.labels is not None
        for item in request.items:
            self.images.name(item), self.images.labels[item]
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared


def measure_list(file: Path, entries: int) -> str:
    before, began = peak_bytes(), time.perf_counter()
    images = open_splits(str(file)).train
    images.fingerprint()
    sampler = Sampler(len(images), BATCH_SIZE)
    next(sampler.requests(0, 1))
    first, peak = time.perf_counter() - began, peak_bytes() - before
    began = time.perf_counter()
    open_splits(str(file)).train.fingerprint()
    again = time.perf_counter() - began
    multiprocessing.set_start_method("fork", force=True)
    with map_in_workers(LookUp(images), sampler.requests(0, min(sampler.steps_per_epoch, 1000)), workers=1) as results:
        memory = np.array(list(results)) / 2**20
    growth = memory[-1] - memory[len(memory) // 10]
    return (
        f"{entries:>10,} entries: first start {first:.1f} s, restart {again:.1f} s, peak {peak / entries:.0f} bytes an "
        f"entry; a worker grows by {growth:.1f} MB over {len(memory) * BATCH_SIZE:,} reads"
    )


def measure_refusals(folder: Path) -> str:
    Image.new("L", (8, 8)).save(folder / "huge.jpg")
    small = (folder / "huge.jpg").read_bytes()
    (folder / "huge.jpg").write_bytes(
        small.replace(b"\x08\x00\x08\x00\x08", b"\x08" + struct.pack(">HH", 50_000, 50_000))
    )
    aliases = "".join(f"k{n}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(40))
    (folder / "bomb.yaml").write_text(f"seed: &a0 1\n{aliases}")
    image, lines = open_everything(str(folder / "huge.jpg")), []
    for title, work in (
        ("50,000 × 50,000 image", lambda: image.decode(0)),
        ("nested aliases", lambda: read_config(folder / "bomb.yaml")),
    ):
        before, began = peak_bytes(), time.perf_counter()
        try:
            work()
            lines.append(f"{title}: NOT refused")
        except UserError:
            growth = (peak_bytes() - before) / 2**20
            lines.append(f"{title}: refused in {time.perf_counter() - began:.3f} s, memory + {growth:.1f} MB")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", type=int, default=[1_000_000, 10_000_000])
    sizes = parser.parse_args().entries
    # A new process for each measurement, since a peak never comes down.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with scratch_folder() as scratch, fresh:
        for entries in sizes:
            file = scratch / f"{entries}.csv"
            with file.open("w") as stream:  # paths of 60 characters
                stream.writelines(f"images/class_{n % 1000:04d}/{n:038d}.jpg,{n % 1000}\n" for n in range(entries))
            print(fresh.submit(measure_list, file, entries).result(), flush=True)
        print(fresh.submit(measure_refusals, scratch).result())


if __name__ == "__main__":
    main()
