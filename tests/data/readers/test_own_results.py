"""What a tool has written among the user's images is not read as one of them."""

import shutil

import numpy as np
from running import ROOT, run

from selfsight.data.readers.layouts import open_everything, open_splits
from selfsight.utils.runs.tool_output import ToolOutput

STORED = ROOT / "tests" / "format_1_6427e94"


def test_predict_never_reads_its_own_masks(tmp_path):
    new = shutil.copytree(STORED / "scenes/val/images", tmp_path / "new")
    flags = f"--pretrained {STORED}/stopped/finetune_segment/checkpoint_last.pth --num_workers 0 --root {new}"
    for output in ("pred", "pred", "other"):
        assert "Wrote 10 images" in run("predict", f"{flags} --output {new}/{output} --overwrite")
    assert len(open_everything(f"{new}/pred")) == 10
    shutil.copy(new / "24.png", new / "pred" / "mine.png")
    assert len(open_everything(str(new))) == 11


def test_a_tools_picture_is_neither_an_image_nor_a_class(clothes, tmp_path):
    root = shutil.copytree(clothes / "val", tmp_path / "images")
    for name in ("learnt.png", "pictures/learnt.png"):
        ToolOutput(f"{root}/{name}", overwrite=False, inputs={}).write_picture(np.zeros((8, 8, 3), np.uint8))
    images = open_splits(str(root)).train
    assert (len(images), len(images.classes)) == (25, 5)
