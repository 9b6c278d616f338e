"""From settings to a probe; and what probing adds to scoring: cached features, k-NN, and a check of the encoder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from selfsight.data.loading.feature_file import FeatureArrays, FeatureBatches, FeatureFile, Features, feature_batch
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.targets import ClassLabels
from selfsight.data.splits.folds import without_fold
from selfsight.data.views.transforms import RandomView
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.tasks import find_task
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.probes import LinearProbe, MapProbe, Probe
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Task
from selfsight.models.weights.loading import load_encoder
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.cache_files import CacheFiles, tensor_digests
from selfsight.utils.evaluation.feature_cache import FeatureCache
from selfsight.utils.evaluation.features import features_of, seconds_to_extract
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.neighbours import knn_hits, knn_score
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.progress import Progress
from selfsight.utils.settings.script_flags import ProbeSettings
from selfsight.utils.setup.batches import build_sampler, evaluation_loader, training_batches
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.inputs import centre_view, encoder_spec, normalisation, pooling, random_view
from selfsight.utils.setup.rules.tasks import probing_rules
from selfsight.utils.setup.run import Run, Script
from selfsight.utils.setup.training import Training, build_training
from selfsight.utils.supervised.cross_validation import CrossValidator
from selfsight.utils.supervised.evaluation import task_loader
from selfsight.utils.supervised.scoring import Scoring
from selfsight.utils.training.dry_run import EvaluationCost
from selfsight.utils.training.loop import BatchSource, Evaluation
from selfsight.utils.training.trainer import Trainer

SCRIPT = Script("lincls", ProbeSettings, probing_rules, subfolder="lincls", keeps_numbered=False)
ProbeRun = Run[ProbeSettings]


def check_flags(settings: ProbeSettings) -> None:
    task = find_task(settings.labels.task)
    if settings.drop_path or settings.hardware.grad_checkpoint:
        raise UserError("--drop_path and --grad_checkpoint do not apply to a frozen encoder. Leave them out.")
    if (task.probing_head(settings.head) or task.kind != ClassLabels.kind) and settings.knn:
        raise UserError("--knn applies only to classification on pooled features. Leave it out.")
    if settings.update.max_grad_norm and len(settings.base_lr) > 1:
        raise UserError("--max_grad_norm would tie the heads of several learning rates together. Give one --lr.")


def build_probe(run: ProbeRun, task: Task) -> tuple[Probe, EncoderSpec]:
    settings, weights = run.settings, run.weights
    pool = run.resumed.run.pool if run.resumed else pooling(settings.encoder.pool, weights, average="norm_avg")
    spec = encoder_spec(settings, pool=pool)
    encoder, normalise, heads = build_encoder(spec), normalisation(settings.images), len(settings.base_lr)
    if weights:
        load_encoder(encoder, spec, weights, keep_head=False).print(weights)
    if name := task.probing_head(settings.head):
        head = build_head(name, encoder, spec, len(task.names))
        return MapProbe(encoder, normalise, task, heads=heads, head=head), spec
    return LinearProbe(encoder, normalise, task, heads=heads, batch_norm=settings.head == "bn_linear"), spec


@dataclass
class FrozenEncoder:
    """A probe's encoder with its data. The folds of a cross-validation share its features."""

    run: ProbeRun
    probe: Probe
    spec: EncoderSpec
    data: CheckedData

    # The loaders wait for their first use, since the training batches may lower the number of workers.

    @cached_property
    def loader(self) -> EvaluationLoader:
        return task_loader(self.run, self.probe.task)

    @cached_property
    def cache(self) -> FeatureCache:
        settings, task = self.run.settings, self.probe.task
        view, is_guest = task.cached_view(centre_view(settings.images), self.spec.img_dim), settings.run.eval
        made_with = (self.spec, type(self.probe).__name__, task.options.for_reading(), is_guest)
        return FeatureCache(
            self.probe, evaluation_loader(self.run, view), made_with, CacheFiles(self.run.job, is_guest)
        )

    def prepare_training(self, run: ProbeRun, probe: Supervised, data: CheckedData) -> Training:
        """For the run itself, or for a fold."""
        assert isinstance(probe, Probe)
        settings = run.settings
        batches: BatchSource
        if settings.cache_features:
            load = partial(self.cache.sample_of if settings.run.dry_run else self._features_of, data.train)
            batches = FeatureBatches(load, build_sampler(run, data.train), device=run.job.compute.device)
        else:
            view = random_view(RandomView, settings.images, settings.crops)
            batches = training_batches(run, data, probe.task.training_view(view, self.spec.img_dim))
        return build_training(
            run, probe, batches, settings.base_lr[0], lr_scales=probe.head_lr_scales(settings.base_lr)
        )

    def batches_of(self, images: ImageSet) -> Iterable[Batch]:
        """Of the validation set, or of some training images."""
        if not self.run.settings.cache_features or self.loader.view.keeps_shape:  # whole images are run in windows
            return self.loader.batches(images, "evaluation")
        return self._val_features if images is self.data.val else self._cached_batches(images)

    def knn(self) -> tuple[Evaluation, dict[str, Any]]:
        """Also returns it as scores.json has it."""
        data, world = self.data, self.run.job.world
        if queries := data.val or (data.test if self.run.settings.run.eval else None):
            role, bank = "validation" if data.val else "test", self._train_file.read()
            hits = knn_hits(self._val_features if data.val else self._extract(queries), *bank, world)
        else:
            assert data.folds is not None
            role, queries, hits = "cross_validation", data.train, {}
            for fold in np.unique(data.folds[data.folds >= 0]):
                items, bank = (
                    np.flatnonzero(data.folds == fold),
                    self._features_of(without_fold(queries, data.folds, fold)).read(),
                )
                own = knn_hits(list(self._cached_batches(queries.select(items))), *bank, world)
                hits |= {int(items[item]): hit for item, hit in own.items()}
            if not hits:
                return Evaluation({}), {}
        value, low, high = knn_score(hits, queries.groups)
        log.info(
            f" * k-NN Acc@1 {value:.3f} ({low:.1f} to {high:.1f}) in {role.replace('_', '-')}, on {len(hits)} images"
        )
        entry = {"images": len(hits), "left_out": data.left_out.get(role, 0)}
        return Evaluation({"knn_acc1": value}), {role: entry | {"knn_acc1": {"value": value, "low": low, "high": high}}}

    @cached_property
    def _train_file(self) -> FeatureFile:
        return self.cache.file_of(self.data.train)

    @cached_property
    def _val_features(self) -> list[Batch]:
        assert self.data.val
        return self._extract(self.data.val)

    def _extract(self, images: ImageSet) -> list[Batch]:
        return features_of(self.probe, images, self.loader, "encoding")

    def _features_of(self, images: ImageSet) -> Features:
        if len(images) == len(self.data.train):
            return self._train_file
        rows, (features, labels) = np.searchsorted(self.data.train.rows, images.rows), self._train_file.read()
        return FeatureArrays(features[rows], labels[rows])

    def _cached_batches(self, images: ImageSet) -> Iterator[Batch]:
        job, size, arrays = self.run.job, self.loader.batch_size, self._features_of(images).read()
        own = np.array(job.world.shard_of(len(images)))
        for items in (own[start : start + size] for start in range(0, len(own), size)):
            yield feature_batch(*arrays, items, job.compute.device) | {"items": torch.from_numpy(items)}


class ProbeScoring(Scoring):
    """Make it once the encoder has its weights, which on a resume is after the trainer."""

    def __init__(self, frozen: FrozenEncoder, template: Supervised | None) -> None:
        run, data, loader = frozen.run, frozen.data, frozen.loader
        metric, what = run.settings.labels.metric, "the training of the head on the frozen encoder"
        super().__init__(
            metric,
            data,
            Validation(loader, data.val, metric, frozen.batches_of, run.settings.base_lr) if data.val else None,
            CrossValidator(run, data, template, frozen.prepare_training, loader, frozen.batches_of, metric, what)
            if template
            else None,
        )
        self.frozen, self._digests = frozen, tensor_digests(frozen.probe.encoder)

    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        knn = self.frozen.knn()[0] if self.frozen.run.settings.knn else Evaluation({})
        super().baseline(trainer, progress)
        return knn

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        is_last = progress.epoch + 1 == trainer.schedule.max_epoch
        if progress.best is None or is_last:
            self._require_unchanged_encoder()
        if is_last:
            log.info("The probe trained only its head. A check shows that the encoder's weights have not changed.")
        return super().evaluate(trainer, progress)

    def cost(self, trainer: Trainer) -> EvaluationCost:
        cost, settings, cache, train = (
            super().cost(trainer),
            self.frozen.run.settings,
            self.frozen.cache,
            self.frozen.data.train,
        )
        if not (settings.cache_features or settings.knn):
            return cost
        each = cost.seconds_per_evaluation
        once = cost.seconds_once + each + seconds_to_extract(trainer.weights_to_evaluate(), train, cache.loader)
        each = 0 if settings.cache_features else each
        return replace(cost, seconds_per_evaluation=each, seconds_once=once, bytes_on_disk=cache.bytes_for(train))

    def _require_unchanged_encoder(self) -> None:
        for name, digest in tensor_digests(self.frozen.probe.encoder).items():
            if digest != self._digests[name]:
                raise UserError(
                    f"The encoder's {name} changed during the probe, so its accuracy is not valid. Please report this."
                )
