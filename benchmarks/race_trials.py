"""Chooses what to race, on the training images alone: python -m benchmarks.race_trials --root DATA RECIPE ...

Each trial pre-trains as benchmarks.race does, and is scored by a cross-validated probe. A race with the same
--output_dir takes over the runs that it needs.
"""

import argparse
import csv
import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from selfsight.benchmarks.race_runs import BASELINE_EPOCHS, MODELS, Runner, baseline, recipe_entry
from selfsight.data.readers.layouts import open_splits
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.atomic import atomic_file
from selfsight.utils.errors import UserError
from selfsight.utils.settings import types


def list_training_images(train: ImageSet, folder: Path) -> Path:
    """In a table: a --root of their own, beside which the probe finds no validation image."""
    if train.labels is None:
        raise UserError(f"trials are judged on labels. {train.why_unlabelled}")
    if not os.path.isfile(train.name(0)):
        raise UserError("trials need images that are files. Give a folder of classes, or a table of paths")
    rows = [(os.path.abspath(train.name(item)), train.classes[label]) for item, label in enumerate(train.labels)]
    text = io.StringIO()
    csv.writer(text).writerows([("path", "label"), *rows])
    content = os.fsencode(text.getvalue())
    table = folder / f"training_images-{hashlib.sha256(content).hexdigest()[:8]}.csv"
    if not table.exists():  # else another process with other trials may be reading it
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(table) as file:
            file.write_bytes(content)
    return table


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("recipes", nargs="*", metavar="RECIPE", help='a --config, or "CONFIG FLAGS" in quotes')
    add("--root", required=True, help="labelled image files. No validation or test image is scored")
    add("--output_dir", type=Path, required=True, help="keeps the runs; none is made twice")
    add(
        "--baseline_lr",
        type=types.positive,
        action="append",
        default=[],
        help="also try the baseline at this --base_lr",
    )
    add("--baseline_epochs", type=types.positive_count, default=BASELINE_EPOCHS, help="(default: %(default)s)")
    add("--seed", type=types.count, default=0)
    add("--device", choices=list(MODELS), help="(default: cuda if there is a GPU)")
    add("--model_flags", help="as in benchmarks.race")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(argv)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    trials = {f"baseline at {rate:g}": baseline(rate, options.baseline_epochs) for rate in options.baseline_lr}
    try:
        trials |= {recipe: recipe_entry(recipe) for recipe in options.recipes}
        train = open_splits(options.root).train
        table = list_training_images(train, options.output_dir)
    except UserError as error:
        parser.error(str(error))
    if not trials:
        parser.error("there is nothing to try. Give a RECIPE, or --baseline_lr")

    model = tuple((options.model_flags or MODELS[device]).split())
    runner = Runner(options.output_dir, options.root, model, device, len(train))
    with runner.stopping_on_sigterm():
        for title, trial in trials.items():
            entry = trial.with_seed(options.seed)
            seconds, probe = runner.pretrain(entry, timed=True), runner.cross_validated_probe(entry, table)
            print(f"Probe {probe:.1f} after {entry.epochs} epochs, {seconds:.0f} {runner.clock}: {title}", flush=True)


if __name__ == "__main__":
    main()
