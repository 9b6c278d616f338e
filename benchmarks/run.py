"""Measure selfsight beside its references: python -m benchmarks.run [NAME ...] --root PHOTOS --json FILE"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from selfsight.benchmarks import features, loaders, steps
from selfsight.benchmarks.measure import Bench, Result, scratch_folder
from selfsight.benchmarks.overheads import OVERHEADS
from selfsight.benchmarks.probe import probe
from selfsight.utils.cluster.device import Compute


def time_to_help(bench: Bench) -> Result:
    def show_help(script: Path) -> None:
        subprocess.run([sys.executable, script, "--help"], check=True, capture_output=True)

    scripts = sorted(Path(__file__).resolve().parents[1].glob("main_*.py"))
    return {
        "seconds": max(
            statistics.median(bench.seconds(partial(show_help, script)) for _ in range(5)) for script in scripts
        )
    }


BENCHMARKS: dict[str, tuple[Callable[[Bench], Result], float | None]] = {  # name: the work, and its target ratio
    "loader": (loaders.loader, 2.2),
    "loader_packed": (loaders.loader_packed, 5),
    "loader_raw": (loaders.loader_raw, 10),
    "loader_moco": (loaders.loader_moco, 2),
    "loader_dinov2": (loaders.loader_dinov2, 2),
    "loader_finetune": (loaders.loader_finetune, 1.5),
    "mae": (partial(steps.compare_steps, name="mae"), 1.1),
    "mae_cross": (partial(steps.compare_steps, name="mae_cross"), 1.5),
    "spark": (partial(steps.compare_steps, name="spark"), 1.6),
    "moco": (partial(steps.compare_steps, name="moco"), 1.05),
    "fastmim": (partial(steps.compare_steps, name="fastmim"), 1.6),
    "dinov2": (partial(steps.compare_steps, name="dinov2"), 1.2),
    "dinov2_drop_path": (partial(steps.compare_steps, name="dinov2_drop_path"), 1.2),
    "distill": (partial(steps.compare_steps, name="distill"), None),
    "probe": (probe, 100),
    "features": (features.features, 1.2),
}
EXTRAS: dict[str, Callable[[Bench], Result]] = {
    **{name: partial(steps.compare_steps, name=name) for name in ("data2vec", "lejepa", "infonce")},
    "frozen_trunk": steps.frozen_trunk,
    "loop": steps.loop_overhead,
    "help": time_to_help,
    "features_by_default": features.features_by_default,
    **OVERHEADS,
    **{f"profile_{name}": partial(steps.profile_step, name=name) for name in steps.CONTESTS},
}
NOTES = {
    "mae_cross": "another objective than the reference's",
    "fastmim": "another objective than the reference's, on 128 pixels against its 224",
    "probe": "reference: one epoch of one learning rate, times 240",
}
HEADING = f"{'':26}{'ours':>9}{'reference':>11}{'ratio':>8}  {'range':18}target   (images/s)"


def describe(name: str, result: Result, target: float | None = None) -> str:
    details = [
        f"{key} {value:.4g}" for key, value in result.items() if key not in ("ours", "reference", "ratio", "spread")
    ]
    if "ratio" not in result:
        own = f"{result['ours']:9.2f}  " if "ours" in result else ""
        return f"{name:26}{own}{', '.join(details)}"
    verdict = f"{target:g} {'met' if result['ratio'] >= target else 'MISSED'}" if target else ""
    spread = "{:.2f} to {:.2f}".format(*result["spread"])
    line = f"{name:26}{result['ours']:9.2f}{result['reference']:11.2f}{result['ratio']:8.2f}  {spread:18}{verdict}"
    return line + "".join(f"\n    {text}" for text in (NOTES.get(name), ", ".join(details)) if text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*BENCHMARKS, *EXTRAS]))
    parser.add_argument("--root", type=Path, required=True, help="a folder of JPEG photos, such as ImageNet's")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch_size", type=int, default=8, help="of the training steps")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - BENCHMARKS.keys() - EXTRAS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join([*BENCHMARKS, *EXTRAS])}")
    if not options.root.is_dir():
        parser.error(f"--root {options.root} is not a folder")

    results = {}
    print(HEADING)
    with scratch_folder() as scratch:
        bench = Bench(options.root, scratch, Compute(torch.device("cpu")), options.rounds, options.batch_size)
        for name in options.names or [*BENCHMARKS, "loop", "help"]:
            work, target = BENCHMARKS.get(name) or (EXTRAS[name], None)
            try:
                results[name] = work(bench)
            except ModuleNotFoundError as error:
                parser.error(f'{name} needs {error.name}. Run: pip install -e ".[benchmarks]"')
            print(describe(name, results[name], target), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
