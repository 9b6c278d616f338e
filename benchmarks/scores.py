"""Whether the scores of few labels hold on other images: python -m benchmarks.scores SET SET ... --pretrained WEIGHTS

Each SET has train/ and val/ with class folders. Labels are drawn from train/, and no run ever sees val/.
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

import selfsight
from selfsight import main_finetune, main_lincls
from selfsight.data.readers.layouts import open_splits
from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.spreadsheet import write_csv

BINS, STRANGERS = 10, 150  # the second of each other set


def calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(bins))


def trial(train: ImageSet, val: ImageSet, others: list[ImageSet], options: argparse.Namespace) -> dict[str, float]:
    assert train.labels is not None and val.labels is not None
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rows = [(train.name(item), train.classes[label]) for item, label in enumerate(train.labels)]
        write_csv(Path(folder, "labels.csv"), ("path", "label"), rows)
        flags = [f"--root={folder}/labels.csv", f"--output_dir={folder}/run", f"--pretrained={options.pretrained}"]
        flags += [f"--img_size={options.img_size}", "--num_workers=0"]
        if options.fine_tune:
            main_finetune.main([*flags, "--config=few_labels"])
        else:
            main_lincls.main(flags)
        score = json.loads(Path(folder, "run", "scores.json").read_text())["cross_validation"]["acc1"]
        model = selfsight.load(f"{folder}/run/checkpoint_best.pth")
        own, *foreign = (list(model.run(images, embeds=False, workers=0)) for images in (val, *others))
    chances = np.concatenate([result.values for result in own])
    is_right = np.array(model.classes)[chances.argmax(1)] == np.array(val.classes)[val.labels]
    marked = [100 * np.concatenate([np.asarray(part.unfamiliar) for part in parts]).mean() for parts in (own, *foreign)]
    return score | {
        "val": 100 * is_right.mean(),
        "holds": score["low"] <= 100 * is_right.mean() <= score["high"],
        "ece": calibration_error(chances.max(1), is_right),
        "own_unfamiliar": marked[0],
        "others_unfamiliar": min(marked[1:], default=np.nan),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--pretrained", default="hf-hub:facebook/dinov2-small")
    parser.add_argument("--img_size", type=int, default=56)
    parser.add_argument("--labels", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--fine_tune", action="store_true", help="with --config few_labels, in place of the probe")
    options = parser.parse_args()
    sets = {path.name: open_splits(str(path)) for path in options.sets}
    results = []
    for draw, (name, splits), labels in itertools.product(range(options.draws), sets.items(), options.labels):
        assert splits.val
        others = [own.val.select(own.val.spread(STRANGERS)) for own in sets.values() if own.val and own is not splits]
        items = np.sort(np.random.RandomState([labels, draw]).permutation(len(splits.train))[:labels])
        results.append(found := trial(splits.train.select(items), splits.val, others, options))
        print(name, labels, draw, *(f"{key} {value:.3g}" for key, value in found.items()), flush=True)
    print("mean", *(f"{key} {np.mean([found[key] for found in results]):.3g}" for key in results[0]))


if __name__ == "__main__":
    main()
