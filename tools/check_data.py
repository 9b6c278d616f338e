"""Decode every image of a data set and report on it. The exit status is 1 if any image is unreadable."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from selfsight.utils.errors import UserError
from selfsight.utils.log import log, progress_bar
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.tool_output import ToolOutput
from selfsight.utils.settings import types
from selfsight.utils.settings.cli import Parser
from selfsight.utils.settings.declaration import Scope, Section, flag, switch
from selfsight.utils.settings.input_flags import (
    CropFlags,
    PluginFlags,
    SplitFlags,
    TaskFlags,
    ViewFlags,
)
from selfsight.utils.settings.sources import Source, Sources
from selfsight.utils.settings.tool_flags import WorkerFlags
from selfsight.utils.setup.launch import run_tool
from selfsight.utils.setup.plugins import task_options

if TYPE_CHECKING:
    from selfsight.data.images.pixels import PixelFormat
    from selfsight.data.sets.image_set import ImageSet
    from selfsight.data.sets.survey import Findings

CHUNK_IMAGES = 64


@dataclass(frozen=True)
class SheetFlags(ViewFlags):
    title = "images"

    img_dim: int = flag(
        "number of channels to read (default: as many as the images have)", type=types.up_to(4096), metavar="N"
    )
    img_size: tuple[int, ...] = flag(
        "size of the images on the sheet in pixels: one side, or height and width",
        (224,),
        type=types.up_to(2048),
        nargs="+",
        metavar="N",
    )


@dataclass(frozen=True)
class CheckSettings(Section):
    title = "output"

    data: SplitFlags = SplitFlags()
    workers: WorkerFlags = WorkerFlags()
    images: SheetFlags = SheetFlags()
    labels: TaskFlags = TaskFlags()
    sheet: str | None = flag(
        "draw a sheet of sample images as a model will see them, after decoding and augmentation",
        type=types.path,
        metavar="FILE.png",
    )
    copies: str | None = flag(
        "write a table of the images that are copies of each other, with their labels",
        type=types.path,
        metavar="FILE.csv",
    )
    dump: str | None = flag(
        "write each image's label, mask or depth map into this folder, as a model will get it",
        type=types.path,
        metavar="FOLDER",
    )
    overwrite: bool = switch("replace the existing output of --sheet, --copies or --dump")
    crops: CropFlags = CropFlags()
    plugins: PluginFlags = PluginFlags()


def build_parser() -> Parser:
    example = "python -m tools.check_data --root IMAGES"
    return Parser(
        __doc__, example, CheckSettings, name="check_data", options=task_options, leaves_out=Scope.FINE_TUNING
    )


def check_data(sources: Sources) -> None:
    sheet = ToolOutput.of(sources, "sheet").require_png() if sources["sheet"] else None
    table_of_copies = ToolOutput.of(sources, "copies") if sources["copies"] else None
    dump = ToolOutput.of(sources, "dump") if sources["dump"] else None
    if dump and dump.path.resolve().is_relative_to(Path(sources.require("root")).resolve()):
        raise UserError(f"--dump {dump.path} is inside --root, where it would be read as data. Choose another folder.")
    import numpy as np

    from selfsight.data.packing.dump import write_dump
    from selfsight.data.readers.layouts import open_splits
    from selfsight.data.readers.table_options import SeveralColumns
    from selfsight.data.sets.inspection import measure_values
    from selfsight.data.sets.misspellings import describe_misspellings
    from selfsight.data.sets.survey import advise_range, guess_channels
    from selfsight.data.sets.survey_report import normalising_flags, report_set, training_flags
    from selfsight.data.splits.leaks import relate
    from selfsight.data.splits.report import has_copies, report_relations, write_copies
    from selfsight.models.tasks import find_task
    from selfsight.utils.setup.inputs import pixel_format, table_options
    from selfsight.utils.setup.rules.inputs import with_bands
    from selfsight.utils.setup.rules.views import views_of_own_images
    from selfsight.utils.setup.sheet import draw_sheet

    kind, data = find_task(sources["task"]), sources.resolve(SplitFlags)
    options = sources.resolve(kind.Options)
    may_be_unlabelled = not (sources.is_given("task") or dump)  # as for pre-training
    table = replace(table_options(data, kind.kind, SeveralColumns if may_be_unlabelled else None), needs_targets=True)
    splits = open_splits(sources.require("root"), data.val_root, table=table, target_options=options.for_reading())
    if not may_be_unlabelled and (lacking := [own for own in (splits.train, splits.val) if own and not own.targets]):
        raise UserError(f"Labels are needed. {lacking[0].why_unlabelled}")
    sets = (
        {name: images for name, images in vars(splits).items() if images}
        if splits.val or splits.test
        else {"all": splits.train}
    )
    sources = with_bands(sources).add(Source.DATA, img_dim=guess_channels(splits.train))
    settings = sources.add(Source.RECIPE, **views_of_own_images(kind)).resolve(CheckSettings)
    form = pixel_format(settings.images)

    # Mean and std hold for one range. A sample mostly foretells it; if not, the images are read once more.
    if is_open := form.value_range is None:
        form = replace(form, value_range=measure_values(splits.train, form).range_to_store())
    findings = [_decode_all(title, images, form, settings.workers.count) for title, images in sets.items()]
    if is_open and (advised := advise_range(findings)) != form.value_range:
        form = replace(form, value_range=advised)
        findings = [_decode_all(title, images, form, settings.workers.count) for title, images in sets.items()]

    for (title, images), found in zip(sets.items(), findings, strict=True):
        report_set(title, images, form, found)
    relations = dict(zip(sets, relate(list(sets.values()), form.stored_channels, settings.workers.count), strict=True))
    report_relations(sets, relations)
    if table_of_copies:
        with table_of_copies.writing_file() as file:
            write_copies(file, sets, relations)
        log.info(f"Copies and their labels: {table_of_copies.path}")
    elif has_copies(relations):
        log.info("To list every copy, add --copies FILE.csv.")
    if slips := describe_misspellings(splits.train):
        log.warning(f"{slips} Training refuses them without --accept_similar_labels.")
    if (scored := splits.val or splits.train).targets:
        try:
            kind(scored.classes).require_scorable(
                scored.targets, len(scored), "validation" if splits.val else "labelled"
            )
        except UserError as error:
            log.warning(str(error))
    if dump:
        with dump.writing_folder(Role.TOOL_MAPS) as folder:
            write_dump(folder, {name: images for name, images in vars(splits).items() if images})
        log.info(f"Each image's target: {dump.path / 'targets.csv'}")
    unreadable = sum(len(found.unreadable) for found in findings)
    is_any_readable = len(findings[0].unreadable) < len(splits.train)
    if sheet and is_any_readable:
        readable = splits.train.select(np.array(findings[0].readable))
        sheet.write_picture(
            draw_sheet(readable, form, kind(readable.classes, options=options), settings.images, settings.crops)
        )
        log.info(f"What a model will see: {sheet.path}")
    if not unreadable:
        log.info("Every image is readable.")
    if is_any_readable:
        task = f"--task {sources['task']} " if sources.is_given("task") else ""
        flags = task + training_flags(form)
        log.info(f"Flags for training with --pretrained, which brings its own mean and std: {flags}")
        log.info(f"Flags for training from scratch: {flags} {normalising_flags(findings[0])}")
    if not is_any_readable:
        raise UserError(f"Unreadable images: {unreadable}, and none is left. See the reasons above.")
    if unreadable:
        raise UserError(f"Unreadable images: {unreadable}, named above. Restore or remove them.")


def _decode_all(title: str, images: "ImageSet", pixel_format: "PixelFormat", workers: int) -> "Findings":
    from selfsight.data.loading.workers import map_in_workers
    from selfsight.data.sets.survey import Findings, Surveyor

    found = Findings()
    chunks = [range(start, min(start + CHUNK_IMAGES, len(images))) for start in range(0, len(images), CHUNK_IMAGES)]
    with (
        map_in_workers(Surveyor(images, pixel_format), chunks, workers=workers) as parts,
        progress_bar(len(images), title) as bar,
    ):
        for chunk, part in zip(chunks, parts, strict=True):
            found.add(part)
            bar.update(len(chunk))
    return found


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), check_data, argv)


if __name__ == "__main__":
    main()
