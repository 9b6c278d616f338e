"""Gives the images of some sets their masks or depth, read by one rule for all."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from selfsight.data.errors import NoTargets
from selfsight.data.images.decoded import Decoded
from selfsight.data.sets.class_lists import ClassList, find_class_list
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import NO_LABEL, Index
from selfsight.data.sets.map_files import COLOURED, Form, read_map
from selfsight.data.sets.mask_colours import (
    colours_in_palette,
    require_colours_kept,
    require_one_palette,
    rule_for_coloured,
)
from selfsight.data.sets.mask_reading import colours_not_named, decide_rule, require_matchable, rule_beside
from selfsight.data.sets.mask_rule import NO_CLASS, MaskRule
from selfsight.data.sets.mask_survey import MaskSurvey, survey_targets
from selfsight.data.sets.pixel_targets import Depths, Masks, is_in_metres, measured_depths
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError

FOLDERS = {"mask": ("masks", "mask", "labels", "annotations"), "depth": ("depth", "depths")}
OF_OBJECTS = re.compile(r"object|instance|viz|visual|overlay", re.IGNORECASE)  # in the name of a file beside a mask
DEPTHS = np.dtype([("row", "<i8"), ("median", "<f4"), ("measured", "<f4"), ("bits", "u1"), ("is_in_metres", "?")])


def read_masks(sets: Sequence[ImageSet], options: TargetOptions) -> list[Masks]:
    rows = [_target_rows(images, Masks.kind, options) for images in sets]
    if all((own < 0).all() for own in rows):
        raise _no_targets(sets[0], Masks.kind)
    survey = MaskSurvey.of(sets, rows, options.target_orientation)
    lists = [find_class_list(images.index, own[own >= 0].tolist()) for images, own in zip(sets, rows, strict=True)]
    surveys = [survey.where(survey["set"] == number) for number in range(len(sets))]
    first_list = next((own for images, own in zip(sets, lists, strict=True) if own and not images.index.is_drawn), None)
    if options.mask_rule:
        known = MaskRule.from_state(options.mask_rule)
    elif sets[0].index.is_drawn:
        known = MaskRule.of_indices(sets[0].index.tables.classes)
    else:
        alike = [at for at, own in enumerate(lists) if own in (None, first_list) and not sets[at].index.is_drawn]
        known = decide_rule(survey.where(np.isin(survey["set"], alike)), first_list, options)
        if len(known.names) == 2 and options.mask_values is None:
            _require_one_class(sets[0], rows[0])
        if options.mask_values is None and not rule_for_coloured(surveys[0], known, first_list, options):
            known = replace(known, colours=colours_in_palette(surveys[0], known))
    found = []
    for number, (images, own) in enumerate(zip(sets, rows, strict=True)):
        if (own < 0).any() and known.background is None:
            raise UserError(
                f"--missing_is_background needs a class called background among {', '.join(known.names[:8])}. Give the "
                "background class that name."
            )
        if number and (own < 0).all():
            raise UserError(
                f"No image in the split that holds {images.name(0)} has a mask, so that split cannot be scored. Add "
                "its masks."
            )
        masks = _masks_of(images, own, surveys[number], lists[number], known, options)
        found.append(masks.in_order(known.names, "the model" if options.mask_rule else "the training data"))
    return found


def _masks_of(
    images: ImageSet,
    rows: np.ndarray,
    survey: MaskSurvey,
    listed: ClassList | None,
    known: MaskRule,
    options: TargetOptions,
) -> Masks:
    """In their own classes."""
    source, coloured = images.index, None
    if source.is_drawn:
        rule = known.for_drawings(source.tables.classes)
    else:
        rule = rule_beside(known, survey, listed, options)
        coloured = rule_for_coloured(survey, rule, listed, options)
        if not (rule.reading == "levels" and (options.mask_values or options.mask_rule)):
            require_colours_kept(survey, rule, listed)
        if not (coloured or rule.is_by_colour or rule.reading == "binary"):
            if Form.COLOUR in survey["form"] or (options.mask_values == "colours" and Form.PALETTE in survey["form"]):
                raise colours_not_named(listed)
            if options.mask_values is None:
                require_one_palette(survey)
        if options.mask_values is None:
            require_matchable(survey, known, listed, is_by_colour=coloured is not None)
    return Masks(
        source=source,
        image_rows=images.rows,
        rows=rows,
        orientation=options.target_orientation,
        rule=rule,
        coloured_rule=coloured,
        **_measure(survey, _classes_in(survey, rule, coloured), rule, int((rows < 0).sum())),
    )


def _require_one_class(images: ImageSet, rows: np.ndarray) -> None:
    """Black-and-white masks may be sorted into a folder for each class."""
    source = images.index
    if source.tables.shards or source.is_drawn:
        return
    of_images, of_masks = (
        {os.path.dirname(source.name(row)) for row in own[rows >= 0].tolist()} for own in (images.rows, rows)
    )
    if len(of_masks) > len(of_images):
        first, second, *_ = sorted(of_masks)
        raise UserError(
            f"The masks in {first} and {second} may show a different class in each folder. If they all show the same "
            "class, give --mask_values binary, or --mask_values soft if their edges are smoothed. If not, export the "
            "annotations as COCO."
        )


def _classes_in(survey: MaskSurvey, rule: MaskRule, coloured_rule: MaskRule | None) -> np.ndarray:
    """For each row of the survey. A value that its rule does not know is refused."""
    classes, is_coloured = np.empty(len(survey.counts), np.int16), np.isin(survey["form"], COLOURED)
    for own, is_own in ((rule, ~is_coloured), (coloured_rule or rule, is_coloured)):
        values = survey["colour" if own.is_by_colour else "value"]
        classes[is_own] = own.classes_of(values[is_own])
        if (is_stranger := is_own & (classes == NO_CLASS)).any():
            raise UserError(f"{survey.example(is_stranger)}: {own.describe_stranger(int(values[is_stranger][0]))}.")
    return classes


def _measure(survey: MaskSurvey, classes: np.ndarray, rule: MaskRule, without_mask: int) -> dict[str, Any]:
    """The fields of `Masks` that describe the set."""
    count = len(rule.names)
    places = classes % (count + 1)  # which puts UNKNOWN last
    pixels = np.bincount(places, survey["pixels"], count + 1).astype(float)
    # A shape's rim is two pixels of its width.
    rims = np.bincount(places, (survey["pixels"] - survey["inner"]) * survey["side"].astype(float), count + 1)
    thinnest = min((2 * area / rim for area, rim in zip(pixels[:-1], rims, strict=False) if rim), default=1.0)
    pixels[rule.background or 0] += without_mask * max(pixels.sum(), 1) / max(len(survey.distinct("row")), 1)
    found = np.unique(np.column_stack([survey["row"], classes]), axis=0)
    return {"found": found, "shares": (pixels / pixels.sum()).tolist(), "thinnest": float(thinnest)}


def read_depths(sets: Sequence[ImageSet], options: TargetOptions) -> list[Depths]:
    rows = [_target_rows(images, Depths.kind, options) for images in sets]
    parts = [_survey_depths(images, own, options.target_orientation) for images, own in zip(sets, rows, strict=True)]
    names = [images.index.name(row) for images, part in zip(sets, parts, strict=True) for row in part["row"].tolist()]
    _require_one_unit(np.concatenate(parts), names, options.depth_scale)
    depths = partial(
        Depths, orientation=options.target_orientation, scale=options.depth_scale, valid_range=options.depth_range
    )
    return [
        depths(source=images.index, image_rows=images.rows, rows=own) for images, own in zip(sets, rows, strict=True)
    ]


def _survey_depths(images: ImageSet, rows: np.ndarray, orientation: str | None) -> np.ndarray:
    def measure(row: int, image: Decoded) -> np.ndarray:
        depths = measured_depths(stored := read_map(images.index, row, image, orientation))
        median = np.median(depths[depths > 0]) if (depths > 0).any() else np.nan
        return np.array([(row, median, np.mean(depths > 0), 8 * stored.pixels.itemsize, is_in_metres(stored))], DEPTHS)

    return survey_targets(images, rows, "depth", measure, (orientation, DEPTHS))


def _require_one_unit(found: np.ndarray, names: Sequence[str], scale: float | None) -> None:
    is_narrow, in_metres = (found["bits"] == 8) & ~found["is_in_metres"], found["is_in_metres"]
    if is_narrow.any() and not is_narrow.all():
        raise UserError(
            f"{names[is_narrow.argmax()]} has 8 bits and {names[is_narrow.argmin()]} has more, so their units differ. "
            "Save all depth maps in one format and unit."
        )
    medians = found["median"] / (scale or np.where(in_metres, 1, 1000))
    order = np.argsort(medians)[: np.isfinite(medians).sum()]
    if len(order) > 1 and (steps := medians[order[1:]] / medians[order[:-1]]).max() > 50:
        near, far = order[steps.argmax() :][:2]
        raise UserError(
            f"The median depth is {medians[near]:.3g} m in {names[near]} and {medians[far]:.3g} m in {names[far]}, and "
            "no file lies in between. One of them may be in millimetres. Save all depth maps in one unit."
        )
    if scale or not len(order):
        return
    if is_narrow.any():
        raise UserError(
            f"{names[0]} has 8 bits, and such depth maps have no standard unit. Give --depth_scale, the stored value "
            "that means one metre."
        )
    if in_metres[middle := order[len(order) // 2]] and medians[middle] > 200:
        raise UserError(
            f"Floats are read as metres, which gives {names[middle]} a median depth of {medians[middle]:.0f} m. If the "
            "values are millimetres, give --depth_scale 1000. If they are metres, give --depth_scale 1."
        )
    if not in_metres[middle] and found["measured"].mean() < 0.4:
        raise UserError(
            f"{names[middle]} is sparse, like depth from LiDAR, which is often not stored in millimetres. Give "
            "--depth_scale 256 for KITTI's format, or --depth_scale 1000 for millimetres."
        )


def _target_rows(images: ImageSet, kind: str, options: TargetOptions) -> np.ndarray:
    rows = paired_rows(images, kind, options.target_name)
    if (rows >= 0).all() or (kind == Masks.kind and options.missing_is_background):
        return rows
    source = images.index
    others = paired_rows(ImageSet(source, np.arange(source.image_count)), kind, options.target_name)
    if (others < 0).all():
        raise _no_targets(images, kind)
    missing = f"{(rows < 0).sum()} images have no {kind}, such as {images.name(int(rows.argmin()))}"
    if unpaired := describe_unpaired(source, kind):
        raise UserError(f"{missing}, and {unpaired}")
    cure = (
        ("Give --missing_is_background if such images show only background, or else add")
        if kind == Masks.kind
        else "Add"
    )
    raise UserError(
        f"{missing}, and others have one, such as {source.name(int(others.max()))}. {cure} the missing files, "
        "or remove those images."
    )


def describe_unpaired(source: Index, kind: str) -> str:
    """The masks or depth maps whose image was not found. Empty if there are none."""
    columns = source.columns
    if not len(columns["image_row"]):
        return ""
    is_target = (columns["folder"] < 0) & (columns["is_depth"] == (kind == Depths.kind))
    if not len(rows := np.flatnonzero(is_target & (columns["image_row"] < 0))):
        return ""
    return (
        f"{source.name(int(rows[0]))} belongs to no image ({len(rows)} such files). Add the missing images, or "
        "give each such file the name of its image, or remove it."
    )


def _no_targets(images: ImageSet, kind: str) -> NoTargets:
    return NoTargets(
        f"{images.name(0)} has no {kind}. Put a file of the same name into {FOLDERS[kind][0]}/ beside images/, or give "
        f"its path in a column of a table. In a shard, store it as KEY.{kind}.png."
    )


def paired_rows(images: ImageSet, kind: str, name: str | None = None) -> np.ndarray:
    """For each image, the source's row of its mask or depth; -1 if there is none. `name` chooses among several."""
    source = images.index
    if source.tables.target_kind:
        paired = images.rows + source.image_count
        return np.where((kind == source.tables.target_kind) & ~source.is_nameless()[paired], paired, NO_LABEL)
    owners = source.columns["image_row"]
    targets = np.flatnonzero((owners >= 0) & (source.columns["is_depth"] == (kind == Depths.kind)))
    if name:
        targets = targets[np.array([name in source.relative_name(row) for row in targets.tolist()], bool)]
    if (np.bincount(owners[targets]) > 1).any():
        is_extra = np.array([bool(OF_OBJECTS.search(source.relative_name(row))) for row in targets.tolist()])
        targets = targets[~(is_extra & np.isin(owners[targets], owners[targets[~is_extra]]))]
    if (counts := np.bincount(owners[targets])).max(initial=0) > 1:
        first, second = targets[owners[targets] == counts.argmax()][:2].tolist()
        raise UserError(
            f"{source.name(first)} and {source.name(second)} belong to one image. Choose between such files with "
            "--target_name and a part of the file name. If each file shows one object, export the annotations as COCO."
        )
    of_images = np.full(len(source), NO_LABEL)
    of_images[owners[targets]] = targets
    return of_images[images.rows]


def target_owners(source: Index) -> np.ndarray:
    """For each row of the source, the row of the image whose mask or depth it is; negative for any other."""
    if source.tables.target_kind:
        return np.where(source.is_nameless(), NO_LABEL, np.arange(len(source)) - source.image_count)
    return source.columns["image_row"]


def dense_targets(images: ImageSet, name: str | None = None) -> dict[str, np.ndarray]:
    """`paired_rows` for each of mask and depth that some image has."""
    return {kind: rows for kind in dense_kinds(images) if ((rows := paired_rows(images, kind, name)) >= 0).any()}


def dense_kinds(images: ImageSet) -> list[str]:
    if not images.has_files:
        return []
    columns, of_table = images.index.columns, images.index.tables.target_kind
    is_depth = np.unique(columns["is_depth"][np.isin(columns["image_row"], images.rows)]).tolist()
    return [of_table] if of_table else [Depths.kind if own else Masks.kind for own in is_depth]
