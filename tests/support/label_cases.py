"""Small data sets as labelling tools and public sets write them, each with its right reading."""

import base64
import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from label_files import (
    COUNT,
    HEIGHT,
    INSET,
    NAMES,
    WIDTH,
    Scene,
    counts_as_text,
    encoded,
    labelled,
    metres,
    neighbours,
    paint,
    placed,
    rim,
    runs,
    save,
    save_geotiff,
    save_palette,
    scene,
    scenes,
    starts_and_lengths,
    tagged,
    write_csv,
    write_lines,
    write_pairs,
)
from PIL import Image

IGNORED = -1
BINARY = ["background", "foreground"]
MASK_COLOURS = np.array([(0, 0, 0), (250, 50, 83), (51, 221, 255)], np.uint8)


@dataclass
class Truth:
    task: str
    classes: list[str]
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)  # stem -> a class, a list of labels, or None
    val: list[str] = field(default_factory=list)  # the stems of the validation set, if the data names one
    is_named: bool = True  # if not, the data gives neither names nor an order: any numbering of the classes is right
    unknown: dict[str, list[str]] = field(default_factory=dict)  # stem -> labels that are neither present nor absent


CASES: dict[str, Callable[[Path], Truth]] = {}


def case(function: Callable[[Path], Truth]) -> Callable[[Path], Truth]:
    CASES[function.__name__] = function
    return function


def masks_of(items: Iterable[Scene]) -> dict[str, np.ndarray]:
    return {item.stem: item.mask for item in items}


def val_of(items: Iterable[Scene]) -> list[str]:
    return [item.stem for item in items if item.split == "val"]


def classes_truth(*, has_val: bool = False) -> Truth:
    labels = {item.stem: name for item, name in labelled()}
    return Truth("classify", sorted(NAMES[1:]), labels=labels, val=val_of(scenes()) if has_val else [])


def tags_truth() -> Truth:
    return Truth("multilabel", sorted(NAMES[1:]), labels={item.stem: names for item, names in tagged()})


# Masks in images/ and masks/


@case
def soft_edges(root: Path) -> Truth:
    """Binary masks with anti-aliased edges. From 128 up is foreground."""
    items = scenes([1], some_empty=True)

    def softened(item: Scene) -> np.ndarray:
        blur = 0.3 + item.number / 100
        return np.round(255 * ((1 - blur) * item.mask + blur * neighbours(item.mask).mean(0))).astype(np.uint8)

    write_pairs(root, items, softened)
    return Truth("segment", BINARY, masks_of(items))


@case
def palettes_differ(root: Path) -> Truth:
    """A colour is a class, and every other file lists the colours in another order."""
    for item in (items := scenes()):
        order = np.array([0, 2, 1] if item.number % 2 else [0, 1, 2])
        save(root / f"images/{item.stem}.png", item.photo)
        save_palette(root / f"masks/{item.stem}.png", order[item.mask], MASK_COLOURS[order])
    return Truth("segment", NAMES, masks_of(items), is_named=False)


def exif_case(root: Path, orientation: int, quarters: int) -> Truth:
    """Half of the photos are stored turned, with a tag that says so. Their masks lie as the stored pixels do."""
    for item in (items := scenes()):
        is_turned = item.number % 2
        (exif := Image.Exif())[0x0112] = orientation if is_turned else 1
        save(root / f"images/{item.stem}.jpg", np.rot90(item.photo, quarters * is_turned), exif=exif)
        save(root / f"masks/{item.stem}.png", np.rot90(item.mask, quarters * is_turned))
    return Truth("segment", ["0", "1", "2"], masks_of(items))


@case
def exif_half_turn(root: Path) -> Truth:
    return exif_case(root, orientation=3, quarters=2)


@case
def exif_quarter_turn(root: Path) -> Truth:
    return exif_case(root, orientation=6, quarters=1)


@case
def exif_masks_upright(root: Path) -> Truth:
    """The photos of exif_half_turn, with masks that lie as the photos are shown."""
    truth = exif_case(root, orientation=3, quarters=2)
    for stem, mask in truth.maps.items():
        save(root / f"masks/{stem}.png", mask)
    return truth


@case
def mask_in_alpha(root: Path) -> Truth:
    """Black strokes on a clear layer."""
    items = scenes([1])
    write_pairs(root, items, lambda item: np.dstack([np.zeros_like(item.photo), item.mask * 255]))
    return Truth("segment", BINARY, masks_of(items))


@case
def names_lack_background(root: Path) -> Truth:
    """classes.txt names the values 1 to 3, and no mask has a 3 yet."""
    write_pairs(root, items := scenes(), lambda item: item.mask)
    write_lines(root / "classes.txt", [*NAMES[1:], "crack"])
    return Truth("segment", [*NAMES, "crack"], masks_of(items))


@case
def names_one_short(root: Path) -> Truth:
    """classes.txt names the values 1 and 2, which both occur."""
    write_pairs(root, items := scenes(), lambda item: item.mask)
    write_lines(root / "classes.txt", NAMES[1:])
    return Truth("segment", NAMES, masks_of(items))


@case
def geotiff_offset(root: Path) -> Truth:
    """Each mask has its image's size, and begins 6 pixels further east."""
    maps = {}
    for item in scenes():
        save_geotiff(root / f"images/{item.stem}.tif", item.photo)
        save_geotiff(root / f"masks/{item.stem}.tif", np.pad(item.mask[:, 6:], ((0, 0), (0, 6))), east=500_060)
        maps[item.stem] = np.where(np.arange(WIDTH) < 6, IGNORED, item.mask.astype(int))
    return Truth("segment", ["0", "1", "2"], maps)


def beside_case(root: Path, ending: str) -> Truth:
    """Class folders in which each photo has its binary mask beside it. Holds the truth of `classify` too."""
    maps = {}
    for item, name in labelled():
        maps[item.stem] = np.minimum(item.mask, 1)
        save(root / f"{name}/{item.stem}.jpg", item.photo)
        save(root / f"{name}/{item.stem}{ending}", maps[item.stem] * 255)
    return Truth("segment", BINARY, maps, classes_truth().labels)


@case
def beside_same_stem(root: Path) -> Truth:
    return beside_case(root, ".png")


# Depth


@case
def depth_two_units(root: Path) -> Truth:
    """Floats in metres, but for six files in millimetres."""
    for item in (items := scenes()):
        save(root / f"images/{item.stem}.png", item.photo)
        tifffile.imwrite(placed(root / f"depth/{item.stem}.tif"), metres(item) * (1000 if 2 <= item.number < 8 else 1))
    return Truth("depth", ["depth"], {item.stem: metres(item) for item in items})


@case
def depth_times_256(root: Path) -> Truth:
    """As KITTI stores it: sparse 16-bit PNG, 256 to a metre, 0 where nothing was measured."""
    maps = {}
    for item in scenes():
        maps[item.stem] = metres(item) * 20 * (np.random.RandomState(item.number).rand(HEIGHT, WIDTH) < 0.2)
        save(root / f"images/{item.stem}.png", item.photo)
        save(root / f"depth/{item.stem}.png", (maps[item.stem] * 256).astype(np.uint16))
    return Truth("depth", ["depth"], maps)


# Classes and tables


def label_studio_case(root: Path, prefix: str, cells: Iterable[tuple[Scene, str]]) -> None:
    rows: list[Sequence[Any]] = [["annotation_id", "annotator", "choice", "created_at", "id", "image", "lead_time"]]
    for item, cell in cells:
        save(root / f"images/{item.stem}.png", item.photo)
        rows.append(
            [item.number + 1, 1, cell, "2026-01-01T10:00:00Z", item.number + 1, f"{prefix}{item.stem}.png", 2.5]
        )
    write_csv(root / "export.csv", rows)


@case
def label_studio_choices(root: Path) -> Truth:
    """One choice is written bare, and several as JSON."""
    cells = [(item, json.dumps({"choices": names}) if names[1:] else names[0]) for item, names in tagged()]
    label_studio_case(root, "images/", cells)
    return tags_truth()


@case
def blank_means_absent(root: Path) -> Truth:
    rows: list[Sequence[Any]] = [["image", "mould", "rust"]]
    for item, names in tagged():
        save(root / f"images/{item.stem}.png", item.photo)
        rows.append([f"images/{item.stem}.png", *(1 if name in names else "" for name in rows[0][1:])])
    write_csv(root / "labels.csv", rows)
    return tags_truth()


@case
def parquet_part_labelled(root: Path) -> Truth:
    """Eight rows have a label, six have null and six have -1."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    items = list(labelled())
    labels = [item.number % 2 if item.number < 8 else None if item.number < 14 else -1 for item, _ in items]
    images = [{"bytes": encoded(item.photo), "path": f"{item.stem}.png"} for item, _ in items]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": NAMES[1:]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": images, "label": labels}, metadata=metadata)
    pq.write_table(table, placed(root / "data/train-00000-of-00001.parquet"))
    return Truth("classify", NAMES[1:], labels={item.stem: name if item.number < 8 else None for item, name in items})


@case
def copies_across_splits(root: Path) -> Truth:
    """Every validation image is a training image under another name."""
    for item, name in labelled():
        original = scene(item.number % (COUNT - 4), [NAMES.index(name)])
        save(root / f"{item.split}/{name}/{item.stem}.png", original.photo)
    return classes_truth(has_val=True)


@case
def copies_under_two_labels(root: Path) -> Truth:
    """s00 to s03 lie in the other class's folder too, as s00_copy and so on."""
    for item, name in labelled():
        save(root / f"{name}/{item.stem}.png", item.photo)
        if item.number < 4:
            save(root / f"{NAMES[2 - item.number % 2]}/{item.stem}_copy.png", item.photo)
    return classes_truth()


@case
def defect_at_edge(root: Path) -> Truth:
    """Strips of 16 x 48, whose defect lies in the first or last 10 columns."""
    labels = {}
    for item in (items := scenes()):
        mask, labels[item.stem] = np.zeros((16, 48), np.uint8), "defect" if item.number % 2 else "good"
        mask[2:14, slice(0, 10) if item.number % 4 == 1 else slice(38, 48)] = item.number % 2
        save(root / f"{item.split}/{labels[item.stem]}/{item.stem}.png", paint(mask, item.number // 2))
    return Truth("classify", ["defect", "good"], labels=labels, val=val_of(items))


@case
def headerless_spaces(root: Path) -> Truth:
    """A path, a number and a class, lined up with spaces."""
    for item, _ in labelled():
        save(root / f"images/{item.stem}.png", item.photo)
    lines = (f"images/{item.stem}.png  {item.number % 4 / 3!s:<20}{name}" for item, name in labelled())
    write_lines(root / "labels.csv", lines)
    return classes_truth()


@case
def labels_in_names(root: Path) -> Truth:
    """CLASS_NUMBER.jpg, where a class may have an underscore or a hyphen."""
    classes, labels = {"rust": "deep_rust", "mould": "grown-in_mould"}, {}
    for item, name in labelled():
        labels[stem := f"{classes[name]}_{item.number // 2 + 1}"] = classes[name]
        save(root / f"images/{stem}.jpg", item.photo)
    return Truth("classify", sorted(classes.values()), labels=labels)


@case
def table_and_val_folder(root: Path) -> Truth:
    """A table that needs --label_column, and validation images in class folders with Hugging Face's metadata.csv."""
    train, held = [["image", "finding", "camera"]], [["file_name", "label"]]
    for item, name in labelled():
        if item.split == "train":
            save(root / f"images/{item.stem}.png", item.photo)
            train.append([f"images/{item.stem}.png", name, "ab"[item.number // 8]])
        else:
            save(root / f"held/{name}/{item.stem}.png", item.photo)
            held.append([f"{name}/{item.stem}.png", name])
    write_csv(root / "train.csv", train)
    write_csv(root / "held/metadata.csv", held)
    return classes_truth(has_val=True)


@case
def probe_few_images(root: Path) -> Truth:
    for item, name in labelled():
        save(root / f"{item.split}/{name}/{item.stem}.png", item.photo)
    return classes_truth(has_val=True)


# Published layouts


@case
def voc(root: Path) -> Truth:
    """The last two photos have no mask and are in no list."""
    names = [
        "background",
        "aeroplane",
        "bicycle",
        "bird",
        "boat",
        "bottle",
        "bus",
        "car",
        "cat",
        "chair",
        "cow",
        "diningtable",
        "dog",
        "horse",
    ]
    names += ["motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"]
    bits = np.arange(256)[:, None] >> np.arange(3)
    colours = sum((bits >> 3 * step & 1) << 7 - step for step in range(3))
    base, items, maps = root / "VOCdevkit/VOC2012", scenes(), {}
    for item in (*items, scene(COUNT), scene(COUNT + 1)):
        save(base / f"JPEGImages/{item.stem}.jpg", item.photo)
    for item in items:
        maps[item.stem] = np.where(rim(item.mask), IGNORED, np.array([0, 7, 15])[item.mask])
        save_palette(base / f"SegmentationClass/{item.stem}.png", maps[item.stem] % 256, np.array(colours))
        objects = np.where(rim(item.mask), 255, item.mask)
        save_palette(base / f"SegmentationObject/{item.stem}.png", objects, np.array(colours))
    for split in ("train", "val", "trainval"):
        write_lines(base / f"ImageSets/Segmentation/{split}.txt", (item.stem for item in items if item.split in split))
    return Truth("segment", names, maps, val=val_of(items))


@case
def cityscapes(root: Path) -> Truth:
    """Road (id 7), car (26) and person (24), over two rows of the ego vehicle (1). The test masks hold no class."""
    names = "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,person,rider"
    truth = Truth("segment", f"{names},car,truck,bus,train,motorcycle,bicycle".split(","))
    for item in (*scenes(), scene(COUNT), scene(COUNT + 1)):
        split = "test" if item.number >= COUNT else item.split
        town = {"train": "northtown", "val": "southtown", "test": "easttown"}[split]
        frame = f"{town}_{item.number:06d}_000019"
        ids, classes = np.array([7, 26, 24], np.uint8)[item.mask], np.array([0, 13, 11])[item.mask]
        ids[-2:], classes[-2:] = 1, IGNORED
        if split == "test":
            ids[:-2] = 0
        else:
            truth.maps[f"{frame}_leftImg8bit"] = classes
        save(root / f"leftImg8bit/{split}/{town}/{frame}_leftImg8bit.png", item.photo)
        target = f"gtFine/{split}/{town}/{frame}_gtFine"
        save(root / f"{target}_labelIds.png", ids)
        save(root / f"{target}_instanceIds.png", np.where(ids >= 24, ids.astype(np.uint16) * 1000, ids))
        save(root / f"{target}_color.png", MASK_COLOURS[item.mask * (ids > 1)])
    truth.val = [stem for stem in truth.maps if stem.startswith("southtown")]
    return truth


def coco_case(root: Path, segmentation: Callable[[Scene, int], Any], *, runs_are_crowds: bool = False) -> Truth:
    """Category ids have gaps. A photo without annotations is all background."""
    items, category_ids = scenes(some_empty=True), {1: 3, 2: 17}
    for split in ("train", "val"):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for item in (item for item in items if item.split == split):
            save(root / f"{split}2017/{item.stem}.jpg", item.photo)
            images.append({"id": 900 - item.number, "file_name": f"{item.stem}.jpg", "height": HEIGHT, "width": WIDTH})
            for value in item.polygons:
                ys, xs = np.nonzero(item.mask == value)
                box = np.array([xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]).tolist()
                ids = {"id": item.number * 2 + value, "image_id": images[-1]["id"], "category_id": category_ids[value]}
                shape = segmentation(item, value)
                crowd = int(runs_are_crowds and isinstance(shape, dict))
                annotations.append(ids | {"segmentation": shape, "bbox": box, "area": len(xs), "iscrowd": crowd})
        categories = [{"id": number, "name": NAMES[value]} for value, number in category_ids.items()]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_lines(root / f"annotations/instances_{split}2017.json", [json.dumps(content)])
    return Truth("segment", NAMES, masks_of(items), val=val_of(items))


@case
def coco_polygons(root: Path) -> Truth:
    return coco_case(root, lambda item, value: [np.ravel(item.polygons[value]).round(2).tolist()])


@case
def coco_rle(root: Path) -> Truth:
    """The counts are a list in even images, and text in odd ones."""

    def segmentation(item: Scene, value: int) -> dict[str, Any]:
        counts = runs((item.mask == value).ravel("F"))
        return {"size": [HEIGHT, WIDTH], "counts": counts_as_text(counts) if item.number % 2 else counts}

    return coco_case(root, segmentation)


@case
def drive(root: Path) -> Truth:
    """1st_manual/ holds the targets. mask/ is the camera's field of view, outside which nothing is scored."""
    truth = Truth("segment", BINARY)
    ys, xs = np.ogrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]  # type: ignore[misc]
    in_view = ys**2 + xs**2 < 1.3
    for item in scenes([1]):
        split, number = ("test", item.number - 15) if item.split == "val" else ("training", item.number + 21)
        stem, target = f"{number:02d}_{split}", item.mask * in_view
        save(root / f"{split}/images/{stem}.tif", item.photo * in_view[..., None])
        save(root / f"{split}/mask/{stem}_mask.gif", in_view * np.uint8(255), optimize=False)
        save(root / f"{split}/1st_manual/{number:02d}_manual1.gif", target * 255, optimize=False)
        truth.maps[stem] = np.where(in_view, target.astype(int), IGNORED)
        if split == "test":
            save_palette(root / f"test/2nd_manual/{number:02d}_manual2.gif", target, np.array([[4] * 3, [252] * 3]))
            truth.val.append(stem)
    return truth


@case
def pets(root: Path) -> Truth:
    """In a trimap, 1 is the animal, 2 the background and 3 not classified. Holds the truth of `classify` too."""
    truth, lines = Truth("segment", BINARY), {}
    for item, _ in labelled():
        kind = 1 + item.number % 2
        breed = "Red_Shorthair" if kind == 1 else "blue_hound"
        stem = f"{breed}_{item.number // 2 + 1}"
        save(root / f"images/{stem}.jpg", item.photo)
        trimap = np.select([item.mask > 0, rim(item.mask)], [1, 3], 2).astype(np.uint8)
        save(root / f"annotations/trimaps/{stem}.png", trimap)
        truth.maps[stem], truth.labels[stem] = np.array([0, 1, 0, IGNORED])[trimap], breed
        truth.val += [stem] * (item.split == "val")
        lines[stem] = f"{stem} {kind} {kind} 1"
    write_lines(root / "annotations/list.txt", ["#image class species breed", *lines.values()])
    write_lines(root / "annotations/trainval.txt", (line for stem, line in lines.items() if stem not in truth.val))
    write_lines(root / "annotations/test.txt", (lines[stem] for stem in truth.val))
    return truth


@case
def cvat(root: Path) -> Truth:
    for item in (items := scenes()):
        save(root / f"JPEGImages/{item.stem}.jpg", item.photo)
        save(root / f"SegmentationClass/{item.stem}.png", MASK_COLOURS[item.mask])
        save(root / f"SegmentationObject/{item.stem}.png", np.diag(np.uint8([0, 128, 128]))[item.mask])
    lines = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, MASK_COLOURS, strict=True))
    write_lines(root / "labelmap.txt", ["# label:color_rgb:parts:actions", *lines])
    write_lines(root / "ImageSets/Segmentation/default.txt", (item.stem for item in items))
    return Truth("segment", NAMES, masks_of(items))


@case
def labelme(root: Path) -> Truth:
    """A rectangle, a polygon, and over them an ignored corner. Odd files embed their image too."""
    maps = {}
    for item in scenes():
        save(root / f"{item.stem}.png", item.photo)
        drawn = [
            ("rust", "rectangle", item.polygons[1][::2]),
            ("mould", "polygon", item.polygons[2]),
            ("__ignore__", "rectangle", [(INSET, INSET), (6 - INSET, 6 - INSET)]),
        ]
        shapes = [{"label": name, "shape_type": kind, "points": xy, "group_id": None} for name, kind, xy in drawn]
        data = base64.b64encode(encoded(item.photo)).decode() if item.number % 2 else None
        image = {"imagePath": f"{item.stem}.png", "imageData": data, "imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_lines(root / f"{item.stem}.json", [json.dumps({"version": "5.5.0", "shapes": shapes} | image)])
        maps[item.stem] = np.array([0, 2, 1])[item.mask]
        maps[item.stem][:6, :6] = IGNORED
    return Truth("segment", ["background", "mould", "rust"], maps)


@case
def isic(root: Path) -> Truth:
    truth = Truth("segment", BINARY)
    for item in scenes([1]):
        split, stem = "Validation" if item.split == "val" else "Training", f"ISIC_{item.number:07d}"
        save(root / f"ISIC2018_Task1-2_{split}_Input/{stem}.jpg", item.photo)
        save(root / f"ISIC2018_Task1_{split}_GroundTruth/{stem}_segmentation.png", item.mask * 255)
        truth.maps[stem] = item.mask
        truth.val += [stem] * (item.split == "val")
    return truth


@case
def yolo(root: Path) -> Truth:
    """The class 0 is an object. Of the photos without objects, some have an empty file and some have none."""
    for item in (items := scenes(some_empty=True)):
        save(root / f"images/{item.split}/{item.stem}.jpg", item.photo)
        lines = [
            " ".join([str(value - 1), *(f"{x / WIDTH:.6f} {y / HEIGHT:.6f}" for x, y in polygon)])
            for value, polygon in item.polygons.items()
        ]
        if lines or item.number % 2:
            write_lines(root / f"labels/{item.split}/{item.stem}.txt", lines)
    write_lines(root / "data.yaml", ["train: images/train", "val: images/val", "names:", "  0: rust", "  1: mould"])
    return Truth("segment", NAMES, masks_of(items), val=val_of(items))


@case
def mvtec(root: Path) -> Truth:
    """Names repeat between folders, so a key of the truth is SPLIT/FOLDER/STEM. Good parts have no mask."""
    truth, folders = Truth("segment", BINARY), [("train", "good")] * 8 + [("test", "good")] * 4
    folders += [("test", "rust")] * 4 + [("test", "mould")] * 4
    for number, (split, kind) in enumerate(folders):
        item = scene(number, [] if kind == "good" else [NAMES.index(kind)])
        stem = f"{folders[:number].count((split, kind)):03d}"
        key, target = f"{split}/{kind}/{stem}", np.minimum(item.mask, 1)
        save(root / f"plate/{key}.png", item.photo)
        if kind != "good":
            save(root / f"plate/ground_truth/{kind}/{stem}_mask.png", target * 255)
        truth.maps[key], truth.labels[key] = target, kind
        truth.val += [key] * (split == "test")
    return truth


@case
def kaggle_rle(root: Path) -> Truth:
    """Runs go down the columns. A line for each image and class; a photo without a line is all background."""
    rows: list[Sequence[Any]] = [["ImageId", "ClassId", "EncodedPixels"]]
    for item in (items := scenes(some_empty=True)):
        save(root / f"train_images/{item.stem}.jpg", item.photo)
        rows += [[f"{item.stem}.jpg", n, starts_and_lengths((item.mask == n).ravel("F"))] for n in item.polygons]
    write_csv(root / "train.csv", rows)
    return Truth("segment", ["background", "1", "2"], masks_of(items))


# Other habits


@case
def grey_levels(root: Path) -> Truth:
    """Three classes saved as 0, 128 and 255, so that they can be seen."""
    write_pairs(root, items := scenes(), lambda item: np.array([0, 128, 255], np.uint8)[item.mask])
    return Truth("segment", ["0", "128", "255"], masks_of(items))


@case
def instance_ids(root: Path) -> Truth:
    """Objects of one kind, each with a number of its own, in 16 bits."""
    maps = {}
    for number in range(COUNT):
        ids = np.zeros((HEIGHT, WIDTH), np.uint16)
        for value, place in enumerate(np.random.RandomState(number).permutation(12)[: 3 + number % 7], 1):
            ids[place // 4 * 8 + 1 :, place % 4 * 8 + 1 :][:6, :6] = value
        maps[stem := f"s{number:02d}"] = np.minimum(ids, 1)
        save(root / f"images/{stem}.png", paint(maps[stem], number))
        save(root / f"masks/{stem}.png", ids)
    return Truth("segment", BINARY, maps)


@case
def one_hot_masks(root: Path) -> Truth:
    """An (H, W, classes) array of 0 and 1 for each image."""
    for item in (items := scenes()):
        save(root / f"images/{item.stem}.png", item.photo)
        np.save(placed(root / f"masks/{item.stem}.npy"), np.eye(3, dtype=np.uint8)[item.mask])
    return Truth("segment", ["0", "1", "2"], masks_of(items))


@case
def left_and_right(root: Path) -> Truth:
    """Two classes that look alike, and differ only in their side."""
    maps = {}
    for item in (items := scenes()):
        shapes = np.minimum(item.mask, 1)
        maps[item.stem] = shapes * np.where(np.arange(WIDTH) < WIDTH // 2, 1, 2).astype(np.uint8)
        save(root / f"{item.split}/images/{item.stem}.png", paint(shapes, item.number))
        save(root / f"{item.split}/masks/{item.stem}.png", maps[item.stem])
    write_lines(root / "classes.txt", names := ["background", "left_lung", "right_lung"])
    return Truth("segment", names, maps, val=val_of(items))


def gap_case(root: Path, gap: float, dtype: type, nodata: int | None = None) -> Truth:
    """The top four rows of each mask were not surveyed."""
    maps = {}
    for item in scenes():
        is_gap = np.arange(HEIGHT)[:, None] < 4
        save_geotiff(root / f"images/{item.stem}.tif", item.photo)
        stored = np.where(is_gap, gap, item.mask.astype(float)).astype(dtype)
        save_geotiff(root / f"masks/{item.stem}.tif", stored, nodata=nodata)
        maps[item.stem] = np.where(is_gap, IGNORED, item.mask.astype(int))
    return Truth("segment", ["0", "1", "2"], maps)


@case
def mask_nodata_negative(root: Path) -> Truth:
    return gap_case(root, -9999, np.int16, nodata=-9999)


@case
def labels_over_nodata(root: Path) -> Truth:
    """The left 12 columns of each image are nodata, and its mask goes on there."""
    maps, is_gap = {}, np.arange(WIDTH) < 12
    for item in scenes():
        save_geotiff(root / f"images/{item.stem}.tif", item.photo * ~is_gap[:, None], nodata=0)
        save_geotiff(root / f"masks/{item.stem}.tif", item.mask)
        maps[item.stem] = np.where(is_gap, IGNORED, item.mask.astype(int))
    return Truth("segment", ["0", "1", "2"], maps)


@case
def zero_is_unlabelled(root: Path) -> Truth:
    """For --ignore_index 0: the classes are 1 to 3."""
    items, is_gap = scenes(), np.arange(HEIGHT)[:, None] < 4
    write_pairs(root, items, lambda item: (item.mask + 1) * ~is_gap)
    write_lines(root / "classes.txt", names := ["unlabelled", *NAMES])
    return Truth("segment", names, {item.stem: np.where(is_gap, IGNORED, item.mask.astype(int) + 1) for item in items})


@case
def good_parts_lack_masks(root: Path) -> Truth:
    """Only the photos with a defect have a mask."""
    for item in (items := scenes([1], some_empty=True)):
        save(root / f"images/{'defect' if item.polygons else 'good'}/{item.stem}.png", item.photo)
        if item.polygons:
            save(root / f"masks/defect/{item.stem}.png", item.mask * 255)
    return Truth("segment", BINARY, masks_of(items))


@case
def val_without_foreground(root: Path) -> Truth:
    """A small validation set that happens to hold no defect."""
    items = [scene(item.number, [1] if item.split == "train" else []) for item in scenes()]
    for item in items:
        write_pairs(root / item.split, [item], lambda item: item.mask * 255)
    return Truth("segment", BINARY, masks_of(items), val=val_of(items))


@case
def label_studio_paths(root: Path) -> Truth:
    """The table has the paths of the labelling server, and the files lie beside it in images/."""
    label_studio_case(root, "/data/upload/1/", labelled())
    return classes_truth()


@case
def plus_and_minus_one(root: Path) -> Truth:
    labels = {item.stem: "1" if name == "rust" else "-1" for item, name in labelled()}
    for item, _ in labelled():
        save(root / f"images/{item.stem}.png", item.photo)
    write_csv(root / "labels.csv", [["image", "label"], *([f"images/{stem}.png", n] for stem, n in labels.items())])
    return Truth("classify", ["-1", "1"], labels=labels)


@case
def depth_splits_differ(root: Path) -> Truth:
    """Training depth has 8 bits, with 255 for 10 m. Validation depth has 16 bits, in millimetres."""
    maps = {}
    for item in (items := scenes()):
        scale, dtype = (25.5, np.uint8) if item.split == "train" else (1000, np.uint16)
        stored = np.round(metres(item) * scale).astype(dtype)
        save(root / f"{item.split}/images/{item.stem}.png", item.photo)
        save(root / f"{item.split}/depth/{item.stem}.png", stored)
        maps[item.stem] = stored / scale
    return Truth("depth", ["depth"], maps, val=val_of(items))


# From public bug reports. The inputs are our own


@case
def masks_white_is_zero(root: Path) -> Truth:
    """As ImageJ saves a binary mask: the object is 255, in a TIFF that shows 0 as white."""
    for item in (items := scenes([1], some_empty=True)):
        save(root / f"images/{item.stem}.png", item.photo)
        tifffile.imwrite(placed(root / f"masks/{item.stem}.tif"), item.mask * 255, photometric="miniswhite")
    return Truth("segment", BINARY, masks_of(items))


@case
def masks_once_jpeg(root: Path) -> Truth:
    """Binary masks that came as JPEG, and were saved again as PNG. From 128 up is foreground."""

    def through_jpeg(item: Scene) -> np.ndarray:
        Image.fromarray(item.mask * 255).save(stream := io.BytesIO(), "JPEG", quality=95)
        return np.array(Image.open(stream))

    write_pairs(root, items := scenes([1]), through_jpeg)
    return Truth("segment", BINARY, masks_of(items))


@case
def line_for_each_mask(root: Path) -> Truth:
    """A brush export has a binary mask for each label. The user's table has a line for each of those."""
    rows = [["image", "mask", "label"]]
    for item in (items := scenes()):
        save(root / f"images/{item.stem}.png", item.photo)
        for value in item.polygons:
            name = f"brush/task-{item.number + 1}-annotation-{item.number + 1}-by-1-tag-{NAMES[value]}-0.png"
            save(root / name, (item.mask == value) * np.uint8(255))
            rows.append([f"images/{item.stem}.png", name, NAMES[value]])
    write_csv(root / "pairs.csv", rows)
    return Truth("segment", NAMES, masks_of(items), is_named=False)


@case
def numbered_for_each_image(root: Path) -> Truth:
    """labelme's conversion of one file at a time: label_names.txt numbers only the classes of its own image."""
    rows, maps = [["image", "mask"]], {}
    for item, names in tagged():
        folder, own = f"{item.stem}_json", np.unique(item.mask)
        save(root / folder / "img.png", item.photo)
        save_palette(root / folder / "label.png", np.searchsorted(own, item.mask), MASK_COLOURS)
        write_lines(root / folder / "label_names.txt", ["_background_", *names])
        rows.append([f"{folder}/img.png", f"{folder}/label.png"])
        maps[f"{folder}/img"] = item.mask
    write_csv(root / "pairs.csv", rows)
    return Truth("segment", NAMES, maps, is_named=False)
