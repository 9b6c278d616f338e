"""What the readers of annotation files share: finding the files, and making a listing of their shapes."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from selfsight.data.readers.entries import Entries
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.shards import MANIFEST, is_clutter
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.drawings import Shape, as_drawing
from selfsight.data.sets.index import IMAGE_SUFFIXES, Index, IndexBuilder
from selfsight.data.sets.index_cache import cached_index
from selfsight.data.sets.labels import describe_respelling, plain_spelling
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.data.sets.targets import UNKNOWN
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.text import read_text

BACKGROUND, IGNORED = ("background", "_background_", "__background__"), "__ignore__"
SNIFFED_BYTES = 2**16


class Region(NamedTuple):
    name: str  # of its class
    kind: str | None  # of a `Shape`; None for a mere box or tag, which gives a label but no mask
    data: Any = None


class Annotated(NamedTuple):
    path: str  # of the image, from the listing's base
    source: str  # the file that describes it
    regions: list[Region] | None  # None if it has not been labelled
    size: tuple[int, int] | None = None
    split: str | None = None


Parse = Callable[[IndexBuilder], tuple[list[Annotated], list[str]]]  # also gives the names of the classes, in order


def is_wanted(path: Path, options: TableOptions) -> bool:
    """Whether a folder is to be searched. Masks that lie ready come first, as does a table of labels."""
    if (
        not (options.holds in ("mask", "labels") and options.needs_targets and path.is_dir())
        or (path / MANIFEST).exists()
    ):
        return False
    has_images = (Path(folder).name.lower() for folder, names in walk(path, 3) if any(map(is_image, names)))
    return options.holds == "labels" or set(FOLDERS["mask"]).isdisjoint(has_images)


def walk(root: Path, depth: int = 100) -> Iterator[tuple[str, list[str]]]:
    for folder, subfolders, names in os.walk(root, followlinks=True):
        log.debug("listing")
        is_deepest = len(Path(folder).relative_to(root).parts) >= min(depth, 12)  # which ends a loop of links
        subfolders[:] = [] if is_deepest else sorted(name for name in subfolders if not is_clutter(name))
        yield folder, sorted(name for name in names if not is_clutter(name))


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def start_of(file: Path) -> bytes:
    """Enough to tell its format by its keys, in UTF-8 or UTF-16."""
    with file.open("rb") as opened:
        return opened.read(SNIFFED_BYTES).replace(b"\0", b"")


def read_json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except ValueError as error:
        raise UserError(f"{file} is incomplete or is not valid JSON ({error}). Export it again.") from None


def list_annotations(path: Path, options: TableOptions, format_name: str, parse: Parse) -> list[Listing]:
    if flag := next(
        (name for name in ("image_column", "label_column", "split_column") if getattr(options, name)), None
    ):
        raise UserError(f"--{flag} is for a table, and {path} holds {format_name} annotations. Leave it out.")
    path = path.absolute()
    base = path if path.is_dir() else path.parent

    def build(_: Path) -> Index:
        entries = Entries(base / format_name, replace(options, image_root=None), "image")
        return _index_of(entries, *parse(entries.index))

    index = cached_index(path, build, f"{format_name} {options}", base)
    return [Listing(index, remark=f"Reading {path} as {format_name} annotations")]


def _index_of(entries: Entries, images: Sequence[Annotated], names: list[str]) -> Index:
    names = [name for name in dict.fromkeys(names) if name.lower() not in (*BACKGROUND, IGNORED)]
    _require_one_spelling(images, names)
    targets = []
    if entries.holds == "mask":
        entries.index.tables.classes = ["background", *names]
        values = {name: value for value, name in enumerate(names, 1)} | {IGNORED: UNKNOWN}
        drawings = [_drawing(image, values) for image in images]
        entries.index.columns["drawings"].frombytes(b"".join(drawings))
        entries.index.columns["drawing_ends"].extend(np.cumsum(list(map(len, drawings))).tolist())
        targets = [["" if image.regions is None else image.source for image in images]]
    elif entries.holds == "labels":
        known = set(names)
        shown = (sorted({region.name for region in image.regions or ()} & known) for image in images)
        targets = [["" if image.regions is None else json.dumps(own) for image, own in zip(images, shown, strict=True)]]
    else:
        entries.index.tables.why_unlabelled = (
            "Annotation files give targets only for --task segment and --task multilabel."
        )
    splits = [image.split or "train" for image in images] if any(image.split for image in images) else None
    entries.add([image.path for image in images], targets, splits=splits)
    return entries.finish()


def _require_one_spelling(images: Sequence[Annotated], names: Sequence[str]) -> None:
    def placed(name: str) -> str:
        files = (image.source for image in images for region in image.regions or () if region.name == name)
        return f"{name!r} in {next(files, 'the list of classes')}"

    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(plain_spelling(name), name)) != name:
            raise UserError(f"The labels {placed(other)} and {placed(name)} {describe_respelling(other, name)}")


def _drawing(image: Annotated, values: dict[str, int]) -> bytes:
    shapes = []
    for region in image.regions or ():
        if region.kind is None:
            raise UserError(
                f"{image.source} has only a box, and no outline, for a {region.name!r} in {image.path}. Draw polygons "
                "or masks. Boxes can only be used with --task multilabel."
            )
        shapes.append(Shape(values.get(region.name, 0), region.kind, region.data))
    return as_drawing(image.size, shapes)
