"""The work of the field benchmark on one set. Each run is a real script, and is made once."""

import csv
import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import selfsight
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.views.transforms import WHOLE_VIEW
from selfsight.utils.atomic import atomic_file
from selfsight.utils.errors import UserError
from selfsight.utils.few_labels.embedding import FITTED_IMAGES, Embedding, Projection
from selfsight.utils.few_labels.picking import pick
from selfsight.utils.few_labels.spreading import Spreader
from selfsight.utils.settings.config_file import find_config
from selfsight.utils.setup.inputs import centre_view
from selfsight.utils.spreadsheet import write_csv
from selfsight.utils.supervised.label_round import block_encoder
from selfsight.utils.text import read_lines

STRENGTHS, TUNING_DRAWS = (10, 100, 1000), 3  # logistic regression's C, on features of unit length


class Encoder(NamedTuple):
    weights: str
    seconds: float = 0.0  # that it took to make


class Features(NamedTuple):
    train: np.ndarray
    val: np.ndarray
    seconds: float


class Embedded(NamedTuple):
    spreader: Spreader
    val: np.ndarray
    seconds: float


@dataclass(frozen=True)
class FieldSet:
    train: ImageSet
    val: ImageSet
    folder: Path
    img_size: int
    device: str

    @property
    def labels(self) -> np.ndarray:
        assert self.train.labels is not None
        return self.train.labels

    def draw(self, count: int, number: int) -> np.ndarray:
        """Random items of the training set, of two classes at least. A smaller draw is part of every larger one."""
        order = np.random.RandomState(number).permutation(len(self.train))
        other = int(np.argmax(self.labels[order] != self.labels[order[0]]))
        order[[1, other]] = order[[other, 1]]
        return np.sort(order[:count])

    def adapt(self, start: Encoder, flags: str, seed: int) -> Encoder:
        """On the training images, without their labels."""
        run = self._place("adapt", start.weights, flags, seed, _recipe_in(flags))
        own = [f"--root={self._unlabelled()}", f"--pretrained={start.weights}", f"--seed={seed}", *shlex.split(flags)]
        return Encoder(str(run / "encoder"), self._script("main_pretrain", run, own))

    def features(self, encoder: Encoder) -> Features:
        def extract() -> dict[str, np.ndarray]:
            model = selfsight.load(encoder.weights, device=self.device, img_size=self.img_size, **WHOLE_VIEW)
            return {"train": model.embed(_names(self.train)), "val": model.embed(_names(self.val))}

        found = self._once(self._place("features", encoder.weights), extract)
        mean = found["train"].mean(0)
        return Features(normalize(found["train"] - mean), normalize(found["val"] - mean), float(found["seconds"]))

    def regress(self, features: Features, count: int, draws: int) -> list[float]:
        """The accuracy of logistic regression for each draw. Its C is chosen on training images that were not drawn."""

        def accuracy(strength: float, items: np.ndarray, images: np.ndarray, labels: np.ndarray | None) -> float:
            model = LogisticRegression(C=strength, max_iter=1000).fit(features.train[items], self.labels[items])
            return 100 * model.score(images, labels)

        def on_the_rest(strength: float) -> float:
            tried = (self.draw(min(count, len(self.train) * 4 // 5), number) for number in range(TUNING_DRAWS))
            rests = ((items, np.setdiff1d(np.arange(len(self.train)), items)) for items in tried)
            return sum(accuracy(strength, items, features.train[rest], self.labels[rest]) for items, rest in rests)

        best, numbers = max(STRENGTHS, key=on_the_rest), range(draws if count < len(self.train) else 1)
        return [accuracy(best, self.draw(count, number), features.val, self.val.labels) for number in numbers]

    def block_features(self, encoder: Encoder) -> dict[str, np.ndarray]:
        def extract() -> dict[str, np.ndarray]:
            model = selfsight.load(encoder.weights, device=self.device, img_size=self.img_size, **WHOLE_VIEW)
            blocks = block_encoder(model, centre_view(model.settings.images), workers=0)
            train, val = (blocks.features(images, np.arange(len(images))) for images in (self.train, self.val))
            return {"train": train, "val": val, "widths": np.array(blocks.widths)}

        return self._once(self._place("blocks", encoder.weights), extract)

    def embedding(self, encoder: Encoder) -> Embedded:
        """What tools.pick and main_finetune.py work on. The validation images only go through its projection."""
        found = self.block_features(encoder)
        projection = Projection.fit(found["train"][:: -(-len(self.train) // FITTED_IMAGES)], found["widths"].tolist())
        spreader = Spreader(Embedding(projection, projection(found["train"])), len(self.train.classes))
        return Embedded(spreader, projection(found["val"]), float(found["seconds"]))

    def closed_form(self, embedded: Embedded, count: int, number: int, *, picks: bool, spreads: bool) -> float:
        """The accuracy of the head that few_labels starts from, on one draw."""
        everything, spreader = np.arange(len(self.train)), embedded.spreader
        items = pick(spreader.embedding, everything, count, seed=number) if picks else self.draw(count, number)
        head = spreader.fit(items, self.labels[items], np.setdiff1d(everything, items) if spreads else items[:0])
        return 100 * float(np.mean(head(embedded.val).argmax(1) == self.val.labels))

    def fine_tune(self, encoder: Encoder, flags: str, count: int, number: int, *, picks: bool) -> tuple[float, float]:
        """The accuracy of main_finetune.py on one draw, and its seconds. With `picks`, of the user's whole path."""
        run = self._place("path" if picks else "tune", encoder.weights, flags, count, number, _recipe_in(flags))
        own, seconds = [f"--pretrained={encoder.weights}"], 0.0
        names, items = _names(self.train), self.draw(count, number)
        if picks:
            pool, picked = self._unlabelled(), run.with_name(f"{run.name}_picked")
            seconds = self._script(
                "tools.pick", picked, [*own, f"--root={pool}", f"--count={count}", f"--seed={number}"]
            )
            rows = csv.DictReader(read_lines(picked.with_suffix(".csv")))
            items = np.flatnonzero(np.isin(names, [row["path"] for row in rows]))
            own.append(f"--unlabelled={pool}")
        drawn = self.train.select(items)
        write_csv(table := run.with_suffix(".csv"), ["path", "label"], zip(_names(drawn), _classes(drawn), strict=True))
        seconds += self._script(
            "main_finetune", run, [*own, f"--root={table}", "--keep_checkpoints=0", *shlex.split(flags)]
        )

        def predict() -> dict[str, np.ndarray]:
            model = selfsight.load(run / "checkpoint_best.pth", device=self.device)
            return {"predicted": np.array(model.classes)[model.predict(_names(self.val)).argmax(1)]}

        return 100 * float(np.mean(self._once(run, predict)["predicted"] == _classes(self.val))), seconds

    def _unlabelled(self) -> Path:
        """A table of the training images, without their labels."""
        write_csv(table := self._place("images").with_suffix(".csv"), ["path"], ([name] for name in _names(self.train)))
        return table

    def _place(self, kind: str, *inputs: object) -> Path:
        key = (inputs, self.train.cache_key(), self.val.cache_key(), self.img_size, self.device)
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{kind}_{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"

    def _once(self, place: Path, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """With the "seconds" that it took."""
        if not (file := place.with_suffix(".npz")).exists():
            clock = time.process_time if self.device == "cpu" else time.perf_counter
            began, found = clock(), compute()
            with atomic_file(file) as partial, partial.open("wb") as opened:
                np.savez(opened, seconds=clock() - began, **found)  # type: ignore[arg-type]
        with np.load(file) as arrays:
            return dict(arrays)

    def _script(self, script: str, run: Path, flags: Sequence[str]) -> float:
        """The seconds of the whole command: of all its cores together, or on a GPU by the wall."""
        record, log = run.with_suffix(".json"), run.with_suffix(".log")
        if not record.exists():
            output = f"--output={run}.csv" if script.startswith("tools.") else f"--output_dir={run}"
            shared = [output, f"--img_size={self.img_size}", f"--device={self.device}", "--overwrite"]
            command, began = [sys.executable, "-m", f"selfsight.{script}", *shared, *flags], time.time()
            print(f"Running {script} {shlex.join(flags)}; its log is {log}", file=sys.stderr, flush=True)
            with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise UserError(f"{script} failed. {log} ends with:\n{log.read_text()[-600:]}")
            seconds = usage.ru_utime + usage.ru_stime if self.device == "cpu" else time.time() - began
            record.write_text(json.dumps({"seconds": seconds, "peak_gb": usage.ru_maxrss / 2**20}))
        return json.loads(record.read_text())["seconds"]


def _recipe_in(flags: str) -> list[str]:
    """An edited recipe makes another run."""
    words = shlex.split(flags)
    return [find_config(name).read_text() for flag, name in pairwise(words) if flag == "--config"]


def _names(images: ImageSet) -> list[str]:
    return [os.path.abspath(images.name(item)) for item in range(len(images))]


def _classes(images: ImageSet) -> np.ndarray:
    return np.array(images.classes)[images.labels]
