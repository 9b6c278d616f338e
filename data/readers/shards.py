"""Indexes tar files, WebDataset or plain, so that each image can be read in place by its offset."""

import hashlib
import json
import posixpath
import re
import tarfile
from array import array
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from selfsight.data.images.extra_formats import missing_libraries
from selfsight.data.readers.left_out import describe_left_out, readable_suffixes, suffix_of
from selfsight.data.readers.pairing import with_targets_paired
from selfsight.data.readers.reader import Listing
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.index import IMAGE_SUFFIXES, NO_LABEL, Index, IndexBuilder
from selfsight.data.sets.index_cache import cached_index
from selfsight.data.sets.pixel_pairing import FOLDERS
from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.text import MAX_LINE, decode_text, read_text

MANIFEST = "selfsight_pack.json"  # written last by tools.pack: the class names, and every shard's size
INCOMPLETE = "PACK_INCOMPLETE"  # exists while tools.pack is at work
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
TARGET_IN_NAME = re.compile(r"(.*)\.(mask|seg|label|depth)", re.IGNORECASE | re.DOTALL)
SPLIT_IN_NAME = re.compile(r"(?<![a-z])(training|train|validation|valid|val|dev|eval|testing|test)(?![a-z])")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def refuse_compressed(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(8).startswith(COMPRESSED_STARTS):
            raise UserError(f"{path} is compressed, so it cannot be read in place. Unpack it, to a folder or a .tar.")


def recognises(path: Path, options: TableOptions) -> bool:
    return path.suffix.lower() == ".tar" and not path.is_dir()


def read(path: Path, options: TableOptions) -> list[Listing]:
    return [Listing(paired_index(path, _list_tar, options))]


def paired_index(path: Path, list_files: Callable[[Path], Index], options: TableOptions) -> Index:
    expected = options.holds if options.holds in FOLDERS else None

    def build(root: Path) -> Index:
        return with_targets_paired(list_files(root), expected)

    return cached_index(path.absolute(), build, "".join(missing_libraries()) + (expected or ""))


def _list_tar(path: Path) -> Index:
    index = IndexBuilder(path.parent)
    add_shards(index, [path.name], [])
    if not len(index):
        raise UserError(
            f"{path} holds no images. Looked for {' '.join(IMAGE_SUFFIXES)}. {' '.join(index.tables.notes)}".strip()
        )
    return index.finish()


def add_shards(index: IndexBuilder, shards: list[str], manifests: list[str]) -> None:
    if len(manifests) > 1:
        raise UserError(
            f"{index.base} holds several packs. Give one of them as --root, such as {posixpath.dirname(manifests[0])}."
        )
    # A pack's manifest also vouches for its train/ or val/ when that is given alone.
    above = (
        [f"../{MANIFEST}"] if index.base.name in ("train", "val") and (index.base.parent / MANIFEST).exists() else []
    )
    for manifest in manifests or above:
        index.watch(manifest)
        index.tables.classes, index.tables.label_columns = _read_manifest(index.base / manifest, index.base)
    splits = [SPLIT_IN_NAME.search(posixpath.basename(shard).lower()) for shard in shards]
    # train-000.tar beside val-000.tar is as good as two folders.
    is_split_by_name = len({split[1] for split in splits if split}) > 1 and not manifests
    folders: dict[str, int] = {}
    labels: dict[str, int] = {}
    targets: list[tuple[int, str, int, int]] = []
    passed_over: set[str] = set()
    left_out: Counter[str] = Counter()
    groups = array("q")
    for number, (shard, split) in enumerate(zip(shards, splits, strict=True)):
        index.watch(shard)
        found = _scan(index.base / shard)
        images, target_files = _samples(found)
        targets += [(number, *file) for file in target_files]
        passed_over |= found.others
        left_out += found.left_out
        if not images:
            continue
        names, texts, offsets, sizes = zip(*images, strict=True)
        if found.groups or groups:  # an image without a group is one by itself
            groups.extend(range(len(groups), len(index)))
            own = {key: _group_number(name) for key, name in found.groups.items()}
            groups.extend(own.get(_key_of(name), len(index) + row) for row, name in enumerate(names))
            # Packs of tiles from before their scenes were named count those from 0.
            is_counted = any(name.isdigit() and len(name) < 10 for name in found.groups.values())
            index.tables.has_local_groups |= bool(manifests) and is_counted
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
    index.columns["group"] = groups
    index.tables.notes += describe_left_out(left_out)
    if targets:
        numbers, names, offsets, sizes = zip(*targets, strict=True)
        index.add(names, folder=-1, label=NO_LABEL, shard=numbers, offset=offsets, size=sizes)
        index.tables.target_count = len(targets)
    if not labels and (passed_over or len(shards) > 1):
        seen = f"also hold {', '.join(sorted(passed_over)[:3])} files" if passed_over else "may be named for classes"
        index.tables.why_unlabelled = (
            f"The shards in {index.base} {seen}, but labels are read only from KEY.cls or folders."
        )
    index.tables.shards, index.tables.folders, index.tables.labels = shards, list(folders), list(labels)


def _folder_of(within: str, name: str) -> str:
    parts = [*filter(None, within.split("/")), *name.split("/")[:-1]]
    depth = len(parts) - name.count("/")
    if 0 < depth < len(parts) and parts[depth - 1].lower() == parts[depth].lower():  # train.tar holds train/
        del parts[depth]
    return "/".join(parts)


def _load_manifest(path: Path) -> tuple[dict[str, int], list[str], list[str]]:
    try:
        manifest = json.loads(read_text(path))
        return dict(manifest["shards"]), list(manifest["classes"]), list(manifest.get("columns", ()))
    except (UserError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Copy the pack again.") from None


def manifest_shards(path: Path) -> list[str]:
    return list(_load_manifest(path)[0])


def _read_manifest(path: Path, within: Path) -> tuple[list[str], list[str]]:
    """The names of the classes, and the headings of the cells in KEY.row."""
    sizes, classes, columns = _load_manifest(path)
    for name, size in sizes.items():
        shard = path.parent.resolve() / name
        is_ours = shard.is_relative_to(within.resolve())
        if is_ours and (not shard.exists() or shard.stat().st_size != size):
            raise UserError(f"{shard} is missing or incomplete: the pack wrote {size} bytes there. Copy it again.")
    return classes, columns


class _Contents(NamedTuple):
    images: dict[str, tuple[int, int]]  # name: offset and size
    labels: dict[str, str]  # by key
    groups: dict[str, bytes]
    others: set[str]  # some kinds of the other files
    left_out: Counter[str]  # by suffix, the other files that belong to no image


def _samples(found: _Contents) -> tuple[list[tuple[str, str | None, int, int]], list[tuple[str, int, int]]]:
    """Name, label, offset and size of each image, and the same for masks and depth.

    KEY.cls labels KEY.jpg, and KEY.mask.png is its mask.
    """
    files, labels = found.images, found.labels
    stems, images, targets = {name.rpartition(".")[0] for name in files}, [], []
    for name, place in files.items():
        stem, key = name.rpartition(".")[0], _key_of(name)
        if (target := TARGET_IN_NAME.fullmatch(stem)) and target[1] in stems and stem not in labels:
            targets.append((name, *place))
        elif (
            stem in labels or key not in labels or key not in stems
        ):  # else some other picture in the sample of a labelled image
            images.append((name, labels.get(stem, labels.get(key)), *place))
    if labels and all(label is None for _, label, _, _ in images):
        found.others.add("KEY." + posixpath.basename(next(iter(labels))).partition(".")[2] + ".cls")
    return images, targets


def _key_of(name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _scan(path: Path) -> _Contents:
    refuse_compressed(path)
    if (path.parent.parent / INCOMPLETE).exists() or (path.parent / INCOMPLETE).exists():
        raise UserError(f"{path} belongs to a pack that was interrupted. Run tools.pack again.")
    images: dict[str, tuple[int, int]] = {}
    labels: dict[str, str] = {}
    groups: dict[str, bytes] = {}
    others: list[str] = []
    texts: dict[bytes, str] = {}  # so that each label is decoded once
    readable = readable_suffixes()
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for number, member in enumerate(archive):
                if number % 1000 == 0:
                    log.debug("listing")
                name = posixpath.normpath(member.name).lstrip("/")
                if any(map(is_clutter, name.split("/"))):
                    continue
                if name.lower().endswith((".cls", ".row")) and member.isfile():
                    file.seek(member.offset_data)
                    if (content := file.read(min(member.size, MAX_LINE))) not in texts:
                        texts[content] = decode_text(content, f"{path}/{name}").strip(" \t\r\n")
                    labels[name[:-4]] = texts[content]
                elif name.endswith(".group") and member.isfile():
                    file.seek(member.offset_data)
                    groups[name[:-6]] = file.read(min(member.size, 1024)).strip()
                elif name.lower().endswith(readable) and member.isfile():
                    if name in images:
                        raise UserError(f"{path} holds {name} twice. Give each sample a key of its own.")
                    images[name] = (member.offset_data, member.size)
                elif name.lower().endswith(readable) and (member.islnk() or member.issym()):
                    start = posixpath.dirname(name) if member.issym() else ""
                    target = posixpath.normpath(posixpath.join(start, member.linkname))
                    images[name] = images.get(target, (0, 0))  # a link that leads nowhere reads as an empty file
                elif member.isfile():
                    others.append(name)
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut for the end
                raise tarfile.ReadError("no end marker")
    except tarfile.TarError as error:
        raise UserError(f"{path} is incomplete or is not a tar file ({error}). Copy it again.") from None
    keys = set(map(_key_of, images)) if others else set()
    kinds = {"KEY." + posixpath.basename(name).partition(".")[2] for name in others[:100]}
    left_out = Counter(suffix_of(name) for name in others if _key_of(name) not in keys and not name.endswith(".cls"))
    return _Contents(images, labels, groups, kinds, left_out)


def _group_number(name: bytes) -> int:
    return int.from_bytes(hashlib.sha256(name).digest()[:8], signed=True)
