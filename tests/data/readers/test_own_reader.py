"""The reader that docs/extending.md prints works as a plugin."""

import json
import re

import pytest
from image_files import make
from running import NANO, ROOT, checkpoint, refused, run

from selfsight.data.readers import READERS
from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.utils.setup.plugins import import_plugin


@pytest.fixture
def plugin(tmp_path):
    section = (ROOT / "docs" / "extending.md").read_text().partition("## A reader")[2]
    (tmp_path / "json_labels.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    yield tmp_path / "json_labels.py"
    READERS.pop("json", None)


def test_the_scripts_and_the_tools_read_through_it(plugin, clothes, tmp_path):
    labels = {str(path): path.parent.name for path in sorted(clothes.glob("train/*/*"))}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    data = f"--root {tmp_path}/labels.json --num_workers 0"
    assert "Convert it" in refused("check_data", data)
    data += f" --plugin {plugin}"
    assert "65 images in 5 classes" in run("check_data", data)
    assert "65 images" in run("pack", f"{data} --output {tmp_path}/pack")
    flags = f"{data} {NANO} --img_size 16 --batch_size 16 -accu 1 --max_epoch 1 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/pretrain")
    for script in ("lincls", "finetune"):
        run(script, f"{flags}/{script} --pretrained {tmp_path}/pretrain/encoder")
        assert list(checkpoint(tmp_path / script)["classes"]) == sorted(set(labels.values()))
    run("predict", f"{data} --pretrained {tmp_path}/lincls/checkpoint_best.pth --output {tmp_path}/predicted.csv")
    assert [line.split(",")[0] for line in (tmp_path / "predicted.csv").read_text().splitlines()[1:]] == list(labels)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("class", [3, None], [3]),
        ("labels", [["rust", "mould"], []], [[1, 1], [0, 0]]),
        ("numbers", [1.5, 2], [[1.5], [2]]),
        ("mask", ["one.png", "zero.png"], [1, 0]),
    ],
)
def test_it_serves_every_kind_of_target(kind, values, expected, plugin, tmp_path):
    import_plugin(plugin)
    make(tmp_path, "zero.png", "one.png", "a.png", "b.png")
    (tmp_path / "labels.json").write_text(json.dumps(dict(zip(["a.png", "b.png"], values, strict=True))))
    train = open_splits(str(tmp_path / "labels.json"), table=TableOptions(holds=kind)).train
    assert train.targets.sample().tolist() == expected
