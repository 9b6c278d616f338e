"""Accuracy against the number of labels, with and without selfsight: python -m benchmarks.field --root SET...

Each SET has train/ and val/ with class folders. The baseline is the frozen encoder with logistic regression.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from selfsight.benchmarks.field_runs import Encoder, FieldSet
from selfsight.data.readers.layouts import open_splits
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types

BASELINE = "frozen"
PER_CLASS, HEADLINE = (2, 5, 10, 20, 40, 100), 10  # labels for each class, on average
STEPS = {
    "four blocks": {"picks": False, "spreads": False},
    "picked": {"picks": True, "spreads": False},
    "picked and spread": {"picks": True, "spreads": True},
}


@dataclass(frozen=True)
class Curve:
    way: str
    accuracies: dict[int, list[list[float]]]  # by the number of labels: for each seed, for each draw
    seconds: float  # from the published encoder to one classifier

    def mean(self, count: int) -> float:
        return float(np.mean(self.accuracies[count]))

    def margin(self, count: int) -> float:
        """Half of the mean's 95% interval. Seeds share their draws, so only the draws count as independent."""
        by_draw = np.mean(self.accuracies[count], axis=0)
        return float(stats.sem(by_draw) * stats.t.ppf(0.975, len(by_draw) - 1)) if len(by_draw) > 1 else 0.0


def labels_to_match(baseline: Curve, accuracy: float) -> float:
    """The random labels with which the baseline reaches it, between its points on a log scale; infinity if never."""
    counts = sorted(baseline.accuracies)
    reached = np.maximum.accumulate([baseline.mean(count) for count in counts])
    return math.inf if accuracy > reached[-1] else float(np.exp(np.interp(accuracy, reached, np.log(counts))))


def measure(field: FieldSet, options: argparse.Namespace) -> Iterator[Curve]:
    """The baseline first."""
    everything, headline = len(field.train), headline_count(field)
    counts = sorted({*(min(each * len(field.train.classes), everything) for each in PER_CLASS), everything})
    start = Encoder(options.pretrained)
    encoders = {BASELINE: [start]}
    for name, flags in options.adapt:
        encoders[name] = [field.adapt(start, flags, seed) for seed in range(options.seeds)]
    for name, by_seed in encoders.items():
        features = [field.features(encoder) for encoder in by_seed]
        accuracies = {count: [field.regress(own, count, options.draws) for own in features] for count in counts}
        encoding = features[0].seconds * headline / (everything + len(field.val))
        yield Curve(name, accuracies, by_seed[0].seconds + encoding)
        if name == list(encoders)[-1] and options.step_draws:
            yield from measure_steps(field, name, by_seed[0], counts, options.step_draws)
        tunings = [(tuning, flags, False) for tuning, flags in options.fine_tune]
        if name == list(encoders)[-1] and options.whole_path:
            tunings.append(("tools.pick and few_labels", "--config few_labels", True))
        for tuning, flags, picks in tunings:
            draws = range(options.tuned_draws)
            scores, seconds = zip(
                *(field.fine_tune(by_seed[0], flags, headline, n, picks=picks) for n in draws), strict=True
            )
            yield Curve(f"{name}, {tuning}", {headline: [list(scores)]}, by_seed[0].seconds + float(np.mean(seconds)))


def measure_steps(field: FieldSet, name: str, encoder: Encoder, counts: Sequence[int], draws: int) -> Iterator[Curve]:
    """Each adds to the one before. They call what the scripts do, on features that are extracted once."""
    embedded = field.embedding(encoder)
    counts = [count for count in counts if count <= max(len(field.train) // 4, headline_count(field))]
    for step, uses in STEPS.items():
        began = time.process_time()
        accuracies = {
            count: [[field.closed_form(embedded, count, n, **uses) for n in range(draws)]] for count in counts
        }
        encoded = len(field.train) if uses["picks"] else headline_count(field)
        seconds = embedded.seconds * encoded / (len(field.train) + len(field.val))
        seconds += (time.process_time() - began) / len(counts) / draws
        yield Curve(f"{name}, {step}", accuracies, encoder.seconds + seconds)


def headline_count(field: FieldSet) -> int:
    return min(HEADLINE * len(field.train.classes), len(field.train))


def table(name: str, curves: Sequence[Curve], headline: int, device: str) -> str:
    counts = list(curves[0].accuracies)
    header = [name, *(f"{count} labels" for count in counts), f"Baseline's labels for the same at {headline}"]
    rows = [[*header, f"{'CPU' if device == 'cpu' else 'GPU'} seconds"], ["---"] * (len(header) + 1)]
    for curve in curves:
        cells = [_cell(curve, count) for count in counts]
        needed = labels_to_match(curves[0], curve.mean(headline))
        match = f"over {counts[-1]}" if math.isinf(needed) else f"{needed:.0f} ({needed / headline:.1f}×)"
        rows.append([curve.way, *cells, match, f"{curve.seconds:.0f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(curve: Curve, count: int) -> str:
    if count not in curve.accuracies:
        return ""
    return f"{curve.mean(count):.1f}" + (f" ± {margin:.1f}" if (margin := curve.margin(count)) else "")


def draw(results: dict[str, list[Curve]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(results) + 0.8, 3.4), layout="constrained")
    for axes, (name, curves) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for number, curve in enumerate(curves):
            counts, colour = list(curve.accuracies), f"C{number - 1}" if number else "dimgrey"
            means, margins = ([of(count) for count in counts] for of in (curve.mean, curve.margin))
            axes.errorbar(counts, means, margins, marker="o", markersize=4, color=colour, label=curve.way)
        axes.set(xscale="log", xlabel="Labels")
        axes.set_title(name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Accuracy (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=100)


def open_set(root: Path, options: argparse.Namespace) -> FieldSet:
    splits = open_splits(str(root))
    train, val = splits.train, splits.val
    if not val or train.labels is None or val.labels is None or len(train.classes) < 2 or train.index.tables.shards:
        raise UserError(f"{root} needs train/ and val/, each with a folder of image files for two classes or more.")
    train = train.fraction(options.most_images / len(train))
    if options.on_train:
        is_held = np.random.RandomState(0).permutation(len(train)) < len(train) // 4
        train, val = train.select(~is_held), train.select(is_held)
    return FieldSet(train, val, options.output_dir.absolute() / "runs", options.img_size, options.device)


def named_flags(text: str) -> tuple[str, str]:
    name, _, flags = text.partition("=")
    if not flags or name.startswith("-"):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=FLAGS, such as 'deeper=--config adapt --train_blocks 4'"
        )
    return name, flags


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, ways = parser.add_argument, {"type": named_flags, "nargs": "*", "metavar": "NAME=FLAGS"}
    add("--root", type=Path, nargs="+", required=True, metavar="SET", help="labelled images")
    add("--output_dir", type=Path, default=Path("runs/field"), help="for the results, and runs that a restart reuses")
    add("--pretrained", default="hf-hub:facebook/dinov2-small", help="the published encoder")
    add("--img_size", type=types.positive_count, default=112, help="the side at which every way sees the images")
    add("--adapt", default=[("adapted", "--config adapt")], help="ways to run main_pretrain.py", **ways)  # type: ignore[arg-type]
    add("--fine_tune", default=[], help="ways to run main_finetune.py on each encoder, at ten labels a class", **ways)  # type: ignore[arg-type]
    add("--whole_path", action="store_true", help="also run tools.pick, and few_labels with --unlabelled, as scripts")
    add("--seeds", type=types.positive_count, default=1, help="of each adaptation")
    add("--draws", type=types.positive_count, default=20, help="of random labels, for logistic regression")
    add("--step_draws", type=types.count, default=5, help="the first of those, for the closed-form head and its steps")
    add("--tuned_draws", type=types.positive_count, default=3, help="the same for --fine_tune and --whole_path")
    add("--most_images", type=types.positive_count, default=2400, help="a larger training set is cut down to this")
    add("--on_train", action="store_true", help="score on a quarter of train/, to choose among ways without val/")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu", help="for all")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(argv)
    roots = [root.resolve() for root in options.root]
    are_apart = len({root.name for root in roots}) == len(roots)
    results, tables = {}, []
    try:
        for name, field in [(root.name if are_apart else str(root), open_set(root, options)) for root in roots]:
            results[name] = list(measure(field, options))
            tables.append(table(name, results[name], headline_count(field), options.device))
            print(tables[-1], end="\n\n", flush=True)
    except UserError as error:
        parser.exit(1, f"ERROR: {error}\n")
    plain = {name: list(map(asdict, curves)) for name, curves in results.items()}
    (options.output_dir / "field.json").write_text(json.dumps(plain) + "\n")
    (options.output_dir / "field.md").write_text("\n\n".join(tables) + "\n", "utf-8")
    draw(results, options.output_dir / "field.png")
    print(f"± is a 95% interval over the draws. The picture: {options.output_dir / 'field.png'}", file=sys.stderr)


if __name__ == "__main__":
    main()
