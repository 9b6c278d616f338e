"""The manual's commands run in its order, on small images and for one epoch."""

import glob
import importlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from running import ROOT, run
from test_manual import example

from selfsight.scripts.quickstart import class_names, fill_in

PAGES = ["../README", "few_labels", "data", "pretraining", "finetuning", "tasks", "weights", "extending", "runs"]
PAGES += ["clusters", "benchmarks", "flags"]
SHORTER = {
    "pretrain": "--max_epoch 1 --batch_size 8 -accu 1 --img_size 32 --knn_images 0",
    "finetune": "--max_epoch 1 --batch_size 8 -accu 1 --img_size 32 --folds 0",
    "lincls": "--max_epoch 1",
}
WITHOUT_WORKERS = ("export", "compare")


def commands(*, are_marked):
    """(script, words), each once. Those of a marked block need a GPU or a cluster."""
    found = []
    for page in PAGES:
        for block in re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL):
            for line in block.replace("\\\n", "").splitlines() if block.startswith("# Needs") == are_marked else ():
                # tests/benchmarks and tests/scripts have the other programs.
                if command := re.search(r"(?:main_(\w+)\.py|-m tools\.(\w+)) (.*)", line):
                    found.append((command[1] or command[2], command[3]))
    return list(dict.fromkeys(found))


def write_inputs(clothes, sample):
    shutil.copytree(clothes, "IMAGES")
    shutil.copytree(clothes / "val" / "bag", "NEW_IMAGES")
    for folder in ("UNLABELLED", "TILES", "SCENES/images", "SCENES/masks"):
        Path(folder).mkdir(parents=True)
    for item in range(1000, 1160):
        Image.fromarray(sample.train.decode(item).pixels[..., 0]).save(f"UNLABELLED/{item}.png")
    rows = ["path,Effusion,Edema"]
    for item in range(40):
        grey = sample.train.decode(item).pixels[..., 0]
        tifffile.imwrite(f"TILES/{item}.tif", np.stack([grey * np.uint16(11)] * 8), photometric="minisblack")
        Image.fromarray(grey).save(f"SCENES/images/{item}.png")
        Image.fromarray(np.uint8(grey > 60)).save(f"SCENES/masks/{item}.png")
        rows.append(f"SCENES/images/{item}.png,{item % 2},{item // 2 % 2}")
    Path("findings.csv").write_text("\n".join(rows))
    Path("wide.py").write_text(example("extending.md", "def resnet_wide8"))


def test_every_command_runs(clothes, sample, pretrained, tmp_path, monkeypatch):
    assert {page.stem for page in (ROOT / "docs").glob("*.md")} == set(PAGES[1:])
    monkeypatch.chdir(tmp_path)
    write_inputs(clothes, sample)
    for script, words in commands(are_marked=False):
        words = words.replace("hf-hub:facebook/dinov2-small", f"{pretrained}/encoder")
        words = words.replace("runs/*", shlex.join(sorted(glob.glob("runs/*"))))
        shorter = "" if "--eval" in words else SHORTER.get(script, "")
        run(script, f"{words} {shorter} {'' if script in WITHOUT_WORKERS else '--num_workers 0'}")
        if words.endswith("--output to_label.csv"):
            fill_in("to_label.csv", "to_label.csv", class_names(sample.train))
    results = ("model.onnx", "more.csv", "predicted_masks/classes.txt", "runs/mask_probe", "top.csv", "curves.png")
    assert all(Path(name).exists() for name in results)


@pytest.mark.parametrize(("script", "words"), commands(are_marked=True))
def test_a_command_for_gpus_has_flags_and_recipes_that_exist(script, words):
    sources = importlib.import_module(f"selfsight.main_{script}").build_parser().parse(shlex.split(words))
    assert Path(sources["root"]).name == "IMAGES"
