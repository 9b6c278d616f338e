"""Choose the images that are most worth labelling, and write a table to fill in and a contact sheet."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from selfsight.utils.atomic import atomic_file
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.runs.write_checks import require_writable
from selfsight.utils.settings import types
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import Scope, flag
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.tool_flags import ImageToolSettings, output_flag
from selfsight.utils.setup.launch import run_tool

if TYPE_CHECKING:
    from selfsight.data.sets.image_set import ImageSet

HEADINGS = {"classify": "label", "multilabel": "label", "regress": "label", "segment": "mask", "depth": "depth"}


@dataclass(frozen=True)
class PickSettings(ImageToolSettings):
    title = "picking"

    output: str = output_flag(
        "the .csv table to write. A contact sheet of the images is written beside it, as a .png file"
    )
    count: int = flag("number of images to pick", type=types.up_to(10_000), metavar="N")
    labelled: str | None = flag(
        "the images that are labelled already, in any form that --root takes. The new picks complement them",
        type=types.path,
        metavar="PATH",
        scope=Scope.INPUT_PATH,
    )
    task: str = flag("the task that the labels are for", "classify", choices=list(HEADINGS))
    copy_to: str | None = flag(
        "also copy the picked images into this folder, for a labelling tool",
        type=types.path,
        metavar="DIR",
        title="output",
    )
    seed: int = flag(
        "the random seed. A different seed picks different images", 0, type=types.up_to(2**31, least=0), metavar="N"
    )


def build_parser() -> Parser:
    example = "python -m tools.pick --root UNLABELLED --pretrained RUN/encoder --count 100 --output to_label.csv"
    return Parser(__doc__, example, PickSettings)


def pick(sources: Sources) -> None:
    settings = sources.resolve(PickSettings)
    sources.require("count")
    table, copies = ToolOutput.of(sources), Path(settings.copy_to) if settings.copy_to else None
    if table.path.suffix.lower() != ".csv" or table.path.is_dir():
        raise UserError(f"--output {table.path} must be a file that ends in .csv.")
    sheet = ToolOutput(str(table.path.with_suffix(".png")), overwrite=settings.replacing.overwrite, inputs={})
    for name, path in (("--output", sheet.path), ("--copy_to", copies)):
        if path and path.resolve().is_relative_to(Path(sources.require("root")).resolve()):
            raise UserError(f"{path} is inside --root, where it would be read as data. Choose another {name}.")
    if copies:
        require_writable(copies, "--copy_to")
    from selfsight.data.readers.entries import group_name
    from selfsight.utils.few_labels.contact_sheet import draw_contact_sheet
    from selfsight.utils.setup.inputs import pixel_format
    from selfsight.utils.setup.trained_model import load_on_device
    from selfsight.utils.spreadsheet import write_csv
    from selfsight.utils.supervised.label_round import LabelRound

    round_ = LabelRound.open(sources.require("root"), settings.labelled, settings.data, settings.task)
    images = round_.images
    if images.index.tables.shards and not copies:
        raise UserError("A table cannot name the images within tar shards. Add --copy_to FOLDER.")
    model = load_on_device(sources)
    items, is_fair = round_.pick(model, settings.count, workers=settings.workers.count, seed=settings.seed)

    numbers = range(round_.first_number, round_.first_number + len(items))
    paths = [images.name(item) for item in items]
    if copies:
        names = [f"{number:04d}_{Path(path).name[-200:]}" for number, path in zip(numbers, paths, strict=True)]
        _copy(images, items, [copies / name for name in names])
        paths = [str(copies.absolute() / name) for name in names] if images.index.tables.shards else paths
    columns: dict[str, Sequence[str | int]] = {"path": paths, HEADINGS[settings.task]: [""] * len(items), "no": numbers}
    columns["split"] = ["train" if fair else "train_only" for fair in is_fair]
    if images.groups is not None:
        columns["group"] = list(map(group_name, images.groups[items].tolist()))
    table.path.parent.mkdir(parents=True, exist_ok=True)
    with table.writing_file() as staged:
        write_csv(staged, list(columns), zip(*columns.values(), strict=True))
    sheet.write_picture(draw_contact_sheet(images, items, list(map(str, numbers)), pixel_format(model.settings.images)))
    then = f"add its rows to {settings.labelled}" if settings.labelled else "give the table as --root"
    log.info(
        f"Wrote {len(items)} images to {table.path}, and their contact sheet to {sheet.path}. Fill in the column "
        f"{HEADINGS[settings.task]}, and {then}."
    )


def _copy(images: "ImageSet", items: Sequence[int], files: Sequence[Path]) -> None:
    """It only adds files. Those of earlier rounds may have been labelled."""
    files[0].parent.mkdir(parents=True, exist_ok=True)
    for item, file in zip(items, files, strict=True):
        with images.index.open(int(images.rows[item])) as source:
            content = source.read()
        if os.path.lexists(file) and file.read_bytes() != content:
            raise UserError(f"{file} exists already, and holds a different image. Choose another --copy_to.")
        with atomic_file(file) as partial:
            partial.write_bytes(content)


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), pick, argv)


if __name__ == "__main__":
    main()
