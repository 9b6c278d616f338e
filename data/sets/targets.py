"""Targets other than one class: several labels, numbers, masks and depth."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decode import decode
from selfsight.data.sets.image_set import ImageSet
from selfsight.data.sets.index import NO_LABEL, Index
from selfsight.data.sets.labels import as_index, find_ambiguous
from selfsight.utils.errors import UserError
from selfsight.utils.log import log

COLUMN_MARK = "\x1e"  # between the cells of several label columns
UNKNOWN = -1  # in a row of labels, and in a mask
PRESENCE = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
PRESENCE |= dict.fromkeys(("", "-1", "nan", "na", "n/a", "#n/a"), UNKNOWN)
FOLDERS = {"mask": ("masks", "mask", "labels", "annotations"), "depth": ("depth", "depths")}
IN_SHARDS = {"mask": ("mask", "seg", "label"), "depth": ("depth",)}
MASKS_LOOKED_AT = 1000
LIST_ITEM = r"""'[^']*'|"[^"]*"|\b\d+\b(?:\.\d*)?"""
LIST_CELL = re.compile(rf"\[\s*(?:(?:{LIST_ITEM})[\s,]*)*+\]")  # as pandas saves a list or an array


@dataclass(frozen=True)
class TargetOptions:
    label_separator: str | None = None
    ignore_index: int | None = None  # 255 unless the masks are of 0 and 255
    num_classes: int | None = None
    depth_scale: float | None = None
    depth_range: Sequence[float] = (0.001, 1000.0)


@dataclass(frozen=True)
class TableTargets:
    names: tuple[str, ...]
    table: np.ndarray  # (ids, names): 1, 0 or UNKNOWN; or numbers, with NaN for unknown
    is_by_name: bool = False  # the cells name the labels that apply, so any other does not
    is_dense = False

    def in_order(self, names: Sequence[str], owner: str) -> "TableTargets":
        """With the columns of the training data, or of a model."""
        if len(names) == len(self.names) == 1 and not self.is_by_name:
            return replace(self, names=tuple(names))
        odd = set(self.names) - set(names) if self.is_by_name else set(names) - set(self.names)
        if odd:
            raise UserError(f"The label {min(odd)!r} is not in both this data and {owner}. Rename or remove it.")
        absent = np.where((self.table == UNKNOWN).all(1, keepdims=True), UNKNOWN, 0).astype(self.table.dtype)
        columns = [self.names.index(name) if name in self.names else -1 for name in names]
        return TableTargets(tuple(names), np.hstack([self.table, absent])[:, columns], self.is_by_name)


@dataclass(frozen=True)
class MaskTargets:
    source: Index
    names: tuple[str, ...] = ()
    ignore_index: int | None = 255
    is_binary: bool = False  # 255 is the class 1
    is_dense = True

    def read(self, row: int) -> np.ndarray:
        """(H, W) class indices, UNKNOWN where a pixel is ignored."""
        stored = _read_map(self.source, row, "mask")
        mask = np.where(
            stored == self.ignore_index, UNKNOWN, np.minimum(stored, 1) if self.is_binary else stored.astype(np.int32)
        )
        is_odd = (stored != 0) & (stored != 255) if self.is_binary else (mask >= len(self.names)) | (mask < UNKNOWN)
        if is_odd.any():
            raise WrongFormat(
                f"its mask {self.source.name(row)} has the value {stored[is_odd][0]}, which is none of the "
                f"{len(self.names)} classes; see --num_classes and --ignore_index"
            )
        return mask.astype(np.int16)


@dataclass(frozen=True)
class DepthTargets:
    source: Index
    scale: float | None
    valid_range: Sequence[float]
    names = ("depth",)
    is_dense = True

    def read(self, row: int) -> np.ndarray:
        """(H, W) in metres, 0 where a pixel is not valid."""
        stored = _read_map(self.source, row, "depth")
        if stored.dtype == np.uint8 and self.scale is None:
            raise WrongFormat(f"its depth {self.source.name(row)} has 8 bits, so no usual unit; give --depth_scale")
        depth = stored.astype(np.float32) / (self.scale or (1 if stored.dtype.kind == "f" else 1000))
        is_valid = (depth > self.valid_range[0]) & (depth < self.valid_range[1])
        if stored.dtype == np.uint16:
            is_valid &= stored != 65535  # sensors' mark for no reading
        return np.where(is_valid, depth, np.float32(0))


def _read_map(source: Index, row: int, what: str) -> np.ndarray:
    name = source.name(row)
    try:
        with source.open(row) as stream:
            if what == "mask" and stream.read(3) == b"\xff\xd8\xff":
                raise WrongFormat("JPEG changes its values; save it as PNG")
            stream.seek(0)
            decoded = decode(stream, channels=1, keeps_palette=what == "mask")
    except (UnreadableImage, OSError) as error:
        kind = WrongFormat if isinstance(error, WrongFormat) else UnreadableImage
        raise kind(f"its {what} {name}: {getattr(error, 'strerror', None) or error}") from None
    pixels = decoded.pixels
    if what == "depth" and (missing := decoded.missing()) is not None:
        pixels = np.where(missing, pixels.dtype.type(0), pixels)
    if pixels.shape[2] > 1 and not (pixels[..., 1:3] == pixels[..., :1]).all():
        raise WrongFormat(f"its {what} {name} is in colours; save one value for each pixel, or a palette")
    if what == "mask" and pixels.dtype.kind == "f" and (pixels != pixels.round()).any():
        raise WrongFormat(f"its mask {name} has values that are not whole; save class indices")
    return pixels[..., 0]


def with_targets(images: ImageSet, kind: str, options: TargetOptions, like: ImageSet | None = None) -> ImageSet:
    """`like` is the training set, whose names and conventions a validation set takes."""
    source = images.source
    if not isinstance(source, Index):
        raise UserError("A built-in data set has one class for each image. Give --root for another --task.")
    if kind in FOLDERS:
        ids = paired_rows(images, kind)
        if (ids < 0).any():
            raise UserError(
                f"{images.name(int(ids.argmin()))} has no {kind}. Put one with its stem into {FOLDERS[kind][0]}/ "
                f"beside images/, or name it in a table's column, or as KEY.{kind}.png in a shard."
            )
        if kind == "depth":
            targets: Any = DepthTargets(source, options.depth_scale, options.depth_range)
            if options.depth_scale is None:
                _warn_about_millimetres(source, ids)
        else:
            targets = replace(like.targets, source=source) if like else _mask_targets(source, ids, options)
            if like:
                require_same_classes(images, like.classes, "the training data")
            _check_ignored_foreground(targets, ids, is_meant=options.ignore_index is not None)
    else:
        if not source.tables.label_columns:
            raise UserError(
                f"This --task needs a table with a column of {kind}, and {source.base} has none. See --root."
            )
        table = _numbers(source) if kind == "numbers" else _several_labels(source, options.label_separator)
        ids = images.rows if kind == "numbers" else source.columns["label"][images.rows]
        targets = table.in_order(like.classes, "the training data") if like else table
    return replace(images, labels=None, numbered=False, classes=targets.names, targets=targets, target_ids=ids)


def require_same_classes(images: ImageSet, names: Sequence[str], owner: str) -> None:
    """A mask's values would mean other things."""
    own = class_names(images.source) if isinstance(images.source, Index) else ()
    if own and list(own) != list(names) and set(own) & set(names):
        raise UserError(
            f"The classes.txt of {images.name(0)} differs from the classes of {owner} ({', '.join(names[:3])}, ...). "
            "Number the masks alike."
        )


def _numbers(source: Index) -> TableTargets:
    names = tuple(source.tables.label_columns)
    return TableTargets(names, source.columns["numbers"].reshape(-1, len(names)))


def _plain_number(cell: str) -> str:
    """1 for 1.0 and 1e+00."""
    number = as_index(cell := re.sub(r"[.,]0+$", "", cell.replace("\u2212", "-")))
    return cell if number is None else str(number)


def _several_labels(source: Index, separator: str | None) -> TableTargets:
    texts, headings = source.tables.labels, source.tables.label_columns
    cells = [[_plain_number(cell.lower()) for cell in text.split(COLUMN_MARK)] for text in texts]
    if len(headings) > 1 or (separator is None and all(row[0] in PRESENCE for row in cells) and any(texts)):
        for row in cells:
            for heading, cell in zip(headings, row, strict=True):
                if cell not in PRESENCE:
                    raise UserError(
                        f"The column {heading} holds {cell!r}, not 1, 0 or -1. Name the labels with --label_column."
                    )
        return TableTargets(tuple(headings), np.array([[PRESENCE[cell] for cell in row] for row in cells], np.int8))
    sets = _label_sets(texts, headings[0], separator)
    names = sorted(set().union(*(found for found in sets if found)))
    if not names:
        raise UserError(f"The column {headings[0]} has no labels. Name another with --label_column.")
    if ambiguous := find_ambiguous(names):
        raise UserError(f"In {headings[0]}, {ambiguous[1]}")
    table, position = np.zeros((len(texts), len(names)), np.int8), {name: column for column, name in enumerate(names)}
    for number, found in enumerate(sets):
        if found is None:
            table[number] = UNKNOWN
        else:
            table[number, [position[name] for name in found]] = 1
    return TableTargets(tuple(names), table, is_by_name=True)


def _label_sets(texts: Sequence[str], heading: str, separator: str | None) -> list[set[str] | None]:
    """The labels that each cell names. None if they are unknown."""
    if separator is None:
        plain = [text for text in texts if not LIST_CELL.fullmatch(text)]
        marks = [mark for mark in "|;," if any(mark in text for text in plain)]
        spaced = next((text for text in plain if " " in text), None)
        if (len(marks) > 1 and "|" not in marks) or (spaced and not marks):
            raise UserError(
                f"In {heading}, {spaced or plain[0]!r} may be one label or several. "
                "Give --label_separator, such as ' ' or '|'."
            )
        separator = marks[0] if marks else "|"
        written = {part.strip() for text in plain for part in text.split(separator)}
        for name in sorted(written):  # one such as "Mass, benign" is no two labels, unless its parts stand alone too
            if len(parts := re.split(r"\s*[;,]\s*", name)) > 1 and written.issuperset(parts):
                raise UserError(
                    f"In {heading}, {name!r} may be several labels, which other cells part by {separator!r}. Write "
                    f"them alike, or give --label_separator {separator!r} if it is one."
                )
    sets: list[set[str] | None] = []
    for text in texts:
        is_list = LIST_CELL.fullmatch(text)
        if not is_list and text.startswith("[") and text.endswith("]") and re.search("[,']", text):
            raise UserError(f"In {heading}, {text!r} is no list of quoted names. Write it as a|b.")
        parts = [item.strip("'\"") for item in re.findall(LIST_ITEM, text[1:-1])] if is_list else text.split(separator)
        names = [name for name in map(str.strip, parts) if PRESENCE.get(name.lower()) != UNKNOWN]
        if len(set(names)) < len(names) and all(_plain_number(name.lower()) in PRESENCE for name in names):
            raise UserError(f"In {heading}, {text!r} is a row of 0 and 1. Give each label a column, or write names.")
        sets.append(set(names) if names or is_list else None)
    return sets


def paired_rows(images: ImageSet, kind: str) -> np.ndarray:
    """For each image, the source's row of its mask or depth; -1 if there is none."""
    source = images.source
    assert isinstance(source, Index)
    if source.tables.label_columns and source.tables.companions:  # a column of paths, whose rows follow the images'
        return images.rows + source.image_count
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
    source = images.source
    if not isinstance(source, Index) or images.labels is not None:
        return {}
    has_others = len(source.tables.folders) > 1 or source.tables.companions
    found = {kind: paired_rows(images, kind) for kind in FOLDERS if has_others}
    return {kind: rows for kind, rows in found.items() if (rows >= 0).any()}


def _spread(rows: np.ndarray, count: int) -> list[int]:
    return np.unique(rows[np.linspace(0, len(rows) - 1, count).astype(int)]).tolist()


def _check_ignored_foreground(targets: MaskTargets, rows: np.ndarray, *, is_meant: bool) -> None:
    """Masks of 0 and 255 beside a split of class indices would lose all their foreground."""
    if targets.ignore_index != 255:
        return
    example = None
    for row in _spread(rows, MASKS_LOOKED_AT):
        with contextlib.suppress(UnreadableImage):
            values = set(np.unique(_read_map(targets.source, row, "mask")).tolist())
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
            stored = _read_map(source, row, "depth")
            measured = stored[np.isfinite(stored) & (stored > 0)]
            if stored.dtype.kind == "f" and measured.size and (median := np.median(measured)) > 200:
                log.warning(
                    f"Floats are read as metres, so half of {source.name(row)} lies beyond {median:.0f} m. "
                    "For millimetres, give --depth_scale 1000; for metres, --depth_scale 1."
                )
                return


def _mask_targets(source: Index, rows: np.ndarray, options: TargetOptions) -> MaskTargets:
    by_row: dict[int, set[int]] = {}
    for row in _spread(rows, MASKS_LOOKED_AT):
        try:
            by_row[row] = set(np.unique(_read_map(source, row, "mask")).astype(int).tolist())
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
        return MaskTargets(source, names or ("background", "foreground"), None, is_binary=True)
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
    return MaskTargets(source, names or tuple(map(str, range(count))), ignored)


def class_names(source: Index) -> tuple[str, ...]:
    """From classes.txt, beside the data or its splits: a name on each line."""
    for folder in (Path(source.base), Path(source.base).parent):
        is_its_own = folder == Path(source.base) or Path(source.base).name.lower().startswith(("train", "val", "test"))
        if is_its_own and (file := folder / "classes.txt").is_file():
            try:
                lines = [line.strip() for line in file.read_text("utf-8-sig").strip().splitlines()]
            except UnicodeError:
                raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
            if "" in lines or len(set(lines)) < len(lines):
                raise UserError(f"{file} has an empty or a repeated line. Line N names the mask value N - 1.")
            return tuple(lines)
    return ()
