"""Decode every image of a data set and report on it. The status is 1 if any image is unreadable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from selfsight.utils.errors import UserError
from selfsight.utils.log import log, progress_bar
from selfsight.utils.settings import cli, flags, types
from selfsight.utils.settings.settings import Settings, Source
from selfsight.utils.setup.launch import run_tool

if TYPE_CHECKING:
    from selfsight.data.images.pixels import PixelFormat
    from selfsight.data.sets.image_set import ImageSet
    from selfsight.data.sets.survey import Findings

CHUNK_IMAGES, SAMPLED_IMAGES, SHEET_ROWS = 64, 48, 8


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m tools.check_data --root IMAGES")
    flags.add_root(parser)
    flags.add_val_root(parser)
    parser.group("data").add(
        "--plugin", type=types.path, action="append", metavar="FILE.py", help="import this file first, for its reader"
    )
    flags.add_pixel_format(parser)
    flags.add_targets(parser)
    group = parser.group("a sheet of what a model will see")
    group.add("--sheet", type=types.path, metavar="FILE.png", help="draw some images after decoding and augmentation")
    group.switch("--overwrite", help="replace an earlier sheet")
    group.add("--img_size", type=types.up_to(2048), nargs="+", default=[224], metavar="N", help="one side, or both")
    flags.add_evaluation_view(parser)
    flags.add_random_view(parser)
    return parser


def check_data(settings: Settings) -> None:
    sheet = settings.sheet and flags.free_output(settings, "sheet").require_png()
    import numpy as np

    from selfsight.data.readers.layouts import open_splits
    from selfsight.data.readers.table_options import SeveralColumns, TableOptions
    from selfsight.data.sets.split_checks import (
        warn_about_one_sided_labels,
        warn_about_shared_groups,
        warn_about_unnamed_groups,
    )
    from selfsight.data.sets.survey import Surveyor, advise_range, guess_channels
    from selfsight.data.sets.survey_report import report_duplicates, report_set, training_flags, warn_about_outliers
    from selfsight.data.sets.targets import TargetOptions
    from selfsight.engine_finetune import own_flags
    from selfsight.models.tasks import find_task
    from selfsight.utils.setup.inputs import pixel_format, settle_bands

    task = find_task(settings.task or "classify")
    kind = task.kind
    settings.offer(Source.RECIPE, **own_flags(settings, task.recipe))  # its crops, for the sheet
    splits = open_splits(
        flags.required(settings, "root"),
        settings.val_root,
        table=settings.section(TableOptions, holds=kind, forgives=SeveralColumns if kind == "class" else None),
        target_options=settings.section(TargetOptions),
    )
    sets = {"train": splits.train, "val": splits.val} if splits.val else {"all": splits.train}
    settle_bands(settings)
    settings.offer(Source.DATA, img_dim=guess_channels(splits.train))
    settings.fall_back()
    form = pixel_format(settings)

    # Mean and std hold for one range. A sample mostly foretells it; if not, the images are read once more.
    if is_open := form.value_range is None:
        sample = splits.train.select(splits.train.spread(SAMPLED_IMAGES))
        form = replace(form, value_range=advise_range([Surveyor(sample, form)[range(len(sample))]], form))
    findings = [_decode_all(title, images, form, settings.num_workers) for title, images in sets.items()]
    if is_open and (advised := advise_range(findings, form)) != form.value_range:
        form = replace(form, value_range=advised)
        findings = [_decode_all(title, images, form, settings.num_workers) for title, images in sets.items()]

    for (title, images), found in zip(sets.items(), findings, strict=True):
        report_set(title, images, form, found)
    if splits.val:
        report_duplicates(splits.train, splits.val, findings)
        warn_about_shared_groups(splits.train, splits.val)
    elif splits.train.targets:
        warn_about_unnamed_groups(splits.train)
    if kind == "labels":
        warn_about_one_sided_labels(splits.val or splits.train, "validation" if splits.val else "labelled")
    unreadable = sum(len(found.unreadable) for found in findings)
    is_any_readable = len(findings[0].unreadable) < len(splits.train)
    if sheet and is_any_readable:
        readable = splits.train.select(np.concatenate(findings[0].digests)[:, 0])
        sheet.write_picture((draw_dense_sheet if readable.pixel_targets else draw_sheet)(readable, form, settings))
        log.info(f"What a model will see: {sheet.path}")
    if is_any_readable and findings[0].band_spans:
        warn_about_outliers(findings[0])
    if not unreadable:
        log.info("Every image is readable.")
    if is_any_readable:
        log.info(f"Flags for training: {training_flags(form, findings[0])}")
    if not is_any_readable:
        raise UserError(f"Unreadable images: {unreadable}, and none is left. The reasons above may name a flag.")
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


def draw_sheet(images: "ImageSet", pixel_format: "PixelFormat", settings: Settings) -> Any:
    """A row for each of some images: all of it, its evaluation view, and what the recipes' augmentations make."""
    import numpy as np

    from selfsight.data.loading.loader import BatchMaker
    from selfsight.data.loading.sampler import Request
    from selfsight.data.views.auto_augment import parse_policy
    from selfsight.data.views.transforms import AugmentedView, CentreView, JitteredView, RandomView
    from selfsight.models.tasks import find_task
    from selfsight.utils.evaluation.pictures import lay_out, note_on_channels
    from selfsight.utils.setup.inputs import height_and_width

    size, grey = tuple(height_and_width(settings.img_size)), [0.5] * pixel_format.channels
    recipe = find_task(settings.task or "classify").recipe
    policy = {
        "policy": parse_policy(recipe.get("aa", "rand-m9-mstd0.5-inc1")),
        "reprob": recipe.get("reprob", 0.25),
        "mean": grey,
        "std": np.multiply(grey, 0.5),
    }
    views = {
        "whole, squashed": settings.section(CentreView, size=size, crop_pct=1.0, crop_mode="squash"),
        "evaluation": settings.section(CentreView, size=size),
        "masked methods": settings.section(RandomView, size=size),
        "MoCo, DINOv2": settings.section(JitteredView, size=size),
        "fine-tuning": settings.section(AugmentedView, size=size, **policy),
    }
    columns = {}
    for seed, (title, view) in enumerate(views.items()):
        pixels = BatchMaker(images, pixel_format, view, seed)[Request(images.spread(SHEET_ROWS), 0, 0)].batch["images"]
        columns[title] = pixels if pixels.is_floating_point() else pixels / 255
    return lay_out(columns, note_on_channels(pixel_format.channels))


def draw_dense_sheet(images: "ImageSet", pixel_format: "PixelFormat", settings: Settings) -> Any:
    """A row for each of some images: a training window, and its mask or depth."""
    import numpy as np

    from selfsight.data.loading.loader import BatchMaker
    from selfsight.data.loading.sampler import Request
    from selfsight.data.views.transforms import RandomView
    from selfsight.models.tasks import find_task
    from selfsight.models.tasks.dense import DenseTask
    from selfsight.utils.evaluation.report import preview_row
    from selfsight.utils.setup.inputs import height_and_width

    task = find_task(settings.task)(images.classes)
    assert isinstance(task, DenseTask)
    view = task.training_view(
        settings.section(RandomView, size=tuple(height_and_width(settings.img_size))), pixel_format.channels
    )
    batch = BatchMaker(images, pixel_format, view, 0)[Request(images.spread(SHEET_ROWS), 0, 0)].batch
    pairs = zip(batch["images"].permute(0, 2, 3, 1).numpy(), batch["targets"].numpy(), strict=True)
    return np.vstack([preview_row(image, task.colours(target, target)) for image, target in pairs])


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), check_data, argv)


if __name__ == "__main__":
    main()
