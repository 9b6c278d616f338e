"""COCO's JSON: one file, or a folder with one for each split."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from selfsight.data.readers.annotations import listing
from selfsight.data.readers.annotations.listing import Annotated, Region
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import TableOptions, split_named_in
from selfsight.data.sets.index import IndexBuilder
from selfsight.utils.errors import UserError

KEYS = re.compile(rb'^[^[{]*\{.*?"(images|annotations)"\s*:\s*\[\s*[{\]]', re.DOTALL)
TRIED_FILES = 20  # in a folder. One with more has a file for each image.


def recognises(path: Path, options: TableOptions) -> bool:
    return _is_coco(path) if path.is_file() else listing.is_wanted(path, options) and bool(_files_in(path))


def read(path: Path, options: TableOptions) -> list[Listing]:
    def parse(index: IndexBuilder) -> tuple[list[Annotated], list[str]]:
        files = {None: path.absolute()} if path.is_file() else _by_split(path.absolute())
        images, names = [], []
        for split, file in files.items():
            for watched in (file, file.parent):
                index.watch(os.path.relpath(watched, index.base))
            try:
                content = listing.read_json(file)
                images += _images(content, file, index.base, options.image_root, split)
                names += _class_names(content)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                problem = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise UserError(f"{file} does not follow the COCO format: {problem}. Export it again.") from None
        return images, names

    return listing.list_annotations(path, options, "COCO", parse)


def polygon_files(root: Path) -> dict[Path, Path]:
    """From each image that has polygons to their file. A file that is not valid COCO has none."""
    found = {}
    for file in _files_in(root):
        with contextlib.suppress(UserError, KeyError, TypeError, ValueError, AttributeError):
            for image in _images(listing.read_json(file), file, root, None, None):
                if any(region.kind for region in image.regions or ()):
                    found[root / image.path] = file
    return found


def _class_names(content: Any) -> list[str]:
    """By id. Roboflow adds a category 0 that only stands for the project, as the supercategory of all the others."""
    categories = sorted(content["categories"], key=lambda each: each["id"])
    if categories and categories[0]["id"] == 0:
        is_parent = {each.get("supercategory") for each in categories[1:]} == {categories[0]["name"]}
        if is_parent and all(each["category_id"] != 0 for each in content.get("annotations", ())):
            del categories[0]
    return [str(each["name"]).strip() for each in categories]


def _is_coco(file: Path) -> bool:
    return file.suffix.lower() == ".json" and bool(KEYS.search(listing.start_of(file)))


def _files_in(root: Path) -> list[Path]:
    by_folder = (
        [Path(folder, name) for name in names if name.endswith(".json")] for folder, names in listing.walk(root, 3)
    )
    files = [file for own in by_folder for file in own[:TRIED_FILES] if _is_coco(file)]
    return [file for file in files if file.name.startswith("instances")] or files


def _by_split(root: Path) -> dict[str | None, Path]:
    found: dict[str | None, Path] = {}
    for file in _files_in(root):
        if (other := found.setdefault(split_named_in(str(file.relative_to(root))), file)) != file:
            raise UserError(f"{root} holds both {other} and {file}. Give --root one of them.")
    if None in found and len(found) > 1:
        raise UserError(
            f"{found[None]} is not named after a split, but other annotation files in the folder are. Give one file as "
            "--root and another as --val_root."
        )
    return found


def _images(content: Any, file: Path, base: Path, image_root: str | None, split: str | None) -> list[Annotated]:
    names = {each["id"]: str(each["name"]).strip() for each in content["categories"]}
    if any(each["name"] is None or not names[each["id"]] for each in content["categories"]):
        raise UserError(f"A category of {file} has no name. Give it one.")
    ids, of_image = {image["id"] for image in content["images"]}, defaultdict(list)
    if len(ids) < len(content["images"]) or len(names) < len(content["categories"]):
        raise UserError(
            f"Two images or two categories of {file} have the same id. This happens when files are merged. Give each a "
            "unique id."
        )
    for annotation in content.get("annotations", ()):
        if "segments_info" in annotation:
            raise UserError(f"{file} is COCO's panoptic format, which is not read. Use instances_*.json, or PNG masks.")
        if annotation["image_id"] not in ids or annotation["category_id"] not in names:
            raise UserError(
                f"An annotation of {file} has an image_id or a category_id that the file does not list. Export it "
                "again."
            )
        of_image[annotation["image_id"]].append(annotation)

    def regions(image: Any) -> list[Region] | None:
        # Crowds lie beneath, and a small object upon a large one.
        own = sorted(of_image[image["id"]], key=lambda each: (not each.get("iscrowd"), -float(each.get("area") or 0)))
        shapes = ((names[each["category_id"]], each.get("segmentation")) for each in own)
        return [Region(name, "coco" if shape else None, shape) for name, shape in shapes] if is_labelled else None

    is_labelled = bool(content.get("annotations"))
    paths = _locate([image["file_name"].replace("\\", "/") for image in content["images"]], file, base, image_root)
    source = os.path.relpath(file, base)
    return [
        Annotated(path, source, regions(image), _size(image), split)
        for path, image in zip(paths, content["images"], strict=True)
    ]


def _size(image: Any) -> tuple[int, int] | None:
    return (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None


def _locate(names: Sequence[str], file: Path, base: Path, image_root: str | None) -> list[str]:
    """The images lie beside the file or its folder, perhaps in a folder that is named as the file's split is."""
    inner = (file.stem.partition("_")[2], file.stem, "", "data")
    near = [
        above / middle / last
        for above in (file.parent, file.parent.parent)
        for last in inner
        for middle in ("", "images")
    ]
    for own in (names, [os.path.basename(name) for name in names]):
        for folder in [Path(image_root).absolute()] if image_root else near:
            if any((folder / name).is_file() for name in own[:20]):
                start = os.path.relpath(folder, base)
                return [os.path.normpath(os.path.join(start, name)) for name in own]
    if names:
        raise UserError(
            f"The images of {file}, such as {names[0]}, are not beside it. Give their folder as --image_root."
        )
    return []
