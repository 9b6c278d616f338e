"""Rebuild data/sample/fashion_mnist.npz from the four original files: python scripts/make_sample.py FOLDER"""

import gzip
import sys
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import FashionMNIST


def main(folder: Path) -> None:
    arrays: dict[str, Any] = {"classes": np.array(FashionMNIST.classes)}
    for split, prefix, per_class in (("train", "train", 600), ("val", "t10k", 100)):
        images = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        labels = np.frombuffer(gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:], np.uint8)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays[f"{split}_images"] = np.frombuffer(images[16:], np.uint8).reshape(-1, 28, 28)[chosen]
        arrays[f"{split}_labels"] = labels[chosen]
    np.savez_compressed(Path(__file__).resolve().parents[1] / "data" / "sample" / "fashion_mnist.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
