"""What probing adds to fine-tuning's evaluation: cached features, k-NN, and proof that the encoder stood still."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from selfsight.data.loading.feature_file import FeatureBatches, Features
from selfsight.data.views.transforms import RandomView
from selfsight.engine_finetune import LabelledData
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks import find_task
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.probes import LinearProbe, MapProbe, Probe
from selfsight.models.weights.loading import load_encoder
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.feature_cache import FeatureCache
from selfsight.utils.evaluation.features import features_of, seconds_to_extract
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.neighbours import knn_accuracy
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.progress import Progress
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.inputs import centre_view, chosen_pool, encoder_spec
from selfsight.utils.setup.run import Run
from selfsight.utils.training.dry_run import EvaluationCost
from selfsight.utils.training.loop import BatchSource, Evaluation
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
        EvaluationLoader.of(run.settings, run.job),
        made_with=(spec, "eval"),
        is_visitor=True,
    )
    run.claim_folder()
    run.record_evaluation(frozen.knn().metrics)
    frozen.cache.clear()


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
        passes = EvaluationLoader.of(settings, run.job)
        self._whole_images = EvaluationLoader.of(settings, run.job, data.task) if is_dense else None
        passes.view = data.task.cached_view(centre_view(settings), settings.img_dim)
        # Only now, since the trainer has loaded a resumed run's encoder.
        self.frozen = FrozenEncoder(model, data, passes, is_dry_run=settings.dry_run, made_with=spec)
        self._validation = Validation(run.job, data.val, self._val_batches, settings.metric, spec.img_size, base_lrs)

    def _val_batches(self) -> Iterable[Batch]:
        frozen = self.frozen
        if self._whole_images:
            return self._whole_images.batches(frozen.data.val, "evaluation")
        return (
            frozen.val_features
            if self.settings.cache_features
            else frozen.passes.batches(frozen.data.val, "evaluation")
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
    passes: EvaluationLoader
    is_dry_run: bool = False
    made_with: object = None  # whatever else shapes the features, such as the way of pooling
    is_visitor: bool = False  # an evaluation in a run's folder, which leaves that run's features alone

    def __post_init__(self) -> None:
        self.job = self.passes.job
        self._digests = self.probe.encoder_digests()
        made_with = (self._digests, self.made_with, self.data.description["task"]["flags"])
        self.cache = FeatureCache(self.probe, self.passes, made_with, self.is_visitor)

    def require_unchanged(self) -> None:
        for name, digest in self.probe.encoder_digests().items():
            if digest != self._digests[name]:
                raise UserError(
                    f"The encoder's {name} changed during the probe, so its accuracy is void. Please report this."
                )
        log.info("The encoder is unchanged.")

    @cached_property
    def val_features(self) -> list[Batch]:
        return features_of(self.probe, self.data.val, self.passes, "encoding")

    def features_to_train_on(self) -> Features:
        return (self.cache.sample_of if self.is_dry_run else self.cache.file_of)(self.data.train)

    def extras(self, trainer: Trainer, *, caches: bool, knn: bool) -> EvaluationCost:
        train, val = self.data.train, seconds_to_extract(trainer.weights_to_evaluate(), self.data.val, self.passes)
        if not (caches or knn):
            return EvaluationCost(val, keeps_best=True)
        once = val + seconds_to_extract(trainer.weights_to_evaluate(), train, self.passes)
        return EvaluationCost(0 if caches else val, once, self.cache.bytes_for(train), keeps_best=True)

    def knn(self) -> Evaluation:
        bank, labels = self.cache.file_of(self.data.train).read()
        accuracy = knn_accuracy(self.val_features, bank, labels, self.job.world)
        log.info(f" * k-NN Acc@1 {accuracy:.3f}")
        return Evaluation({"knn_acc1": accuracy})
