"""Logs what a survey has found, and the flags that follow from it."""

import numpy as np

from selfsight.data.images.pixels import PixelFormat, range_flag
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.inspection import warn_about_range
from selfsight.data.sets.labels import other_task
from selfsight.data.sets.pixel_targets import Masks
from selfsight.data.sets.survey import Findings
from selfsight.data.sets.table_targets import MultiLabels
from selfsight.utils.log import log, printable

MOST_LINES = 10  # of classes, for each set
UNEVEN = 5  # times as many images in one class as in another


def report_set(title: str, images: ImageSet, pixel_format: PixelFormat, found: Findings) -> None:
    if images.targets and images.labels is None:
        _report_targets(title, images)
        _report_depths(found)
    elif images.labels is None:
        log.info(f"{title}: {len(images)} images without labels. {images.why_unlabelled}")
    else:
        _report_classes(title, images)
    if found.sizes:
        commonest = ", ".join(f"{height} × {width} ({count})" for (height, width), count in found.sizes.most_common(3))
        sides = [min(size) for size in found.sizes]
        log.info(f"  height × width: mostly {commonest}; short side {min(sides)} to {max(sides)}")
        log.info(f"  channels: {', '.join(f'{kind} ({count})' for kind, count in found.kinds.most_common())}")
    for depth, span in found.values.spans.items():
        outliers = "" if np.array_equal(span.meant, span.ends) else ", apart from hot pixels or a fill value"
        log.info(f"  {depth} values: {span.low:g} to {span.high:g}{outliers}")
        if depth.dtype != np.uint8 and 1 < span.ends.shape[1] <= 32:
            log.info(f"  by channel: {', '.join(f'{low:g} to {high:g}' for low, high in span.meant.T)}")
    warn_about_range(found.values, pixel_format)
    for name, reason in found.unreadable.items():
        log.info(f"  unreadable: {name}: {reason}")


def _report_targets(title: str, images: ImageSet) -> None:
    assert images.targets
    log.info(f"{title}: {len(images)} images, with {images.targets.describe()}")
    if isinstance(images.targets, Masks):
        log.info(f"  {images.targets.describe_rule()}")
    if images.pixel_targets:
        return
    if isinstance(images.targets, MultiLabels):
        found = [
            f"{positive} with it, {negative} without, {len(images) - positive - negative} unknown"
            for negative, positive in images.targets.counts().T
        ]
    else:
        known = (column[~np.isnan(column)] for column in images.targets.sample().T)
        found = [f"{len(own)} known" + (f", {own.min():g} to {own.max():g}" if len(own) else "") for own in known]
    _log_some([f"{name}: {own}" for name, own in zip(images.classes, found, strict=True)])


def _log_some(lines: list[str]) -> None:
    """The first and the last ones, so that the report stays within a screen."""
    if len(lines) > MOST_LINES:
        lines = [
            *lines[: MOST_LINES // 2],
            f"({len(lines) - MOST_LINES} more; --dump has them all)",
            *lines[-MOST_LINES // 2 :],
        ]
    for line in lines:
        log.info(f"  {printable(line)}")


def _report_depths(found: Findings) -> None:
    if found.depths:
        fractions, least, most = zip(*found.depths, strict=True)
        span = f", from {min(least):.4g} to {max(most):.4g} m" if any(fractions) else ""
        log.info(f"  depth: {sum(fractions) / len(fractions):.1%} of the pixels are valid{span}")


def _report_classes(title: str, images: ImageSet) -> None:
    assert images.labels is not None
    counts = {name: count for name, count in zip(images.classes, np.bincount(images.labels), strict=False) if count}
    log.info(f"{title}: {len(images)} images in {len(counts)} classes")
    listed = sorted(counts, key=counts.__getitem__, reverse=True) if len(counts) > MOST_LINES else counts
    _log_some([f"{counts[name]:8d}  {name}" for name in listed])
    if images.numbered and len(images.classes) > len(counts):
        log.info(f"  Whole numbers are class indices from 0, so a classifier gets {len(images.classes)} outputs.")
    rare, common = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if other := other_task(images.classes):
        log.info(f"  {other[0]!r} does not look like a class. Give --task {other[1]}, here and in training.")
    elif counts[common] >= UNEVEN * counts[rare]:
        log.info(
            f"  The classes are uneven: {common} has {counts[common] / counts[rare]:.0f} times as many images as "
            f"{rare}, so always predicting the former scores {counts[common] / len(images):.0%}. Fine-tune or probe "
            "with --balance_classes --metric balanced_acc1."
        )


def training_flags(pixel_format: PixelFormat) -> str:
    words = [f"--img_dim {pixel_format.channels}"]
    if pixel_format.bands:
        words.append(f"--bands {' '.join(map(str, pixel_format.bands))}")
    if pixel_format.value_range:
        words.append(range_flag(pixel_format.value_range))
    return " ".join(words)


def normalising_flags(found: Findings) -> str:
    mean, std = found.mean_and_std()
    std[std < 1e-6] = 1  # a band of one value, which no flag could divide by
    return " ".join(["--mean", *(f"{value:.4g}" for value in mean), "--std", *(f"{value:.4g}" for value in std)])
