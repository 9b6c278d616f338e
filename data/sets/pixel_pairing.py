"""Finds each image's mask or depth, and works out from the files what their values mean."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decode import decode
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import NO_LABEL, Index
from selfsight.data.sets.pixel_targets import Depths, Masks, read_map
from selfsight.data.sets.targets import TargetOptions, Targets
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.text import read_text

FOLDERS = {"mask": ("masks", "mask", "labels", "annotations"), "depth": ("depth", "depths")}
IN_SHARDS = {"mask": ("mask", "seg", "label"), "depth": ("depth",)}
MASKS_LOOKED_AT = 1000


def read_masks(images: ImageSet, options: TargetOptions, like: Targets | None) -> Masks:
    source, rows = _files_of(images, Masks.kind)
    if isinstance(like, Masks):
        require_same_classes(images, like.names, "the training data")
        masks = replace(like, source=source, rows=rows)
    else:
        masks = _mask_targets(source, rows, options)
    _check_ignored_foreground(masks, rows, is_meant=options.ignore_index is not None)
    return masks


def read_depths(images: ImageSet, options: TargetOptions, like: Targets | None) -> Depths:
    source, rows = _files_of(images, Depths.kind)
    if options.depth_scale is None:
        _warn_about_millimetres(source, rows)
    return Depths(source, rows, options.depth_scale, options.depth_range)


def _files_of(images: ImageSet, kind: str) -> tuple[Index, np.ndarray]:
    rows = paired_rows(images, kind)
    if (rows < 0).any():
        raise UserError(
            f"{images.name(int(rows.argmin()))} has no {kind}. Put one with its stem into {FOLDERS[kind][0]}/ "
            f"beside images/, or name it in a table's column, or as KEY.{kind}.png in a shard."
        )
    return images.index, rows


def require_same_classes(images: ImageSet, names: Sequence[str], owner: str) -> None:
    """A mask's values would mean other things."""
    own = class_names(images.index) if images.has_files else ()
    if own and list(own) != list(names) and set(own) & set(names):
        raise UserError(
            f"The classes.txt of {images.name(0)} differs from the classes of {owner} ({', '.join(names[:3])}, ...). "
            "Number the masks alike."
        )


def paired_rows(images: ImageSet, kind: str) -> np.ndarray:
    """For each image, the source's row of its mask or depth; -1 if there is none."""
    source = images.index
    if source.tables.target_kind:
        paired = images.rows + source.image_count
        return np.where((kind == source.tables.target_kind) & ~source.is_nameless()[paired], paired, NO_LABEL)
    pattern = rf"(.*)/(?:{'|'.join(FOLDERS[kind])})/(.*)\.\w+|(.*)\.(?:{'|'.join(IN_SHARDS[kind])})\.\w+"
    rows: dict[str, int] = {}
    for row in np.setdiff1d(np.arange(len(source)), images.rows).tolist():
        if found := re.fullmatch(pattern, source.name(row), re.IGNORECASE):
            key = found[3] or f"{found[1]}/images/{found[2]}"
            if rows.setdefault(key.lower(), row) != row:
                raise UserError(
                    f"{source.name(rows[key.lower()])} and {source.name(row)} belong to one image. Keep one."
                )
    return np.array([rows.get(os.path.splitext(images.name(item))[0].lower(), NO_LABEL) for item in range(len(images))])


def dense_targets(images: ImageSet) -> dict[str, np.ndarray]:
    """`paired_rows` for each of mask and depth that some image of an unlabelled set has."""
    if not images.has_files or images.labels is not None:
        return {}
    has_others = len(images.index.tables.folders) > 1 or images.index.tables.target_count
    found = {kind: paired_rows(images, kind) for kind in FOLDERS if has_others}
    return {kind: rows for kind, rows in found.items() if (rows >= 0).any()}


def _spread(rows: np.ndarray, count: int) -> list[int]:
    return np.unique(rows[np.linspace(0, len(rows) - 1, count).astype(int)]).tolist()


def _check_ignored_foreground(targets: Masks, rows: np.ndarray, *, is_meant: bool) -> None:
    """Masks of 0 and 255 beside a split of class indices would lose all their foreground."""
    if targets.ignore_index != 255:
        return
    example = None
    for row in _spread(rows, MASKS_LOOKED_AT):
        with contextlib.suppress(UnreadableImage):
            values = set(np.unique(read_map(targets.source, row, "mask")).tolist())
            if values - {0, 255}:
                return
            example = example or (255 in values and targets.source.name(row))
    if example:
        problem = f"{example} and the masks beside it hold only 0 and 255, and 255 is ignored, so one class is left."
        if not is_meant:
            raise UserError(f"{problem} Save all masks as class indices, or give --ignore_index 255 if that is meant.")
        log.warning(f"{problem} If 255 is a class, save it as that class's index.")


def _warn_about_millimetres(source: Index, rows: np.ndarray) -> None:
    for row in _spread(rows, 3):
        with contextlib.suppress(UnreadableImage):
            stored = read_map(source, row, "depth")
            measured = stored[np.isfinite(stored) & (stored > 0)]
            if stored.dtype.kind == "f" and measured.size and (median := np.median(measured)) > 200:
                log.warning(
                    f"Floats are read as metres, so half of {source.name(row)} lies beyond {median:.0f} m. "
                    "For millimetres, give --depth_scale 1000; for metres, --depth_scale 1."
                )
                return


def _mask_targets(source: Index, rows: np.ndarray, options: TargetOptions) -> Masks:
    by_row: dict[int, set[int]] = {}
    for row in _spread(rows, MASKS_LOOKED_AT):
        try:
            by_row[row] = set(np.unique(read_map(source, row, "mask")).astype(int).tolist())
        except WrongFormat as error:
            raise UserError(f"{source.name(int(np.flatnonzero(rows == row)[0]))}: {error}.") from None
        except UnreadableImage:
            continue
    names, values = class_names(source), set().union(*by_row.values())
    may_be_binary = options.ignore_index is None and (len(names) or options.num_classes or 2) == 2
    odd = [row for row, own in by_row.items() if own - {0, 255}]
    if may_be_binary and 0 < len(odd) < sum(own == {0, 255} for own in by_row.values()):
        raise UserError(
            f"Most masks have only 0 and 255, and {source.name(odd[0])} has {min(by_row[odd[0]] - {0, 255})} too. If "
            "it was blurred or resized, mend it; if 255 is no class, give --ignore_index 255."
        )
    if may_be_binary and values <= {0, 255}:
        return Masks(source, rows, names or ("background", "foreground"), None, is_binary=True)
    ignored = 255 if options.ignore_index is None else options.ignore_index
    with contextlib.suppress(UnreadableImage, OSError), source.open(int(rows[0])) as stream:
        if options.ignore_index is None and (nodata := decode(stream, channels=1).nodata) in values - {ignored}:
            log.warning(
                f"The masks call {nodata:g} nodata, and it counts as a class. If it is none, "
                f"give --ignore_index {nodata:g}."
            )
    count = len(names) or options.num_classes or max(values - {ignored}, default=0) + 1
    if not 2 <= count < 2**15:
        raise UserError(f"The masks' values, up to {max(values, default=0)}, make {count} classes. See --ignore_index.")
    return Masks(source, rows, names or tuple(map(str, range(count))), ignored)


def class_names(source: Index) -> tuple[str, ...]:
    """From classes.txt, beside the data or its splits: a name on each line."""
    for folder in (Path(source.base), Path(source.base).parent):
        is_its_own = folder == Path(source.base) or Path(source.base).name.lower().startswith(("train", "val", "test"))
        if is_its_own and (file := folder / "classes.txt").is_file():
            lines = [line.strip() for line in read_text(file).strip().splitlines()]
            if "" in lines or len(set(lines)) < len(lines):
                raise UserError(f"{file} has an empty or a repeated line. Line N names the mask value N - 1.")
            return tuple(lines)
    return ()
