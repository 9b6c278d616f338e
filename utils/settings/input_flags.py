"""The sections that describe data, images and an encoder. Scripts and tools share them."""

import os
from dataclasses import dataclass

from selfsight.utils.errors import UserError
from selfsight.utils.settings import types
from selfsight.utils.settings.declaration import Scope, Section, flag, switch

MODEL_SHAPE = Scope.MODEL_INPUT | Scope.FIXED
TABLE = "a table as --root (a column is given by its heading, or by its number from 1)"


@dataclass(frozen=True)
class RootFlags(Section):
    title = "data"

    root: str | None = flag(
        "a folder of images, a list file or tar shards", type=types.path, metavar="PATH", scope=Scope.INPUT_PATH
    )
    image_column: str | None = flag(
        "paths, or ids without a suffix (default: the first with an image's suffix)", metavar="COLUMN", title=TABLE
    )
    label_column: tuple[str, ...] = flag(
        "the labels; several for multilabel and regress (default: 'label', or the only other)",
        (),
        nargs="+",
        metavar="COLUMN",
        title=TABLE,
    )
    split_column: str | None = flag(
        "train, val or test (default: 'split', 'subset', 'is_valid' and the like)", metavar="COLUMN", title=TABLE
    )
    group_column: str | None = flag(
        "such as a patient's id: no split parts a group; none for off (default: 'patient_id' and the like)",
        metavar="COLUMN",
        title=TABLE,
    )
    image_root: str | None = flag(
        "where its paths start (default: beside it, or below)",
        type=types.path,
        metavar="DIR",
        scope=Scope.INPUT_PATH,
        title=TABLE,
    )


@dataclass(frozen=True)
class SplitFlags(RootFlags):
    val_root: str | None = flag(
        "validation data kept elsewhere", type=types.path, metavar="PATH", scope=Scope.INPUT_PATH
    )


@dataclass(frozen=True)
class ViewFlags(Section):
    """From a file's pixels to the part of them that a model sees."""

    title = "images (what the weights say comes before these defaults, and then what a built-in data set says)"

    img_dim: int = flag("channels", 3, type=types.up_to(4096), metavar="N", scope=MODEL_SHAPE)
    value_range: tuple[float, ...] | None = flag(
        "stored values that map to 0 and 1, for all channels or for each in turn "
        "(default: all that a file's bits hold, or 0 1 for floats; measured if that suits the training images badly)",
        type=types.real,
        nargs="+",
        metavar="LO HI",
        scope=Scope.MODEL_INPUT,
    )
    decoding: str = flag(
        "strict goes by a file's header, and refuses bands whose meaning is in doubt; plain goes by its type alone",
        "strict",
        choices=["strict", "plain"],
        scope=Scope.MODEL_INPUT,
    )
    bands: tuple[int, ...] | None = flag(
        "take these of a file's bands, counted from 1, in this order (default: all)",
        type=types.up_to(65535),
        nargs="+",
        metavar="N",
        scope=MODEL_SHAPE,
    )
    img_size: tuple[int, ...] = flag(
        "one side, or height and width", (224,), type=types.up_to(16384), nargs="+", metavar="N", scope=MODEL_SHAPE
    )
    crop_pct: float = flag(
        "of each side, what evaluation keeps; your own labelled images get 1",
        0.875,
        type=types.positive_fraction,
        metavar="X",
        scope=Scope.MODEL_INPUT,
    )
    crop_mode: str = flag(
        "fit an image by cutting off its longer side, or by changing its aspect ratio, as for your own labelled images",
        "center",
        choices=["center", "squash"],
        scope=Scope.MODEL_INPUT,
    )
    interpolation: str = flag(
        "resizing filter", "bicubic", choices=["bicubic", "bilinear", "nearest"], scope=Scope.MODEL_INPUT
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
        "subtracted: one, or one per channel",
        (0.485, 0.456, 0.406),
        type=types.real,
        nargs="+",
        metavar="X",
        scope=Scope.MODEL_INPUT,
    )
    std: tuple[float, ...] = flag(
        "divisor: one, or one per channel",
        (0.229, 0.224, 0.225),
        type=types.positive,
        nargs="+",
        metavar="X",
        scope=Scope.MODEL_INPUT,
    )


@dataclass(frozen=True)
class CropFlags(Section):
    title = "augmentation (with your own labelled images, the defaults are --hflip 0, and --crop_min 0.6 or more)"

    crop_min: float = flag(
        "least fraction of the area in a random crop. At 1 no crop is random, and --crop_mode fits the image",
        0.08,
        type=types.positive_fraction,
        metavar="X",
    )
    hflip: float = flag("chance of a left-right flip", 0.5, type=types.fraction, metavar="X")
    vflip: float | None = flag(
        "chance of an up-down flip; 0.5 if X is left out (default: none)",
        type=types.fraction,
        nargs="?",
        const=0.5,
        metavar="X",
    )
    rot90: bool = switch("turn each view by a random multiple of 90 degrees")


@dataclass(frozen=True)
class EncoderFlags(Section):
    title = "model"

    model: str = flag(
        "vit_nano, vit_t, vit_s, vit_b, vit_l, vit_h, moco_vit_small, moco_vit_base, moco_vit_conv_small, "
        "moco_vit_conv_base, data2vec_vit_nano (or _s, _b, _l, _h) or a timm name (default: the weights', else vit_t)",
        aliases=["-m"],
        type=types.model_name,
        metavar="NAME",
        scope=MODEL_SHAPE,
    )
    model_args: str | None = flag(
        "further keywords for timm.create_model (default: those in the weights' config.json)",
        type=types.json_object,
        metavar="JSON",
        scope=MODEL_SHAPE,
    )
    patch_size: int | None = flag(
        "side of a ViT's patches; a timm name has its own (default: 16)",
        type=types.up_to(16384),
        metavar="N",
        scope=MODEL_SHAPE,
    )
    pretrained: str | None = flag(
        "weights: a file, an export or hf-hub:OWNER/NAME", type=types.path, metavar="SOURCE", scope=Scope.INPUT_PATH
    )

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained not in (None, "random")


@dataclass(frozen=True)
class PooledEncoderFlags(EncoderFlags):
    pool: str | None = flag(
        "a ViT's output: the mean of its patches, or its class token. Weights that pool keep their way",
        choices=["avg", "token"],
        scope=Scope.FIXED,
    )


@dataclass(frozen=True)
class PluginFlags(Section):
    title = "your own code"

    plugin: tuple[str, ...] = flag(
        "import this file first, for a model, method, task, optimiser or reader of your own; may be given again",
        (),
        type=os.path.abspath,
        action="append",
        metavar="FILE.py",
        scope=Scope.MACHINE,  # so that no checkpoint can name code to run
    )


@dataclass(frozen=True)
class TaskFlags(Section):
    title = "task (a flag of another task is an error)"

    task: str = flag("classify, multilabel, regress, segment or depth", "classify", type=str.lower, scope=Scope.FIXED)


@dataclass(frozen=True)
class DeviceFlags(Section):
    title = "hardware"

    device: str = flag("where to compute", "auto", choices=["auto", "cuda", "mps", "cpu"], scope=Scope.MACHINE)
    precision: str = flag(
        "auto is bf16 on GPUs and CPUs that have it in hardware, fp16 on older GPUs and fp32 elsewhere",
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
