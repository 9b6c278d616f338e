"""Writes the tiles of scenes, and of their masks or depth, as shards."""

import contextlib
import math
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from selfsight.data.errors import UnreadableImage, WrongFormat
from selfsight.data.images.decoded import Decoded
from selfsight.data.packing.scenes import Scene, is_empty, tile_starts, windowed_tiff
from selfsight.data.packing.shard_writer import ShardWriter, add_members
from selfsight.data.readers.entries import group_numbers
from selfsight.data.sets.map_files import of_target, require_same_place
from selfsight.utils.errors import UserError

TILES_OF_A_PICTURE = 16  # a guess at an image that tells its size only when decoded; it only spreads the work


class Part(NamedTuple):
    item: int
    tops: list[int] | None  # of its rows of tiles; None for all
    tiles: int


@dataclass(frozen=True, kw_only=True)
class TileWriter(ShardWriter):
    """A shard's `items` are numbers of `parts`."""

    tile: int
    skip_empty: bool = False
    parts: tuple[Part, ...] = ()

    def find_parts(self, tiles_at_most: int) -> Iterator[Part]:
        """A large TIFF comes in several, so that workers can share it."""
        for item in range(len(self.images)):
            tiff = None
            with contextlib.suppress(UnreadableImage, OSError), self._open(int(self.images.rows[item])) as stream:
                tiff = windowed_tiff(stream, self.img_dim)
            if tiff is None:
                yield Part(item, None, TILES_OF_A_PICTURE)
                continue
            tops, lefts = (tile_starts(length, self.tile) for length in tiff.shape[:2])
            rows = math.ceil(tiles_at_most / len(lefts))
            for first in range(0, len(tops), rows):
                yield Part(item, some := tops[first : first + rows], len(some) * len(lefts))

    def item_of(self, number: int) -> int:
        return self.parts[number].item

    def add(self, archive: tarfile.TarFile, number: int) -> Iterator[Decoded | None]:
        item, tops, _ = self.parts[number]
        name = Path(self.images.name(item))
        with contextlib.ExitStack() as files:
            scene = Scene.open(files.enter_context(self._open(int(self.images.rows[item]))), self.img_dim)
            kinds = [kind for kind, rows in self.target_rows.items() if rows[item] >= 0]
            targets = {kind: self._target_scene(item, kind, scene, files) for kind in kinds}
            # A scene is a group, so no held-out split parts its tiles.
            described = {"group": b"%d" % group_numbers([self.images.name(item)])[0]} | self._describe(item)
            for top in tops or tile_starts(scene.shape[0], self.tile):
                rows = (found.tiles(top, self.tile) for found in (scene, *targets.values()))
                for (left, tile), *others in zip(*rows, strict=True):
                    if self.skip_empty and is_empty(tile):
                        yield None
                        continue
                    members = self._encode(tile, name) | described
                    for kind, (_, target_tile) in zip(targets, others, strict=True):
                        members |= self._encode_target(kind, target_tile)
                    add_members(archive, f"{self._key(item, length=60)}_y{top}_x{left}", members)
                    yield tile

    def _target_scene(self, item: int, kind: str, scene: Scene, files: contextlib.ExitStack) -> Scene:
        row, image = int(self.target_rows[kind][item]), scene.outline()
        tiff = windowed_tiff(files.enter_context(self._open(row)), 1, keeps_palette=True)
        if tiff is None or image.orientation != 1:
            return Scene(self._read_target(item, kind, image))
        try:
            require_same_place(tiff.shape, tiff.grid, scene.shape, scene.grid)
        except WrongFormat as error:
            raise UserError(f"{self.images.name(item)}: {of_target(self.images.index, row, kind, error)}.") from None
        return Scene(tiff)
