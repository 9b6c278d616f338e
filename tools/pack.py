"""Pack a data set into WebDataset tar shards, which --root reads in place."""

import contextlib
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from utils import cli, flags
from utils.atomic import PARTIAL, atomic_file, sync
from utils.errors import JobError
from utils.launch import run_tool
from utils.log import log, progress_bar
from utils.settings import Settings

if TYPE_CHECKING:
    from data.image_set import ImageSet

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
    return parser


def pack(settings: Settings) -> None:
    from data.layouts import open_splits
    from data.shards import INCOMPLETE, MANIFEST
    from data.table_options import SeveralColumns, TableOptions
    from data.targets import class_names

    output, root = Path(flags.required(settings, "output")), Path(flags.required(settings, "root"))
    if not (output / INCOMPLETE).exists():  # an interrupted pack is simply made again
        flags.free_output(settings)
    for source in (Path(path).resolve() for path in (root, settings.val_root) if path):
        if output.resolve().is_relative_to(source) or source.is_relative_to(output.resolve()):
            raise JobError(f"--output {output} and the data {source} lie inside each other. Choose a folder elsewhere.")
    earlier = own_shards(output)
    splits = open_splits(
        str(root), settings.val_root, table=settings.section(TableOptions, holds="class", forgives=SeveralColumns)
    )
    if splits.train.labels is None:
        log.info(f"The pack gets no classes. {splits.train.why_unlabelled}")
    parts = {"": splits.train} if splits.val is None else {"train": splits.train, "val": splits.val}
    for path in (path for name in parts for path in (output / name).glob(SHARD_NAMES)):
        if path not in earlier:
            raise JobError(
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
    if names := class_names(splits.train.source):  # type: ignore[arg-type]
        with contextlib.suppress(FileExistsError), (output / "classes.txt").open("x", encoding="utf-8") as text:
            text.write("\n".join(names) + "\n")
    (output / INCOMPLETE).unlink()
    log.info(f"Wrote {len(shards)} shards, {sum(sizes.values()) / 1e6:.1f} MB. Train on them with --root {output}")


def own_shards(output: Path) -> list[Path]:
    """Those that the pack's manifest lists, or that an interrupted pack may have written."""
    from data.shards import INCOMPLETE, MANIFEST, manifest_shards

    candidates = [path for name in ("", "train", "val") for path in (output / name).glob(SHARD_NAMES)]
    listed = manifest_shards(output / MANIFEST) if (output / MANIFEST).exists() else []
    folders = []
    if (output / INCOMPLETE).exists():  # it names its folders; the first release's does not
        folders = [
            output / name.strip("/")
            for name in (output / INCOMPLETE).read_text().splitlines()[1:] or ("", "train", "val")
        ]
    return [
        path
        for path in candidates
        if path.relative_to(output).as_posix() in listed
        or (path.parent in folders and (path.parent == output or not (path.parent / MANIFEST).exists()))
    ]


def write_shards(images: "ImageSet", folder: Path, settings: Settings) -> list[Path]:
    from data.packing import Shard, ShardWriter
    from data.targets import FOLDERS, paired_rows
    from data.workers import map_in_workers

    folder.mkdir(exist_ok=True)
    per_worker = math.ceil(len(images) / max(settings.num_workers, 1))
    size = min(SHARD_IMAGES, per_worker)  # a small set still uses every worker
    starts = range(0, len(images), size)
    shards = [
        Shard(folder / f"shard-{n:06d}.tar", range(at, min(at + size, len(images)))) for n, at in enumerate(starts)
    ]
    has_others = len(images.source.tables.folders) > 1 or images.source.tables.companions  # type: ignore[union-attr]
    companions = {kind: paired_rows(images, kind) for kind in FOLDERS} if has_others and images.labels is None else {}
    left_out = 0
    with (
        map_in_workers(
            settings.section(ShardWriter, images=images, companions=companions), shards, workers=settings.num_workers
        ) as results,
        progress_bar(len(images), f"packing {folder.name}") as bar,
    ):
        for shard, (unreadable, refusal) in zip(shards, results, strict=True):
            if refusal:
                raise JobError(refusal)
            for name, reason in unreadable.items():
                log.warning(f"Unreadable image, left out: {name}: {reason}")
            sync(shard.path)
            left_out += len(unreadable)
            bar.update(len(shard.items))
    if left_out == len(images):
        raise JobError(f"None of the {len(images)} images could be read, for the reasons above. Check --root.")
    log.info(f"{folder}: {len(images) - left_out} images" + (f", without {left_out} unreadable" if left_out else ""))
    return [shard.path for shard in shards]


def main(argv: Sequence[str] | None = None) -> None:
    run_tool(build_parser(), pack, argv)


if __name__ == "__main__":
    main()
