"""Reads runs back from their folders, and groups those that differ only in their seed."""

import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from selfsight.utils.errors import UserError
from selfsight.utils.runs.adoption import released_config
from selfsight.utils.runs.file_names import LAST
from selfsight.utils.runs.manifest import Manifest, Role
from selfsight.utils.runs.metrics_file import read_metrics

LOWER_IS_BETTER = ("rmse", "mae", "abs_rel", "loss", "val_loss")  # besides those that a run's lines name
NO_RESULTS = {
    "epoch", "step", "lr", "grad_norm", "images_per_s", "data_wait", "val_images", "best_lr", "lower_is_better",
}  # fmt: skip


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

    def curve(self, metric: str) -> dict[int, float]:
        """By epoch; the better of the online and the EMA weights."""
        keys = (metric,) if self.is_pretraining else (metric, f"ema_{metric}")
        values = {
            line["epoch"]: [line[key] for key in keys if isinstance(line.get(key), int | float)] for line in self.lines
        }
        return {epoch: self._better(metric)(found) for epoch, found in values.items() if found}

    def score(self, metric: str) -> float | None:
        """Of the weights that the run leaves: the last in pre-training, and else the best checkpoint's."""
        if self.is_pretraining:
            return next(reversed(self.curve(metric).values()), None)
        scored = [
            (line, prefix)
            for line in self.lines
            for prefix in ("", "ema_")
            if line.get(prefix + self.metric) is not None
        ]
        if not scored:
            return None
        line, prefix = self._better(self.metric)(scored, key=lambda found: found[0][found[1] + self.metric])
        return line.get(prefix + metric, line.get(metric))

    def _better(self, metric: str) -> Callable[..., Any]:
        return min if metric.removeprefix("ema_") in self._lower_is_better else max

    @cached_property
    def _lower_is_better(self) -> set[str]:
        return {*LOWER_IS_BETTER, *(name for line in self.lines for name in line.get("lower_is_better", ()))}

    def describe_data(self) -> str | None:
        """Tells apart what one path held at different times. None without a checkpoint."""
        from selfsight.utils.runs.checkpoint_files import peek_checkpoint  # --help does without torch

        last = peek_checkpoint(self.folder / LAST)
        return f"{last.run.data.images} images ({last.run.data.fingerprint[:6]})" if last else None

    @property
    def seconds(self) -> float:
        """In training steps, over all restarts; without evaluations."""
        batch = self.settings["batch_size"] * self.settings["grad_accumulate"]
        trained = [line for line in self.lines if line.get("images_per_s")]
        return sum(line["step"] / line["epoch"] * batch / line["images_per_s"] for line in trained)


def read_result(folder: Path) -> Result:
    config = next(reversed(Manifest(folder).listed(Role.CONFIG)), None) or released_config(folder)
    if config is None:
        raise UserError(
            f"{folder} is no run folder: it has no config.yaml of selfsight's. Give each run's own, as in runs/*."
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
        if len({data[number] for number in fellows} - {None}) > 1:
            found["training_data"] = own
        if len(set().union(*(validated[number] for number in fellows))) > 1:
            found["val_images"] = sorted(counts)
        described.append(replace(result, settings=result.settings | found))
    return described


def differing_settings(results: Sequence[Result], ignored: Collection[str]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.settings if name not in (*ignored, "seed"))
    # Two scripts differ in nearly all, which tells nothing.
    by_script = [[result for result in results if result.script == script] for script in {r.script for r in results}]
    return [
        name for name in names if any(len({repr(r.settings.get(name) or None) for r in own}) > 1 for own in by_script)
    ]


def group_by_seed(results: Sequence[Result], differing: Sequence[str]) -> list[list[Result]]:
    """A run that has not got as far as its fellows stands alone, and so does a repeat of one seed."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        key = repr([result.script, result.epochs, *(result.settings.get(name) or None for name in differing)])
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
