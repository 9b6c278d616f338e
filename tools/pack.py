"""Pack a data set into WebDataset tar shards, which --root reads in place."""

import contextlib
import itertools
import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfsight.utils.atomic import PARTIAL, atomic_file, sync
from selfsight.utils.errors import UserError
from selfsight.utils.log import log, progress_bar
from selfsight.utils.settings import cli, flags
from selfsight.utils.settings.settings import Settings
from selfsight.utils.setup.launch import run_tool
from selfsight.utils.text import read_text

if TYPE_CHECKING:
    from selfsight.data.packing.shard_writer import ShardWriter
    from selfsight.data.sets.image_set import ImageSet, Splits

SHARD_IMAGES = 2000
SHARD_NAMES = "shard-" + "[0-9]" * 6 + ".tar"


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m tools.pack --root IMAGES --output SHARDS --short_side 256")
    flags.add_root(parser)
    flags.add_val_root(parser)
    flags.add_output(parser, "a new folder")
    add = parser.group("output").add
    add("--short_side", type=cli.positive_count, metavar="N", help="shrink larger images to this short side")
    add("--encoding", choices=["keep", "jpeg", "raw"], default="keep", help="raw needs no decoding, and most space")
    add("--img_dim", type=cli.up_to(4096), metavar="N", help="channels, where an array's shape does not tell")
    group = parser.group("large scenes and slides")
    group.add("--tile", type=cli.up_to(8192, least=8), metavar="N", help="cut images and targets into N × N tiles")
    group.switch("--skip_empty", help="leave out tiles of one colour, nodata, black or a slide's glass")
    return parser


def pack(settings: Settings) -> None:
    import numpy as np

    from selfsight.data.readers.shards import INCOMPLETE, MANIFEST
    from selfsight.data.sets.index import Index
    from selfsight.data.sets.labels import other_task
    from selfsight.data.sets.pixel_pairing import class_names
    from selfsight.data.sets.split_checks import warn_about_unnamed_groups

    output, root = Path(flags.required(settings, "output")), Path(flags.required(settings, "root"))
    if not (output / INCOMPLETE).exists():  # an interrupted pack is simply made again
        flags.free_output(settings)
    for source in (Path(path).resolve() for path in (root, settings.val_root) if path):
        if output.resolve().is_relative_to(source) or source.is_relative_to(output.resolve()):
            raise UserError(
                f"--output {output} and the data {source} lie inside each other. Choose a folder elsewhere."
            )
    earlier = own_shards(output)
    if settings.skip_empty and not settings.tile:
        raise UserError("--skip_empty leaves out tiles. Add --tile N, or leave it out.")
    splits = open_source(settings)
    if kinds := list(find_targets(splits.train)):
        log.info(f"The pack gets each image's {' and '.join(kinds)}.")
    elif splits.train.labels is None:
        log.info(f"The pack gets no classes. {splits.train.why_unlabelled}")
    elif other := other_task(splits.train.classes):
        log.warning(
            f"A pack holds one class for each image, and {other[0]!r} looks like none. For --task {other[1]}, "
            "train from the table itself."
        )
    if splits.val is None:
        warn_about_unnamed_groups(splits.train)
    parts = {"": splits.train} if splits.val is None else {"train": splits.train, "val": splits.val}
    for images in parts.values():
        for kind in kinds:
            if (lacking := (find_targets(images).get(kind, np.full(len(images), -1)) < 0).nonzero()[0]).size:
                log.warning(
                    f"{len(lacking)} images, such as {images.shown_name(lacking[0])}, have no {kind}. "
                    "The pack will do for pre-training, but not for that task."
                )
    for path in (path for name in parts for path in (output / name).glob(SHARD_NAMES)):
        if path not in earlier:
            raise UserError(
                f"{path} is no part of a pack in {output}, and the new one needs its name. Choose another --output."
            )

    def begin() -> None:
        output.mkdir(parents=True, exist_ok=True)
        (output / INCOMPLETE).write_text(
            "tools.pack has not finished this folder. Run it again.\n" + "".join(f"{name}/\n" for name in parts)
        )
        sync(output)
        for path in earlier:
            path.unlink(missing_ok=True)
        (output / MANIFEST).unlink(missing_ok=True)

    # A whole pack stays as it is until its successor is whole too.
    staging = output / f".pack{PARTIAL}"
    place = staging if (output / MANIFEST).exists() and not (output / INCOMPLETE).exists() else output
    shutil.rmtree(staging, ignore_errors=True)
    try:
        if place == staging:
            staging.mkdir()
        else:
            begin()
        shards = [shard for name, images in parts.items() for shard in write_shards(images, place / name, settings)]
        sizes = {shard.relative_to(place).as_posix(): shard.stat().st_size for shard in shards}
        if place == staging:
            begin()
            for name in sizes:
                (output / name).parent.mkdir(exist_ok=True)
                (staging / name).rename(output / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with atomic_file(output / MANIFEST) as file:
        file.write_text(
            json.dumps({"classes": [] if splits.train.numbered else splits.train.classes, "shards": sizes}, indent=1)
        )
    if isinstance(splits.train.source, Index) and (names := class_names(splits.train.source)):
        with contextlib.suppress(FileExistsError), (output / "classes.txt").open("x", encoding="utf-8") as text:
            text.write("\n".join(names) + "\n")
    (output / INCOMPLETE).unlink()
    log.info(f"Wrote {len(shards)} shards, {sum(sizes.values()) / 1e6:.1f} MB. Train on them with --root {output}")


def open_source(settings: Settings) -> "Splits":
    from selfsight.data.readers.layouts import open_splits
    from selfsight.data.readers.parquet import open_parquet, parquet_files
    from selfsight.data.readers.table_options import SeveralColumns, TableOptions

    table = settings.section(TableOptions, holds="class", forgives=SeveralColumns)
    if parquet_files(Path(settings.root)):
        return open_parquet(settings.root, settings.val_root, table)
    return open_splits(settings.root, settings.val_root, table=table)


def own_shards(output: Path) -> list[Path]:
    """Those that the pack's manifest lists, or that an interrupted pack may have written."""
    from selfsight.data.readers.shards import INCOMPLETE, MANIFEST, manifest_shards

    candidates = [path for name in ("", "train", "val") for path in (output / name).glob(SHARD_NAMES)]
    listed = manifest_shards(output / MANIFEST) if (output / MANIFEST).exists() else []
    folders = []
    if (output / INCOMPLETE).exists():  # it names its folders; the first release's does not
        folders = [
            output / name.strip("/") for name in read_text(output / INCOMPLETE).splitlines()[1:] or ("", "train", "val")
        ]
    return [
        path
        for path in candidates
        if path.relative_to(output).as_posix() in listed
        or (path.parent in folders and (path.parent == output or not (path.parent / MANIFEST).exists()))
    ]


def find_targets(images: "ImageSet") -> dict[str, Any]:
    """For masks and for depth, each image's row in the source."""
    from selfsight.data.readers.parquet import ParquetImages
    from selfsight.data.sets.pixel_pairing import dense_targets

    source: Any = images.source
    if isinstance(source, ParquetImages):
        return {source.target_kind: images.rows + source.image_count} if source.target_kind else {}
    return dense_targets(images)


def plan_shards(images: "ImageSet", settings: Settings) -> tuple["ShardWriter", list[range]]:
    """The writer, and what goes into each shard. A small set still uses every worker."""
    from selfsight.data.packing.shard_writer import ShardWriter
    from selfsight.data.packing.tiling import TileWriter

    workers, sources = max(settings.num_workers, 1), {"images": images, "target_rows": find_targets(images)}
    if not settings.tile:
        size = min(SHARD_IMAGES, math.ceil(len(images) / workers))
        every = range(len(images))
        return settings.section(ShardWriter, **sources), [every[start : start + size] for start in every[::size]]
    writer = settings.section(TileWriter, parts=(), **sources)
    parts = tuple(writer.find_parts(SHARD_IMAGES // 8))
    size, starts, held = min(SHARD_IMAGES, math.ceil(sum(part.tiles for part in parts) / workers)), [0], 0
    for number, part in enumerate(parts):
        if held >= size:
            starts, held = [*starts, number], 0
        held += part.tiles
    return replace(writer, parts=parts), [range(*ends) for ends in itertools.pairwise([*starts, len(parts)])]


def write_shards(images: "ImageSet", folder: Path, settings: Settings) -> list[Path]:
    from selfsight.data.loading.workers import map_in_workers
    from selfsight.data.packing.shard_writer import Shard

    folder.mkdir(exist_ok=True)
    writer, ranges = plan_shards(images, settings)
    shards = [Shard(folder / f"shard-{number:06d}.tar", items) for number, items in enumerate(ranges)]
    left_out: set[str] = set()
    warnings: set[str] = set()
    samples = empty = 0
    with (
        map_in_workers(writer, shards, workers=settings.num_workers) as results,
        progress_bar(ranges[-1].stop, f"packing {folder.name}") as bar,
    ):
        for shard, tally in zip(shards, results, strict=True):
            if tally.refusal:
                raise UserError(tally.refusal)
            for name, reason in tally.unreadable.items():
                if name not in left_out:
                    log.warning(
                        f"Unreadable image, left out{' from there on' if settings.tile else ''}: {name}: {reason}"
                    )
                left_out.add(name)
            for warning, name in tally.warnings.items():
                if warning not in warnings and len(warnings) < 3:
                    log.warning(f"{name}: {warning}")
                warnings.add(warning)
            sync(shard.path)
            samples, empty = samples + tally.samples, empty + tally.empty
            bar.update(len(shard.items))
    if empty and not samples:
        raise UserError(f"All {empty} tiles count as empty. Leave out --skip_empty.")
    if not samples:
        raise UserError(f"None of the {len(images)} images could be read, for the reasons above. Check --root.")
    counts = [f"{samples} tiles of {len(images)} images" if settings.tile else f"{samples} images"]
    counts += [f"without {count} {what}" for what, count in (("empty", empty), ("unreadable", len(left_out))) if count]
    log.info(f"{folder}: {', '.join(counts)}")
    return [shard.path for shard in shards]


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), pack, argv)


if __name__ == "__main__":
    main()
