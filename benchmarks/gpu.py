"""The benchmarks that need a GPU, offline: python -m benchmarks.gpu [--root PHOTOS] [--json FILE]

The GPU's tests are a command of their own: python -m benchmarks.gpu tests
"""

import argparse
import gc
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import torch
from PIL import Image

from selfsight.benchmarks import references
from selfsight.benchmarks.loaders import as_class_folders, packed
from selfsight.benchmarks.measure import MEAN, STD, Bench, Result, scratch_folder
from selfsight.benchmarks.overheads import OVERHEADS
from selfsight.benchmarks.run import HEADING, describe
from selfsight.benchmarks.steps import CONTESTS, compare_steps, frozen_trunk, one_batch
from selfsight.data.readers.builtin import open_built_in
from selfsight.models.encoders.build import Encoder, EncoderSpec, build_encoder
from selfsight.models.weights.export import Preparation, Trained, write_timm
from selfsight.utils.cluster.device import choose_compute
from selfsight.utils.cluster.ranks import RankInfo
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.settings.training_flags import HardwareFlags
from selfsight.utils.training.flops import flop_counter

TARGETS = {"mae_epoch_compiled": 2.5, "mae_compiled_to_eager": 1.4, "mae_compiled_to_compiled": 1.0}  # on an H100
PACKED_TARGET = 0.5  # of the measured bf16 rate, for MAE ViT-B from packed data
ROOT = Path(__file__).resolve().parents[1]


def make_photos(folder: Path, count: int = 128) -> Path:
    """Generated images with the size of ImageNet's files, 500 × 375 and about 110 kB, for when there is no --root."""
    pixels, rng = open_built_in("sample").train.source.pixels, np.random.default_rng(0)  # type: ignore[attr-defined]
    folder.mkdir()
    for number in range(count):
        tiles = pixels[rng.integers(len(pixels), size=(3, 6, 8)), :, :, 0]  # (colour, rows, columns, 28, 28)
        mosaic = tiles.transpose(1, 3, 2, 4, 0).reshape(168, 224, 3)
        Image.fromarray(mosaic).resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=92)
    return folder


def exported(encoder: Encoder, spec: EncoderSpec, folder: Path) -> str:
    folder.mkdir(exist_ok=True)
    write_timm(Trained(encoder, spec, Preparation(MEAN, STD)), folder)
    return str(folder)


def compare_epochs(
    bench: Bench, name: str, *, steps: int, compiled: bool = False, encoding: str | None = None
) -> Result:
    """Files to updated weights, by main_pretrain.py itself with its own defaults. The reference reads the JPEG folder.

    Both are timed in their second epoch, when the workers run and the step is compiled.
    """
    contest = CONTESTS[name]
    bench = contest.fitted(bench)
    folder, output = as_class_folders(bench, steps * bench.batch_size), bench.scratch / "run"
    flags = ["--method", contest.method, "--model", contest.model, "--device", bench.compute.device.type]
    for flag, value in contest.chosen.items():
        flags += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    flags += f"--batch_size {bench.batch_size} --grad_accumulate 1 --max_epoch 2 --knn_images 0 --overwrite".split()
    flags += ["--root", str(packed(bench, folder, encoding) if encoding else folder), "--output_dir", str(output)]
    for teacher in contest.teachers():
        flags += ["--teacher", exported(teacher.network["encoder"], teacher.spec, bench.scratch / "teacher")]
    if "train_blocks" in contest.chosen:  # a trunk is frozen only if it has weights, and random ones take as long
        flags += ["--pretrained", exported(build_encoder(contest.spec), contest.spec, bench.scratch / "start")]
        flags += ["--cache_gb", "0"]  # a GPU's default, and what the count of operations below assumes
    if compiled:
        flags.append("--compile")
    subprocess.run([sys.executable, ROOT / "main_pretrain.py", *flags], check=True, stdout=subprocess.DEVNULL)
    line, method = read_metrics(output)[-1], contest.build()
    flops = flop_counter(method)(one_batch(bench, contest.view(method)))
    result = {
        "ours": line["images_per_s"],
        "ours_data_wait": line["data_wait"],
        "ours_fraction_of_matrix_rate": line["images_per_s"] * flops / bench.matrix_rate(),
    }
    if encoding or not (reference_step := contest.reference_step_if_installed(bench, method)):
        return result

    device, workers = bench.compute.device, max(joblib.cpu_count() - 1, 1)
    transform = (
        references.MoCoViews() if method.views == "two" else references.crop_transform(contest.recipe["crop_min"])
    )
    if method.views == "multi_crop":
        transform = references.multi_crop_transform()
    loader = references.image_folder_loader(folder, transform, bench.batch_size, workers, pin=device.type == "cuda")

    def epoch() -> None:
        for images, _ in loader:
            reference_step(
                *(view.to(device, non_blocking=True) for view in (images if isinstance(images, list) else [images]))
            )

    epoch()
    reference = steps * bench.batch_size / bench.seconds(epoch)
    return result | {
        "reference": reference,
        "ratio": result["ours"] / reference,
        "spread": [result["ours"] / reference] * 2,
    }


def plan(steps: int) -> dict[str, Callable[[Bench], Result]]:
    """The most wanted first, in case the time runs out."""
    epochs = partial(compare_epochs, steps=steps)
    return {
        "mae": partial(compare_steps, name="mae"),
        "mae_compiled_to_eager": partial(compare_steps, name="mae", compiled=True),
        "mae_epoch_compiled": partial(epochs, name="mae", compiled=True),
        "mae_epoch_packed": partial(epochs, name="mae", compiled=True, encoding="jpeg"),
        **{name: partial(compare_steps, name=name) for name in CONTESTS if name != "mae"},
        "frozen_trunk": frozen_trunk,
        "save": OVERHEADS["save"],
        "muon_vit_b": OVERHEADS["muon_vit_b"],
        "mae_compiled_to_compiled": partial(compare_steps, name="mae", compiled=True, reference_compiled=True),
        **{f"{name}_epoch": partial(epochs, name=name) for name in CONTESTS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(["tests", *plan(0)]))
    parser.add_argument("--root", type=Path, help="a folder of JPEG photos (default: made from the bundled sample)")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=48, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=7, help="begin nothing new after this long")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out this script")
    options = parser.parse_args()
    if unknown := set(options.names) - {"tests", *plan(0)}:
        parser.error(f"there is no benchmark {min(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. The CPU's benchmarks are: python -m benchmarks.run")

    deadline, failed = time.monotonic() + 60 * options.minutes, []
    if "tests" in options.names:
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"]
        failed += ["tests"] * bool(subprocess.run(tests, cwd=ROOT).returncode)
    compute, results = choose_compute(HardwareFlags(options.device), RankInfo()), {}
    print(f"{compute}; {joblib.cpu_count()} cores; torch {torch.__version__}; batch {options.batch_size}\n{HEADING}")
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
                if name == "mae_epoch_packed":
                    is_met = results[name]["ours_fraction_of_matrix_rate"] >= PACKED_TARGET
                    print(f"    target: {PACKED_TARGET:.0%} of the matrix rate, {'met' if is_met else 'MISSED'}")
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
