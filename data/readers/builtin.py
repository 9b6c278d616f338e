"""The data sets that have a name: the bundled sample, and those that torchvision downloads."""

from pathlib import Path
from typing import Any

import numpy as np

from selfsight.data.sets.image_set import ArrayImages, ImageSet, Splits
from selfsight.data.sets.targets import ClassLabels
from selfsight.utils.cache import cache_folder
from selfsight.utils.errors import UserError
from selfsight.utils.paths import ROOT

SAMPLE_FILE = ROOT / "data" / "sample" / "fashion_mnist.npz"

_FASHION = {"img_size": [28], "img_dim": 1, "patch_size": 7, "mean": [0.286], "std": [0.353], "crop_pct": 1.0}
_CIFAR = {"img_size": [32], "img_dim": 3, "patch_size": 4, "crop_pct": 1.0}
BUILT_IN: dict[str, dict[str, Any]] = {  # name: the flag values that suit it
    "sample": _FASHION,
    "fashion_mnist": _FASHION,
    "cifar10": _CIFAR | {"mean": [0.4914, 0.4822, 0.4465], "std": [0.247, 0.2435, 0.2616]},
    "cifar100": _CIFAR | {"mean": [0.5071, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2762]},
}
DOWNLOADS = ("cifar-10-*", "cifar-100-*", "FashionMNIST")


def is_download_folder(name: str, root: str) -> bool:
    """Whether `root` can be meant as the place of this built-in set, and not as the user's own images."""
    folder = Path(root)
    if name == "sample" or folder.is_file():
        return False
    return not any(folder.glob("*")) or any(any(folder.glob(pattern)) for pattern in DOWNLOADS)


def open_built_in(name: str, root: str | None = None) -> Splits:
    if name != "sample":
        folder = Path(root) if root else cache_folder() / "datasets"
        return Splits(*(_download(name, folder, split) for split in ("train", "val")))
    with np.load(SAMPLE_FILE) as arrays:
        sets = [
            _image_set(f"sample/{split}", arrays[f"{split}_images"], arrays[f"{split}_labels"], arrays["classes"])
            for split in ("train", "val")
        ]
    return Splits(*sets)


def _download(name: str, folder: Path, split: str) -> ImageSet:
    from torchvision import datasets

    kind = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100, "fashion_mnist": datasets.FashionMNIST}[name]
    try:
        dataset = kind(str(folder), train=split == "train", download=True)
    except (OSError, RuntimeError, EOFError) as error:
        if name == "fashion_mnist":
            files = ", ".join(file for file, _ in kind.resources)
            where = f"{files} from {kind.mirrors[0]} into {folder / 'FashionMNIST' / 'raw'}"
        else:
            where = f"{kind.url} into {folder}"
        raise UserError(
            f"{name} could not be downloaded ({str(error).strip().splitlines()[-1]}). Put {where} and run this again, "
            "or use --dataset sample, which needs no network."
        ) from None
    return _image_set(f"{name}/{split}", np.asarray(dataset.data), np.asarray(dataset.targets), dataset.classes)


def _image_set(title: str, pixels: np.ndarray, labels: np.ndarray, classes: Any) -> ImageSet:
    source = ArrayImages(title, pixels[..., None] if pixels.ndim == 3 else pixels)
    return ImageSet(source, np.arange(len(pixels)), ClassLabels(labels.astype(np.int32), tuple(map(str, classes))))
