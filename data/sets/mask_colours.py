"""Finds the classes of masks that an image editor has saved again. It keeps their colours, but not their indices."""

import numpy as np

from selfsight.data.sets.class_lists import ClassList
from selfsight.data.sets.map_files import CLEAR, COLOURED, GREY_TO_COLOUR, Form, packed
from selfsight.data.sets.mask_rule import ABSENT, MaskRule, class_colours
from selfsight.data.sets.mask_survey import MaskSurvey
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError

LUMA = (0.299, 0.587, 0.114)  # by which Pillow and OpenCV make grey
VOC_BORDER = 0xE0E0C0  # the colour of the index 255 in VOC's palette


def rule_for_coloured(
    survey: MaskSurvey, rule: MaskRule, listed: ClassList | None, options: TargetOptions
) -> MaskRule | None:
    """For the files that have colours or a palette. None if `rule` reads those right, or no colour is a class's."""
    survey = survey.where(np.isin(survey["form"], COLOURED) & (survey["colour"] != CLEAR))
    if rule.is_by_colour or not len(survey.counts):
        return None
    ignored = [number for number, value in enumerate(rule.values) if value in rule.ignored]
    colours = max(_palettes(rule, listed), key=lambda own: np.isin(survey["colour"], own).sum())
    void = {VOC_BORDER, *(listed.void_colours if listed else ())}.difference(colours)
    by_colour = MaskRule("colours", rule.names, colours, (*(colours[number] for number in ignored), *sorted(void)))
    survey = survey.where(~np.isin(survey["colour"], list(void)))
    is_known = np.isin(survey["colour"], colours)
    if options.mask_values == "colours":
        return by_colour if is_known.any() else None
    differs = by_colour.classes_of(survey["colour"]) != rule.classes_of(survey["value"])
    differs &= ~np.isin(survey["value"], list(set(rule.ignored) - set(rule.values)))  # 255 may have any colour
    has_moved = (is_known & (differs | (survey["form"] == Form.COLOUR))).any()
    return by_colour if has_moved and (is_known.all() or options.mask_values is None) else None


def _palettes(rule: MaskRule, listed: ClassList | None) -> list[tuple[int, ...]]:
    """The colours that the classes may have: in the list, in the training masks, and in predictions."""
    named = dict(zip(listed.names, listed.colours, strict=False)) if listed else {}
    if named.keys() & rule.names:
        return [tuple(named.get(name, ABSENT) for name in rule.names)]
    predicted = (tuple(packed(rgb).tolist()) for rgb in (rule.palette(), class_colours(len(rule.names))))
    return [own for own in (rule.colours, *predicted) if own]


def colours_in_palette(survey: MaskSurvey, rule: MaskRule) -> tuple[int, ...]:
    """Of each class. Empty unless the files' palettes tell the classes apart."""
    own = survey.where((survey["form"] == Form.PALETTE) & np.isin(survey["value"], rule.values))
    found = dict(zip(own["value"].tolist(), own["colour"].tolist(), strict=True))
    if rule.is_by_colour or not found or len(set(found.values())) < len(found):
        return ()
    return tuple(found.get(value, ABSENT) for value in rule.values)


def has_foreign_palette(survey: MaskSurvey, rule: MaskRule) -> bool:
    """Whether its indices have other colours than in training and in predictions, and so may be other classes."""
    if not rule.colours or not (own := colours_in_palette(survey, rule)):
        return False
    greys = tuple(value * GREY_TO_COLOUR for value in rule.values)
    return not any(
        all(first == second or ABSENT in (first, second) for first, second in zip(own, palette, strict=True))
        for palette in (*_palettes(rule, None), greys)
    )


def require_one_palette(survey: MaskSurvey) -> None:
    own = survey.where(survey["form"] == Form.PALETTE)
    pairs = np.unique(np.column_stack([own["value"], own["colour"]]), axis=0)
    if len(twice := pairs[1:, 0][np.diff(pairs[:, 0]) == 0]):
        first, second = pairs[pairs[:, 0] == twice[0]][:2, 1]
        files = [own.example((own["value"] == twice[0]) & (own["colour"] == colour)) for colour in (first, second)]
        raise UserError(
            f"The palettes of {files[0]} and {files[1]} differ. Give --mask_values colours if each colour stands for a "
            "class, or --mask_values indices if each palette index does."
        )


def require_colours_kept(survey: MaskSurvey, rule: MaskRule, listed: ClassList | None) -> None:
    """Grey levels are read in their order, which is not that of the colours that they were made from."""
    grey = survey.where((survey["form"] == Form.GREY) & (survey["value"] >= 0))
    if rule.reading in ("binary", "soft") or not len(grey.counts):
        return
    is_level = (grey["value"] >= len(rule.names)) & ~np.isin(grey["value"], (255, *rule.ignored))
    if listed and listed.colours:
        is_greyed = is_level & ~np.isin(grey["colour"], listed.colours)
    else:
        lumas = (class_colours(len(rule.names)) @ LUMA).round()
        is_luma = is_level & np.isin(grey["value"], lumas)
        is_greyed = (grey.by_file(is_luma, np.minimum) > 0) & (grey.by_file(is_luma) > 1)
    if is_greyed.any():
        raise UserError(
            f"{grey.example(is_greyed)} was saved in grey, so it has lost the colours that tell its classes. Save it "
            "as an indexed or RGB PNG. If its levels rise in the order of the classes, give --mask_values levels."
        )
