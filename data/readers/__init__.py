"""From --root to sets of images: a reader for each way of storing them."""

from selfsight.data.readers import folders, metadata, parquet, shards, single_image, table_in_folder, tables
from selfsight.data.readers.annotations import coco, labelme, voc, yolo
from selfsight.data.readers.reader import Reader

# The last one that recognises a path reads it, so a special case follows the general one, and a plugin's comes first.
READERS: dict[str, Reader] = {
    "folder": Reader(folders.recognises, folders.read),
    "image": Reader(single_image.recognises, single_image.read),
    "tar": Reader(shards.recognises, shards.read),
    "table": Reader(tables.recognises, tables.read, has_columns=True),
    "YOLO": Reader(yolo.recognises, yolo.read),
    "LabelMe": Reader(labelme.recognises, labelme.read),
    "COCO": Reader(coco.recognises, coco.read, has_columns=True),
    "VOC": Reader(voc.recognises, voc.read),
    "table in a folder": Reader(table_in_folder.recognises, table_in_folder.read, has_columns=True),
    "metadata": Reader(metadata.recognises, metadata.read, has_columns=True),
    "Parquet": Reader(parquet.recognises, parquet.read, has_columns=True, needs_packing=True),
}
ANNOTATION_FORMATS = ("VOC", "COCO", "LabelMe", "YOLO")
