"""Gives labelled images their roles, so that no score is of an image that the model has seen.

Training images are learnt from, a validation set chooses the weights, and a test set is only scored.
"""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfsight.data.readers.splits import is_train_only
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.labels import other_task
from selfsight.data.sets.misspellings import describe_misspellings
from selfsight.data.splits.folds import deal_folds
from selfsight.data.splits.leaks import Relations, conflicts, unseen, with_copies_grouped
from selfsight.data.splits.trained_on import TrainedOn
from selfsight.models.weights.weights import Weights
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.setup.checks import CheckedData, check_data, check_pixels
from selfsight.utils.supervised.labelled import SupervisedRun
from selfsight.utils.supervised.scorable import require_scorable
from selfsight.utils.text import read_lines

HELD_OUT_FROM = 1000  # labels. Of fewer, a tenth would give a poor score, and be missed in training.
UNGROUP = "If the images should not be grouped, give --group_column none."

Sets = dict[str, ImageSet]  # by their keys in scores.json


def open_labelled(run: SupervisedRun, default_folds: int = 5) -> CheckedData:
    splits, flags = run.opener.open(run.sources), run.settings.labels
    train = _require_labels(splits.train)
    if train.labels is not None:
        _check_classes(train, is_meant=run.sources.is_set("task") or run.resumed is not None)
    if not (run.resumed or flags.accept_similar_labels) and (slips := describe_misspellings(train)):
        raise UserError(f"{slips} Correct them, or give --accept_similar_labels if they are right.")
    scored = {role: _require_labels(images) for role, images in _roles(splits.val, splits.test).items()}
    inherited = run.resumed.run.data.inherited if run.resumed else run.weights.trained_on if run.weights else None
    earlier, relations = TrainedOn.unpack(inherited), None
    left_out: dict[str, int] = {}
    if not run.opener.keeps_protocol(run.sources):
        relations, *others = run.opener.relate(run.sources, [train, *scored.values()], run.workers)
        _describe_relations(train, relations)
        if run.weights and not inherited and (is_listed := _listed_for_training(run, run.weights, train)).any():
            earlier = earlier.with_images(relations.select(is_listed))
            inherited = earlier.pack()
        scored, left_out = _without_leaks(scored, others, [relations, *earlier.seen_among([relations, *others])])
        train = with_copies_grouped(train, relations)

    if run.opener.is_first_edition and run.settings.data.dataset == "custom":
        log.warning(
            "This run keeps the split that it began with, which was not checked for copies or groups, so its scores "
            "may be too good. A new run checks both."
        )
    every, val, whole = train, scored.get("validation"), None
    is_new = np.ones(len(every), bool)  # to the starting weights
    if relations and inherited:
        is_new = np.isin(np.arange(len(every)), unseen(relations, earlier.seen_among([relations]))[0])
    is_fair = ~is_train_only(every)
    count = _count_folds(run, len(train), default_folds, has_val=val is not None)
    if val is None and not count:
        whole, (train, val) = train, _hold_out(train)
        kept = (is_new & is_fair)[_items_in(every, val)]
        val, left_out["validation"] = val.select(kept), int((~kept).sum())
        if not val:
            raise UserError(
                "All the images that could be held out are marked train_only, or the starting weights were trained on "
                "them. Give --val_root."
            )
    train = train.fraction(flags.label_fraction)
    items = _items_in(every, train)
    folds = _deal(train, count, is_new[items], is_fair[items]) if count else None
    if folds is not None:
        left_out["cross_validation"] = int((folds < 0).sum())
    if val:
        require_scorable(run, train, val, "held-out" if whole else "validation")
    if folds is not None and (folds >= 0).any():
        require_scorable(run, train, train.select(folds >= 0), "cross-validated")

    data = check_data(run, train, val, whole)
    check_pixels(run, scored.get("test"))
    digests = earlier.with_images(relations.select(items)).pack() if relations else None
    record = replace(data.record, digests=digests, inherited=inherited)
    return replace(data, record=record, test=scored.get("test"), folds=folds, left_out=left_out)


def open_to_evaluate(run: SupervisedRun, weights: Weights) -> tuple[Sets, dict[str, int]]:
    """For --eval: the validation and test sets, or else all images; and how many of each these weights have seen."""
    splits = run.opener.open(run.sources, weights.classes or ())
    scored = {role: _require_labels(images) for role, images in _roles(splits.val, splits.test).items()}
    train = [splits.train] if scored else []
    scored = scored or {"validation": _require_labels(splits.train)}
    if run.opener.is_first_edition:
        return _as_first_held_out(run, scored, weights, has_val=bool(train))
    if not weights.is_own or run.opener.keeps_protocol(run.sources):
        return scored, {}
    relations = run.opener.relate(run.sources, [*train, *scored.values()], run.workers)
    if not (weights.trained_on or train):
        log.warning(
            "These weights have no record of their training images. If any of those are evaluated here, the score will "
            "be too good."
        )
    # Weights that do not know their images are likely to have seen those of this training set.
    seen = TrainedOn.unpack(weights.trained_on).seen_among(relations) if weights.trained_on else relations[: len(train)]
    scored, left_out = _without_leaks(scored, relations[len(train) :], seen, are_ordered=False)
    if not scored:
        raise UserError(
            "These weights were trained on all of these images, or on their copies or groups, so no score would mean "
            "anything. Give other images; the run's own scores are in its scores.json."
        )
    return scored, left_out


def _roles(val: ImageSet | None, test: ImageSet | None) -> Sets:
    return {role: images for role, images in (("validation", val), ("test", test)) if images}


def _items_in(whole: ImageSet, part: ImageSet) -> np.ndarray:
    return np.searchsorted(whole.rows, part.rows)


def _describe_relations(train: ImageSet, relations: Relations) -> None:
    if train.groups is not None:
        log.info(
            f"Groups: {len(np.unique(train.groups))}, by {train.grouped_by}. This run's splits keep groups together."
        )
    if copies := len(train) - len(np.unique(relations.copies)):
        log.info(
            f"Copies: {copies} training images repeat another. Copies stay on the same side of any split that this run "
            "makes."
        )
    if len(items := conflicts(train, relations)):
        log.warning(
            f"{len(items)} training images have a copy in another class, such as {train.shown_name(items[0])} and "
            f"{train.shown_name(items[1])}. tools.check_data --copies lists them all."
        )


def _without_leaks(
    sets: Sets, relations: Sequence[Relations], seen: Sequence[Relations], *, are_ordered: bool = True
) -> tuple[Sets, dict[str, int]]:
    """If they `are_ordered`, a later set does not repeat an earlier one either: a test set must have chosen nothing."""
    kept, counts, seen = {}, {}, list(seen)
    for (role, images), own in zip(sets.items(), relations, strict=True):
        items, left_out = unseen(own, seen)
        counts[role] = len(left_out)
        if left_out:
            reasons = [f"{left_out.copies} that are used to train or choose the model, or copies of those"] * bool(
                left_out.copies
            )
            reasons += [
                f"{left_out.of_groups} from groups that are used to train or choose the model, by {images.grouped_by}"
            ] * bool(left_out.of_groups)
            rest = f"{len(items)} remain" if len(items) else f"That leaves no {role} set"
            line = f"Left out of the {len(images)} {role} images: {', and '.join(reasons)}. {rest}."
            log.warning(f"{line} {UNGROUP}" if left_out.of_groups else line)
        if len(items):
            kept[role] = with_copies_grouped(images.select(items), own.select(items))
            seen += [own.select(items)] * are_ordered
    return kept, counts


def _count_folds(run: SupervisedRun, labels: int, default: int, *, has_val: bool) -> int:
    if (given := run.settings.labels.folds) is not None:
        return given
    if has_val or run.opener.keeps_protocol(run.sources):
        return 0
    is_small = run.resumed.run.data.held_out_of is None if run.resumed else labels < HELD_OUT_FROM
    return default if is_small else 0


def _deal(train: ImageSet, count: int, is_new: np.ndarray, is_fair: np.ndarray) -> np.ndarray:
    folds = deal_folds(train, count)
    if folds.max() < 1:
        raise UserError(
            "All images belong to one group or are copies of one image, so none can be scored. Give --val_root. "
            f"{UNGROUP}"
        )
    if not is_new.all():
        log.warning(
            f"The starting weights were trained on {(~is_new).sum()} of the {len(train)} images, or on their copies or "
            "groups, so cross-validation does not score those."
        )
    if not is_fair.all():
        log.info(f"{(~is_fair).sum()} of the {len(train)} images are marked train_only, and are not scored.")
    return np.where(is_new & is_fair, folds, -1)


def _hold_out(whole: ImageSet) -> tuple[ImageSet, ImageSet]:
    train, val = whole.hold_out()
    if not val:
        cure = "Give --val_root." + (f" {UNGROUP}" if whole.grouped_by else "")
        raise UserError(f"No class has two images or groups, so none can be held out for validation. {cure}")
    how = "of whole groups" if whole.groups is not None else "class-balanced" if whole.labels is not None else "random"
    log.info(f"There is no validation set, so a fixed tenth is held out: {len(val)} images, {how}.")
    return train, val


def _as_first_held_out(
    run: SupervisedRun, sets: Sets, weights: Weights, *, has_val: bool
) -> tuple[Sets, dict[str, int]]:
    """For weights that know their training images only by the whole set's fingerprint, and by their split.csv."""
    val = sets["validation"]
    if not has_val and weights.held_out_of == val.fingerprint():
        log.info("These weights were trained on the same data, so only the tenth that was held out is evaluated.")
        return {"validation": val.hold_out()[1]}, {}
    kept, listing = ~_listed_for_training(run, weights, val), f"split.csv beside {weights.source}"
    if not kept.any():
        raise UserError(f"{listing} shows that these weights were trained on all of these images. Give other images.")
    if not kept.all():
        log.warning(f"Left out of the {len(val)} images: {(~kept).sum()} that {listing} lists for training.")
    return {"validation": val.select(kept)}, {"validation": int((~kept).sum())}


def _listed_for_training(run: SupervisedRun, weights: Weights, images: ImageSet) -> np.ndarray:
    """(N,) by the split.csv of the run that made the weights, for those that keep no record of their images."""
    is_read = run.job.world.is_main and weights.held_out_of
    files = RunFolder(Path(weights.source).parent, writes=False).manifest.listed(Role.SPLIT)[-1:] if is_read else ()
    rows = (row for file in files for row in csv.reader(read_lines(file)))
    trained = run.job.world.from_main({row[0] for row in rows if row[1:] == ["train"]})
    return np.array([bool(trained) and images.name(item) in trained for item in range(len(images))])


def _check_classes(train: ImageSet, *, is_meant: bool) -> None:
    if len(train.classes) < 2:
        raise UserError(f"The data has only the class {train.classes[0]!r}. Classification needs at least two classes.")
    if train.has_table_labels and not is_meant and (other := other_task(train.classes)):
        raise UserError(
            f"The label {other[0]!r} does not look like a class. Give --task {other[1]}, or --task classify if it is "
            "one."
        )
    used = np.count_nonzero(np.bincount(train.labels)) if train.labels is not None else 0
    if train.numbered and not is_meant and len(train.classes) > 1.25 * used + 5:
        raise UserError(
            f"Whole numbers are class indices, so {used} different labels make a head of {len(train.classes):,} "
            "classes. For amounts, such as ages, give --task regress. If they are classes, give --task classify."
        )


def _require_labels(images: ImageSet) -> ImageSet:
    if images.targets is None:
        raise UserError(f"Labels are needed. {images.why_unlabelled}")
    return images
