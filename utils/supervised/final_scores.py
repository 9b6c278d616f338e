"""The end of a supervised run. Its checkpoints are calibrated, and then scored as a user would load them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from selfsight.data.sets.image_set import ImageSet
from selfsight.data.splits.folds import deal_folds
from selfsight.models.tasks.familiarity import cross_fitted_distances, distances, fit_familiarity, fit_gaussian
from selfsight.models.tasks.task import Records
from selfsight.models.weights.own_format import read_checkpoint
from selfsight.utils.evaluation.calibration import calibrated, fit_temperature
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.records import collect_records
from selfsight.utils.evaluation.scores import Scored, log_scores
from selfsight.utils.evaluation.validation import TITLES
from selfsight.utils.log import log, optional_output
from selfsight.utils.runs.checkpoint import Calibration
from selfsight.utils.runs.checkpoint_files import load_checkpoint, rewrite_checkpoint
from selfsight.utils.runs.file_names import BEST, LAST, REPORTS, SCORES
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.progress import START, Progress
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.setup.checks import CheckedData
from selfsight.utils.setup.trained import load_trained
from selfsight.utils.supervised.cross_validation import remove_work_folders
from selfsight.utils.supervised.label_reports import write_pool_labels
from selfsight.utils.supervised.labelled import SupervisedRun

GAUSSIAN_IMAGES, GAUSSIAN_FOLDS = 512, 10
Scores = dict[str, dict[str, Any]]


def finish(run: SupervisedRun, data: CheckedData, progress: Progress, loader: EvaluationLoader) -> None:
    folder, world, best = run.job.folder, run.job.world, progress.best
    if run.settings.run.dry_run or best is None:
        return
    is_last = best.epoch == progress.epoch
    if not is_last:
        _Finisher(run, data, loader, [LAST]).calibrate()
    if not world.from_main((folder.path / BEST).exists()):
        return
    finisher = _Finisher(run, data, loader, [BEST, LAST] if is_last else [BEST])
    temperature, scores = finisher.calibrate(), {}
    if (found := progress.cross_validation) and _folds_apply(progress):
        scores["cross_validation"] = found["scores"]
    elif found:
        log.info(
            f"Cross-validation trained for {found['scores']['epochs']} epochs and these weights for {progress.epoch}, "
            "so its scores and calibration do not apply to them. To get both, start a new run with this --max_epoch."
        )
    for role, images in (("validation", data.val), ("test", data.test)):
        if images:
            records = calibrated(finisher.model.task, finisher.records(images), temperature)
            scored = Scored(finisher.model.task, records, images, data.left_out.get(role, 0))
            scores[role] = scored.report(folder, REPORTS[role]) if world.is_main else {}
    if data.pool and data.train.labels is not None:
        model = finisher.model.to(run.job.compute.device)
        write_pool_labels(model, data.pool.images, loader, finisher.calibration, _accuracy_in(scores))
    if world.is_main:
        _log_result(run, progress, scores)
        write_scores(folder, scores)
    remove_work_folders(folder)


def _accuracy_in(scores: Scores) -> float:
    """As a fraction, or 1 if it is unknown. The test set decides nothing."""
    scored = scores.get("validation") or scores.get("cross_validation") or {}
    return scored["acc1"]["value"] / 100 if "acc1" in scored else 1.0


def _folds_apply(progress: Progress) -> bool:
    """They do not once --max_epoch has been raised, since the weights that they would start from are gone."""
    return progress.cross_validation is not None and progress.cross_validation["scores"]["epochs"] in (
        0,
        progress.epoch,
    )


def write_scores(folder: RunFolder, scores: Mapping[str, Any], name: str = SCORES) -> None:
    text = json.dumps(scores, indent=1, ensure_ascii=False) + "\n"
    if path := folder.write_optional(
        name, Role.SCORES, lambda file: file.write_text(text, "utf-8", "backslashreplace")
    ):
        log.info(f"Scores: {path}")


def _log_result(run: SupervisedRun, progress: Progress, scores: Scores) -> None:
    best, path = progress.best, run.job.folder.path / BEST
    assert best
    weights = {"ema": "EMA weights", START: "closed-form weights"}.get(best.weights, "weights")
    if progress.needs_no_training:
        log.info(f"Training did not beat the closed-form head, so that is the result, fitted to every label: {path}")
    elif best.is_cross_validated:
        log.info(f"The final {weights}, trained on every label: {path}")
    else:
        name = TITLES.get(best.metric, best.metric)
        log.info(f"Best {name} {best.value:.3f}, with the {weights} of epoch {best.epoch}: {path}")
    titles = {"validation": "Validation, which chose these weights and so may be optimistic", "test": "Test"}
    for role, entry in scores.items():
        log_scores(titles.get(role) or f"Cross-validation in {entry['folds']} folds", entry, best.metric)
    if not scores:
        log.warning(
            "No image was left to score these weights on. To score them, run again with --resume auto and other images "
            "as --test_root."
        )


class _Finisher:
    """For checkpoint files that hold the same weights."""

    def __init__(self, run: SupervisedRun, data: CheckedData, loader: EvaluationLoader, names: list[str]) -> None:
        self.run, self.data, self.loader, self.names = run, data, loader, names
        world, path = run.job.world, run.job.folder.path / names[0]
        weights = self.calibration = self._progress = None
        if world.is_main:  # another node may not see the file
            checkpoint = load_checkpoint(path, verify=False)
            weights = read_checkpoint(str(path), replace(checkpoint, calibration=None))
            self.calibration, self._progress = checkpoint.calibration, checkpoint.progress
        weights, self.calibration, self._progress = world.from_main((weights, self.calibration, self._progress))
        assert weights
        self.model = load_trained(run.settings, weights, pool=weights.pool, is_quiet=True).objective()
        self._records: dict[str, Records] = {}

    def records(self, images: ImageSet) -> Records:
        if (key := f"{images.name(0)} {images.fingerprint()}") not in self._records:
            model, batches = self.model.to(self.run.job.compute.device), self.loader.batches(images, "scoring")
            found = collect_records(model, images, self.loader, batches, to_calibrate=True, summarises=True)
            self._records[key] = found[0]
            self.model.cpu()
        return self._records[key]

    def calibrate(self) -> float | None:
        """Adds the calibration to the files, unless they have it. Returns the temperature."""
        train, val, folder = self.data.train, self.data.val, self.run.job.folder
        assert self._progress
        of_folds = self._progress.cross_validation
        # A run that began before there was calibration goes on predicting as it did.
        if self.calibration or self.run.opener.is_first_edition or not (val or of_folds):
            return self.calibration.temperature if self.calibration else None
        some = train.select(train.spread(GAUSSIAN_IMAGES))
        known = self.records(some)
        gaussian = fit_gaussian(known["features"])
        if val:
            temperature = fit_temperature(self.model.task, self.records(val))
            unseen_distances = distances(self.records(val)["features"], gaussian)
        else:
            temperature = of_folds["temperature"] if of_folds and _folds_apply(self._progress) else None
            folds = deal_folds(some, GAUSSIAN_FOLDS)[known["items"]]
            unseen_distances = cross_fitted_distances(known["features"], folds)
        self.calibration = Calibration(temperature, fit_familiarity(gaussian, unseen_distances))
        for name in self.names if folder.writes else ():
            with optional_output(f"The calibration of {name}"):
                checkpoint = load_checkpoint(folder.path / name, verify=False)
                rewrite_checkpoint(replace(checkpoint, calibration=self.calibration), folder.path / name)
                folder.add_checkpoints([name], checkpoint.run.run_id)
        return temperature
