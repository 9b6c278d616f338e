"""From unlabelled images and 100 labels to a model: python -m scripts.quickstart

It takes the README's path on the bundled images, with an encoder that it pre-trains itself, so it needs no download.
"""

import contextlib
import csv
import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

from selfsight import main_finetune, main_pretrain
from selfsight.data.readers.builtin import open_built_in
from selfsight.data.sets.image_set import ImageSet
from selfsight.tools import pick

FOLDER, LABELS = Path("weights/quickstart"), 100
UNTRAINED = "random -m vit_nano --img_size 28 --patch_size 7 --img_dim 1 --mean 0.286 --std 0.353 --pool avg"
PROGRAMS: dict[str, Callable[[Sequence[str]], None]] = {
    "main_pretrain.py": main_pretrain.main,
    "-m tools.pick": pick.main,
    "main_finetune.py": main_finetune.main,
}


def run(program: str, flags: str) -> None:
    """In this process, so that torch is imported only once."""
    print(f"\n$ python {program} {flags}", flush=True)
    PROGRAMS[program]([*shlex.split(flags), "--num_workers", "0", "--overwrite"])


def class_names(images: ImageSet) -> list[str]:
    assert images.labels is not None
    return [images.classes[label].replace("/", " or ") for label in images.labels]  # each will name a folder


def write_images(images: ImageSet, folders: Sequence[str]) -> None:
    for item, folder in enumerate(folders):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images.decode(item).pixels[..., 0]).save(f"{folder}/{item}.png")


def fill_in(picks: str, labelled: str, names: Sequence[str]) -> list[int]:
    """Takes the user's part, with the labels that the images were published with. Returns the images' numbers."""
    with open(picks, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    items = [int(Path(row["path"]).stem) for row in rows]
    with open(labelled, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": names[item]} for row, item in zip(rows, items, strict=True))
    return items


def train(name: str, weights: str) -> float:
    """The accuracy on the test images."""
    data = "--root labelled.csv --unlabelled unlabelled --test_root test"
    run("main_finetune.py", f"--config few_labels {data} --pretrained {weights} --output_dir {name}")
    return json.loads(Path(name, "scores.json").read_text())["test"]["acc1"]["value"]


def accuracy_of_pixels(pool: ImageSet, items: Sequence[int], test: ImageSet) -> float:
    """Of logistic regression, at the penalty that suits the test images best, so that it is hard to beat."""

    def pixels(images: ImageSet, chosen: Sequence[int]) -> np.ndarray:
        return np.stack([images.decode(item).pixels.ravel() for item in chosen]) / 255

    known, unknown = pixels(pool, items), pixels(test, range(len(test)))
    labels = np.array(class_names(pool))[items]
    models = (LogisticRegression(C=C, max_iter=1000).fit(known, labels) for C in (0.01, 0.1, 1, 10, 100))
    return 100 * max(model.score(unknown, class_names(test)) for model in models)


def compare(pool: ImageSet, test: ImageSet) -> dict[str, float]:
    write_images(pool, ["unlabelled"] * len(pool))
    write_images(test, [f"test/{name}" for name in class_names(test)])
    run("main_pretrain.py", "--config small_fast --output_dir pretrain")
    run("-m tools.pick", f"--root unlabelled --pretrained pretrain/encoder --count {LABELS} --output to_label.csv")
    items = fill_in("to_label.csv", "labelled.csv", class_names(pool))
    return {
        "A linear model on the pixels": accuracy_of_pixels(pool, items, test),
        "The untrained encoder": train("untrained", UNTRAINED),
        "The pre-trained encoder": train("model", "pretrain/encoder"),
    }


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    sample = open_built_in("sample")
    assert sample.val is not None
    with contextlib.chdir(FOLDER):
        accuracies = compare(sample.train, sample.val)

    print(f"\nAccuracy on {len(sample.val):,} test images, from the same {LABELS} labels:")
    for title, accuracy in accuracies.items():
        print(f"  {title:30}{accuracy:5.1f}%")
    print(f"\nThe commands above ran in {FOLDER}. The model is {FOLDER}/model/checkpoint_best.pth.")


if __name__ == "__main__":
    main()
