"""Finds the copies among images, also rescaled and recompressed ones, in time that grows linearly.

Each image is compared with a fixed number of candidates. A pair counts only if its thumbnails differ by no more than
rescaling and JPEG would explain, so that look-alikes, such as plain sea or steel, stay apart.
"""

from collections.abc import Iterator

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from selfsight.data.splits.signatures import SIDE
from selfsight.utils.log import log

HASH_ORDERS, NEAREST, PAIRS_AT_ONCE = 8, 6, 2**14
# The tolerances are grey levels of 255. They were set on copies at half the size and JPEG quality 60.
COLOUR_TOLERANCE = 3.0
TOLERANCES = {8: 2.0, 16: 4.5, 32: 12.0}  # by the side of the grid: the root mean square, for the smallest images
LEAST_TOLERANCE, NOISE_PER_CELL = 1.0, 10.0  # for larger ones, whose cells average many pixels
SHIFT, MOST_SHIFT = 0.5, 0.006  # resizing also shifts by part of a pixel, which costs a fraction of the contrast
PEAK_OVER_RMS = 6  # a difference in one spot is a defect or an object, and no noise
PLAIN_RATIO = 0.75  # of the difference to the contrast: unrelated images have 1.4
TEXTURED, HASH_BITS = 12.0, 10  # from this contrast on, the perceptual hashes must agree but for so many bits

SKETCH = np.dtype([("phash", "<u8"), ("point", "<f2", 9)])  # the part of a signature that weights can carry
SKETCH_BITS, SKETCH_DISTANCE = 6, 2.0  # Nothing confirms such a match, so it must be a close one.

Pairs = tuple[np.ndarray, np.ndarray]


def find_copies(signatures: np.ndarray) -> np.ndarray:
    """(N,) numbers, which an image shares with its copies and with no other image."""
    readable = np.flatnonzero(signatures["side"])
    _, first, twin = np.unique(signatures["digest"][readable], return_index=True, return_inverse=True)
    distinct = readable[first]
    links = [(readable, distinct[twin])]
    for one, other in _candidates(signatures, distinct):
        for start in range(0, len(one), PAIRS_AT_ONCE):
            log.debug("comparing images")
            links.append(
                _confirmed(signatures, one[start : start + PAIRS_AT_ONCE], other[start : start + PAIRS_AT_ONCE])
            )
    return components(len(signatures), links)


def components(count: int, links: list[Pairs]) -> np.ndarray:
    """(count,) numbers, equal for items that are linked, directly or through others."""
    one, other = (np.concatenate(ends) for ends in zip(*links, strict=True))
    return connected_components(coo_array((np.ones(len(one), bool), (one, other)), (count, count)), directed=False)[1]


def sketches_of(signatures: np.ndarray) -> np.ndarray:
    found = np.zeros(len(signatures), SKETCH)
    for start in range(0, len(found), PAIRS_AT_ONCE):
        part = signatures[start : start + PAIRS_AT_ONCE]
        found[start : start + len(part)]["phash"] = part["phash"]
        found[start : start + len(part)]["point"] = _colour_and_shading(part)
    return found


def has_match(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(N,) whether each is that of a copy of a `known` image."""
    found = np.zeros(len(sketches), bool)
    if len(known):
        tree = KDTree(known["point"].astype(float))
        rows = tree.query(sketches["point"].astype(float), NEAREST, distance_upper_bound=SKETCH_DISTANCE)[1]
        own, place = np.nonzero(rows < len(known))
        found[own[_bits_apart(sketches["phash"][own], known["phash"][rows[own, place]]) <= SKETCH_BITS]] = True
    # Images without any shading have one hash, and differ in little but their colour.
    return found & (np.linalg.norm(sketches["point"][:, 3:].astype(float), axis=1) > SKETCH_DISTANCE)


def _bits_apart(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.unpackbits((hashes ^ others).view(np.uint8)).reshape(-1, 64).sum(1)


def _candidates(signatures: np.ndarray, items: np.ndarray) -> Iterator[Pairs]:
    if len(items) < 2:
        return
    hashes = signatures["phash"][items]
    for _ in range(HASH_ORDERS):  # similar hashes are next to each other in at least one order of their bytes
        ordered = items[np.argsort(hashes, kind="stable")]
        yield ordered[:-1], ordered[1:]
        hashes = hashes << np.uint64(8) | hashes >> np.uint64(56)
    # Noise decides much of a plain image's hash. Its colour and its broad shading survive.
    parts = np.array_split(items, len(items) // PAIRS_AT_ONCE + 1)
    points = np.concatenate([_colour_and_shading(signatures[part]) for part in parts])
    tree = KDTree(points)
    for own in np.array_split(tree.indices, len(parts)):  # in the tree's order, so that the processor's cache serves
        _, rows = tree.query(points[own], NEAREST + 1, eps=1, distance_upper_bound=COLOUR_TOLERANCE)
        at, place = np.nonzero(rows < len(items))
        yield items[own[at]], items[rows[at, place]]


def _colour_and_shading(signatures: np.ndarray) -> np.ndarray:
    """(N, 9), scaled so that a copy is off by about as much in each."""
    waves = dctn(_on_grid(signatures["thumbnail"], 8), axes=(1, 2), norm="ortho") / 8
    lowest = waves[:, [0, 1, 1, 0, 2, 2], [1, 0, 1, 2, 0, 1]]
    return np.hstack([signatures["colour"] / 4, 2 * lowest])


def _confirmed(signatures: np.ndarray, one: np.ndarray, other: np.ndarray) -> Pairs:
    colours = signatures["colour"]
    is_close = (np.abs(colours[one] - colours[other]).max(1) < COLOUR_TOLERANCE) & (one != other)
    one, other = one[is_close], other[is_close]
    for grid, most in TOLERANCES.items():  # the coarsest first, which few pairs pass
        first, second = signatures[one], signatures[other]
        side = np.minimum(first["side"], second["side"])
        a, b = _on_grid(first["thumbnail"], grid), _on_grid(second["thumbnail"], grid)
        rms, contrast = np.sqrt(np.square(a - b).mean((1, 2))), np.sqrt((np.square(a) + np.square(b)).mean((1, 2)) / 2)
        noise = np.minimum(LEAST_TOLERANCE + NOISE_PER_CELL * grid / side, most)
        tolerance = noise + contrast * np.minimum(SHIFT * grid / side, MOST_SHIFT * grid)
        agrees = (rms < tolerance) & (np.abs(a - b).max((1, 2), initial=0) < PEAK_OVER_RMS * tolerance)
        if grid == min(TOLERANCES):
            bits = _bits_apart(first["phash"], second["phash"])
            agrees &= (rms < PLAIN_RATIO * contrast) & ((contrast < TEXTURED) | (bits <= HASH_BITS))
        one, other = one[agrees], other[agrees]
    return one, other


def _on_grid(thumbnails: np.ndarray, grid: int) -> np.ndarray:
    """(N, grid, grid), without each one's mean."""
    pooling = np.eye(grid, dtype=np.float32).repeat(SIDE // grid, 1) * (grid / SIDE)  # far quicker than two means
    cells = pooling @ thumbnails.astype(np.float32) @ pooling.T
    return cells - cells.mean((1, 2), keepdims=True)
