"""Everything that needs a GPU, in one go and offline: python -m benchmarks.gpu [--root PHOTOS] [--json FILE]"""

import argparse
import gc
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from data.builtin import open_built_in
from utils.device import DeviceOptions, choose_compute
from utils.ranks import Place, usable_cores

from . import peers
from .loaders import as_class_folders, packed, training_batches
from .measure import Bench, Result, scratch_folder
from .run import HEADING, describe
from .steps import CONTESTS, compare_steps

TARGETS = {"mae_epoch_compiled": 2.5, "mae_compiled_to_eager": 1.4, "mae_compiled_to_compiled": 1.0}  # on an H100


def make_photos(folder: Path, count: int = 128) -> Path:
    """Stand-ins with the size of ImageNet's files, 500 × 375 and about 110 kB, for when there is no --root."""
    pixels, rng = open_built_in("sample").train.source.pixels, np.random.default_rng(0)  # type: ignore[union-attr]
    folder.mkdir()
    for number in range(count):
        tiles = pixels[rng.integers(len(pixels), size=(3, 6, 8)), :, :, 0]  # (colour, rows, columns, 28, 28)
        mosaic = tiles.transpose(1, 3, 2, 4, 0).reshape(168, 224, 3)
        Image.fromarray(mosaic).resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=92)
    return folder


def compare_epochs(
    bench: Bench, name: str, *, steps: int, compiled: bool = False, encoding: str | None = None
) -> Result:
    """Files to updated weights, with a loader worker on each core but one. The peer always reads the JPEG folder."""
    contest, device, workers = CONTESTS[name], bench.compute.device, max(usable_cores() - 1, 1)
    method, folder = contest.build(), as_class_folders(bench, steps * bench.batch_size)
    peer_step, trainer = contest.peer_step(bench, method), contest.trainer(bench, method, compiled=compiled)
    transform = peers.MoCoViews() if method.needs_two_views else peers.crop_transform(contest.recipe["crop_min"])
    loader = peers.image_folder_loader(folder, transform, bench.batch_size, workers, pin=device.type == "cuda")
    root = packed(bench, folder, encoding) if encoding else folder
    batches = training_batches(root, contest.view(method), bench.batch_size, device, workers=workers)
    waits: dict[str, list[float]] = {"ours": [], "peer": []}

    def epoch(side: str, stream: Iterator[Any], step: Callable[[Any], Any]) -> None:
        # Each side starts with empty queues, so that neither lives off batches made during the other's turn.
        step(next(stream))
        began, waited = time.perf_counter(), 0.0
        for _ in range(steps - 1):
            asked = time.perf_counter()
            batch = next(stream)
            waited += time.perf_counter() - asked
            step(batch)
        waits[side].append(waited / (time.perf_counter() - began))

    def ours() -> None:
        with batches.open(0) as stream:
            epoch("ours", stream, lambda batch: trainer.step([batch], 1))

    def step_of_peer(batch: Any) -> None:
        views = batch[0] if method.needs_two_views else batch[:1]
        peer_step(*(view.to(device, non_blocking=True) for view in views))

    result = bench.compare(ours, lambda: epoch("peer", iter(loader), step_of_peer), steps * bench.batch_size)
    return result | {f"{side}_data_wait": float(np.median(shares[1:])) for side, shares in waits.items()}


def plan(steps: int) -> dict[str, Callable[[Bench], Result]]:
    """The most wanted first, in case the time runs out."""
    epochs = partial(compare_epochs, steps=steps)
    return {
        "mae": partial(compare_steps, name="mae"),
        "mae_compiled_to_eager": partial(compare_steps, name="mae", compiled=True),
        "mae_epoch_compiled": partial(epochs, name="mae", compiled=True),
        "mae_epoch_packed": partial(epochs, name="mae", compiled=True, encoding="jpeg"),
        **{name: partial(compare_steps, name=name) for name in CONTESTS if name != "mae"},
        "mae_compiled_to_compiled": partial(compare_steps, name="mae", compiled=True, peer_compiled=True),
        **{f"{name}_epoch": partial(epochs, name=name) for name in CONTESTS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(["tests", *plan(0)]))
    parser.add_argument("--root", type=Path, help="a folder of JPEG photos (default: made from the bundled sample)")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=48, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=8.5, help="begin nothing new after this long")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out this script")
    options = parser.parse_args()
    if unknown := set(options.names) - {"tests", *plan(0)}:
        parser.error(f"there is no benchmark {min(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. The CPU's benchmarks are: python -m benchmarks.run")

    deadline, failed = time.monotonic() + 60 * options.minutes, []
    if not options.names or "tests" in options.names:
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"]
        failed += ["tests"] * bool(subprocess.run(tests, cwd=Path(__file__).resolve().parents[1]).returncode)
    compute, results = choose_compute(DeviceOptions(options.device), Place()), {}
    print(f"{compute}; {usable_cores()} cores; torch {torch.__version__}; batch {options.batch_size}\n{HEADING}")
    with scratch_folder() as scratch:
        photos = options.root or make_photos(scratch / "made")
        bench = Bench(photos, scratch, compute, options.rounds, options.batch_size)
        for name, work in plan(options.steps).items():
            if options.names and name not in options.names:
                continue
            if time.monotonic() > deadline:
                print(f"{name:26}not run: out of time. Name it to run it alone.")
                continue
            try:
                results[name] = work(bench)
                print(describe(name, results[name], TARGETS.get(name)), flush=True)
            except ModuleNotFoundError as error:
                print(f"{name:26}not run: its peer needs {error.name}")
            except Exception:  # time on a GPU is scarce: go on to the others
                traceback.print_exc()
                failed.append(name)
            gc.collect()
            torch.cuda.empty_cache()
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
