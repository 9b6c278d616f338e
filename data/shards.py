"""Indexes tar files, WebDataset or plain, so that each image can be read in place by its offset."""

import json
import logging
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from .errors import DataError
from .index import IMAGE_SUFFIXES, NO_LABEL, IndexBuilder

MANIFEST = "selfsight_pack.json"  # written last by tools.pack: the class names, and every shard's size
INCOMPLETE = "PACK_INCOMPLETE"  # exists while tools.pack is at work
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def refuse_compressed(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(8).startswith(COMPRESSED_STARTS):
            raise DataError(f"{path} is compressed, so it cannot be read in place. Unpack it, to a folder or a .tar.")


def list_tar(path: Path) -> IndexBuilder:
    index = IndexBuilder(path.parent)
    add_shards(index, [path.name], [])
    if not len(index):
        raise DataError(f"{path} holds no images. Looked for {' '.join(IMAGE_SUFFIXES)}.")
    return index


def add_shards(index: IndexBuilder, shards: list[str], manifests: list[str]) -> None:
    if len(manifests) > 1:
        raise DataError(
            f"{index.base} holds several packs. Give --root one, such as {posixpath.dirname(manifests[0])}."
        )
    # A pack's manifest also vouches for its train/ or val/ when that is given alone.
    above = (
        [f"../{MANIFEST}"] if index.base.name in ("train", "val") and (index.base.parent / MANIFEST).exists() else []
    )
    for manifest in manifests or above:
        index.watch(manifest)
        index.tables.classes = _read_manifest(index.base / manifest, index.base)
    splits = [SPLIT_IN_NAME.search(posixpath.basename(shard).lower()) for shard in shards]
    # train-000.tar beside val-000.tar is as good as two folders.
    is_split_by_name = len({found[1] for found in splits if found}) > 1 and not manifests
    folders: dict[str, int] = {}
    labels: dict[str, int] = {}
    for number, (shard, split) in enumerate(zip(shards, splits, strict=True)):
        index.watch(shard)
        images = list(_labelled_images(index.base / shard))
        if not images:
            continue
        names, texts, offsets, sizes = zip(*images, strict=True)
        within = posixpath.dirname(shard)
        if split and is_split_by_name and not SPLIT_IN_NAME.fullmatch(posixpath.basename(within).lower()):
            within = posixpath.join(within, split[1])
        index.add(
            names,
            folder=[folders.setdefault(_folder_of(within, name), len(folders)) for name in names],
            label=[NO_LABEL if text is None else labels.setdefault(text, len(labels)) for text in texts],
            shard=number,
            offset=offsets,
            size=sizes,
        )
    index.tables.shards, index.tables.folders, index.tables.labels = shards, list(folders), list(labels)


def _folder_of(within: str, name: str) -> str:
    parts = [*filter(None, within.split("/")), *name.split("/")[:-1]]
    depth = len(parts) - name.count("/")
    if 0 < depth < len(parts) and parts[depth - 1].lower() == parts[depth].lower():  # train.tar holds train/
        del parts[depth]
    return "/".join(parts)


def _load_manifest(path: Path) -> tuple[dict[str, int], list[str]]:
    try:
        manifest = json.loads(path.read_bytes())
        return dict(manifest["shards"]), list(manifest["classes"])
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is damaged. Copy the pack again.") from None


def manifest_shards(path: Path) -> list[str]:
    return list(_load_manifest(path)[0])


def _read_manifest(path: Path, within: Path) -> list[str]:
    sizes, classes = _load_manifest(path)
    for name, size in sizes.items():
        shard = path.parent.resolve() / name
        is_ours = shard.is_relative_to(within.resolve())
        if is_ours and (not shard.exists() or shard.stat().st_size != size):
            raise DataError(f"{shard} is missing or incomplete: the pack wrote {size} bytes there. Copy it again.")
    return classes


def _labelled_images(path: Path) -> Iterator[tuple[str, str | None, int, int]]:
    """Name, label, offset and size of each image. KEY.cls labels KEY.jpg."""
    images, labels = _scan(path)
    stems = {name.rpartition(".")[0] for name in images}
    for name, (offset, size) in images.items():
        stem = name.rpartition(".")[0]
        folder, base = posixpath.split(name)
        key = posixpath.join(folder, base.partition(".")[0])
        if stem in labels or key not in labels or key not in stems:  # else a companion, such as KEY.mask.png
            yield name, labels.get(stem, labels.get(key)), offset, size


def _scan(path: Path) -> tuple[dict[str, tuple[int, int]], dict[str, str]]:
    refuse_compressed(path)
    if (path.parent.parent / INCOMPLETE).exists() or (path.parent / INCOMPLETE).exists():
        raise DataError(f"{path} belongs to a pack that was interrupted. Run tools.pack again.")
    images: dict[str, tuple[int, int]] = {}
    labels: dict[str, str] = {}
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for number, member in enumerate(archive):
                if number % 1000 == 0:
                    logging.getLogger("selfsight").debug("listing")
                name = posixpath.normpath(member.name).lstrip("/")
                if any(map(is_clutter, name.split("/"))):
                    continue
                if name.endswith(".cls") and member.isfile():
                    file.seek(member.offset_data)
                    labels[name[:-4]] = file.read(min(member.size, 1024)).decode(errors="replace").strip()
                elif name.lower().endswith(IMAGE_SUFFIXES) and member.isfile():
                    if name in images:
                        raise DataError(f"{path} holds {name} twice. Give each sample a key of its own.")
                    images[name] = (member.offset_data, member.size)
                elif name.lower().endswith(IMAGE_SUFFIXES) and (member.islnk() or member.issym()):
                    start = posixpath.dirname(name) if member.issym() else ""
                    target = posixpath.normpath(posixpath.join(start, member.linkname))
                    images[name] = images.get(target, (0, 0))  # a link that leads nowhere reads as an empty file
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut for the end
                raise tarfile.ReadError("no end marker")
    except tarfile.TarError as error:
        raise DataError(f"{path} is half-copied or not a tar file ({error}). Copy it again.") from None
    return images, labels
