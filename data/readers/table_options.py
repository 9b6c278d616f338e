"""What a command says about the columns of a table, and the headings that are understood without being named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from selfsight.utils.errors import UserError

IMAGE_HEADINGS = (
    "path",
    "image_path",
    "file_name",
    "filename",
    "file",
    "image",
    "image_name",
    "image_id",
    "isic_id",
    "id_code",
    "id",
)
LABEL_HEADINGS = {
    "label",
    "labels",
    "class",
    "category",
    "target",
    "y",
    "class_id",
    "class_name",
    "classname",
    "choice",
}
COUNTER_HEADINGS = {"id", "index", "idx", "no", "nr", "#", "row", "unnamed:_0"}
SPLIT_HEADINGS = {"split", "subset", "set", "partition", "is_valid", "is_train"}
GROUP_WORDS = ("patient", "subject", "case", "study", "lesion", "scene", "sequence", "video", "group")  # widest first
GROUP_HEADING = re.compile(rf"({'|'.join(GROUP_WORDS)})_?(id|name)?")
GROUP_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|sub|case)[_-]?\d+)/", re.IGNORECASE)
TRAIN, VAL, TEST = range(3)
TRAIN_ONLY = 3  # a training image that cross-validation does not score, as it is no fair sample
TRAIN_NAMES = ("train", "training")  # of folders
VAL_NAMES, TEST_NAMES = ("val", "valid", "validation", "dev", "eval"), ("test", "testing")
SPLITS = {"train": TRAIN, "training": TRAIN, "train_only": TRAIN_ONLY, "test": TEST, "testing": TEST}
SPLITS |= dict.fromkeys(VAL_NAMES, VAL)
NO, YES = ("false", "0", "no"), ("true", "1", "yes")
SPLITS_BY_HEADING = {
    "is_valid": dict.fromkeys(NO, TRAIN) | dict.fromkeys(YES, VAL),
    "is_train": dict.fromkeys(NO, VAL) | dict.fromkeys(YES, TRAIN),
}


class LabelError(UserError):
    """The images of a table are clear, and its labels are not."""


class SeveralColumns(LabelError):
    """Nothing says which of them holds the labels."""


@dataclass(frozen=True)
class TableOptions:
    image_column: str | None = None
    label_column: Sequence[str] = ()
    split_column: str | None = None
    group_column: str | None = None
    image_root: str | None = None
    holds: str = "class"  # what the labels are: class, labels, numbers, mask, depth, or none
    forgives: type[LabelError] | None = None  # such faults leave the images without labels, and are no error
    needs_targets: bool = False  # so a table or an annotation file in a folder is read in place of the folder

    @property
    def is_ungrouped(self) -> bool:
        return (self.group_column or "").lower() == "none"


def split_named_in(path: str) -> str | None:
    """The last word of it that names a split, as in train2017 or ISIC_Validation_Input."""
    words = map(str.lower, reversed(re.findall("[A-Z]?[a-z]+|[A-Z]+", path)))
    return next((word for word in words if word in SPLITS), None)


def plain_heading(heading: str) -> str:
    return "_".join(heading.lower().split())


def find_column(wanted: str, flag: str, headings: Sequence[str], width: int) -> int:
    """By its heading, or by its number from 1."""
    found = [column for column, heading in enumerate(headings) if plain_heading(heading) == plain_heading(wanted)]
    if len(found) == 1:
        return found[0]
    if not found and wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    has = f"has {', '.join(filter(None, headings))}" if headings else "has no header"
    problem = "two columns" if found else "no column"
    raise UserError(
        f"--{flag} {wanted} names {problem}: the table {has}. Give a heading, or a number from 1 to {width}."
    )
