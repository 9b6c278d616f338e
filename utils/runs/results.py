"""Reads runs back from their folders, and groups those that differ only in their seed."""

import contextlib
import json
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from selfsight.utils.errors import UserError
from selfsight.utils.runs.adoption import released_config
from selfsight.utils.runs.file_names import EVAL_REPORTS, EVAL_SCORES, LAST, REPLICATES, REPORTS, SCORES
from selfsight.utils.runs.manifest import Manifest, Role
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.settings.declaration import declared_flags
from selfsight.utils.settings.script_flags import FinetuneSettings

LOWER_IS_BETTER = ("rmse", "mae", "abs_rel", "loss", "val_loss")  # besides those that a run's lines name
OFF_AT_ZERO = {name for name, flag in declared_flags(FinetuneSettings).items() if flag.default == 0}
NO_RESULTS = {
    "epoch", "step", "lr", "grad_norm", "images_per_s", "data_wait", "val_images", "best_lr", "lower_is_better",
}  # fmt: skip
PREFIXES = ("cv_", "test_", "eval_test_", "eval_")  # of a metric's name, for the set that it was scored on


def split_metric(metric: str) -> tuple[str, str]:
    """Its prefix, which the validation set's metrics lack, and its bare name."""
    prefix = next(filter(metric.startswith, PREFIXES), "")
    return prefix, metric.removeprefix(prefix)


@dataclass(frozen=True)
class ScoredSet:
    scores: dict[str, Any]  # its entry in scores.json
    report: Path

    @cached_property
    def jackknife(self) -> dict[str, Any]:
        return _read_json(self.report / REPLICATES)


@dataclass(frozen=True)
class Result:
    folder: Path
    settings: dict[str, Any]
    lines: list[dict[str, Any]]  # of metrics.jsonl, without those of --eval

    @property
    def is_pretraining(self) -> bool:
        return "method" in self.settings

    @property
    def script(self) -> tuple[bool, bool]:
        """Equal for runs of one script."""
        return self.is_pretraining, "head" in self.settings

    @property
    def epochs(self) -> int:
        return self.lines[-1]["epoch"]

    @property
    def metric(self) -> str:
        """The one that chose its best checkpoint; in pre-training, the monitor's."""
        if not self.is_pretraining:
            return self.settings.get("metric", "acc1")
        return "knn_acc1" if self.curve("knn_acc1") else "loss"

    @cached_property
    def final_scores(self) -> dict[str, Any]:
        """scores.json; empty for a run that has not ended."""
        return _read_json(self.folder / SCORES)

    @cached_property
    def sets(self) -> dict[str, ScoredSet]:
        """Those that have final scores, by the prefix of their metrics."""
        scores, sets = self.final_scores, {}
        for prefix, role in (("", "validation"), ("cv_", "cross_validation"), ("test_", "test")):
            if role in scores:
                report = REPORTS["validation" if "validation" not in scores and role != "test" else role]
                sets[prefix] = ScoredSet(scores[role], self.folder / report)
        evaluated = _read_json(self.folder / EVAL_SCORES).values()
        for prefix, entry, report in zip(("eval_", "eval_test_"), evaluated, EVAL_REPORTS, strict=False):
            sets[prefix] = ScoredSet(entry, self.folder / report)
        return sets

    @property
    def columns(self) -> list[str]:
        """Its deciding metric, on each set that the run itself scored. An --eval may have been of other weights."""
        prefixes = [prefix for prefix in ("cv_", "test_") if prefix in self.sets]
        return [prefix + self.metric for prefix in [""] * bool(self.curve(self.metric) or not prefixes) + prefixes]

    @property
    def metrics(self) -> set[str]:
        """All that it has a curve or a score for."""
        names = {key for line in self.lines for key in line}
        names |= {prefix + key for prefix, scored in self.sets.items() for key in scored.scores}
        return {name for name in names if self.curve(name) or self.score(name) is not None}

    def curve(self, metric: str) -> dict[int, float]:
        """By epoch; the better of the online and the EMA weights."""
        keys = (metric,) if self.is_pretraining else (metric, f"ema_{metric}")
        values = {
            line["epoch"]: [line[key] for key in keys if isinstance(line.get(key), int | float)] for line in self.lines
        }
        return {epoch: self._better(metric)(found) for epoch, found in values.items() if found}

    def score(self, metric: str) -> float | None:
        """Of the weights that the run leaves: the last in pre-training, and else the best checkpoint's."""
        prefix, name = split_metric(metric)
        if prefix:
            found = self.sets[prefix].scores.get(name) if prefix in self.sets else None
            return found.get("value") if isinstance(found, dict) else None
        scored = [
            (line, prefix)
            for line in self.lines
            for prefix in ("", "ema_")
            if line.get(prefix + self.metric) is not None
        ]
        if self.is_pretraining or not scored or metric == "knn_acc1":  # a probe's k-NN comes once, before any epoch
            return next(reversed(self.curve(metric).values()), None)
        line, prefix = self._better(self.metric)(scored, key=lambda found: found[0][found[1] + self.metric])
        value = line.get(prefix + metric, line.get(metric))
        return value if isinstance(value, int | float) else None

    def is_percentage(self, name: str) -> bool:
        return name not in (*self._lower_is_better, "r2")

    def _better(self, metric: str) -> Callable[..., Any]:
        return min if metric.removeprefix("ema_") in self._lower_is_better else max

    @cached_property
    def _lower_is_better(self) -> set[str]:
        return {*LOWER_IS_BETTER, *(name for line in self.lines for name in line.get("lower_is_better", ()))}

    def describe_data(self) -> dict[str, str | None]:
        """Tells apart what one path held at different times. None for what the checkpoint does not tell."""
        from selfsight.utils.runs.checkpoint_files import peek_checkpoint  # --help does without torch

        if not (last := peek_checkpoint(self.folder / LAST)):
            return {}
        data, latest = last.run.data, last.progress.latest
        return {
            "training_data": f"{data.images} images ({data.fingerprint[:6]})",
            "training_files": data.contents and data.contents[:6],
            "val_files": latest.val_contents[:6] if latest and latest.val_contents else None,
        }

    @property
    def minutes(self) -> float | None:
        """In training steps, over all restarts. None if a cache may have done the encoder's work before them."""
        if self.settings.get("cache_features") or self.settings.get("fixed_views"):
            return None
        batch = self.settings["batch_size"] * self.settings["grad_accumulate"]
        trained = [line for line in self.lines if line.get("images_per_s")]
        return sum(line["step"] / line["epoch"] * batch / line["images_per_s"] for line in trained) / 60


def read_result(folder: Path) -> Result:
    config = next(reversed(Manifest(folder).listed(Role.CONFIG)), None) or released_config(folder)
    if config is None:
        raise UserError(
            f"{folder} is not a run folder: it has no config.yaml that selfsight wrote. Give the folder of each run, "
            "as in runs/*."
        )
    lines = [line for line in read_metrics(folder) if not line.get("eval")]
    if not lines:
        raise UserError(f"{folder} has finished no epoch yet. Wait for one, or leave it out.")
    return Result(folder, yaml.safe_load(config.read_bytes()), lines)


def with_data(results: Sequence[Result]) -> list[Result]:
    """Where the images or labels of runs differ, that counts as a setting."""
    data = [result.describe_data() for result in results]
    validated = [{line["val_images"] for line in result.lines if "val_images" in line} for result in results]
    described = []
    for result, own, counts in zip(results, data, validated, strict=True):
        fellows = [number for number, other in enumerate(results) if other.script == result.script]
        found: dict[str, Any] = {}
        for name, value in own.items():  # other names or labels imply other files
            if len({data[number].get(name) for number in fellows} - {None}) > 1 and "training_data" not in found:
                found[name] = value
        if len(set().union(*(validated[number] for number in fellows))) > 1:
            found.pop("val_files", None)
            found["val_images"] = sorted(counts)
        described.append(replace(result, settings=result.settings | found))
    return described


def _setting(result: Result, name: str) -> object:
    """An earlier release did not store a switch that was off, nor a default of 0. --ignore_index 0 is a choice."""
    value = result.settings.get(name)
    return None if value is False or (value == 0 and name in OFF_AT_ZERO) else value


def _read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def differing_settings(results: Sequence[Result], ignored: Collection[str]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.settings if name not in (*ignored, "seed"))
    # Two scripts differ in nearly all, which tells nothing.
    by_script = [[result for result in results if result.script == script] for script in {r.script for r in results}]
    return [name for name in names if any(len({repr(_setting(r, name)) for r in own}) > 1 for own in by_script)]


def group_by_seed(results: Sequence[Result], differing: Sequence[str]) -> list[list[Result]]:
    """A run that has not got as far as its fellows stands alone, and so does a repeat of one seed."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        key = repr([result.script, result.epochs, *(_setting(result, name) for name in differing)])
        while any(other.settings["seed"] == result.settings["seed"] for other in groups.get(key, ())):
            key += "again"
        groups.setdefault(key, []).append(result)
    return list(groups.values())


def mean_and_std(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """The sample's std, which one value does not have."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None, None
    return statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None
