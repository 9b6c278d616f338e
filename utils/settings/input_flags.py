"""The sections that describe data, images and an encoder. Scripts and tools share them."""

import os
from dataclasses import dataclass

from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, Section, flag, switch

MODEL_SHAPE = Scope.MODEL_INPUT | Scope.FIXED
TABLE = "tables (for a --root that is a table; name a column by its heading, or by its number, counted from 1)"


@dataclass(frozen=True)
class RootFlags(Section):
    title = "data"

    root: str | None = flag(
        "the data: a folder of images, a table that lists them, or tar shards",
        type=types.path,
        metavar="PATH",
        scope=Scope.INPUT_PATH,
    )
    image_column: str | None = flag(
        "the column of image paths, or of ids without a file suffix (default: the first column of image files)",
        metavar="COLUMN",
        title=TABLE,
    )
    label_column: tuple[str, ...] = flag(
        "the column of labels; multilabel and regress take several (default: 'label', 'class' or the only other "
        "column)",
        (),
        nargs="+",
        metavar="COLUMN",
        title=TABLE,
    )
    split_column: str | None = flag(
        "the column that assigns each row to train, val or test (default: 'split', 'subset', 'is_valid' or similar)",
        metavar="COLUMN",
        title=TABLE,
    )
    group_column: str | None = flag(
        "the column of group ids, such as patients. A group's images always stay in the same split; none turns "
        "grouping off (default: 'patient_id' or similar)",
        metavar="COLUMN",
        title=TABLE,
    )
    image_root: str | None = flag(
        "the folder that the table's paths are relative to (default: the table's folder, then its subfolders)",
        type=types.path,
        metavar="DIR",
        scope=Scope.INPUT_PATH,
        title=TABLE,
    )


@dataclass(frozen=True)
class SplitFlags(RootFlags):
    val_root: str | None = flag(
        "validation data that is kept outside --root", type=types.path, metavar="PATH", scope=Scope.INPUT_PATH
    )


@dataclass(frozen=True)
class ViewFlags(Section):
    """From a file's pixels to the part of them that a model sees."""

    title = "images (settings stored with the weights, or else a built-in data set's, replace these defaults)"

    img_dim: int = flag(
        "number of channels of the model's input", 3, type=types.up_to(4096), metavar="N", scope=MODEL_SHAPE
    )
    value_range: tuple[float, ...] | None = flag(
        "the pixel values that are scaled to 0 and 1: one pair for all channels, or a pair for each (default: the "
        "full range of the bit depth, or 0 1 for floats; measured on the training images if that fits badly)",
        type=types.real,
        nargs="+",
        metavar="LO HI",
        scope=Scope.MODEL_INPUT,
    )
    decoding: str = flag(
        "how image files are read: strict uses the bit depth in a file's header, and refuses ambiguous bands; plain "
        "scales by the data type alone, and accepts such bands",
        "strict",
        choices=["strict", "plain"],
        scope=Scope.MODEL_INPUT,
    )
    bands: tuple[int, ...] | None = flag(
        "use only these bands of each file, in this order, counted from 1 (default: all)",
        type=types.up_to(65535),
        nargs="+",
        metavar="N",
        scope=MODEL_SHAPE,
    )
    img_size: tuple[int, ...] = flag(
        "size of the model's input in pixels: one side, or height and width",
        (224,),
        type=types.up_to(16384),
        nargs="+",
        metavar="N",
        scope=MODEL_SHAPE,
    )
    crop_pct: float = flag(
        "fraction of each side that the centre crop keeps in evaluation. With your own labels it defaults to 1",
        0.875,
        type=types.positive_fraction,
        metavar="X",
        scope=Scope.MODEL_INPUT,
    )
    crop_mode: str = flag(
        "how an image is fitted to --img_size: center crops the longer side; squash changes the aspect ratio, and is "
        "the default with your own labels",
        "center",
        choices=["center", "squash"],
        scope=Scope.MODEL_INPUT,
    )
    interpolation: str = flag(
        "filter for resizing images", "bicubic", choices=["bicubic", "bilinear", "nearest"], scope=Scope.MODEL_INPUT
    )

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        if len(self.img_size) > 2:
            raise UserError("--img_size takes one side, or a height and a width.")
        return self.img_size[0], self.img_size[-1]


@dataclass(frozen=True)
class ImageFlags(ViewFlags):
    mean: tuple[float, ...] = flag(
        "mean for normalising the input, on a scale of 0 to 1: one value, or one per channel",
        (0.485, 0.456, 0.406),
        type=types.real,
        nargs="+",
        metavar="X",
        scope=Scope.MODEL_INPUT,
    )
    std: tuple[float, ...] = flag(
        "standard deviation for normalising the input: one value, or one per channel",
        (0.229, 0.224, 0.225),
        type=types.positive,
        nargs="+",
        metavar="X",
        scope=Scope.MODEL_INPUT,
    )


@dataclass(frozen=True)
class CropFlags(Section):
    title = "augmentation"

    crop_min: float = flag(
        "smallest fraction of an image's area that a random crop keeps; 1 turns random crops off. With your own "
        "labels it defaults to 0.6 for classify, 0.25 for segment, and 1 for the other tasks",
        0.08,
        type=types.positive_fraction,
        metavar="X",
    )
    hflip: float = flag(
        "probability of a horizontal flip. With your own labels it defaults to 0, except for depth",
        0.5,
        type=types.fraction,
        metavar="X",
    )
    vflip: float | None = flag(
        "probability of a vertical flip; --vflip alone means 0.5 (default: no flip)",
        type=types.fraction,
        nargs="?",
        const=0.5,
        metavar="X",
    )
    rot90: bool = switch("rotate each training image by a random multiple of 90 degrees")


@dataclass(frozen=True)
class EncoderFlags(Section):
    title = "model"

    model: str = flag(
        "the encoder's architecture: a timm name, vit_nano, vit_t, vit_s, vit_b, vit_l, vit_h, moco_vit_small, "
        "moco_vit_base, moco_vit_conv_small, moco_vit_conv_base or data2vec_vit_nano (also _s, _b, _l, _h) (default: "
        "that of the weights, otherwise vit_t)",
        aliases=["-m"],
        type=types.model_name,
        metavar="NAME",
        scope=MODEL_SHAPE,
    )
    model_args: str | None = flag(
        "extra keyword arguments for timm.create_model (default: those in the weights' config.json)",
        type=types.json_object,
        metavar="JSON",
        scope=MODEL_SHAPE,
    )
    patch_size: int | None = flag(
        "side of a ViT's patches in pixels (default: 16, or a timm model's own)",
        type=types.up_to(16384),
        metavar="N",
        scope=MODEL_SHAPE,
    )
    pretrained: str | None = flag(
        "the weights to load: a checkpoint or weights file, an exported folder, or hf-hub:OWNER/NAME",
        type=types.path,
        metavar="SOURCE",
        scope=Scope.INPUT_PATH,
    )

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained not in (None, "random")


@dataclass(frozen=True)
class PooledEncoderFlags(EncoderFlags):
    pool: str | None = flag(
        "how a ViT's tokens become one feature vector: avg takes the mean of the patches, and token takes the class "
        "token. Weights that specify their pooling replace the default",
        choices=["avg", "token"],
        scope=Scope.FIXED,
    )


@dataclass(frozen=True)
class PluginFlags(Section):
    title = "your own code"

    plugin: tuple[str, ...] = flag(
        "a Python file to import first, which adds your own model, method, task, optimiser or reader. Repeat the flag "
        "for several files",
        (),
        type=os.path.abspath,
        action="append",
        metavar="FILE.py",
        scope=Scope.MACHINE,  # so that no checkpoint can name code to run
    )


@dataclass(frozen=True)
class TaskFlags(Section):
    title = "task (a flag that belongs to another task is an error)"

    task: str = flag(
        "what the model predicts: classify, multilabel, regress, segment or depth",
        "classify",
        type=str.lower,
        scope=Scope.FIXED,
    )


@dataclass(frozen=True)
class DeviceFlags(Section):
    title = "hardware"

    device: str = flag("the device to compute on", "auto", choices=["auto", "cuda", "mps", "cpu"], scope=Scope.MACHINE)
    precision: str = flag(
        "floating-point precision. auto chooses bf16 on GPUs and CPUs that support it in hardware, fp16 on older "
        "GPUs, and fp32 elsewhere",
        "auto",
        choices=["auto", "bf16", "fp16", "fp32"],
        scope=Scope.MACHINE,
    )


@dataclass(frozen=True)
class ModelSettings(Section):
    """Of any program that builds a model."""

    encoder: EncoderFlags = EncoderFlags()
    images: ImageFlags = ImageFlags()
    plugins: PluginFlags = PluginFlags()
