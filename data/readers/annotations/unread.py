"""Names the annotation formats that are recognised but not read, each with the way to convert it."""

import itertools
import re
from pathlib import Path

from selfsight.data.readers.annotations.listing import start_of, walk

TRIED_FILES = 50
RASTERISE = "Burn them into masks on the images' grid, with gdal_rasterize or QuPath's export of labelled images."
# By suffix: what its start holds, its name, and the cure.
FORMATS = (
    (".xml", rb"<annotations>", "CVAT's XML", "Export the task as COCO 1.0, or as Segmentation mask 1.1."),
    (".xml", rb"<bndbox>", "Pascal VOC's boxes", "Import them into CVAT, and export them as COCO 1.0."),
    (".json", rb'"(result|from_name|polygonlabels|brushlabels)"', "Label Studio's JSON", "Export the project as COCO."),
    (".json", rb'"(shape_attributes|_via_\w+)"', "the VGG Image Annotator's JSON", "Export the project as COCO."),
    (".json", rb'"(geometryType|classTitle)"', "Supervisely's JSON", "Export the project as COCO."),
    (".json", rb'"FeatureCollection"', "GeoJSON", RASTERISE),
    (".csv", rb"(?i)^[^\n]*\b(encoded_?pixels|(\w+_)?rle(_\w+)?)\b", "run-length masks", "Convert them to PNG masks."),
    (".geojson", rb"", "GeoJSON", RASTERISE),
    (".shp", rb"", "a shapefile", RASTERISE),
    (".nii", rb"", "NIfTI", "Save each slice and its mask as PNG or TIFF."),
    (".gz", rb"\.nii\b", "NIfTI", "Save each slice and its mask as PNG or TIFF."),
    (".roi", rb"", "ImageJ's outlines", "Save them as masks, with Edit > Selection > Create Mask."),
)


def describe_unread(path: Path) -> str:
    """Empty if there is none in this file or folder."""
    suffixes = tuple(suffix for suffix, *_ in FORMATS)
    below = (Path(folder, name) for folder, names in walk(path, 4) for name in names if name.lower().endswith(suffixes))
    for file in [path] if path.is_file() else itertools.islice(below, TRIED_FILES):
        for suffix, mark, name, cure in FORMATS:
            if file.suffix.lower() == suffix and re.search(mark, file.name.encode(errors="replace") + start_of(file)):
                return f"{file} holds annotations as {name}, which is not read. {cure}"
    return ""
