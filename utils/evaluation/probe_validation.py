"""What probing adds to validation: cached features, k-NN, and proof that the encoder has not changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from selfsight.data.sets.image_set import ImageSet
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.feature_cache import FeatureCache, tensor_digests
from selfsight.utils.evaluation.features import features_of, seconds_to_extract
from selfsight.utils.evaluation.neighbours import knn_accuracy
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.log import log
from selfsight.utils.runs.progress import Progress
from selfsight.utils.training.dry_run import EvaluationCost
from selfsight.utils.training.loop import Evaluation
from selfsight.utils.training.trainer import Trainer


@dataclass(kw_only=True)
class ProbeValidation(Validation):
    """Make it once the encoder has its weights, which on a resume is after the trainer."""

    train: ImageSet
    cache: FeatureCache  # for `train`
    caches_features: bool
    reports_knn: bool

    def __post_init__(self) -> None:
        self._digests = tensor_digests(self.cache.model.encoder)

    def batches(self) -> Iterable[Batch]:
        is_cached = self.caches_features and not self.loader.view.keeps_shape  # whole images are run in windows
        return self._val_features if is_cached else super().batches()

    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        return self.knn() if self.reports_knn else Evaluation({})

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        if progress.best is None or progress.epoch + 1 == trainer.schedule.max_epoch:
            self._require_unchanged_encoder()
        return super().evaluate(trainer, progress)

    def cost(self, trainer: Trainer) -> EvaluationCost:
        of_val = super().cost(trainer)
        if not (self.caches_features or self.reports_knn):
            return of_val
        each = of_val.seconds_per_evaluation
        once = each + seconds_to_extract(trainer.weights_to_evaluate(), self.train, self.cache.loader)
        return EvaluationCost(0 if self.caches_features else each, once, self.cache.bytes_for(self.train), True)

    def knn(self) -> Evaluation:
        bank, labels = self.cache.file_of(self.train).read()
        accuracy = knn_accuracy(self._val_features, bank, labels, self.job.world)
        log.info(f" * k-NN Acc@1 {accuracy:.3f}")
        return Evaluation({"knn_acc1": accuracy})

    @cached_property
    def _val_features(self) -> list[Batch]:
        return features_of(self.cache.model, self.val, self.loader, "encoding")

    def _require_unchanged_encoder(self) -> None:
        for name, digest in tensor_digests(self.cache.model.encoder).items():
            if digest != self._digests[name]:
                raise UserError(
                    f"The encoder's {name} changed during the probe, so its accuracy is void. Please report this."
                )
        log.info("The encoder is unchanged.")
