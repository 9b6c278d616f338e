"""tools.check_data."""

import shutil

import numpy as np
import pytest
from PIL import Image
from running import run


def test_check_data(clothes, tmp_path, capsys):
    from selfsight.tools.check_data import main

    root = shutil.copytree(clothes, tmp_path / "data")
    pixels = np.array([np.asarray(Image.open(path)) for path in root.glob("train/*/*")]) / 255
    printed = run("check_data", f"--root {root}")
    assert f"--img_dim 1 --mean {pixels.mean():.4g} --std {pixels.std():.4g}" in printed
    for words in (
        "13  sandal",
        "28 × 28 (65)",
        "uint8 values: 0 to 255",
        "val with a copy in train: 0",
        "Every image is readable",
    ):
        assert words in printed

    original = min((root / "train" / "bag").iterdir())
    Image.open(original).save(root / "val" / "boot" / "copy.bmp")
    (root / "train" / "dress" / "half.png").write_bytes(original.read_bytes()[:200])
    with pytest.raises(SystemExit, match="1"):
        main(["--root", str(root)])
    printed = capsys.readouterr().out
    assert f"{original} = {root}/val/boot/copy.bmp" in printed and f"unreadable: {root}/train/dress/half.png" in printed
