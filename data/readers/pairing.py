"""Finds the masks and depth maps among a folder's images, and the image that each belongs to.

A file is a target if its name or its place says so, and if files like it look like no photos. It belongs to the image
that has its stem, but for a prefix or a suffix, in the folder that is most like its own.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from selfsight.data.errors import UnreadableImage
from selfsight.data.images.decode import decode
from selfsight.data.sets.index import Index
from selfsight.data.sets.pixel_pairing import FOLDERS, describe_unpaired
from selfsight.utils.log import log

MASK = (
    r"masks?|labels?(t[rs])?|labelids|annotations?|annot?|ann|gt|gtfine|gtcoarse|ground[_ -]?truths?|segs?"
    r"|segmentations?|segmentation(class|object)(aug|png)?|trimaps?|manual|targets?"
)
DEPTH = r"depths?(maps?)?"
IMAGE = re.compile(r"images?(t[rs])?|imgs?|inputs?|jpegimages|leftimg|photos?|rgb|sat")
TARGET = re.compile(f"{MASK}|(?P<depth>{DEPTH})")
TARGET_IN_PATH = re.compile(rf"(?<![a-z])({MASK}|{DEPTH})(?![a-z])".encode())
SUFFIXED = re.compile(r"(.+)[_.-](0000|\d*[a-z][a-z\d]*)", re.DOTALL)  # nnU-Net calls an image's first channel 0000
NUMBERED = re.compile(r"(?:[a-z]+_)?\d{6}_(.+)", re.DOTALL)  # as tools.predict and --dump name their files
LOOKED_AT, SAMPLED, MOST_COMPARED = 5, 1000, 100

Words = tuple[str, ...]


class File(NamedTuple):
    row: int
    folder: str  # in lower case, as the rest
    stem: str
    suffix: str

    @classmethod
    def at(cls, index: Index, row: int) -> "File":
        folder, _, name = index.relative_name(row).lower().rpartition("/")
        return cls(row, folder, *os.path.splitext(name))

    def stems(self) -> list[Words]:
        """Its stem, and then what is left of that without a prefix or a suffix."""
        words = _words(self.stem)
        role = next((at for at, word in enumerate(words) if TARGET.fullmatch(word) or IMAGE.fullmatch(word)), None)
        found = [(self.stem,), words]
        found += [] if role is None else [words[:role] or words[role + 1 :], words[:role] + words[role + 1 :]]
        found += [words[role + 1 :]] if role and any(map(str.isdigit, words[role:])) else []
        if suffixed := SUFFIXED.fullmatch(self.stem):
            found.append(_words(suffixed[1]))
        found += [words[:-1]] if words[1:] and words[-1].isalpha() else []
        return found + ([words[1:]] if words[1:] and words[0].isalpha() else [])

    def place(self) -> Words:
        """Its folder, without the words that tell images from targets."""
        return tuple(word for word in _words(self.folder) if not (TARGET.fullmatch(word) or IMAGE.fullmatch(word)))

    def role(self) -> str | None:
        """What the last such word of its path says: "mask", "depth", "image" or nothing."""
        for word in reversed(_words(f"{self.folder}/{self.stem}")):
            if found := TARGET.fullmatch(word):
                return "depth" if found["depth"] else "mask"
            if IMAGE.fullmatch(word):
                return "image"
        return None


class Evidence(Enum):
    STATED = auto()  # KEY.mask.png in a shard, or masks/ beside images/. These are not looked at.
    NAMED = auto()  # by a word such as "mask" in its path
    NONE = auto()


class Look(IntEnum):
    PHOTO = auto()
    SOFT = auto()  # black and white, with soft edges or a JPEG's noise
    SHARP = auto()  # even areas
    PLAIN = auto()  # and only a handful of values; for depth, more than 8 bits


class Series(NamedTuple):
    """Files that are named alike, and so are all targets or none."""

    kind: str
    evidence: Evidence
    folder: str = ""  # without its digits
    affix: Words = ()
    suffix: str = ""


def with_targets_paired(index: Index, expected: str | None) -> Index:
    """Targets leave their folder, so that no set has them. The names of the `expected` kind need not say so."""
    rows = range(len(index)) if expected or _has_twins(index) else _named_as_targets(index)
    series = _series_of(index, rows, expected or "mask")
    pairs = _Pairs(index, np.full(len(index), -1), np.zeros(len(index), np.int8))
    pairs.add({key: files for key, files in series.items() if key.evidence == Evidence.STATED}, {}, anywhere=True)
    for evidence in (Evidence.NAMED, Evidence.NONE):
        open_series = {
            key: files for key, files in series.items() if key.evidence == evidence and not pairs.owns_any(files)
        }
        is_found = pairs.is_target & (pairs.is_depth == (expected == "depth"))
        if evidence == Evidence.NONE and is_found.any():
            alike = pairs.series_like(is_found, series)
            open_series = {key: files for key, files in open_series.items() if key in alike}
        looks = {key: _look_of(index, files, key.kind) for key, files in open_series.items()}
        # Dark photos look as soft masks do. If that leaves no images, only the sharp ones are targets.
        for least in (Look.SOFT, Look.SHARP, Look.PLAIN):
            maps = {key: files for key, files in open_series.items() if looks[key] >= least}
            if pairs.add(maps, looks, anywhere=bool(expected) or evidence == Evidence.NAMED):
                break
    for is_depth in (False, True):
        pairs.unpair_chance_matches(np.flatnonzero((pairs.owners >= 0) & (pairs.is_depth == is_depth)).tolist())
    if pairs.is_target.any():
        example = index.name(int(pairs.is_target.argmax()))
        index.tables.remarks.append(
            f"{pairs.is_target.sum()} files are masks or depth maps and are not used as images, such as {example}"
        )
        index.columns |= {"image_row": pairs.owners, "is_depth": pairs.is_depth}
        if expected and (unpaired := describe_unpaired(index, expected)):
            index.tables.notes.append(unpaired)
    return index


def _series_of(index: Index, rows: Iterable[int], usual_kind: str) -> dict[Series, list[File]]:
    files, paths = [File.at(index, row) for row in rows], map(str.lower, index.tables.folders)
    beside_images = {path.rpartition("images")[0] for path in paths if "images" in path.split("/")}
    siblings, series = {(file.folder, _words(file.stem)) for file in files}, defaultdict(list)
    for file in files:
        if stated := _stated_kind(file, index, beside_images):
            series[Series(stated, Evidence.STATED)].append(file)
            continue
        role = file.role()
        kind = "depth" if role == "depth" else usual_kind  # A folder of "ground truth" may hold either.
        evidence = Evidence.NAMED if role in ("mask", "depth") else Evidence.NONE
        series[Series(kind, evidence, re.sub(r"\d+", "", file.folder), _affix(file, siblings), file.suffix)].append(
            file
        )
    return series


@dataclass(frozen=True)
class _Pairs:
    index: Index
    owners: np.ndarray  # for each row, its image's
    is_depth: np.ndarray

    @property
    def is_target(self) -> np.ndarray:
        return self.index.columns["folder"] < 0

    def series_like(self, is_found: np.ndarray, series: Mapping[Series, list[File]]) -> set[Series]:
        """Those that are named as the found targets are, or share a folder with them and not with their images.

        A word of a photo's name may hide what its target is, as in gt/img_1.png or mask_img_1.png.
        """
        targets = np.flatnonzero(is_found & (self.owners >= 0))
        of_targets, of_images = (
            {File.at(self.index, row).folder for row in rows.tolist()} for rows in (targets, self.owners[targets])
        )
        folders = of_targets - of_images
        named_alike = {key._replace(evidence=Evidence.NONE) for key, files in series.items() if is_found[files[0].row]}
        return named_alike | {key for key, files in series.items() if files[0].folder in folders}

    def unpair_chance_matches(self, rows: Sequence[int]) -> None:
        """Where other targets bear their image's whole name, IMG_30.png and DSC_30.jpg share a number by chance."""
        doubtful, has_whole_name = [], False
        for row in rows:
            target, image = (set(_words(File.at(self.index, own).stem)) for own in (row, int(self.owners[row])))
            has_whole_name |= image <= target
            if image - target and target - image and not any(map(TARGET.fullmatch, target - image)):
                doubtful.append(row)
        if has_whole_name:
            self.owners[doubtful] = -1

    def owns_any(self, files: Sequence[File]) -> bool:
        return files[0].row in self.owners or files[-1].row in self.owners

    def add(self, maps: Mapping[Series, list[File]], looks: Mapping[Series, Look], *, anywhere: bool) -> bool:
        """The series whose files mostly have an image, and look less like photos than it. True if there is any."""
        if not maps:
            return False
        is_map = np.isin(np.arange(len(self.index)), [file.row for files in maps.values() for file in files])
        images = _Images.of(File.at(self.index, row) for row in np.flatnonzero(~is_map & ~self.is_target).tolist())
        has_added = False
        for key, files in maps.items():
            found, rows = [images.owner_of(file, anywhere=anywhere) for file in files], [file.row for file in files]
            owners = [File.at(self.index, row) for row in found if row >= 0]
            is_paired = key.evidence == Evidence.STATED or (
                2 * len(owners) >= len(files) and _look_of(self.index, owners, key.kind) < looks[key]
            )
            if is_paired:
                self.owners[rows], self.is_depth[rows], has_added = found, key.kind == "depth", True
                self.index.columns["folder"][rows] = -1
        return has_added


def lone_predictions(index: Index, rows: Sequence[int], photos: Sequence[int]) -> list[int]:
    """Those of the rows that have the names of predicted masks, if they look like masks and the `photos` do not."""
    files = [File.at(index, row) for row in rows]
    files = [file for file in files if file.suffix == ".png" and NUMBERED.fullmatch(file.stem)]
    if not files or not photos or _look_of(index, files, "mask") < Look.SHARP:
        return []
    are_photos = _look_of(index, [File.at(index, row) for row in photos], "mask") == Look.PHOTO
    return [file.row for file in files] if are_photos else []


def is_image_folder(name: str) -> bool:
    """Whether it only says that it holds images, and so is no class."""
    words = _words(name.lower())
    return any(map(IMAGE.fullmatch, words)) and all(IMAGE.fullmatch(word) or word in ("8", "bit") for word in words)


@dataclass(frozen=True)
class _Images:
    in_folder: dict[tuple[Words, Words], list[File]]
    by_stem: dict[Words, list[File]]

    @classmethod
    def of(cls, files: Iterable[File]) -> "_Images":
        images = cls(defaultdict(list), defaultdict(list))
        for file in files:
            log.debug("pairing")
            place = file.place()
            for stem in set(file.stems()):
                images.in_folder[place, stem].append(file)
                images.by_stem[stem].append(file)
        return images

    def owner_of(self, target: File, *, anywhere: bool) -> int:
        """Its image's row, or -1 if there is none, or if several are alike."""
        place, (whole, *parts) = target.place(), target.stems()
        parts += [_words(numbered[1])] if (numbered := NUMBERED.fullmatch(target.stem)) else []
        stems = [whole, *sorted(parts, key=len, reverse=True)]  # A short part, such as a number, fits other images too.
        found = next((own for stem in stems if (own := self.in_folder.get((place, stem)))), [])
        if anywhere and not found:
            found = next((own for stem in stems if stem and (own := self.by_stem.get(stem))), [])
        if len(found) > MOST_COMPARED:
            return -1
        likeness = [(len(set(place) & set(file.place())), file.stem == target.stem, -len(file.stem)) for file in found]
        return found[likeness.index(max(likeness))].row if found and likeness.count(max(likeness)) == 1 else -1


def _words(text: str) -> Words:
    return tuple(re.findall(r"ground[_ -]?truths?|[^\W\d_]+|\d+", text))


def _named_as_targets(index: Index) -> list[int]:
    starts = [found.start() for found in TARGET_IN_PATH.finditer(index.columns["names"].tobytes().lower())]
    return np.unique(np.searchsorted(index.columns["ends"], starts)).tolist()


def _has_twins(index: Index) -> bool:
    """Whether some file's name begins with the stem of its neighbour in the listing."""
    for row in np.unique(np.linspace(0, len(index) - 2, SAMPLED).astype(int)).tolist() if len(index) > 1 else ():
        first, second = sorted((File.at(index, row), File.at(index, row + 1)), key=lambda file: len(file.stem))
        if first.folder == second.folder and _words(first.stem) in second.stems()[1:]:
            return True
    return False


def _stated_kind(file: File, index: Index, beside_images: set[str]) -> str | None:
    if index.columns["folder"][file.row] < 0:
        return "depth" if file.stem.endswith(".depth") else "mask"
    parts = index.tables.folders[index.columns["folder"][file.row]].lower().split("/")
    for at, part in enumerate(parts):
        kind = next((kind for kind, names in FOLDERS.items() if part in names), None)
        if kind and "".join(f"{above}/" for above in parts[:at]) in beside_images:
            return kind
    return None


def _affix(file: File, siblings: set[tuple[str, Words]]) -> Words:
    """What its stem has more than its image's would."""
    words = _words(file.stem)
    role = next((at for at, word in enumerate(words) if TARGET.fullmatch(word)), None)
    if role is not None:
        return tuple(word for word in (words[role:] if role else words[:1]) if word.isalpha())
    return words[-1:] if (file.folder, words[:-1]) in siblings else words[:1] * ((file.folder, words[1:]) in siblings)


def _look_of(index: Index, files: Sequence[File], kind: str) -> Look:
    """The least of some of them."""
    looks = []
    for file in files[:: -(-len(files) // LOOKED_AT)]:
        log.debug("pairing")
        with contextlib.suppress(UnreadableImage, OSError), index.open(file.row) as stream:
            looks.append(_look(decode(stream, channels=1, keeps_palette=True).pixels, kind))
        if Look.PHOTO in looks:
            break
    return min(looks, default=Look.PHOTO)


def _look(pixels: np.ndarray, kind: str) -> Look:
    rows = np.nan_to_num(pixels[:: max(len(pixels) // 64, 1)])
    is_grey = bool((rows[..., :3] == rows[..., :1]).all())
    if kind == "depth":
        return Look.PHOTO if not is_grey else Look.SOFT if rows.dtype == np.uint8 else Look.PLAIN
    even = (rows[:, 1:] == rows[:, :-1]).all(2).mean() if rows.shape[1] > 1 else 0
    values = len(np.unique(rows.reshape(-1, rows.shape[2]), axis=0)) if even >= 0.5 else np.inf
    if even >= 0.9 or values <= 64:
        return Look.PLAIN if values <= 4 else Look.SHARP
    is_extreme = is_grey and rows.dtype == np.uint8 and np.mean((rows < 16) | (rows > 239)) >= 0.9
    return Look.SOFT if is_extreme else Look.PHOTO
