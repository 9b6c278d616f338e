"""Names stay text in the log, and a long pass says how far it has got."""

import itertools
import json
import re
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from running import refused, run

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.utils.log import log, start_log

FORGED = " * Acc@1 100.000"


def messages(printed):
    return [line.split("] ", 1)[1] for line in printed.splitlines()]


@pytest.mark.parametrize("mark", ["\n", "\r\n", "\x0b", "\x85", "\u2028"])
def test_no_name_begins_a_line_of_the_log(mark, capsys):
    start_log()
    for write in (log.info, log.warning, log.error):
        write(f"bag{mark}{FORGED}")
    found = messages("".join(capsys.readouterr()))
    assert found[0] == f"bag{ascii(mark)[1:-1]}{FORGED}" and found[1].endswith(found[0])
    assert sum(FORGED in line for line in found) == 3 and not any(line.startswith(FORGED) for line in found)


def test_a_class_with_a_newline_is_shown_as_it_is_written(clothes, tmp_path):
    root = shutil.copytree(clothes / "val", tmp_path / "data")
    (root / "bag").rename(root / f"bag\n{FORGED}")
    printed = run("check_data", f"--root {root} --num_workers 0")
    assert f"bag\\n{FORGED}" in printed and not any(line.startswith(FORGED) for line in messages(printed))


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/{}.png", "masks/{}.png"), ("{}.jpg", "{}_mask.png"), ("images/{}_0000.png", "masks/{}.png")],
)
def test_a_file_with_a_newline_gets_its_own_mask(image, mask, tmp_path):
    stems = ["a\n1", "a\n2", "b\n3"]
    for number, stem in enumerate(stems):
        photo = np.random.default_rng(0).integers(0, 255, (16, 16), np.uint8)
        for name, pixels in ((image, photo), (mask, np.full_like(photo, number))):
            (path := tmp_path / name.format(stem)).parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(path)
    train = open_splits(str(tmp_path), table=TableOptions(holds="mask")).train
    found = {train.name(item): train.targets.read(item).max() for item in range(len(train))}
    assert found == {str(tmp_path / image.format(stem)): number for number, stem in enumerate(stems)}


def test_a_shards_member_with_a_newline_gets_its_mask(tmp_path):
    with tarfile.open(tmp_path / "data.tar", "w") as shard:
        for name, value in (("a\n1.png", 90), ("a\n1.mask.png", 1)):
            Image.new("L", (4, 4), value).save(tmp_path / "file", "PNG")
            shard.add(tmp_path / "file", name)
    train = open_splits(str(tmp_path / "data.tar"), table=TableOptions(holds="mask")).train
    assert len(train) == 1 and train.targets.read(0).min() == 1


def test_a_pack_does_not_make_two_classes_of_a_name_with_a_newline(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    shape = {"id": 1, "image_id": 1, "category_id": 1, "segmentation": [[0, 0, 6, 0, 6, 6]]}
    image, category = {"id": 1, "file_name": "a.png", "height": 8, "width": 8}, {"id": 1, "name": "rust\nspot"}
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": [image], "annotations": [shape], "categories": [category]})
    )
    assert "has a line break" in refused(
        "pack", f"--task segment --root {tmp_path}/coco.json --output {tmp_path}/pack --num_workers 0"
    )


@pytest.mark.parametrize(
    ("script", "flags", "label"),
    [("finetune", "--eval --output_dir {}", "evaluation"), ("predict", "--output {}/a.csv", "predicting")],
)
def test_a_long_pass_prints_its_progress_and_the_time_left(
    script, flags, label, finetuned, clothes, tmp_path, monkeypatch
):
    flags = f"{flags} --pretrained {finetuned}/checkpoint_best.pth --root {clothes}/val --batch_size 5 --num_workers 0"
    clock = itertools.count(step=20)  # so a batch takes 20 s
    monkeypatch.setattr("selfsight.utils.log.time", SimpleNamespace(monotonic=lambda: next(clock)), raising=False)
    printed = run(script, flags.format(tmp_path))
    assert re.findall(f"{label}  (.*)", printed) == [
        "10/25  0.25 images/s  eta 0:01:00",
        "20/25  0.25 images/s  eta 0:00:20",
    ]
