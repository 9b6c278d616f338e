"""How picking and spreading fare where a set is awkward: python -m benchmarks.few_labels --root SET SET...

It takes the flags of benchmarks.field, and reuses its runs. Each set's strangers are the next set's images. With
--scale N... in place of sets, it times picking and spreading on so many synthetic features.
"""

import argparse
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.metrics import balanced_accuracy_score

from selfsight.benchmarks import field as field_benchmark
from selfsight.benchmarks.field_runs import Encoder, FieldSet
from selfsight.data.splits.folds import deal_folds
from selfsight.models.encoders.block_features import Standardise
from selfsight.utils.evaluation.intervals import error_of_percentage, percent_interval
from selfsight.utils.few_labels.embedding import COMPONENTS, Embedding, Projection
from selfsight.utils.few_labels.picking import pick, pick_next
from selfsight.utils.few_labels.spreading import Spreader
from selfsight.utils.few_labels.suspects import suspicion
from selfsight.utils.supervised.cross_validation import WIDENING
from selfsight.utils.supervised.head_start import SUSPECT_FOLDS

RATIO, CHECKED, CHANGED, SHOWN = 20, 300, 30, 45


@dataclass(frozen=True)
class Trial:
    """A pool, of which the first images are the set's own."""

    field: FieldSet
    spreader: Spreader
    val: np.ndarray

    @classmethod
    def of(cls, field: FieldSet, blocks: dict[str, np.ndarray], pool: np.ndarray) -> "Trial":
        projection = Projection.fit(pool, blocks["widths"].tolist())
        spreader = Spreader(Embedding(projection, projection(pool)), len(field.train.classes))
        return cls(field, spreader, projection(blocks["val"]))

    def predict(self, items: np.ndarray, *, spreads: bool = True) -> np.ndarray:
        rest = np.setdiff1d(np.arange(len(self.spreader.embedding.vectors)), items)
        return self.spreader.fit(items, self.field.labels[items], rest if spreads else rest[:0])(self.val).argmax(1)

    def gain(self, count: int, draws: int) -> str:
        """The balanced accuracy without spreading, and with it."""
        drawn = [self.field.draw(count, number) for number in range(draws)]
        scores = (
            np.mean(
                [balanced_accuracy_score(self.field.val.labels, self.predict(items, spreads=on)) for items in drawn]
            )
            for on in (False, True)
        )
        return " → ".join(f"{100 * score:.1f}" for score in scores)

    def left_out(self, items: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """(len(items), K) probabilities, each from the head of the other folds; NaN where the fold is -1."""
        vectors, rest = self.spreader.embedding.vectors, np.setdiff1d(np.arange(len(self.field.train)), items)
        found = np.full((len(items), self.spreader.classes), np.nan)
        for held in (folds == fold for fold in np.unique(folds[folds >= 0])):
            found[held] = self.spreader.fit(items[~held], labels[~held], rest).probabilities(vectors[items[held]])
        return found


def unbalanced(field: FieldSet, blocks: dict[str, np.ndarray], count: int, draws: int) -> Iterator[str]:
    sizes = np.bincount(field.labels)
    quotas = np.geomspace(sizes.max(), sizes.max() / RATIO, len(sizes)).round().astype(int)
    by_size = np.argsort(-sizes, kind="stable")
    kept = np.sort(
        np.concatenate([np.flatnonzero(field.labels == c)[:n] for c, n in zip(by_size, quotas, strict=True)])
    )
    trial = Trial.of(replace(field, train=field.train.select(kept)), blocks, blocks["train"][kept])
    yield trial.gain(count, draws)
    is_rarest = field.labels[kept] == by_size[-1]
    picks = (pick(trial.spreader.embedding, np.arange(len(kept)), max(count, 100), seed=n) for n in range(draws))
    first = np.mean([np.append(is_rarest[picked], True).argmax() + 1 for picked in picks])
    yield f"{first:.0f} against {(len(kept) + 1) / (is_rarest.sum() + 1):.0f}"


def changed_labels_found(trial: Trial, number: int) -> float:
    items, rng = trial.field.draw(CHECKED, number), np.random.RandomState(number)
    labels, changed = trial.field.labels[items].copy(), rng.permutation(len(items))[:CHANGED]
    labels[changed] = (labels[changed] + rng.randint(1, trial.spreader.classes, CHANGED)) % trial.spreader.classes
    probabilities = trial.left_out(items, labels, deal_folds(trial.field.train.select(items), SUSPECT_FOLDS))
    return 100 * np.isin(changed, np.argsort(-suspicion(probabilities, labels)[0])[:SHOWN]).mean()


def honesty(trial: Trial, count: int, draws: int, *, rounds: int) -> str:
    """The cross-validated accuracy less the true one, and how often its interval holds that."""
    errors, holds, everything, labels = [], [], np.arange(len(trial.field.train)), trial.field.labels
    for seed in range(draws):
        items = pick(trial.spreader.embedding, everything, count // rounds, seed=seed)
        is_fair = np.ones(len(items), bool)
        for _ in range(rounds - 1):
            rest = np.setdiff1d(everything, items)
            classifier = trial.spreader.fit(items, labels[items], rest)
            more, fair = pick_next(trial.spreader.embedding, rest, count // rounds, items, classifier, seed=seed)
            items, is_fair = np.append(items, more), np.append(is_fair, fair)
        folds = np.where(is_fair, deal_folds(trial.field.train.select(items), 5), -1)
        is_right = (trial.left_out(items, labels[items], folds).argmax(1) == labels[items])[is_fair]
        error, freedom = error_of_percentage(is_right, items[is_fair])
        score, truth = 100 * is_right.mean(), 100 * np.mean(trial.predict(items) == trial.field.val.labels)
        low, high = percent_interval(score, error * WIDENING, freedom, most_draws=len(is_right) / WIDENING**2)
        errors.append(score - truth)
        holds.append(low <= truth <= high)
    return f"{np.mean(errors):+.1f}, {sum(holds)} of {draws}"


def measure(options: argparse.Namespace) -> Iterator[list[str]]:
    yield [
        "Set",
        "20 to 1",
        "First of the rarest class",
        "Strangers",
        "Changed labels found",
        "One round",
        "Two rounds",
    ]
    yield ["---"] * 7
    fields, draws = [field_benchmark.open_set(root.resolve(), options) for root in options.root], options.step_draws
    for root, field, other in zip(options.root, fields, fields[1:] + fields[:1], strict=True):
        encoder = Encoder(options.pretrained)
        encoder = field.adapt(encoder, options.adapt[-1][1], 0) if options.adapt else encoder
        blocks, count = field.block_features(encoder), field_benchmark.headline_count(field)
        strangers = other.train.select(other.train.spread(len(field.train) // 2))
        of_strangers = replace(other, train=strangers, val=other.val.select(np.arange(1))).block_features(encoder)
        mixed = Trial.of(field, blocks, np.concatenate([blocks["train"], of_strangers["train"]]))
        plain = Trial.of(field, blocks, blocks["train"])
        found = np.mean([changed_labels_found(plain, number) for number in range(draws)])
        scores = [honesty(plain, count, draws, rounds=rounds) for rounds in (1, 2)]
        yield [root.name, *unbalanced(field, blocks, count, draws), mixed.gain(count, draws), f"{found:.0f}%", *scores]


def time_at_scale(images: int, classes: int = 10, count: int = 1000) -> str:
    rng, is_last = np.random.default_rng(0), np.repeat([False, True], COMPONENTS)
    centres, vectors = rng.standard_normal((50 * classes, len(is_last))), np.empty((images, len(is_last)), np.float32)
    centres += np.tile(rng.standard_normal((classes, len(is_last))), (50, 1))  # the clusters of a class lie together
    clusters = rng.integers(len(centres), size=images)
    for rows in np.array_split(np.arange(images), 100):
        vectors[rows] = (centres[clusters[rows]] + 2 * rng.standard_normal((len(rows), len(is_last)))) / 36
    embedding = Embedding(Projection(Standardise([COMPONENTS] * 2), np.eye(len(is_last)), is_last), vectors)
    began, everything = time.perf_counter(), np.arange(images)
    items = pick(embedding, everything, count)
    picked = time.perf_counter()
    head = Spreader(embedding, classes).fit(items, clusters[items] % classes, np.setdiff1d(everything, items))
    spread, accuracy = time.perf_counter(), np.mean(head(vectors).argmax(1) == clusters % classes)
    return (
        f"{images:,} images: picking {picked - began:.0f} s, spreading {spread - picked:.0f} s, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB at most so far, {accuracy:.1%} right"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, nargs="+", default=[], metavar="N", help="numbers of synthetic images")
    own, others = parser.parse_known_args(argv)
    for images in sorted(own.scale):
        print(time_at_scale(images), flush=True)
    if others or not own.scale:
        for row in measure(field_benchmark.build_parser().parse_args(others)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
