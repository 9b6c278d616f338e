"""Decode every image of a data set and report on it. The status is 1 if any image is unreadable."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from utils import cli, flags
from utils.errors import JobError
from utils.launch import run_tool
from utils.log import log, progress_bar
from utils.settings import Settings, Source

if TYPE_CHECKING:
    from data.image_set import ImageSet
    from data.pixels import PixelFormat
    from data.survey import Findings

CHUNK_IMAGES = 64


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m tools.check_data --root IMAGES")
    flags.add_root(parser)
    flags.add_val_root(parser)
    flags.add_pixel_format(parser)
    return parser


def check_data(settings: Settings) -> None:
    import numpy as np

    from data.layouts import open_splits
    from data.survey import guess_channels
    from data.table_options import SeveralColumns, TableOptions
    from engine_inputs import pixel_format

    splits = open_splits(
        flags.required(settings, "root"),
        settings.val_root,
        table=settings.section(TableOptions, holds="class", forgives=SeveralColumns),
    )
    settings.offer(Source.DATA, img_dim=guess_channels(splits.train))
    findings = [survey("train" if splits.val else "all", splits.train, pixel_format(settings), settings.num_workers)]
    if splits.val:
        findings.append(survey("val", splits.val, pixel_format(settings), settings.num_workers))
        train, val = (np.concatenate(found.digests) for found in findings)
        shared, in_train, in_val = np.intersect1d(train[:, 1], val[:, 1], return_indices=True)
        harm = ", which inflate the accuracy" if len(shared) else ""
        log.info(f"Duplicates shared by train and val: {len(shared)}{harm}")
        for first, second in sorted(zip(train[in_train, 0], val[in_val, 0], strict=True)):
            log.info(f"  {splits.train.name(first)} = {splits.val.name(second)}")
    if unreadable := sum(len(found.unreadable) for found in findings):
        raise JobError(f"Unreadable images: {unreadable}, named above. Restore or remove them.")
    log.info("Every image is readable.")


def survey(title: str, images: "ImageSet", pixel_format: "PixelFormat", workers: int) -> "Findings":
    import numpy as np

    from data.inspection import warn_about_range
    from data.survey import Findings, Surveyor
    from data.workers import map_in_workers

    found = Findings()
    chunks = [range(start, min(start + CHUNK_IMAGES, len(images))) for start in range(0, len(images), CHUNK_IMAGES)]
    with (
        map_in_workers(Surveyor(images, pixel_format), chunks, workers=workers) as parts,
        progress_bar(len(images), title) as bar,
    ):
        for chunk, part in zip(chunks, parts, strict=True):
            found.add(part)
            bar.update(len(chunk))

    if images.labels is None:
        log.info(f"{title}: {len(images)} images without labels. {images.why_unlabelled}")
    else:
        counts = {name: count for name, count in zip(images.classes, np.bincount(images.labels), strict=False) if count}
        log.info(f"{title}: {len(images)} images in {len(counts)} classes")
        log.info("\n".join(f"  {count:8d}  {name}" for name, count in counts.items()))
    if found.sizes:
        commonest = ", ".join(f"{height} × {width} ({count})" for (height, width), count in found.sizes.most_common(3))
        sides = [min(size) for size in found.sizes]
        log.info(f"  height × width: mostly {commonest}; short side {min(sides)} to {max(sides)}")
        log.info(f"  channels: {', '.join(f'{kind} ({count})' for kind, count in found.kinds.most_common())}")
    for dtype, (lowest, highest) in found.spans.items():
        log.info(f"  {dtype} values: {lowest[0]:g} to {highest[1]:g}")
        warn_about_range(dtype, [lowest, highest], pixel_format)
    if len(found.unreadable) < len(images):
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in found.mean_and_std())
        log.info(f"  for training: --img_dim {pixel_format.channels} --mean {mean} --std {std}")
    for name, reason in found.unreadable.items():
        log.info(f"  unreadable: {name}: {reason}")
    return found


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), check_data, argv)


if __name__ == "__main__":
    main()
