"""A final score: each metric with its interval, in the log, in scores.json and with a report."""

import json
import warnings
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.multilabel import MultiLabel
from selfsight.models.tasks.task import HIGHER, Records, Task
from selfsight.utils.evaluation import intervals
from selfsight.utils.evaluation.records import metrics_of, of_images
from selfsight.utils.evaluation.report_files import write_report
from selfsight.utils.evaluation.validation import TITLES
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import REPLICATES
from selfsight.utils.runs.run_folder import RunFolder

MOST_LISTED = 40  # classes in a line of the log


@dataclass(frozen=True)
class Scored:
    """A model's results on a set."""

    task: Task
    records: Records
    images: ImageSet
    left_out: int = 0
    widening: float = 1.0  # of the standard errors

    def report(self, folder: RunFolder, name: str) -> dict[str, Any]:
        """Writes the report, and returns the set's entry in scores.json."""
        in_order = np.argsort(self._known["items"])  # a cross-validation has them fold by fold
        blocks = zlib.crc32(np.stack([self._known["items"], self._blocks])[:, in_order].tobytes())
        paired = {"set": f"{self.images.fingerprint()} {blocks}", "replicates": self._replicates}
        entry = self.entry()
        more = {REPLICATES: lambda file: file.write_text(json.dumps(paired | self._counts_by_group()))}
        write_report(folder, name, self.task, self.records, self.images, more)
        return entry

    def entry(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"images": len(self._known["items"]), "left_out": self.left_out}
        if self.images.groups is not None:
            entry["groups"] = len(np.unique(self._groups))
        for name, value in metrics_of(self.task, self._known).items():
            if np.isfinite(value):
                ends = self._interval(name, value, np.array(self._replicates.get(name, ()), float))
                low, high = (float(end) if np.isfinite(end) else None for end in ends)
                entry[name] = {"value": value, "low": low, "high": high}
        if unscored := self.task.unscored(self._known):
            entry["unscored"] = unscored
        if by_class := self.task.class_scores(self._known):
            entry["by_class"] = by_class
        return entry

    @cached_property
    def _known(self) -> Records:
        """Of the images that have a target."""
        scored = {key: value for key, value in self.records.items() if key != "features"}
        return scored if scored["known"].all() else of_images(scored, scored["known"] > 0)

    @cached_property
    def _groups(self) -> np.ndarray:
        items = self._known["items"]
        return items if self.images.groups is None else self.images.groups[items]

    @cached_property
    def _blocks(self) -> np.ndarray:
        return intervals.deal_blocks(self._groups)

    @cached_property
    def _replicates(self) -> dict[str, list[float]]:
        def without_some(kept: np.ndarray) -> dict[str, float]:
            log.debug("intervals")
            return metrics_of(self.task, of_images(self._known, kept))

        task = self.task  # A plugin's subclass may score in another way.
        if isinstance(task, MultiLabel) and type(task).metrics is MultiLabel.metrics and self._blocks.any():
            return task.replicates(self._known, self._blocks)
        with warnings.catch_warnings(action="ignore"):  # of a class that a block took with it
            return intervals.jackknife(without_some, self._blocks)

    def _counts_by_group(self) -> dict[str, Any]:
        """Of the images, and of those that are right. With them, two runs' accuracies are paired exactly."""
        members = np.unique(self._groups, return_inverse=True)[1]
        scores = self.task.image_scores(self._known)
        right = {name: np.bincount(members, is_right).astype(int).tolist() for name, is_right in scores.items()}
        return {"images": np.bincount(members).tolist(), "right": right} if right else {}

    def _interval(self, name: str, value: float, replicates: np.ndarray) -> intervals.Interval:
        most_draws = np.inf
        if (is_right := self.task.image_scores(self._known).get(name)) is not None:
            (error, freedom), most_draws = (
                intervals.error_of_percentage(is_right, self._groups),
                len(is_right) / self.widening**2,
            )
        else:
            error, freedom = intervals.jackknife_error(replicates)
            if error == 0 and value in (0, 100):  # all are right, or none: the blocks do not limit what that shows
                freedom = len(np.unique(self._groups)) - 1
        error, freedom = error * self.widening, max(freedom, 0)
        if name in self.task.up_to_one:
            low, high = intervals.positive_interval(1 - value, error, freedom)
            return 1 - high, 1 - low
        if self.task.directions.get(name, HIGHER) == HIGHER and 0 <= value <= 100:
            return intervals.percent_interval(value, error, freedom, most_draws=most_draws)
        return intervals.positive_interval(value, error, freedom)


def log_scores(title: str, entry: dict[str, Any], first: str) -> None:
    """The metric `first` with its interval, and then the others."""

    def show(name: str) -> str:
        value, low, high = (entry[name][key] for key in ("value", "low", "high"))
        ends = "no interval" if None in (low, high) else f"{low:.4g} to {high:.4g}"
        return f"{TITLES.get(name, name)} {value:.4g} ({ends})"

    names = [name for name, value in entry.items() if isinstance(value, dict) and name != "by_class"]
    groups = f" in {entry['groups']} groups" if "groups" in entry else ""
    left_out = f", without {entry['left_out']} that were left out" if entry["left_out"] else ""
    shown = ", ".join(map(show, sorted(names, key=lambda name: name != first))) or "no known targets"
    log.info(f"{title}, on {entry['images']} images{groups}{left_out}, with 95% intervals: {shown}")
    if by_class := entry.get("by_class"):
        log.info("  IoU: " + ", ".join(f"{name} {iou:.1f}" for name, iou in list(by_class.items())[:MOST_LISTED]))
    if unscored := entry.get("unscored"):
        more = f" and {len(unscored) - MOST_LISTED} more" if len(unscored) > MOST_LISTED else ""
        log.warning(
            f"These images give no score for {', '.join(unscored[:MOST_LISTED])}{more}, which the means therefore "
            "leave out."
        )
