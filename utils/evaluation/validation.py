"""Evaluates a model for its task, picks the best weights, and writes its report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.objective import Objective
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Records, Task
from selfsight.utils.batch import Batch
from selfsight.utils.errors import NONE_READABLE, NOT_FINITE, UserError
from selfsight.utils.evaluation.features import seconds_to_extract
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.report import confusion_picture, preview_row
from selfsight.utils.log import log
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.progress import Progress, Score
from selfsight.utils.runs.run_folder import png_writer
from selfsight.utils.spreadsheet import write_csv
from selfsight.utils.training.dry_run import EvaluationCost
from selfsight.utils.training.job import Job
from selfsight.utils.training.loop import Evaluation
from selfsight.utils.training.trainer import Trainer

PREVIEWS = 6
TITLES = {"acc1": "Acc@1", "acc5": "Acc@5"}


@dataclass
class Validation:
    """Evaluates for any task. Its score is that of the best head of the best of the models."""

    loader: EvaluationLoader
    val: ImageSet
    metric: str
    lrs: Sequence[float] = ()  # of a probe's heads
    report_name: str = "report"

    @property
    def job(self) -> Job:
        return self.loader.job

    def batches(self) -> Iterable[Batch]:
        """This rank's shard."""
        return self.loader.batches(self.val, "evaluation")

    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        return Evaluation({})

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        return self.of(trainer.weights_to_evaluate(), progress.epoch + 1)

    def cost(self, trainer: Trainer) -> EvaluationCost:
        return EvaluationCost(seconds_to_extract(trainer.weights_to_evaluate(), self.val, self.loader), keeps_best=True)

    def of(self, models: Iterable[tuple[str, Objective]], epoch: int | None = None) -> Evaluation:
        metrics: dict[str, Any] = {}
        results = []
        sizes = self.job.world.from_main(self.val.sample_sizes() if self.job.world.is_main else None)
        for name, model in models:
            assert isinstance(model, Supervised)
            task, by_head = model.task, self._records(model)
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
            )
            results.append((score, by_head[head]))
        metrics.pop("ema_val_images", None)
        if falling := [key for key, direction in task.directions.items() if direction < 0]:
            metrics["lower_is_better"] = falling  # for readers that do not have the task, which may be a plugin's
        score, records = max(results, key=lambda result: result[0].value * direction)
        if self.job.world.is_main and self.val.labels is not None and (table := task.per_class(records)):
            self.job.folder.write_optional(
                "per_class.csv", Role.PER_CLASS, lambda path: write_csv(path, *table), epoch=epoch
            )
        return Evaluation(metrics, score, lambda: self._report(task, records))

    @torch.no_grad()
    def _records(self, model: Supervised) -> list[Records]:
        """For each head, of all ranks' images."""
        task, shown = model.task, set(self.val.spread(PREVIEWS).tolist())
        rows: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in range(max(len(self.lrs), 1))]
        for batch in self.batches():
            targets = batch["targets"]
            with self.job.compute.autocast():
                outputs = model.outputs(batch, self.loader.view.size)
            for own, of_head in zip(rows, outputs.unbind(1), strict=True):
                known = task.is_known(targets).reshape(len(targets), -1).sum(1)
                found = {"items": batch["items"], "loss": task.loss_sums(of_head, targets), "known": known}
                for key, value in (found | task.record(of_head, targets)).items():
                    own[key].append(value + own[key].pop() if key.startswith("total_") and own[key] else value)
                if isinstance(task, DenseTask) and int(batch["items"][0]) in shown:
                    tensors = (batch["images"][0].permute(1, 2, 0), targets[0], task.predict(of_head)[0])
                    image, truth, predicted = (tensor.cpu().numpy() for tensor in tensors)
                    maps = (task.colours(values, truth) for values in (truth, predicted))
                    own["previews"].append(torch.from_numpy(preview_row(image, *maps)))
        own_arrays = [{key: [part.cpu().numpy() for part in parts] for key, parts in own.items()} for own in rows]
        by_head = []
        for of_ranks in zip(*self.job.world.gather(own_arrays), strict=True):
            parts = {key: [part for own in of_ranks for part in own.get(key, ())] for own in of_ranks for key in own}
            by_head.append(
                {
                    key: np.sum(found, 0) if key.startswith("total_") else np.concatenate(found)
                    for key, found in parts.items()
                }
            )
        return by_head

    def _metrics(self, task: Task, records: Records) -> dict[str, Any]:
        if "items" not in records:
            raise UserError(NONE_READABLE)
        if not np.isfinite(records["loss"]).all():
            raise UserError(NOT_FINITE)
        found = {key: float(value) for key, value in task.metrics(records).items()} if records["known"].any() else {}
        if not np.isfinite(found.get(self.metric, np.nan)):
            raise UserError(
                f"The validation set gives no {self.metric}: it lacks known targets, or a class that this needs. "
                "Choose another --metric, or a larger --val_root."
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

    def _report(self, task: Task, records: Records) -> None:
        if not self.job.folder.writes:
            return
        losses = records["loss"] / records["known"].clip(1)
        worst_first = np.argsort(-losses, kind="stable")
        header, rows = task.per_image(
            {
                key: value[worst_first]
                for key, value in records.items()
                if len(value) == len(losses) and key != "previews" and not key.startswith("total_")
            }
        )
        named = zip(records["items"][worst_first].tolist(), losses[worst_first].tolist(), rows, strict=True)
        lines = ((self.val.name(item), round(loss, 6), *row) for item, loss, row in named)
        files: dict[str, Callable[[Path], object]] = {
            "predictions.csv": partial(write_csv, header=("path", "loss", *header), rows=lines)
        }
        if table := task.per_class(records):
            files["per_class.csv"] = partial(write_csv, header=table[0], rows=table[1])
        if (confusion := task.confusion(records)) is not None:
            counts = [(name, *row) for name, row in zip(task.names, confusion.tolist(), strict=True)]
            files["confusion.csv"] = partial(write_csv, header=("truth", *task.names), rows=counts)
            files["confusion.png"] = png_writer(confusion_picture(confusion, task.names))
        if "previews" in records:
            files["pictures.png"] = png_writer(records["previews"])
        self.job.folder.write_report(self.report_name, files)
