"""A mask that an annotation file describes by shapes. It is kept as JSON, and painted whenever it is read."""

import base64
import io
import json
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from selfsight.data.errors import WrongFormat
from selfsight.data.images.decoded import check_size

LINE_WIDTH, POINT_RADIUS = 10, 5  # as LabelMe's own converter has them
LABELME_KINDS = ("polygon", "rectangle", "oriented_rectangle", "circle", "line", "linestrip", "point", "points", "mask")


class Shape(NamedTuple):
    value: int  # a class index, or -1 to ignore it
    kind: str  # "coco", "yolo", or one of LABELME_KINDS
    data: Any  # COCO's segmentation; else x and y of each point, and for a "mask" its picture too


def as_drawing(size: Sequence[int] | None, shapes: Sequence[Shape]) -> bytes:
    """`size` is the height and width, or None for the image's own. A later shape covers an earlier one."""
    return json.dumps([size, shapes], separators=(",", ":")).encode()


def paint(drawing: bytes, image_size: Sequence[int]) -> np.ndarray:
    """(H, W), with 0 for the background."""
    size, shapes = json.loads(drawing)
    height, width = size or image_size
    check_size(height, width)
    mask = np.zeros((height, width), np.int16, order="F")  # the order of COCO's runs
    try:
        for value, kind, data in shapes:
            if kind == "yolo":
                kind, data = "coco", [(np.reshape(data, (-1, 2)) * (width, height)).ravel().tolist()]
            inside, box = _coco(data, height, width) if kind == "coco" else (_labelme(kind, data, height, width), ())
            np.copyto(mask[box], value, where=inside[box])
    except (ValueError, TypeError, KeyError, IndexError, OSError) as error:
        raise WrongFormat(f"one of its shapes is damaged ({error}); export the annotations again") from None
    return mask


def _coco(segmentation: Any, height: int, width: int) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Also returns the box around it."""
    from pycocotools import mask as runs

    if isinstance(segmentation, list):
        polygons = [np.array(polygon, float).tolist() for polygon in segmentation if len(polygon) >= 6]
        if not polygons:
            return np.zeros((height, width), bool), ()
        if max(max(map(abs, polygon)) for polygon in polygons) > 100 * max(height, width):  # its outline is traced
            raise ValueError("a point lies far outside the image")
        encoded = runs.merge(runs.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(
            f"its run-length encoding is for the size {segmentation['size']}, and the image is {[height, width]}"
        )
    elif isinstance(segmentation["counts"], list):
        if sum(segmentation["counts"]) != height * width:
            raise ValueError("its run lengths do not add up to the image's size")
        encoded = runs.frPyObjects(segmentation, height, width)
    else:
        encoded = segmentation
    with warnings.catch_warnings(action="ignore"):  # of NumPy 2, about the library's own call
        inside = runs.decode(encoded).view(bool)
    left, top, columns, rows = map(int, runs.toBbox(encoded))
    return inside, np.s_[top : top + rows, left : left + columns]


def _labelme(kind: str, data: Any, height: int, width: int) -> np.ndarray:
    canvas = Image.new("1", (width, height))
    draw, points = ImageDraw.Draw(canvas), [tuple(point) for point in (data[0] if kind == "mask" else data)]
    if kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(data[1]))).convert("L").point(lambda value: 255 * (value > 0))
        canvas.paste(patch.convert("1"), (int(points[0][0]), int(points[0][1])))
    elif kind == "rectangle":
        draw.rectangle([*np.min(points, 0).tolist(), *np.max(points, 0).tolist()], fill=1)
    elif kind == "circle":
        draw.circle(points[0], math.dist(*points), fill=1)
    elif kind in ("point", "points"):
        for point in points:
            draw.circle(point, POINT_RADIUS, fill=1)
    elif kind in ("line", "linestrip"):
        draw.line(points, fill=1, width=LINE_WIDTH)
    else:
        draw.polygon(points, fill=1, outline=1)
    return np.asarray(canvas)
