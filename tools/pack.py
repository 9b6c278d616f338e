"""Pack a data set into WebDataset tar shards, which --root reads in place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from selfsight.utils.errors import UserError
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.settings import types
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import Section, flag, switch
from selfsight.utils.settings.input_flags import (
    PluginFlags,
    SplitFlags,
)
from selfsight.utils.settings.sources import Sources
from selfsight.utils.settings.tool_flags import OverwriteFlags, WorkerFlags, output_flag
from selfsight.utils.setup.launch import run_tool

SCENES = "large scenes and slides"
# A table's cells are packed as text, so labels and numbers are read alike.
HOLDS = {"classify": "class", "multilabel": "labels", "regress": "labels", "segment": "mask", "depth": "depth"}


@dataclass(frozen=True)
class PackSettings(Section):
    title = "output"

    data: SplitFlags = SplitFlags()
    workers: WorkerFlags = WorkerFlags()
    output: str = output_flag("a new folder for the shards")
    replacing: OverwriteFlags = OverwriteFlags()
    short_side: int | None = flag(
        "shrink larger images until their short side is N pixels", type=types.positive_count, metavar="N"
    )
    encoding: str = flag(
        "how images are stored: keep leaves each file as it is; jpeg saves space; raw needs no decoding, but takes "
        "the most space",
        "keep",
        choices=["keep", "jpeg", "raw"],
    )
    img_dim: int | None = flag(
        "number of channels, for arrays whose shape is ambiguous", type=types.up_to(4096), metavar="N"
    )
    tile: int | None = flag(
        "cut images and targets into N × N tiles", type=types.up_to(8192, least=8), metavar="N", title=SCENES
    )
    skip_empty: bool = switch(
        "with --tile, leave out tiles that are one colour, or nearly all nodata, black or a slide's glass", title=SCENES
    )
    task: str | None = flag(
        "pack the targets of this task, from a table or annotation file in --root (default: the targets found in "
        "--root)",
        choices=list(HOLDS),
        title="data",
    )
    target_name: str | None = flag(
        "if an image has several masks or depth maps, pack the one whose name contains TEXT",
        metavar="TEXT",
        title="data",
    )
    target_orientation: str | None = flag(
        "for photos with an EXIF orientation, whether the mask or depth map matches the photo as it is shown, or as "
        "it is stored",
        choices=["shown", "stored"],
        title="data",
    )
    plugins: PluginFlags = PluginFlags()


def build_parser() -> Parser:
    example = "python -m tools.pack --root IMAGES --output SHARDS --short_side 256"
    return Parser(__doc__, example, PackSettings)


def pack(sources: Sources) -> None:
    settings = sources.resolve(PackSettings)
    from selfsight.data.packing.pack import PackOptions, write_pack
    from selfsight.data.readers.layouts import open_for_packing
    from selfsight.data.readers.shards import INCOMPLETE
    from selfsight.data.readers.table_options import SeveralColumns
    from selfsight.data.sets.labels import other_task
    from selfsight.utils.setup.inputs import table_options

    output, root = Path(sources.require("output")), Path(sources.require("root"))
    if not (output / INCOMPLETE).exists():  # an interrupted pack is simply made again
        ToolOutput.of(sources)
    for source in (Path(path).resolve() for path in (root, settings.data.val_root) if path):
        if output.resolve().is_relative_to(source) or source.is_relative_to(output.resolve()):
            raise UserError(
                f"--output {output} and the data {source} lie inside each other. Choose a folder elsewhere."
            )
    if settings.skip_empty and not settings.tile:
        raise UserError("--skip_empty applies only to tiles. Add --tile N, or leave out --skip_empty.")
    table = replace(table_options(settings.data, HOLDS[settings.task or "classify"]), needs_targets=bool(settings.task))
    try:
        splits = open_for_packing(sources["root"], settings.data.val_root, table)
        has_classes = not other_task(splits.train.classes)
    except SeveralColumns:
        if settings.task:
            raise
        has_classes = False
    if not (has_classes or settings.task):
        table = replace(table, holds="labels", forgives=SeveralColumns)
        splits = open_for_packing(sources["root"], settings.data.val_root, table)
    options = PackOptions(
        settings.short_side,
        settings.encoding,
        settings.img_dim,
        settings.tile,
        settings.skip_empty,
        settings.workers.count,
        settings.target_name,
        settings.target_orientation,
        has_maps=settings.task in (None, "segment", "depth"),
    )
    write_pack(splits, output, options)


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), pack, argv)


if __name__ == "__main__":
    main()
