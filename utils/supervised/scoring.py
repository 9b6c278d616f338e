"""The evaluator of a supervised run: cross-validation before its first step, and validation as it goes."""

from dataclasses import dataclass

from selfsight.utils.evaluation.trial import try_evaluation
from selfsight.utils.evaluation.validation import Validation
from selfsight.utils.runs.progress import START, Progress, Score
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.supervised.cross_validation import CrossValidator
from selfsight.utils.supervised.final_scores import GAUSSIAN_IMAGES
from selfsight.utils.supervised.head_start import HeadStart
from selfsight.utils.training.dry_run import EvaluationCost, bytes_in
from selfsight.utils.training.loop import Evaluation
from selfsight.utils.training.trainer import Trainer


@dataclass
class Scoring:
    metric: str
    data: CheckedData
    validation: Validation | None
    cross_validator: CrossValidator | None
    head_start: HeadStart | None = None

    def baseline(self, trainer: Trainer, progress: Progress) -> Evaluation:
        """A closed-form head is scored before the first step, and stays the best unless training beats it."""
        if self.cross_validator:
            progress.cross_validation = self.cross_validator(trainer)
        if not self.head_start:
            return Evaluation({})
        model = dict(trainer.weights_to_evaluate())["model"]
        self.head_start.report_suspects(model)
        if self.validation:
            return self.validation.of([(START, model)], progress.epoch)
        if (score := self.evaluate(trainer, progress).score) and score.weights == START:
            return Evaluation({f"cv_{self.metric}": score.value}, score)
        return Evaluation({})

    def evaluate(self, trainer: Trainer, progress: Progress) -> Evaluation:
        if self.validation:
            return self.validation.of(trainer.weights_to_evaluate(), progress.epoch + 1)
        # Nothing chooses an epoch, so the latest is the best.
        if not (found := progress.cross_validation):
            return Evaluation({}, Score(metric=self.metric, value=0.0, is_cross_validated=True))
        value, weights, head = found["scores"].get(self.metric, {}).get("value", 0.0), found["weights"], found["head"]
        return Evaluation(
            {}, Score(metric=self.metric, value=value, weights=weights, head=head, is_cross_validated=True)
        )

    def cost(self, trainer: Trainer) -> EvaluationCost:
        data, evaluator = self.data, self.validation or self.cross_validator
        assert evaluator
        models, start = trainer.weights_to_evaluate, self.head_start
        sets = [images for images in (data.train, data.val, data.test) if images]  # the run's end evaluates each
        seconds, results = try_evaluation(models(), data.val or data.train, sets, evaluator.loader)
        at_end = min(len(data.train), GAUSSIAN_IMAGES) + sum(map(len, sets[1:]))
        copies = [bytes_in(model.state_dict()) for _, model in models()]
        return EvaluationCost(
            sum(seconds) * len(data.val or ()),
            seconds_once=seconds[0] * at_end + (start.seconds(models()) if start else 0),
            bytes_of_results=results,
            bytes_of_copy=sum(copies) if self.cross_validator else copies[0],
            bytes_of_head_fit=start.count_bytes(trainer.objective) if start else 0,
            keeps_best=True,
            steps_of_folds=self.cross_validator.count_steps() if self.cross_validator else 0,
        )
