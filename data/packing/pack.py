"""Writes a data set as a pack: its shards, and then the manifest that says it is whole."""

import contextlib
import itertools
import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from selfsight.data.loading.workers import map_in_workers
from selfsight.data.packing.shard_writer import Shard, ShardWriter, has_rows
from selfsight.data.packing.tiling import TileWriter
from selfsight.data.readers.shards import INCOMPLETE, MANIFEST, manifest_shards
from selfsight.data.sets.class_lists import FILE_NAMES, find_class_list
from selfsight.data.sets.image_set import ImageSet, Splits
from selfsight.data.sets.pixel_pairing import dense_targets
from selfsight.utils.atomic import PARTIAL, atomic_file, sync
from selfsight.utils.errors import UserError
from selfsight.utils.log import log, progress_bar
from selfsight.utils.text import read_text

SHARD_IMAGES = 2000
SHARD_NAMES = "shard-" + "[0-9]" * 6 + ".tar"


@dataclass(frozen=True)
class PackOptions:
    short_side: int | None = None
    encoding: str = "keep"
    img_dim: int | None = None
    tile: int | None = None
    skip_empty: bool = False
    num_workers: int = 0
    target_name: str | None = None
    target_orientation: str | None = None
    has_maps: bool = True  # any masks and depth go into the pack

    def maps_of(self, images: ImageSet) -> dict[str, np.ndarray]:
        return dense_targets(images, self.target_name) if self.has_maps else {}


def write_pack(splits: Splits, output: Path, options: PackOptions) -> None:
    earlier = _own_shards(output)
    _describe_targets(splits, options)
    class_list = _class_list(splits.train, options)
    parts = (
        {name: images for name, images in vars(splits).items() if images}
        if splits.val or splits.test
        else {"": splits.train}
    )
    for path in (path for name in parts for path in (output / name).glob(SHARD_NAMES)):
        if path not in earlier:
            raise UserError(
                f"{path} does not belong to an earlier pack in {output}, and the new pack needs its name. Move it, or "
                "choose another --output."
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
        shards = [shard for name, images in parts.items() for shard in _write_shards(images, place / name, options)]
        sizes = {shard.relative_to(place).as_posix(): shard.stat().st_size for shard in shards}
        if place == staging:
            begin()
            for name in sizes:
                (output / name).parent.mkdir(exist_ok=True)
                (staging / name).rename(output / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    train = splits.train
    manifest = {"classes": [] if train.numbered else train.classes, "shards": sizes}
    with atomic_file(output / MANIFEST) as file:
        file.write_text(
            json.dumps(manifest | ({"columns": train.index.tables.label_columns} if has_rows(train) else {}), indent=1)
        )
    for name, text in class_list.items():
        with contextlib.suppress(FileExistsError), (output / name).open("x", encoding="utf-8") as opened:
            opened.write(text)
    (output / INCOMPLETE).unlink()
    log.info(f"Wrote {len(shards)} shards, {sum(sizes.values()) / 1e6:.1f} MB. Train on them with --root {output}")


def _class_list(images: ImageSet, options: PackOptions) -> dict[str, str]:
    """The file that names the masks' classes, by its name."""
    if images.index.is_drawn:
        if broken := next((name for name in images.index.tables.classes if name.splitlines() != [name]), None):
            raise UserError(f"The class {broken!r} has a line break, so classes.txt cannot name it. Rename it.")
        return {"classes.txt": "".join(f"{name}\n" for name in images.index.tables.classes)}
    rows = options.maps_of(images).get("mask", np.empty(0, int))
    listed = find_class_list(images.index, rows[rows >= 0].tolist())
    return (
        {listed.file.name if listed.file.name in FILE_NAMES else FILE_NAMES[0]: read_text(listed.file)}
        if listed
        else {}
    )


def _describe_targets(splits: Splits, options: PackOptions) -> None:
    if kinds := list(options.maps_of(splits.train)):
        log.info(f"The pack stores each image's {' and '.join(kinds)}.")
    elif has_rows(splits.train):
        log.info(
            f"The pack stores the columns {', '.join(splits.train.index.tables.label_columns[:8])}, for --task "
            "multilabel or regress."
        )
    elif splits.train.labels is None:
        log.info(f"The pack stores no classes. {splits.train.why_unlabelled}")
    if splits.train.groups is not None:
        log.info(f"The pack stores each image's group, taken from {splits.train.grouped_by}.")
    if splits.val and splits.val.labels is None and splits.train.labels is not None:
        log.warning(f"The pack's validation images are stored without classes. {splits.val.why_unlabelled}")
    for images in filter(None, (splits.train, splits.val)):
        for kind in kinds:
            if (lacking := (options.maps_of(images).get(kind, np.full(len(images), -1)) < 0).nonzero()[0]).size:
                log.warning(
                    f"{len(lacking)} images, such as {images.shown_name(lacking[0])}, have no {kind}. The pack can be "
                    "used for pre-training, or for segmentation with --missing_is_background."
                )


def _own_shards(output: Path) -> list[Path]:
    """Those that the pack's manifest lists, or that an interrupted pack may have written."""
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


def _plan_shards(images: ImageSet, options: PackOptions) -> tuple[ShardWriter, list[range]]:
    """The writer, and what goes into each shard. A small set still uses every worker."""
    workers = max(options.num_workers, 1)
    targets = options.maps_of(images)
    whole = ShardWriter(
        images, options.short_side, options.encoding, targets, options.img_dim, options.target_orientation
    )
    if not options.tile:
        size = min(SHARD_IMAGES, math.ceil(len(images) / workers))
        every = range(len(images))
        return whole, [every[start : start + size] for start in every[::size]]
    writer = TileWriter(**vars(whole), tile=options.tile, skip_empty=options.skip_empty)
    parts = tuple(writer.find_parts(SHARD_IMAGES // 8))
    size, starts, held = min(SHARD_IMAGES, math.ceil(sum(part.tiles for part in parts) / workers)), [0], 0
    for number, part in enumerate(parts):
        if held >= size:
            starts, held = [*starts, number], 0
        held += part.tiles
    return replace(writer, parts=parts), [range(*ends) for ends in itertools.pairwise([*starts, len(parts)])]


def _write_shards(images: ImageSet, folder: Path, options: PackOptions) -> list[Path]:
    folder.mkdir(exist_ok=True)
    writer, ranges = _plan_shards(images, options)
    shards = [Shard(folder / f"shard-{number:06d}.tar", items) for number, items in enumerate(ranges)]
    left_out: set[str] = set()
    samples = empty = 0
    with (
        map_in_workers(writer, shards, workers=options.num_workers) as results,
        progress_bar(ranges[-1].stop, f"packing {folder.name}") as bar,
    ):
        for shard, tally in zip(shards, results, strict=True):
            if tally.refusal:
                raise UserError(tally.refusal)
            for name, reason in tally.unreadable.items():
                if name not in left_out:
                    log.warning(
                        f"Unreadable image, left out{' from there on' if options.tile else ''}: {name}: {reason}"
                    )
                left_out.add(name)
            sync(shard.path)
            samples, empty = samples + tally.samples, empty + tally.empty
            bar.update(len(shard.items))
    if empty and not samples:
        raise UserError(f"All {empty} tiles count as empty. Leave out --skip_empty.")
    if not samples:
        raise UserError(f"None of the {len(images)} images could be read, for the reasons above. Check --root.")
    counts = [f"{samples} tiles of {len(images)} images" if options.tile else f"{samples} images"]
    counts += [f"without {count} {what}" for what, count in (("empty", empty), ("unreadable", len(left_out))) if count]
    log.info(f"{folder}: {', '.join(counts)}")
    return [shard.path for shard in shards]
