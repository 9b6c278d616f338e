"""Whether adapting has helped: by any labels, however few, and by how far the features have moved."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.folds import deal_folds
from selfsight.data.splits.leaks import with_copies_grouped
from selfsight.models.objective import Method
from selfsight.utils.batch import Batch
from selfsight.utils.evaluation.features import gather
from selfsight.utils.evaluation.monitor import FEW_QUERIES, Monitor, at_most
from selfsight.utils.evaluation.neighbours import knn_predict
from selfsight.utils.log import log
from selfsight.utils.runs.adoption import export_config
from selfsight.utils.runs.best_encoder import copy_export
from selfsight.utils.runs.file_names import BEST_ENCODER, ENCODER
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.progress import Progress
from selfsight.utils.training.loop import Evaluation
from selfsight.utils.training.trainer import Trainer

FOLDS, COMPARED_IMAGES = 10, 128
LEAST_COSINE = 0.7  # The recipe has ended at 0.87 or more. Runs near 0.5 lost accuracy on one set.


@dataclass
class AdaptationMonitor(Monitor):
    """Its k-NN is cross-validated, so that every label is a query. The run's result is the best encoder."""

    def _knn_sets(self, train: ImageSet, val: ImageSet | None) -> tuple[ImageSet, ImageSet] | None:
        labelled = next((own for own in (val, train) if own and own.labels is not None and len(own.classes) > 1), None)
        if labelled is None:
            return None
        labelled = at_most(labelled, self.knn_images)
        if self.relate:
            labelled = with_copies_grouped(labelled, self.relate([labelled])[0])
        self._folds = deal_folds(labelled, FOLDS)
        return (labelled, labelled) if self._folds.any() else None

    def _hits(self, method: Method, queries: list[Batch]) -> dict[int, bool]:
        features, labels, items = (gather(queries, name, self.job.world) for name in ("features", "targets", "items"))
        is_right, folds = np.zeros(len(items), bool), self._folds[items]
        for own in (folds == fold for fold in np.unique(folds)):
            predicted = knn_predict(torch.from_numpy(features[own]), features[~own], labels[~own])
            is_right[own] = predicted.numpy() == labels[own]
        return dict(zip(items.tolist(), is_right.tolist(), strict=True))

    def _warn_of_no_labels(self) -> None:
        """The last line says what holds instead."""

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        metrics, method = super().evaluate(trainer, progress).metrics, dict(trainer.weights_to_evaluate())["model"]
        assert isinstance(method, Method)
        return Evaluation(metrics | {"cosine_to_start": self._cosine_to_start(method)})

    @torch.no_grad()
    def _cosine_to_start(self, method: Method) -> float:
        train, batches = replace(self.splits.train, targets=None), []
        for batch in self.loader.batches(train.select(train.spread(COMPARED_IMAGES)), "monitor"):
            with self.job.compute.autocast():
                now, before = method.embed(batch["images"]), method.embed_at_start(batch["images"])
            batches.append({"now": now.float(), "before": before.float()})
        now, before = (torch.from_numpy(gather(batches, name, self.job.world)) for name in ("now", "before"))
        return float(F.cosine_similarity(now - now.mean(0), before - before.mean(0)).mean())

    def _compare_with_start(self) -> None:
        folder = self.job.folder
        if not (lines := [line for line in read_metrics(folder.path) if "cosine_to_start" in line]):
            return
        last, best = lines[-1], export_config(folder.path / BEST_ENCODER)
        has_labels = self.bank is not None and best.get("knn_start") is not None and "knn_acc1" in last
        cosine = f"a cosine similarity of {last['cosine_to_start']:.2f} with those of the starting weights"
        verdict = (
            f"No labels checked the result, but its features keep {cosine}. To check it, give labelled images as "
            "--val_root."
        )
        if has_labels:
            change = f"from {best['knn_start']:.1f}% to {last['knn_acc1']:.1f}%"
            verdict = f"No worse than the start: k-NN accuracy on {len(self.queries)} labels went {change}"
        if has_labels and last["knn_acc1"] < best["knn_acc1"]:
            copy_export(folder.path / BEST_ENCODER, folder, ENCODER, last["epoch"])
            kept = f"the weights of epoch {best['epoch']}" if best["epoch"] else "the starting weights"
            log.info(f"{verdict}, so {ENCODER}/ has {kept}, which scored better than the last checkpoint")
        elif last["cosine_to_start"] >= LEAST_COSINE or (has_labels and len(self.queries) >= FEW_QUERIES):
            log.info(verdict)
        else:
            log.warning(
                f"The result may be worse than the start: its features keep only {cosine}, and there are too few "
                "labels to check it. Train again with a lower --base_lr or a higher --hold_features."
            )
