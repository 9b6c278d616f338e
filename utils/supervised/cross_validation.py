"""Cross-validation: the run's own training, repeated without each fold in turn, and scored on that fold."""

import copy
import hashlib
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.folds import without_fold
from selfsight.models.objective import Objective
from selfsight.models.tasks.supervised import Supervised
from selfsight.models.tasks.task import Records
from selfsight.models.tasks.unimatch import UniMatch
from selfsight.utils.atomic import atomic_file
from selfsight.utils.batch import Batch
from selfsight.utils.errors import UserError
from selfsight.utils.evaluation.cache_files import tensor_digests
from selfsight.utils.evaluation.calibration import calibrated, fit_temperature
from selfsight.utils.evaluation.intervals import WIDENING
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.records import collect_records, joined, metrics_of, of_images
from selfsight.utils.evaluation.scores import Scored, log_scores
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint_files import load_checkpoint
from selfsight.utils.runs.file_names import LAST, REPORTS
from selfsight.utils.runs.progress import START, CrossValidation, Progress
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.settings.declaration import Scope
from selfsight.utils.settings.training_flags import BatchFlags
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.run import Run
from selfsight.utils.setup.training import Description, Training, loop_options, run_record
from selfsight.utils.training.loop import Evaluation, Loop
from selfsight.utils.training.trainer import Trainer

TRIAL_FOLDS = 2
WORK_FOLDERS = ".folds_" + "[0-9a-f]" * 16

Candidate = tuple[str, int]  # the starting, the online or the EMA weights, and a head
Prepare = Callable[[Run, Supervised, CheckedData], Training]


@dataclass
class CrossValidator:
    """Finished folds are kept in the run folder until the run ends, and one that is stopped resumes."""

    run: Run
    data: CheckedData
    template: Supervised  # a copy of the model from before a trainer took it
    prepare: Prepare
    loader: EvaluationLoader
    batches_of: Callable[[ImageSet], Iterable[Batch]]
    metric: str
    what: str  # is trained, for the log
    fit_head: Callable[[Supervised, ImageSet], None] | None = None  # before training; its result competes

    @property
    def folds(self) -> list[int]:
        assert self.data.folds is not None
        return [fold for fold in np.unique(self.data.folds).tolist() if fold >= 0]

    def __call__(self, trainer: Trainer) -> CrossValidation | None:
        """`trainer` has not taken a step yet. None if no image may be scored."""
        if not self.folds:
            return None
        self.template.load_state_dict(dict(trainer.weights_to_evaluate())["model"].state_dict())
        train, job, task = self.data.train, self.run.job, self.template.task
        how = "of whole groups" if train.groups is not None else "stratified" if train.labels is not None else "random"
        log.info(
            f"Cross-validation in {len(self.folds)} folds, {how}: {self.what}, with this run's settings, is repeated "
            f"without each fold, and scored on it. The run's own model then trains on all {len(train)} images."
        )
        by_fold = self._run_folds()

        # A fold does not choose for itself, or the best of several heads would flatter.
        choices = [self._best(by_fold[:at] + by_fold[at + 1 :] or by_fold) for at in range(len(by_fold))]
        records = joined([own[choice] for own, choice in zip(by_fold, choices, strict=True)])
        weights, head = best = self._best(by_fold)
        of_best = joined([own[best] for own in by_fold])
        is_learnt = self._is_learnt_elsewhere()[of_best["items"]]
        temperature = fit_temperature(task.cpu(), of_images(of_best, is_learnt)) if is_learnt.any() else None
        if not np.isfinite(metrics_of(task, records).get(self.metric, np.nan)):
            raise UserError(f"These images give no {self.metric}: they lack known targets. Choose another --metric.")
        scored = Scored(
            task, calibrated(task, records, temperature), train, self.data.left_out["cross_validation"], WIDENING
        )
        scores = scored.report(job.folder, REPORTS["cross_validation" if self.data.val else "validation"])
        scores |= {"folds": len(self.folds), "epochs": 0 if weights == START else trainer.schedule.max_epoch}
        log_scores("Cross-validation", scores, self.metric)
        if self.fit_head and set(choices) != {best}:
            log.info("  So that the choice does not flatter, each fold counts with the way that won in the others.")
        return CrossValidation(scores=scores, weights=weights, head=head, temperature=temperature)

    def count_steps(self) -> int:
        """Of all folds, if none is given up. An epoch is whole batches, so a fold's may be as long as the run's."""
        assert self.data.folds is not None
        pool, steps = self.data.pool if isinstance(self.template, UniMatch) else None, 0
        for train in (without_fold(self.data.train, self.data.folds, fold) for fold in self.folds):
            images = max(len(train), len(pool.items_for(train)) if pool else 0)
            steps += images // self._batch_for(train).effective
        return steps * self.run.settings.schedule.max_epoch

    def _run_folds(self) -> list[dict[Candidate, Records]]:
        """Training is given up once it trails a closed-form head, which costs next to nothing."""
        folder, trains = self._work_folder(), True
        by_fold: list[dict[Candidate, Records]] = []
        for fold in self.folds:
            by_fold.append(self._fold(fold, folder, trains=trains))
            if trains and self.fit_head and len(by_fold) >= min(TRIAL_FOLDS, len(self.folds)):
                closed, trained = (self._score(by_fold, (name, 0)) for name in (START, "model"))
                log.info(
                    f"  In these folds, {self.metric} is {closed:.4g} with the closed-form head alone, and "
                    f"{trained:.4g} after gradient steps. The better way is kept."
                )
                trains = self._best(by_fold)[0] != START
        return by_fold if trains else [{(START, 0): own[START, 0]} for own in by_fold]

    def _is_learnt_elsewhere(self) -> np.ndarray:
        """(N,) whether another fold has an image's class. If none has, its logits say nothing about the final model."""
        train, folds = self.data.train, self.data.folds
        if train.labels is None or folds is None:
            return np.ones(len(train), bool)
        folds_of_class = np.bincount(np.unique(np.column_stack([train.labels, folds]), axis=0)[:, 0])
        if lone := [
            train.classes[label] for label in np.flatnonzero(folds_of_class == 1) if label in train.labels[folds >= 0]
        ]:
            log.warning(
                f"One image or group holds all of {', '.join(lone[:10])}, so the fold that is scored on such a class "
                "cannot have learnt it, and the score is too low. Label more images of those classes, from other "
                "groups."
            )
        return folds_of_class[train.labels] > 1

    def _best(self, by_fold: list[dict[Candidate, Records]]) -> Candidate:
        candidates, direction = list(by_fold[0]), self.template.task.directions[self.metric]

        def merit(candidate: Candidate) -> float:
            return float(np.nan_to_num(self._score(by_fold, candidate) * direction, nan=-np.inf))

        return max(candidates, key=merit) if len(candidates) > 1 else candidates[0]

    def _score(self, by_fold: list[dict[Candidate, Records]], candidate: Candidate) -> float:
        return metrics_of(self.template.task, joined([own[candidate] for own in by_fold])).get(self.metric, np.nan)

    def _work_folder(self) -> Path:
        """Named after all that decides the folds' results."""
        sources, job = self.run.sources, self.run.job
        ignored = sources.in_scope(Scope.LAUNCH | Scope.MACHINE | Scope.INPUT_PATH)
        settings = {flag: value for flag, value in sources.values().items() if flag not in (*ignored, "num_classes")}
        key = (sorted(settings.items()), self.data.record, tensor_digests(self.template))
        folder = job.folder.path / f".folds_{job.world.from_main(hashlib.sha256(repr(key).encode()).hexdigest()[:16])}"
        remove_work_folders(job.folder, keep=folder)
        return folder

    def _fold(self, fold: int, folder: Path, *, trains: bool) -> dict[Candidate, Records]:
        world, file = self.run.job.world, folder / f"{fold}.npz"
        if finished := world.from_main(_read_fold(file) if world.is_main and file.exists() else None):
            return finished
        assert self.data.folds is not None
        items = np.flatnonzero(self.data.folds == fold)
        train, held = without_fold(self.data.train, self.data.folds, fold), self.data.train.select(items)
        number = self.folds.index(fold) + 1
        log.info(
            f"  Fold {number} of {len(self.folds)}: {'training' if trains else 'closed form'} on {len(train)} images"
        )
        found: dict[Candidate, Records] = {}

        def score(name: str, model: Objective) -> None:
            assert isinstance(model, Supervised)
            by_head = collect_records(model, held, self.loader, self.batches_of(held), to_calibrate=True)
            found.update({(name, head): own | {"items": items[own["items"]]} for head, own in enumerate(by_head)})

        model = copy.deepcopy(self.template)
        if self.fit_head:
            self.fit_head(model, train)
            score(START, model.to(self.run.job.compute.device).eval())
        if trains:
            for name, trained in self._train(
                model, train, folder / str(fold), f"fold {number}, "
            ).weights_to_evaluate():
                score(name, trained)
        if world.is_main:
            _write_fold(file, found)
            shutil.rmtree(folder / str(fold), ignore_errors=True)
        return found

    def _batch_for(self, train: ImageSet) -> BatchFlags:
        """The run's batch may fit only with this fold's images."""
        batch, ranks = self.run.settings.batch, self.run.job.world.size
        if len(train) >= batch.effective:
            return batch
        return replace(batch, batch_size=max(len(train) // ranks, 1) * ranks, grad_accumulate=1)

    def _train(self, model: Supervised, train: ImageSet, path: Path, label: str) -> Trainer:
        run, world = self.run, self.run.job.world
        folder = RunFolder(path, writes=world.is_main)
        if world.is_main:
            path.mkdir(parents=True, exist_ok=True)
        is_begun = world.from_main((path / LAST).exists())
        resumed = load_checkpoint(path / LAST, verify=world.is_main) if is_begun else None
        settings = replace(run.settings, batch=self._batch_for(train))
        own = replace(run, settings=settings, job=replace(run.job, folder=folder), resumed=resumed)
        data = replace(self.data, train=train)
        training = self.prepare(own, model, data)
        options = replace(loop_options(own), fold=label, keeps_numbered=False)
        record, progress = (
            run_record(own, data, Description(train.classes)),
            resumed.progress if resumed else Progress(),
        )
        Loop(
            own.job, training.trainer, training.batches, options, progress, record, _no_evaluation, _no_evaluation
        ).fit()
        return training.trainer


def remove_work_folders(folder: RunFolder, keep: Path | None = None) -> None:
    for path in folder.path.glob(WORK_FOLDERS) if folder.writes else ():
        if path != keep:
            shutil.rmtree(path, ignore_errors=True)


def _no_evaluation(trainer: Trainer, progress: Progress) -> Evaluation:
    return Evaluation({})


def _write_fold(path: Path, found: dict[Candidate, Records]) -> None:
    arrays = {f"{name} {head} {key}": value for (name, head), own in found.items() for key, value in own.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _read_fold(path: Path) -> dict[Candidate, Records]:
    found: dict[Candidate, Records] = {}
    with np.load(path) as arrays:
        for entry, value in arrays.items():
            name, head, key = entry.split(" ", 2)
            found.setdefault((name, int(head)), {})[key] = value
    return found
