"""Time to a given quality, through the real scripts: python -m benchmarks.race --root DATA --json FILE

The authors' MAE with AdamW, at the best of three learning rates, runs against a recipe. DATA needs labels.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import joblib
import torch

from selfsight import main_pretrain
from selfsight.benchmarks.race_runs import (
    BASELINE_BATCH,
    BASELINE_EPOCHS,
    MODELS,
    Entry,
    Runner,
    baseline,
    recipe_entry,
)
from selfsight.data.readers.layouts import open_splits
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types

LEARNING_RATES = {"cpu": [3e-3, 6e-3, 1.2e-2], "cuda": [5e-4, 1.5e-3, 4.5e-3]}
SCORES = {"probe": "Linear probe", "finetune": "Few-label fine-tuning"}
Point = dict[str, Any]  # one budget: its epochs, its seconds, and each seed's scores


@dataclass
class Race:
    runner: Runner
    recipe: str
    learning_rates: Sequence[float]
    budgets: Sequence[float]
    seeds: Sequence[int]
    jobs: int
    baseline_epochs: int = BASELINE_EPOCHS

    def run(self) -> dict[str, Any]:
        probes = self.tune_baseline()
        best = max(probes, key=probes.__getitem__)
        recipe = recipe_entry(self.recipe)
        lanes = {
            "untrained": [Entry("untrained", (), 0, 0)],
            "baseline": [baseline(best, count) for count in self.lengths(self.baseline_epochs)],
            "recipe": [replace(recipe, epochs=count) for count in self.lengths(recipe.epochs)],
        }
        curves = self.measure(lanes)
        # A recipe that falls short trains for longer, until it is there or has used up the baseline's time.
        while not speed_up(curves["baseline"], curves["recipe"], "probe") and self.has_time_left(curves):
            last = lanes["recipe"][-1]
            lanes["recipe"].append(replace(last, epochs=math.ceil(1.25 * last.epochs)))
            curves = self.measure(lanes)
        return {
            "recipe": self.recipe,
            "model": " ".join(self.runner.model),
            "clock": self.runner.clock,
            "seeds": list(self.seeds),
            "timed_seeds": list(self.timed_seeds),
            "baseline_probe_by_lr": {f"{rate:g}": score for rate, score in probes.items()},
            "baseline_lr": best,
            "curves": curves,
            "speed_up": {score: speed_up(curves["baseline"], curves["recipe"], score) for score in SCORES},
        }

    @property
    def timed_seeds(self) -> Sequence[int]:
        """These run with nothing beside them."""
        return self.seeds if self.jobs == 1 else self.seeds[:1]

    def measure(self, lanes: dict[str, list[Entry]]) -> dict[str, list[Point]]:
        entries = [entry for lane in lanes.values() for entry in lane]
        for seed in self.timed_seeds:  # by length, so that a slow spell of the machine meets both sides
            for entry in sorted(entries, key=lambda entry: entry.epochs):
                self.runner.pretrain(entry.with_seed(seed), timed=True)
        self.score_all([entry.with_seed(seed) for entry in entries for seed in self.seeds])
        return {name: [self.point(entry) for entry in lane] for name, lane in lanes.items()}

    def has_time_left(self, curves: dict[str, list[Point]]) -> bool:
        return 1.25 * curves["recipe"][-1]["seconds"] < curves["baseline"][-1]["seconds"]

    def tune_baseline(self) -> dict[float, float]:
        seed = self.seeds[-1]
        entries = {rate: baseline(rate, self.baseline_epochs).with_seed(seed) for rate in self.learning_rates}
        if self.jobs == 1:  # these have the machine alone then, so the best one need not run again to be timed
            for entry in entries.values():
                self.runner.pretrain(entry, timed=True)
        with ThreadPoolExecutor(self.jobs) as pool:
            return dict(zip(entries, pool.map(self.runner.probe, entries.values()), strict=True))

    def lengths(self, epochs: int) -> list[int]:
        return sorted({max(round(budget * epochs), 1) for budget in self.budgets})

    def score_all(self, entries: list[Entry]) -> None:
        longest_first = sorted(entries, key=lambda entry: -entry.epochs)
        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(lambda entry: (self.runner.probe(entry), self.runner.finetune(entry)), longest_first))

    def point(self, entry: Entry) -> Point:
        runs = [entry.with_seed(seed) for seed in self.seeds]
        return {
            "epochs": entry.epochs,
            "seconds": statistics.mean(self.runner.pretrain(run, timed=True) for run in runs[: len(self.timed_seeds)]),
            "probe": [self.runner.probe(run) for run in runs],
            "finetune": [self.runner.finetune(run) for run in runs],
        }


def speed_up(baseline: list[Point], recipe: list[Point], score: str) -> float | None:
    """The baseline's whole time, over the time in which the recipe reaches its mean score. None if it never does.

    Between two budgets that time is interpolated on a straight line, which errs against the recipe, since accuracy
    rises ever more slowly.
    """
    goal = statistics.mean(baseline[-1][score])
    curve = [(point["seconds"], statistics.mean(point[score])) for point in recipe]
    if curve[0][1] >= goal:
        return baseline[-1]["seconds"] / curve[0][0]
    for (start, below), (end, reached) in pairwise(curve):
        if reached >= goal:
            return baseline[-1]["seconds"] / (start + (end - start) * (goal - below) / (reached - below))
    return None


def describe(result: dict[str, Any]) -> str:
    lines = [f"{'':10}{'epochs':>7}{result['clock']:>13}" + "".join(f"{title:>24}" for title in SCORES.values())]
    for name, curve in result["curves"].items():
        for point in curve:
            cells = (f"{statistics.mean(point[s]):.1f} ({min(point[s]):.1f} to {max(point[s]):.1f})" for s in SCORES)
            lines.append(f"{name:10}{point['epochs']:7}{point['seconds']:13.0f}" + "".join(f"{c:>24}" for c in cells))
    lines.append(f"Baseline: --base_lr {result['baseline_lr']:g}, the best of {result['baseline_probe_by_lr']}")
    for score, ratio in result["speed_up"].items():
        verdict = f"reaches the baseline {ratio:.2f}× as soon" if ratio else "does not reach the baseline"
        lines.append(f"{SCORES[score]}: {result['recipe']} {verdict}")
    return "\n".join(lines)


def draw(result: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure, curves = Figure(figsize=(9, 3.4), layout="constrained"), result["curves"]
    labels = {"baseline": "MAE with AdamW, tuned", "recipe": Path(recipe_entry(result["recipe"]).flags[1]).stem}
    for axes, (score, title) in zip(figure.subplots(1, 2), SCORES.items(), strict=True):
        for (name, label), colour in zip(labels.items(), ("dimgrey", "tab:blue"), strict=True):
            points = curves["untrained"] + curves[name]
            seconds, seeds = [point["seconds"] for point in points], [point[score] for point in points]
            axes.plot(seconds, list(map(statistics.mean, seeds)), "o-", color=colour, label=label)
            axes.fill_between(seconds, list(map(min, seeds)), list(map(max, seeds)), color=colour, alpha=0.2, lw=0)
        axes.axhline(statistics.mean(curves["baseline"][-1][score]), color="dimgrey", linestyle=":")
        axes.set(title=title, xlabel=f"Pre-training, {result['clock']}", ylabel="Top-1 accuracy (%)")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=100)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--root", required=True, help="labelled images, in any layout that the scripts read")
    add("--json", type=Path, help="write the results here, and their picture beside it as .png")
    add(
        "--recipe",
        default="race_fast",
        help="the --config that runs against the baseline; in quotes, with flags after it (default: %(default)s)",
    )
    add("--baseline_epochs", type=types.positive_count, default=BASELINE_EPOCHS, help="(default: %(default)s)")
    add("--device", choices=list(MODELS), help="(default: cuda if there is a GPU)")
    add("--model_flags", help=f"in quotes (default: {MODELS['cpu']}; on a GPU, {MODELS['cuda']})")
    add(
        "--learning_rates", type=types.positive, nargs="+", help=f"the baseline's --base_lr (default: {LEARNING_RATES})"
    )
    add("--budgets", type=types.positive, nargs="+", default=[0.3, 1], help="parts of each side's epochs (%(default)s)")
    add("--seeds", type=types.count, nargs="+", default=[0, 1, 2], help="(default: %(default)s)")
    add(
        "--labels",
        type=types.positive_count,
        default=500,
        help="labelled images for fine-tuning (default: %(default)s)",
    )
    add(
        "--jobs",
        type=types.positive_count,
        help="untimed runs at once; above 1, only the first seed is timed (default: the cores)",
    )
    add("--output_dir", type=Path, help="keep the runs here, so that the same command goes on after a stop")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(argv)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        train = open_splits(options.root).train
        model = tuple((options.model_flags or MODELS[device]).split())
        recipe = recipe_entry(options.recipe)
        sources = main_pretrain.build_parser().parse([*model, *recipe.flags])
        import matplotlib  # noqa: F401  (so that an hour's race does not end without its picture)
    except UserError as error:
        parser.error(str(error).replace("--config", "--recipe"))
    except ModuleNotFoundError:
        parser.error('the picture needs matplotlib. Run: pip install -e ".[benchmarks]"')
    if train.labels is None:
        parser.error(f"the race is judged on labels. {train.why_unlabelled}")
    recipe_batch = (sources["batch_size"] or 256) * (sources["grad_accumulate"] or 1)
    if len(train) < (batch := max(BASELINE_BATCH, recipe_batch)):
        parser.error(f"the race takes batches of {batch}, and {options.root} has {len(train)} training images")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --device cpu")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(options.output_dir or Path(scratch), options.root, model, device, len(train), options.labels)
        jobs = options.jobs or (joblib.cpu_count() if device == "cpu" else 1)
        rates = options.learning_rates or LEARNING_RATES[device]
        with runner.stopping_on_sigterm():
            race = Race(runner, options.recipe, rates, options.budgets, options.seeds, jobs, options.baseline_epochs)
            result = race.run()
    print(describe(result))
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n")
        draw(result, options.json.with_suffix(".png"))


if __name__ == "__main__":
    main()
