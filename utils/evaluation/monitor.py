"""Evaluation in pre-training: k-NN and feature spread, the pictures, and the encoders that it exports."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfsight.data.loading.loader import BatchMaker, load_grid
from selfsight.data.loading.sampler import Request
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.splits.folds import deal_folds
from selfsight.data.splits.leaks import Relations, unseen
from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.methods.masking import MaskedMethod
from selfsight.models.objective import Method
from selfsight.models.weights.export import Preparation, Trained, write_timm
from selfsight.utils.batch import Batch
from selfsight.utils.errors import NOT_FINITE, UserError
from selfsight.utils.evaluation.feature_pictures import draw_features
from selfsight.utils.evaluation.features import feature_spread, features_of, gather, seconds_to_extract
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.neighbours import knn_hits, knn_score, nearest_others
from selfsight.utils.evaluation.pictures import draw_reconstructions
from selfsight.utils.log import log
from selfsight.utils.runs.adoption import export_config
from selfsight.utils.runs.best_encoder import WORSE_THAN_START, BestEncoder, knn_scores
from selfsight.utils.runs.checkpoint_files import require_finite
from selfsight.utils.runs.file_names import BEST_ENCODER, EXPORT_FILES
from selfsight.utils.runs.metrics_file import read_metrics
from selfsight.utils.runs.progress import Progress
from selfsight.utils.training.dry_run import EvaluationCost
from selfsight.utils.training.loop import Evaluation
from selfsight.utils.training.supply import until_stopped
from selfsight.utils.training.trainer import Trainer

PICTURE_ROWS, NEIGHBOURS = 8, 4
SPREAD_IMAGES = 1024
COLLAPSED_SPREAD = 0.01
BLANK_SPREAD = 1e-5  # what rounding alone may give
COLLAPSED = (
    "The features have collapsed: all images get nearly the same ones. If this lasts, lower --base_lr, and check with "
    "tools.check_data that the images are not blank at this --value_range."
)
FEW_QUERIES = 200


@dataclass
class Monitor:
    """Shows whether pre-training works: by k-NN where there are labels, else by the spread of the features."""

    loader: EvaluationLoader
    splits: Splits
    knn_images: int
    spec: EncoderSpec
    preparation: Preparation
    method_name: str
    starts_from_weights: bool = False  # which pre-training must not make worse unnoticed
    accepts_change: bool = False  # of the images that choose the best encoder
    relate: Callable[[list[ImageSet]], list[Relations]] | None = None  # None keeps a published set's splits as they are

    def __post_init__(self) -> None:
        self.job = self.loader.job
        self.bank: ImageSet | None = None
        self._encoded: tuple[ImageSet, torch.Tensor] | None = None  # by the latest `measure`, for the pictures
        train, val = self.splits.train, self.splits.val
        if not self.knn_images:
            return
        if found := self._knn_sets(train, val):
            self.bank, self.queries = found
            log.info(f"Monitor: k-NN of {len(self.queries)} images among {len(self.bank)}")
            if self.starts_from_weights and len(self.queries) < FEW_QUERIES:
                log.info(
                    "With so few images, k-NN accuracy varies by a few points by chance, and so the choice of "
                    "encoder_best is uncertain."
                )
        else:
            self.queries = at_most(replace(self.splits.train, targets=None), min(self.knn_images, SPREAD_IMAGES))
            why = "no labels" if train.labels is None and (not val or val.labels is None) else "too few labels"
            if val and val.labels is None and val.why_unlabelled:
                why = val.why_unlabelled.partition(". ")[0]
            log.info(f"Monitor: feature spread of {len(self.queries)} images; no k-NN ({why})")
            if self.starts_from_weights:
                self._warn_of_no_labels()

    def _warn_of_no_labels(self) -> None:
        log.warning(
            "Without k-NN, nothing shows whether these weights get worse. To measure it, give a few labelled images as "
            "--val_root."
        )

    def _knn_sets(self, train: ImageSet, val: ImageSet | None) -> tuple[ImageSet, ImageSet] | None:
        """The bank and the queries. No query has a copy, or its group, in the bank."""
        is_given = val is not None and train.labels is not None
        if train.labels is None and val and val.labels is not None:
            train, val = val, None  # k-NN within the labelled set
            if len(train) < 10 * FEW_QUERIES:  # a tenth would be too few
                by_row = train.groups is None or self.relate is None
                is_query = (np.arange(len(train)) % 2 if by_row else deal_folds(train, 2)) == 1
                train, val = train.select(~is_query), train.select(is_query)
        if train.labels is not None and val is None:
            train, val = train.hold_out()  # for k-NN only: pre-training still takes all
        if not (val and val.labels is not None and len(train.classes) > 1):
            return None
        bank, queries = at_most(train, self.knn_images), at_most(val, self.knn_images)
        if self.relate:
            of_bank, of_queries = self.relate([bank, queries])
            kept, left_out = unseen(of_queries, [of_bank])
            if left_out:
                log.info(
                    f"Monitor: {len(left_out)} queries are left out, as the images that k-NN searches include their "
                    "copies or their groups."
                )
            queries = queries.select(kept)
        if not queries:
            return self._knn_sets(train, None) if is_given else None
        return bank, queries

    def cost(self, trainer: Trainer) -> EvaluationCost:
        sets = {id(images): images for images in (self.bank, self.queries if self.knn_images else None) if images}
        seconds = sum(
            seconds_to_extract(trainer.weights_to_evaluate(), images, self.loader) for images in sets.values()
        )
        export = sum(tensor.nbytes for tensor in trainer.objective.get_submodule("encoder").state_dict().values())
        return EvaluationCost(seconds, seconds_once=seconds, bytes_on_disk=export * (2 if trainer.ema else 1))

    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        if not self.knn_images:
            return Evaluation({})
        method = dict(trainer.weights_to_evaluate())["model"]
        assert isinstance(method, Method)
        metrics = self.measure(method.to(self.job.compute.device), "before training", may_warn=False)
        self._keep_best(method, metrics, progress.epoch, is_start=True)
        return Evaluation(metrics)

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        metrics: dict[str, float] = {}
        epoch = progress.epoch + 1
        for name, method in trainer.weights_to_evaluate():
            assert isinstance(method, Method)
            require_finite(method.state_dict(), progress.step)
            if name == "model":
                metrics |= self.measure(method, f"after epoch {epoch}", may_warn=False)
                self._watch_spread(metrics, is_last=epoch == trainer.schedule.max_epoch)
                self._keep_best(method, metrics, epoch)
                self.draw(method, f"epoch_{epoch:04d}", epoch, progress.step)
            else:
                metrics |= {f"ema_{k}": v for k, v in self.measure(method, f"after epoch {epoch}, EMA").items()}
            self._export(method, "encoder" if name == "model" else "encoder_ema", epoch)
        return Evaluation(metrics)

    def measure(self, method: Method, when: str, *, may_warn: bool = True) -> dict[str, float]:
        """Untrained BatchNorm nets give all images much the same features, which deserves no warning."""
        if not self.knn_images:
            return {}
        world = self.job.world
        queries = features_of(method, self.queries, self.loader, "monitor")
        features = gather(queries, "features", world)
        if len(features) < 2:
            return {}
        if not np.isfinite(features).all():
            raise UserError(NOT_FINITE)
        self._encoded = self.queries.select(gather(queries, "items", world)), torch.from_numpy(features)
        metrics = {"feature_spread": feature_spread(torch.from_numpy(features))}
        line = f"feature spread {metrics['feature_spread']:.4f} {when}"
        if self.bank:
            metrics["knn_acc1"], low, high = knn_score(self._hits(method, queries), self.queries.groups)
            line = f"k-NN Acc@1 {metrics['knn_acc1']:.3f} ({low:.1f} to {high:.1f}), {line}"
        log.info(f" * {line}")
        if may_warn and not metrics["feature_spread"] >= COLLAPSED_SPREAD:
            log.warning(COLLAPSED)
        return metrics

    def _hits(self, method: Method, queries: list[Batch]) -> dict[int, bool]:
        assert self.bank
        batches, world = features_of(method, self.bank, self.loader, "monitor"), self.job.world
        return knn_hits(queries, gather(batches, "features", world), gather(batches, "targets", world), world)

    def _watch_spread(self, metrics: dict[str, float], *, is_last: bool) -> None:
        """With LayerScale, a new encoder starts without any spread. That is no collapse while it grows."""
        if not self.job.world.is_main or (spread := metrics.get("feature_spread", 1.0)) >= COLLAPSED_SPREAD:
            return
        lines = [
            line for line in read_metrics(self.job.folder.path) if "feature_spread" in line and not line.get("eval")
        ]
        if not (lines and spread > max(1.5 * lines[-1]["feature_spread"], BLANK_SPREAD)):
            log.warning(COLLAPSED)
        elif is_last:
            log.warning(
                "The features have only begun to spread: all images still get nearly the same ones. Train for longer."
            )

    def draw(self, method: Method, name: str, epoch: int, step: int) -> Path | None:
        """The same images under the same masks each time, so that epochs can be compared."""
        if not self.job.world.is_main:
            return None
        if not isinstance(method, MaskedMethod):
            return self._draw_features(method, name, epoch, step)
        images = self.splits.val or self.splits.train
        maker = BatchMaker(images, self.loader.pixel_format, replace(self.loader.view, mask_cells=method.mask_cells))
        loading = (maker[request].batch for request in [Request(images.spread(PICTURE_ROWS), 0, 0)])
        batch = next(until_stopped(loading, self.job.stop, "the images of the pictures"), None)
        if not batch:
            return None
        device = self.job.compute.device
        picture = draw_reconstructions(method, batch["images"].to(device), batch["ids_shuffle"].to(device))
        return self.job.folder.write_picture(picture, name, epoch=epoch, step=step)

    def _draw_features(self, method: Method, name: str, epoch: int, step: int) -> Path | None:
        images, features = self._encoded or (self.splits.val or self.splits.train, None)
        items = torch.from_numpy(images.spread(PICTURE_ROWS))[:, None]
        if features is not None:
            items = torch.hstack([items, nearest_others(features, items[:, 0], NEIGHBOURS)])
        loading = map(
            partial(load_grid, BatchMaker(images, self.loader.pixel_format, self.loader.view)), [items.numpy()]
        )
        grid = next(until_stopped(loading, self.job.stop, "the images of the pictures"), None)
        if grid is None:
            return None
        return self.job.folder.write_picture(
            draw_features(method.result, method.normalise, grid, len(images)), name, epoch=epoch, step=step
        )

    def _keep_best(self, method: Method, metrics: dict[str, float], epoch: int, *, is_start: bool = False) -> None:
        if self.starts_from_weights and "knn_acc1" in metrics and self.job.world.is_main:
            keeper = BestEncoder(self.job.folder, self._knn_set, self.accepts_change)
            keeper.update(
                metrics["knn_acc1"], epoch, partial(self._export, method, BEST_ENCODER, epoch), is_start=is_start
            )

    @cached_property
    def _knn_set(self) -> str:
        return self.bank.fingerprint() + self.queries.fingerprint() if self.bank else ""

    def _export(self, method: Method, name: str, at_epoch: int, **notes: Any) -> None:
        if not self.job.world.is_main:
            return
        if method.encoder_suffix or method.adapts:  # so that --pretrained goes on with it
            notes["method"] = self.method_name
        try:
            with self.job.folder.writing_encoder(name, at_epoch) as folder:
                write_timm(Trained(method.result, self.spec, self.preparation), folder, **notes)
        except OSError as error:  # the checkpoint may still fit
            self.job.stop.fail(
                f"{self.job.folder.path / name} could not be written: {error.strerror}. Free some disk space."
            )

    def export_if_missing(self, trainer: Trainer) -> None:
        """A resume from the last epoch evaluates nothing, and its folder may be a new one."""
        files = [self.job.folder.path / "encoder" / name for name in EXPORT_FILES]
        if self.job.world.from_main(not any(map(Path.exists, files))):
            for name, method in trainer.weights_to_evaluate():
                assert isinstance(method, Method)
                self._export(method, "encoder" if name == "model" else "encoder_ema", trainer.schedule.max_epoch)
            self.job.stop_if_failed()

    def summarise(self) -> None:
        if self.job.world.is_main and (self.job.folder.path / "metrics.jsonl").exists():
            self._compare_with_start()
        log.info(f"Encoder: {self.job.folder.path / 'encoder'}")

    def _compare_with_start(self) -> None:
        folder = self.job.folder.path
        scores, best = knn_scores(folder), export_config(folder / BEST_ENCODER)
        is_comparable = not best or (best.get("knn_start") is not None and best["knn_set"] == self._knn_set)
        if len(scores) > 1 and "loss" not in scores[0] and is_comparable:
            log.info(f"k-NN accuracy: {scores[0]['knn_acc1']:.1f}% before, {scores[-1]['knn_acc1']:.1f}% after")
        if best:
            when = f"after epoch {best['epoch']}" if best["epoch"] else "with the starting weights"
            log.info(f"The best encoder scored {best['knn_acc1']:.1f}% {when}: {folder / BEST_ENCODER}")
            if best["knn_acc1"] < (best.get("knn_start") or 0):
                log.warning(WORSE_THAN_START)


def at_most(images: ImageSet, count: int) -> ImageSet:
    return images.fraction(count / len(images))
