"""Evaluates a model for its task, picks the best weights, and writes its report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Records, Task
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.records import collect_records, metrics_of
from selfsight.utils.evaluation.report_files import write_report
from selfsight.utils.log import log
from selfsight.utils.runs.file_names import REPORTS
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.progress import Score
from selfsight.utils.spreadsheet import write_csv
from selfsight.utils.training.job import Job
from selfsight.utils.training.loop import Evaluation

TITLES = {"acc1": "Acc@1", "acc5": "Acc@5"}


@dataclass(frozen=True, kw_only=True)
class Validated(Evaluation):
    records: Records  # of the best weights


@dataclass
class Validation:
    """Evaluates for any task. Its score is that of the best head of the best of the models."""

    loader: EvaluationLoader
    val: ImageSet
    metric: str
    batches_of: Callable[[ImageSet], Iterable[Batch]]  # this rank's shard
    lrs: Sequence[float] = ()  # of a probe's heads
    lists_classes: bool = True  # in per_class.csv

    @property
    def job(self) -> Job:
        return self.loader.job

    def of(self, models: Iterable[tuple[str, Objective]], epoch: int | None = None) -> Validated:
        metrics: dict[str, Any] = {}
        results = []
        sizes, contents = self._digests
        for name, model in models:
            assert isinstance(model, Supervised)
            task, by_head = model.task, collect_records(model, self.val, self.loader, self.batches_of(self.val))
            scores, direction = [self._metrics(task, records) for records in by_head], task.directions[self.metric]
            head = int(np.argmax([direction * found[self.metric] for found in scores]))
            found = scores[head] | self._compare_learning_rates(scores, head)
            self._print(scores[head], "EMA " if name == "ema" else "")
            metrics |= {f"ema_{key}" if name == "ema" else key: value for key, value in found.items()}
            score = Score(
                metric=self.metric,
                value=found[self.metric],
                direction=direction,
                weights=name,
                head=head,
                val_images=found["val_images"],
                val_fingerprint=self.val.fingerprint(),
                val_sizes=sizes,
                val_contents=contents,
            )
            results.append((score, by_head[head]))
        metrics.pop("ema_val_images", None)
        if falling := [key for key, direction in task.directions.items() if direction < 0]:
            metrics["lower_is_better"] = falling  # for readers that do not have the task, which may be a plugin's
        score, records = max(results, key=lambda result: result[0].value * direction)
        if (
            self.job.world.is_main
            and self.lists_classes
            and self.val.labels is not None
            and (table := task.per_class(records))
        ):
            self.job.folder.write_optional(
                "per_class.csv", Role.PER_CLASS, lambda path: write_csv(path, *table), epoch=epoch
            )
        report = partial(write_report, self.job.folder, REPORTS["validation"], task, records, self.val)
        return Validated(metrics, score, report, records=records)

    @cached_property
    def _digests(self) -> tuple[str | None, str | None]:
        world, val = self.job.world, self.val
        return world.from_main((val.sample_sizes(), val.sample_contents()) if world.is_main else (None, None))

    def _metrics(self, task: Task, records: Records) -> dict[str, Any]:
        found = metrics_of(task, records)
        if not np.isfinite(found.get(self.metric, np.nan)):
            raise UserError(
                f"The validation set gives no {self.metric}: it lacks known targets, or a class that this metric "
                "needs. Choose another --metric, or a larger --val_root."
            )
        loss = float(records["loss"].sum(dtype=np.float64) / records["known"].sum())
        return found | {"val_loss": loss, "val_images": len(records["items"])}

    def _compare_learning_rates(self, results: list[dict[str, Any]], best: int) -> dict[str, Any]:
        if len(self.lrs) < 2:
            return {}
        log.info(f"      lr {'Acc@1' if self.metric == 'acc1' else self.metric:>8}     loss")
        for head, (lr, result) in enumerate(zip(self.lrs, results, strict=True)):
            note = "  best, picked on the validation set" if head == best else ""
            log.info(f"{lr:8g} {result[self.metric]:8.3f} {result['val_loss']:8.3f}{note}")
        by_lr = {f"{lr:g}": result[self.metric] for lr, result in zip(self.lrs, results, strict=True)}
        return {"best_lr": self.lrs[best], f"{self.metric}_by_lr": by_lr}

    def _print(self, found: dict[str, Any], label: str) -> None:
        def show(keys: Iterable[str]) -> str:
            return " ".join(f"{TITLES.get(key, key)} {found[key]:.3f}" for key in keys)

        first = [key for key in TITLES if key in found] or [key for key in found if not key.startswith("val_")]
        rest = [key for key in found if key not in first and not key.startswith("val_")]
        missing = len(self.val) - found["val_images"]
        log.info(
            f" * {label}{show(first)} loss {found['val_loss']:.4f} on {found['val_images']} images"
            + (f", without {missing} unreadable" if missing else "")
            + (f"; {show(rest)}" if rest else "")
        )
