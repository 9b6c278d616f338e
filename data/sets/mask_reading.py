"""Decides what the values of a set's masks stand for, and refuses what could be read in two ways."""

from dataclasses import replace
from itertools import compress

import numpy as np

from selfsight.data.sets.class_lists import VOID, ClassList
from selfsight.data.sets.map_files import CLEAR, COLOURED, Form
from selfsight.data.sets.mask_colours import VOC_BORDER, has_foreign_palette, require_one_palette, rule_for_coloured
from selfsight.data.sets.mask_rule import BACKGROUND, MaskRule, name_of_colour
from selfsight.data.sets.mask_survey import MaskSurvey
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError

BINARY = ("background", "foreground")
VISIBLE_STEP = 25  # between grey levels that someone chose so that they can be told apart
MOST_NAMED = 20  # classes in a message
MOST_COLOURS = 64  # without a list that names them


def decide_rule(survey: MaskSurvey, listed: ClassList | None, options: TargetOptions) -> MaskRule:
    may_be_indices = options.mask_values in (None, "indices", "colours")
    if listed and may_be_indices and (by_list := _of_edited_masks(survey, listed, options)):
        return by_list
    forms = set(survey.distinct("form"))
    if options.mask_values == "colours" or Form.COLOUR in forms or _has_listed_colours(survey, listed):
        return _by_colour(survey, listed, options)
    if options.mask_values is None:
        require_one_palette(survey)
    ignored = _ignored_values(survey, options)
    survey = survey.where((survey["value"] >= 0) & ~np.isin(survey["value"], ignored))
    if not len(survey.counts):
        raise UserError(
            f"Every pixel of the masks has an ignored value: {ignored or -1}. Check the masks and --ignore_index."
        )
    reading = options.mask_values or _guess_reading(survey, listed, options)
    if reading in ("binary", "soft"):
        names = _names(listed, [0, 255], BINARY)
        return MaskRule(reading, names, (0, 1 if reading == "binary" else 128), ignored)
    values = survey.distinct("value")
    if reading == "levels":
        values = sorted({0, 255}) if set(values) <= {0, 255} else values
        return MaskRule(reading, _names(listed, values, BINARY if values == [0, 255] else ()), tuple(values), ignored)
    if options.ignore_index is None and max(len(listed.names) if listed else 0, options.num_classes or 0) <= 255:
        ignored, values = (*ignored, 255), [value for value in values if value != 255]
    return _by_index(survey, values, ignored, listed, options)


def rule_beside(known: MaskRule, survey: MaskSurvey, listed: ClassList | None, options: TargetOptions) -> MaskRule:
    """For masks that are to have the classes of a model or its training data. Their own list comes first."""
    if listed and _says_otherwise(listed, known):
        return decide_rule(survey, listed, options)
    if options.mask_values in ("binary", "soft", "levels") and known.reading not in (options.mask_values, "colours"):
        if len((own := decide_rule(survey, None, options)).names) != len(known.names):
            raise UserError(
                f"--mask_values {options.mask_values} gives these masks {len(own.names)} classes, and the model has "
                f"{len(known.names)}. Leave it out, or name the masks' classes in classes.txt."
            )
        return replace(own, names=known.names)
    rule = MaskRule.of_indices(known.names) if known.reading == "shapes" else known
    if options.ignore_index is None or rule.is_by_colour or options.ignore_index in rule.ignored:
        return rule
    return replace(rule, ignored=(*rule.ignored, options.ignore_index))


def require_matchable(survey: MaskSurvey, known: MaskRule, listed: ClassList | None, *, is_by_colour: bool) -> None:
    """Without names in common, a value is taken for the class that it was in training. Refuses signs that it is not."""
    if known.is_by_colour or len(known.names) == 2 or (listed and not set(listed.names).isdisjoint(known.names)):
        return
    classes = ", ".join(known.names[:MOST_NAMED])
    cure = "If these masks number their classes as in training, give --mask_values indices."
    if listed:
        raise UserError(
            f"{listed.file} names none of the model's classes ({classes}), so they cannot be matched. {cure} If not, "
            "write the model's name for each class in that file."
        )
    if not is_by_colour and has_foreign_palette(survey, known):
        raise UserError(
            f"{survey.example(survey['form'] == Form.PALETTE)} has another palette than the training masks, so its "
            f"indices may be other classes. {cure} If not, list the classes ({classes}) in a classes.txt, in the order "
            "of these masks' indices."
        )


def _says_otherwise(listed: ClassList, known: MaskRule) -> bool:
    if set(listed.names).isdisjoint(known.names):  # The training data had no list, so its classes have no names.
        return False
    is_kept = [name in known.names or not (listed.colours and name.lower() in VOID) for name in listed.names]
    values = listed.colours if known.is_by_colour else listed.values
    names, values = tuple(compress(listed.names, is_kept)), tuple(compress(values, is_kept))
    return names != known.names or values not in ((), known.values)


def _of_edited_masks(survey: MaskSurvey, listed: ClassList, options: TargetOptions) -> MaskRule | None:
    """For masks whose coloured files show their classes by colour, while any grey ones hold indices."""
    if listed.colours and np.isin(survey["colour"][survey["form"] == Form.GREY], listed.colours).all():
        return None  # The colours alone will do.
    rule = MaskRule.of_indices(listed.names)
    ignored = rule.ignored if options.ignore_index is None else (options.ignore_index,)
    rule = replace(rule, values=listed.values or rule.values, ignored=ignored)
    shown = rule_for_coloured(survey, rule, listed, replace(options, mask_values="colours"))
    is_coloured = np.isin(survey["form"], COLOURED)
    fits = shown and np.isin(survey["colour"][is_coloured], shown.values).all()
    return rule if fits or rule_for_coloured(survey, rule, listed, options) else None


def _ignored_values(survey: MaskSurvey, options: TargetOptions) -> tuple[int, ...]:
    if options.ignore_index is not None:
        return (options.ignore_index,)
    is_zero = (survey["is_nodata"] > 0) & (survey["value"] == 0)
    if 2 * survey.total("pixels", is_zero) > survey.total("pixels"):
        raise UserError(
            f"{survey.example(is_zero)} declares 0 as its nodata value, but most pixels are 0, as a background would "
            "be. Give --ignore_index 0 if those pixels were not labelled, or --ignore_index 255 if they are a class."
        )
    return tuple(survey.where((survey["is_nodata"] > 0) & (survey["value"] >= 0)).distinct("value"))


def _guess_reading(survey: MaskSurvey, listed: ClassList | None, options: TargetOptions) -> str:
    values, count = survey.distinct("value"), len(listed.names) if listed else options.num_classes
    if listed and listed.values:
        return "indices"
    if set(values) <= {0, 255} and count in (None, 2):
        return "levels"
    if count in (None, 2) and _is_soft(survey):
        return "soft"
    _require_sharp(survey)
    classes = [value for value in values if value != 255]
    if count and max(classes, default=0) < count:
        _require_no_binary_among_indices(survey)
        return "indices"
    if len(classes) > 1 and np.diff(classes).min() >= VISIBLE_STEP:
        if 255 in values and np.ptp(np.diff(values)) > 2 and count != len(values) and options.ignore_index is None:
            raise UserError(
                f"The masks have the values {', '.join(map(str, values))}. The value 255, as in "
                f"{survey.example(survey['value'] == 255)}, may be a class or may mark pixels to ignore. Give "
                "--mask_values levels if it is a class, or else --ignore_index 255."
            )
        _require_no_odd_one_out(survey)
        return "levels"
    _require_no_binary_among_indices(survey)
    if not listed:
        _require_no_instances(survey)
    return "indices"


def _is_soft(survey: MaskSurvey) -> bool:
    """Many values lie between black and white, and none of them fills an area."""
    values = survey["value"]
    if values.max() > 255 or len(survey.distinct("value")) <= 4 or not ((values >= 128) & (values < 255)).any():
        return False
    areas = np.bincount(values, survey["inner"], 256)[4:224]
    if areas.max() > 0.02 * survey.total("pixels", values >= 128):
        return False
    if (is_of_ones := (survey.by_file(values, np.maximum) == 1) & (values == 1) & (survey["inner"] > 0)).any():
        raise UserError(
            f"Most masks run from 0 to 255, and {survey.example(is_of_ones)} has only 0 and 1. Save them all alike."
        )
    return True


def _require_sharp(survey: MaskSurvey) -> None:
    values = survey["value"]
    is_area = np.isin(values, survey.where(survey["inner"] > 0).distinct("value"))
    is_blurred = len(survey.where(~is_area).distinct("value")) > max(len(survey.where(is_area).distinct("value")), 12)
    if survey["is_lossy"].any():
        raise UserError(
            f"{survey.example(survey['is_lossy'] > 0)} is a JPEG, whose compression has changed the class values. "
            "Export the masks again as PNG. If they show one bright class on a dark background, you can give "
            "--mask_values soft instead."
        )
    if is_blurred:
        raise UserError(
            f"{survey.example(~is_area)} has values that only ever lie on edges, as after blurring or resizing. Export "
            "the masks again without smoothing, or say what the values are with --mask_values."
        )


def _require_no_odd_one_out(survey: MaskSurvey) -> None:
    is_odd = ~np.isin(survey["value"], (0, 255))
    if not survey.total("inner", is_odd) or (survey["value"] == 255).sum() > 50 * is_odd.sum():
        raise UserError(
            f"Most masks have only 0 and 255, and {survey.example(is_odd)} has {survey['value'][is_odd][0]} too. Give "
            "--mask_values levels if that is a class, or --mask_values soft if it is blur."
        )


def _require_no_binary_among_indices(survey: MaskSurvey) -> None:
    """Masks of 0 and 255 beside masks of class indices would lose all their foreground."""
    for number in survey.distinct("set"):
        own = survey.where(survey["set"] == number)
        is_white, is_index = own["value"] == 255, ~np.isin(own["value"], (0, 255))
        if is_white.any() and not (is_white & (own.by_file(is_index) > 0)).any():
            raise UserError(
                f"{own.example(is_white)} and others hold only 0 and 255, and no mask has 255 beside a class index. "
                "Give --mask_values binary if every value but 0 means the same class, or --ignore_index 255 if 255 "
                "marks pixels to ignore."
            )


def _require_no_instances(survey: MaskSurvey) -> None:
    objects = survey.where((survey["value"] > 0) & (survey["value"] != 255))
    if not len(objects.counts):
        return
    counts, highest = objects.by_file(objects["value"] > 0), objects.by_file(objects["value"], np.maximum)
    if np.mean(counts == highest) >= 0.95 and highest.max() >= 4 and len(np.unique(highest)) >= 3:
        raise UserError(
            "These look like instance masks, which number their objects from 1: "
            f"{objects.example(highest == highest.max())} counts up to {highest.max()}. Give --mask_values binary if "
            "all objects are of one class, or --mask_values indices if the numbers are classes."
        )


def _by_index(
    survey: MaskSurvey, values: list[int], ignored: tuple[int, ...], listed: ClassList | None, options: TargetOptions
) -> MaskRule:
    if listed and listed.values:
        return MaskRule("indices", listed.names, listed.values, tuple(set(ignored) - set(listed.values)))
    if Form.ONE_HOT in survey["form"]:
        values = list(range(min(*values, 1), max(values) + 1))
        return MaskRule("indices", _names(listed, values, [str(n) for n in range(len(values))]), tuple(values), ignored)
    highest, count = max(values, default=0), len(listed.names) if listed else options.num_classes
    if count is None and highest >= 32 and 2 * len(values) < highest:  # codes, such as those of land cover
        return MaskRule("levels", tuple(map(str, values)), tuple(values), ignored)
    if listed and highest >= len(listed.names) == len(values):
        return MaskRule("levels", listed.names, tuple(values), ignored)
    if listed and highest == len(listed.names):
        raise UserError(
            f"{listed.file} has {highest} names, and {survey.example(survey['value'] == highest)} has the value "
            f"{highest}. The first line of the list names the value 0, so add a line for the background, or for the "
            "class that is missing."
        )
    if listed and not (options.mask_values or options.num_classes or 0 in ignored):
        _require_named_background(survey, listed)
    if not 2 <= (count := count or highest + 1) < 2**15:
        raise UserError(
            f"The masks' values, up to {highest}, make {count} classes, but segmentation needs from 2 to 32,767. Check "
            "the masks and --ignore_index."
        )
    return MaskRule("indices", listed.names if listed else tuple(map(str, range(count))), tuple(range(count)), ignored)


def _require_named_background(survey: MaskSurvey, listed: ClassList) -> None:
    """A list of the objects' classes alone would shift every name by one."""
    is_zero = survey["value"] == 0
    surrounds = survey.total("border", is_zero) > 0.8 * survey.total("border")
    if BACKGROUND.search(listed.names[0]):
        return
    if not is_zero.any():
        raise UserError(
            f"No mask has the value 0, which the first line of {listed.file} names. If the masks count from 1, put a "
            "line for 0 first; if not, give --mask_values indices."
        )
    if surrounds:
        raise UserError(
            f"The value 0 surrounds all else in the masks, as a background does, and {listed.file} calls it "
            f"{listed.names[0]!r}. Put a line for the background first, or give --mask_values indices if that is right."
        )


def _has_listed_colours(survey: MaskSurvey, listed: ClassList | None) -> bool:
    has_palettes = Form.PALETTE in survey["form"]
    return bool(listed and has_palettes and np.isin(survey["colour"], listed.colours).all())


def _by_colour(survey: MaskSurvey, listed: ClassList | None, options: TargetOptions) -> MaskRule:
    colours = survey.distinct("colour")
    if CLEAR in colours and 0 in colours and len(colours) > 2:  # Black is the background, within what was labelled.
        colours, ignored = colours[:-1], [CLEAR]
    else:
        surrounding = int(survey["colour"][survey["border"].argmax()])
        background = next(colour for colour in (CLEAR, 0, surrounding) if colour in colours)
        colours, ignored = sorted(colours, key=lambda colour: colour != background), []
    if listed and listed.colours:
        named = dict(zip(listed.names, listed.colours, strict=True))
        ignored += [named.pop(name) for name in listed.names if name.lower() in VOID]
        ignored += [VOC_BORDER] * (VOC_BORDER in colours and VOC_BORDER not in listed.colours)
        names, colours = tuple(named), list(named.values())
    elif len(colours) > MOST_COLOURS or survey["is_lossy"].any():
        raise UserError(
            f"The masks have {len(colours):,} colours, such as those of "
            f"{survey.example(survey['form'] == Form.COLOUR)}, so their edges are blurred. Export them again as PNG, "
            "without smoothing."
        )
    elif listed and len(colours) != 2:
        raise colours_not_named(listed)
    else:
        is_binary = len(colours) == 2 and colours[0] in (0, CLEAR)
        names = _names(listed, colours, BINARY if is_binary else list(map(name_of_colour, colours)))
    if options.ignore_index is not None and 0 <= options.ignore_index < len(colours):
        ignored.append(colours[options.ignore_index])
    if len(colours) < 2:
        raise UserError(
            f"All masks are {name_of_colour(colours[0])} throughout. Segmentation needs at least two classes."
        )
    return MaskRule("colours", names, tuple(colours), tuple(ignored))


def colours_not_named(listed: ClassList | None) -> UserError:
    lack = f"{listed.file} does not give" if listed else "no classes.txt gives"
    return UserError(f"The masks are in colour, but {lack} each class's colour. Write each line as NAME:R,G,B.")


def _names(listed: ClassList | None, values: list[int], unnamed: tuple[str, ...] | list[str] = ()) -> tuple[str, ...]:
    if listed and len(listed.names) != len(values):
        raise UserError(
            f"{listed.file} has {len(listed.names)} names, and the masks have {len(values)} classes. Write a line for "
            "each, in the order of their values, with the background first."
        )
    return listed.names if listed else tuple(unnamed or map(str, values))
