"""Parquet data sets."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from label_cases import CASES
from PIL import Image
from running import NANO, refused, run

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions


def as_cell(value, path=None):
    stream = io.BytesIO()
    Image.fromarray(np.full((16, 16), value, np.uint8)).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": path}


def write_parquet(path, values, names=("zebra", "ant", "cat"), **columns):
    """As the datasets library writes it."""
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"image": [as_cell(value, f"{value}.png" if value % 2 else None) for value in values], **columns})
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path, row_group_size=3)


def test_parquet_is_packed_with_its_splits_and_class_names(tmp_path):
    root, parts = tmp_path / "hub", {"train-0": range(7), "train-1": range(7, 12), "validation-0": range(20, 24)}
    for name, values in parts.items():
        write_parquet(root / "data" / f"{name}.parquet", values, label=[value % 3 for value in values])
    write_parquet(root / "data" / "test-0.parquet", range(30, 32), label=[-1, -1])
    for place in (root, root / "data" / "train-0.parquet"):
        assert f"tools.pack --root {place}" in refused("pretrain", f"--root {place} {NANO} --output_dir {tmp_path}/run")
    run("pack", f"--root {root} --output {tmp_path}/pack --num_workers 2")
    splits = open_splits(str(tmp_path / "pack"))
    for images, values in ((splits.train, range(12)), (splits.val, range(20, 24))):
        assert [images.decode(item).pixels[0, 0, 0] for item in range(len(images))] == list(values)
        assert [images.classes[label] for label in images.labels] == [("zebra", "ant", "cat")[n % 3] for n in values]

    write_parquet(root / "data" / "train-2.parquet", [1], names=("ant", "zebra"), label=[0])
    assert "differ in their columns or classes" in refused("pack", f"--root {root} --output {tmp_path}/other")
    (root / "data" / "train-2.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS" in refused("pack", f"--root {root} --output {tmp_path}/other")


def test_parquet_is_split_by_its_column_and_patients_are_pointed_out(tmp_path):
    splits = ["train", "val", "train", "test", "Validation", "train"]
    write_parquet(tmp_path / "a.parquet", range(6), label=[0, 1, -1, 0, 2, 1], split=splits)
    run("pack", f"--root {tmp_path}/a.parquet --output {tmp_path}/a --num_workers 0")
    packed = open_splits(str(tmp_path / "a"))
    for images, expected in ((packed.train, {0: "zebra", 5: "ant"}), (packed.val, {1: "ant", 4: "cat"})):
        found = {images.decode(n).pixels[0, 0, 0]: images.classes[images.labels[n]] for n in range(len(images))}
        assert found == expected
    write_parquet(tmp_path / "b.parquet", range(2), label=[0, 1], patient_id=[7, 7])
    assert "group, taken from patient_id" in run("pack", f"--root {tmp_path}/b.parquet --output {tmp_path}/b")


def test_masks_and_groups_of_parquet_and_of_a_table_survive_packing(tmp_path):
    write_parquet(tmp_path / "a.parquet", range(6), annotation=[as_cell(n % 2) for n in range(6)], site=[*"aabbcc"])
    run("pack", f"--root {tmp_path}/a.parquet --output {tmp_path}/pack --group_column site --num_workers 0")
    images = open_splits(str(tmp_path / "pack"), table=TableOptions(holds="mask")).train
    assert [images.targets.read(item)[0, 0] for item in range(6)] == [0, 1] * 3

    for number in range(6):
        (tmp_path / f"{number}.png").write_bytes(as_cell(number)["bytes"])
    (tmp_path / "a.csv").write_text("path,label,site\n" + "".join(f"{n}.png,cat,{n // 2}\n" for n in range(6)))
    run("pack", f"--root {tmp_path}/a.csv --output {tmp_path}/listed --group_column site --num_workers 2")
    for groups in (images.groups, open_splits(str(tmp_path / "listed")).train.groups):
        assert (groups[::2] == groups[1::2]).all() and len(set(groups)) == 3


def test_parquet_follows_the_rules_of_a_table(tmp_path):
    flags = f"--root {tmp_path}/a.parquet --output {tmp_path}/pack --num_workers 0"
    write_parquet(tmp_path / "a.parquet", range(2), label=["cat", "Cat"])
    assert "row 2: the labels 'cat' and 'Cat' differ only in letter case" in refused("pack", flags)
    write_parquet(tmp_path / "a.parquet", range(2), label=[0, 1], split=["train", "fold 2"])
    assert "row 2: 'fold 2' is not the name of a split" in refused("pack", flags)
    write_parquet(tmp_path / "a.parquet", range(3), label=["10", "2", "2"], site=["007", "7", "8"])
    run("pack", f"{flags} --group_column site")
    packed = open_splits(str(tmp_path / "pack")).train
    assert packed.labels.tolist() == [10, 2, 2] and packed.groups[0] == packed.groups[1] != packed.groups[2]


def test_a_part_of_a_download_is_refused_and_unlabelled_rows_and_numbers_are_packed(tmp_path):
    write_parquet(tmp_path / "train-00000-of-00004.parquet", range(2), label=[0, 1])
    assert "only 1 of the 4" in refused("pack", f"--root {tmp_path}/train-00000-of-00004.parquet --output {tmp_path}/a")
    CASES["parquet_part_labelled"](tmp_path / "part")
    run("pack", f"--root {tmp_path}/part --output {tmp_path}/b --num_workers 0")
    train = open_splits(str(tmp_path / "b")).train
    assert (len(train), len(train.unlabelled_rows), train.classes) == (8, 12, ("rust", "mould"))
    write_parquet(tmp_path / "c.parquet", range(2), weight=[1.5, None])
    run("pack", f"--root {tmp_path}/c.parquet --label_column weight --output {tmp_path}/c --num_workers 0")
    numbers = open_splits(str(tmp_path / "c"), table=TableOptions(holds="numbers")).train.targets.sample()
    np.testing.assert_equal(numbers, [[1.5], [np.nan]])
