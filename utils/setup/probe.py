"""What probing adds to fine-tuning's evaluation: cached features, k-NN, and proof that the encoder stood still."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from selfsight.data.loading.feature_file import FeatureBatches, FeatureFile, Features, RepeatedFeatures
from selfsight.data.views.transforms import RandomView
from selfsight.engine_finetune import LabelledData
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks import find_task
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.probes import LinearProbe, MapProbe, Probe
from selfsight.models.weights.loading import load_encoder
from selfsight.utils.atomic import PARTIAL
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.passes import Passes
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.manifest import Entry, Role
from selfsight.utils.runs.progress import Progress
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.inputs import centre_view, chosen_pool, encoder_spec
from selfsight.utils.setup.run import Run
from selfsight.utils.training.dry_run import EvaluationCost
from selfsight.utils.training.loop import MAX_UNREADABLE_FRACTION, BatchSource, Evaluation
from selfsight.utils.training.trainer import Trainer


def check_flags(settings: Settings) -> None:
    if settings.drop_path or settings.grad_checkpoint:
        raise UserError("--drop_path and --grad_checkpoint do not apply to a frozen encoder. Leave them out.")
    if settings.knn and (settings.task != "classify" or settings.head == "attentive"):
        raise UserError("--knn is for classes and pooled features. Leave it out.")
    if settings.max_grad_norm and len(settings.base_lr) > 1:
        raise UserError("--max_grad_norm would tie the heads of several learning rates together. Give one --lr.")


def map_head(settings: Settings) -> str | None:
    """The head, if it reads the encoder's map and not its pooled features."""
    return find_task(settings.task).probing_head(settings.head)


def build_probe(run: Run, data: LabelledData) -> tuple[Probe, EncoderSpec]:
    settings, head = run.settings, map_head(run.settings)
    pool = chosen_pool(settings, run.weights, default=None, average="norm_avg")
    spec = encoder_spec(settings, pool=run.resumed.run.pool if run.resumed else pool)
    encoder = build_encoder(spec)
    if run.weights:
        load_encoder(encoder, spec, run.weights, keep_head=False).print(run.weights)
    normalise, classes, heads = Normalise(settings.mean, settings.std), len(data.classes), len(settings.base_lr)
    if head:
        return MapProbe(encoder, normalise, data.task, head=build_head(head, encoder, spec, classes), heads=heads), spec
    has_norm = settings.head == "bn_linear"
    return LinearProbe(encoder, normalise, data.task, heads=heads, batch_norm=has_norm), spec


def knn_only(run: Run, model: Probe, data: LabelledData, spec: EncoderSpec) -> None:
    """--eval --knn."""
    frozen = FrozenEncoder(
        model.to(run.job.compute.device),
        data,
        Passes.of(run.settings, run.job),
        made_with=(spec, "eval"),
        is_visitor=True,
    )
    run.claim_folder()
    run.record_evaluation(frozen.knn().metrics)
    frozen.remove_files()


class Probing:
    """A probe's batches, trainer and evaluation, from images or from cached features."""

    def __init__(self, run: Run, model: Probe, data: LabelledData, spec: EncoderSpec) -> None:
        self.settings = settings = run.settings
        is_dense = bool(data.val.pixel_targets)
        self.batches: BatchSource
        if settings.cache_features:
            self.batches = FeatureBatches(
                lambda: self.frozen.features_to_train_on(),
                run.sampler(data.train),
                device=run.job.compute.device,
            )
        else:
            transform = data.task.training_view(settings.section(RandomView, size=spec.img_size), settings.img_dim)
            self.batches = run.training_batches(data.train, transform, is_8_bit=data.is_8_bit)
        base_lrs = settings.base_lr
        self.trainer = run.trainer(model, self.batches, base_lrs[0], lr_scales=model.head_lr_scales(base_lrs))
        passes = Passes.of(settings, run.job)
        self._whole_images = Passes.of(settings, run.job, data.task) if is_dense else None
        passes.view = data.task.cached_view(centre_view(settings), settings.img_dim)
        # Only now, since the trainer has loaded a resumed run's encoder.
        self.frozen = FrozenEncoder(model, data, passes, is_dry_run=settings.dry_run, made_with=spec)
        self._validation = Validation(run.job, data.val, self._val_batches, settings.metric, spec.img_size, base_lrs)

    def _val_batches(self) -> Iterable[Batch]:
        frozen = self.frozen
        if self._whole_images:
            return self._whole_images.over(frozen.data.val, "evaluation")
        return (
            frozen.val_features if self.settings.cache_features else frozen.passes.over(frozen.data.val, "evaluation")
        )

    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        return self.frozen.knn()

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        if progress.best is None or progress.epoch + 1 == self.settings.max_epoch:
            self.frozen.require_unchanged()
        return self._validation(trainer, progress)

    def extras(self) -> EvaluationCost:
        return self.frozen.extras(self.trainer, caches=self.settings.cache_features, knn=self.settings.knn)


@dataclass
class FrozenEncoder:
    probe: Probe
    data: LabelledData
    passes: Passes
    is_dry_run: bool = False
    made_with: object = None  # whatever else shapes the features, such as the way of pooling
    is_visitor: bool = False  # an evaluation in a run's folder, which leaves that run's features alone

    def __post_init__(self) -> None:
        self.job = self.passes.job
        self._own_file: Path | None = None
        self._digests = self.probe.encoder_digests()

    def require_unchanged(self) -> None:
        for name, digest in self.probe.encoder_digests().items():
            if digest != self._digests[name]:
                raise UserError(
                    f"The encoder's {name} changed during the probe, so its accuracy is void. Please report this."
                )
        log.info("The encoder is unchanged.")

    @cached_property
    def val_features(self) -> list[Batch]:
        return list(self.passes.encode(self.probe, self.data.val, "encoding"))

    @cached_property
    def train_features(self) -> FeatureFile:
        """Kept in the run folder until the run ends, so that a restart need not encode again."""
        world, passes, train = self.job.world, self.passes, self.data.train
        normalise = self.probe.normalise
        inputs = (
            self._digests,
            train.fingerprint(),
            passes.view,
            passes.pixel_format,
            normalise.mean.tolist(),
            normalise.std.tolist(),
            self.made_with,
            self.data.description.get("task", {}).get("flags"),
            self.job.compute.precision,
            world.from_main(train.sample_sizes(with_times=True) if world.is_main else None),
        )
        path = self.job.folder.path / f"features_{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.bin"
        is_whole = path.exists() and path.stat().st_size == self._file(path).bytes_for(len(train))
        self._own_file = path
        if not world.from_main(is_whole):
            self.remove_files()
            log.info(f"Encoding {len(train)} images once, without augmentation")
            if world.is_main:
                self.job.folder.manifest.add(
                    Entry(file.name, Role.FEATURES) for file in (path, path.with_suffix(PARTIAL))
                )
            self._encode(self._file(path.with_suffix(PARTIAL)))
            if world.is_main:
                path.with_suffix(PARTIAL).rename(path)
        world.barrier()
        if not all(world.gather(path.exists())):
            raise UserError(f"Not every node sees {path}. Cached features need a run folder on a shared file system.")
        return self._file(path)

    @cached_property
    def _shapes(self) -> tuple[tuple[int, ...], Any]:
        """Of an image's features, and the type of its targets."""
        train, size = self.data.train, self.passes.view.size
        blank = torch.zeros(1, self.passes.pixel_format.channels, *size, device=self.probe.normalise.mean.device)
        with torch.no_grad():
            features = tuple(self.probe.embed(blank).shape[1:])
        if train.pixel_targets:
            return features, ("<f4" if self.probe.task and self.probe.task.kind == "depth" else "<i2", size)
        return features, "<i4" if train.labels is not None else ("<f4", (len(train.classes),))

    def _file(self, path: Path) -> FeatureFile:
        return FeatureFile(path, *self._shapes)

    def features_to_train_on(self) -> Features:
        if not self.is_dry_run:
            return self.train_features
        train = self.data.train
        some = train.select(train.spread(self.passes.batch_size * self.job.world.size))
        encoded = list(self.passes.encode(self.probe.eval(), some, "encoding", replaces_unreadable=True))
        return RepeatedFeatures(*(self.passes.collect(encoded, name) for name in ("features", "targets")))

    def extras(self, trainer: Trainer, *, caches: bool, knn: bool) -> EvaluationCost:
        train, val = self.data.train, self.passes.estimate_seconds(trainer, self.data.val)
        if not (caches or knn):
            return EvaluationCost(val, keeps_best=True)
        once = val + self.passes.estimate_seconds(trainer, train)
        return EvaluationCost(0 if caches else val, once, self._file(Path()).bytes_for(len(train)), keeps_best=True)

    def _encode(self, file: FeatureFile) -> None:
        train, known = self.data.train, len(self.passes.unreadable)
        row = self.job.world.shard_of(len(train)).start
        for batch in self.passes.encode(self.probe, train, "encoding", replaces_unreadable=True):
            file.write(row, batch["features"], batch["targets"])
            row += len(batch["items"])
        if (unreadable := len(self.passes.unreadable) - known) > MAX_UNREADABLE_FRACTION * len(train):
            raise UserError(
                f"{unreadable} of {len(train)} training images are unreadable, which is more than "
                f"{MAX_UNREADABLE_FRACTION:.0%}. Restore or remove the files named above."
            )
        file.sync()
        self.job.world.barrier()

    def remove_files(self) -> None:
        self.job.world.barrier()
        if self.job.folder.writes:
            for path in self.job.folder.manifest.listed(Role.FEATURES):
                if not self.is_visitor or (self._own_file and path.stem == self._own_file.stem):
                    path.unlink()
        self.job.world.barrier()

    def knn(self) -> Evaluation:
        bank, labels = self.train_features.read()
        accuracy = self.passes.knn_accuracy(self.val_features, bank, labels, len(self.data.classes))
        log.info(f" * k-NN Acc@1 {accuracy:.3f}")
        return Evaluation({"knn_acc1": accuracy})
