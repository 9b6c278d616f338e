"""Tables and layouts as they come."""

import json

import numpy as np
import pytest
from image_files import contents, make, png, shard
from PIL import Image
from running import NANO, attempt, checkpoint, metrics, refused, run

from selfsight.data.readers.layouts import open_everything, open_splits
from selfsight.data.readers.table_options import LabelError, TableOptions
from selfsight.data.sets.targets import TargetOptions
from selfsight.utils.errors import UserError

FOUR = [f"a{number}.png" for number in range(4)]


def table(root, text, folder="", name="train.csv", **options):
    make(root, *(folder + name for name in FOUR))
    (root / name).write_text(text)
    separator = TargetOptions(options.pop("separator", None))
    return open_splits(str(root / name), table=TableOptions(**options), target_options=separator)


@pytest.mark.parametrize(
    ("folder", "text", "options"),
    [
        ("train/", "id,label\na0,elm\na1,oak\na2,elm\na3,oak", {}),
        ("train_images/", "image,label\na0.png,elm\na1.png,oak\na2.png,elm\na3.png,oak", {}),
        (
            "part 1/images/",
            "Image Index;Age;Tree\na0.png;1;elm\na1.png;2;oak\na2.png;3;elm\na3.png;4;oak",
            {"label_column": ["tree"]},
        ),
        ("", "a0.png\telm\t0\t1\na1.png\toak\t2\t3\na2.png\telm\t4\t5\na3.png\toak\t6\t7", {"label_column": ["2"]}),
        ("x/", "kind,code\nelm,a0\noak,a1\nelm,a2\noak,a3", {"image_column": "code"}),
    ],
)
def test_ids_and_names_find_their_files(folder, text, options, tmp_path):
    assert contents(table(tmp_path, text, folder, **options).train) == {0: "elm", 1: "oak", 2: "elm", 3: "oak"}


def test_ids_whose_zeros_a_spreadsheet_dropped(tmp_path):
    make(tmp_path, "img/000.png", "img/007.png", "img/010.png", "img/100.png")
    assert contents(table(tmp_path, "id,label\n0,a\n7,b\n10,c\n100,d").train) == {0: "a", 1: "b", 2: "c", 3: "d"}
    assert contents(table(tmp_path, "id,label\n7,a\n010,b").train) == {2: "b"}  # this table has kept its zeros
    make(tmp_path, "img/07.png")
    with pytest.raises(UserError, match=r"7 in .* may mean"):
        table(tmp_path, "id,label\n7,b")


def test_a_name_in_two_folders_needs_the_image_root(tmp_path):
    make(tmp_path, "old/x.png", "old/a0.png")
    with pytest.raises(UserError, match="--image_root"):
        table(tmp_path, "a0.png,x", "new/")
    assert contents(table(tmp_path, "a0.png,x", "new/", image_root=f"{tmp_path}/old").train) == {1: "x"}


def test_a_split_column_splits_and_minus_one_is_unlabelled(tmp_path):
    splits = table(tmp_path, "path,label,is_valid\na0.png,0,False\na1.png,1,False\na2.png,-1,False\na3.png,1,True")
    assert (contents(splits.train), contents(splits.val)) == ({0: "0", 1: "1"}, {3: "1"})
    assert len(table(tmp_path, "path,label\na0.png,0\na1.png,1\na2.png,-1\na3.png,-1", forgives=LabelError).train) == 4
    with pytest.raises(UserError, match="line 3: 'fold 2' is not the name of a split"):
        table(tmp_path, "path,label,split\na0.png,0,Train\na1.png,1,fold 2")


def test_pre_training_needs_no_clear_labels(tmp_path):
    make(tmp_path, *FOUR)
    (tmp_path / "findings.csv").write_text("Path,View,Crack,Dent\n" + "".join(f"{name},front,,1\n" for name in FOUR))
    flags = f"--root {tmp_path}/findings.csv {NANO} --img_size 16 --batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"
    assert "4 training" in run("pretrain", f"{flags} --output_dir {tmp_path}/run")
    assert "--label_column (View, Dent)" in refused("finetune", f"{flags} --output_dir {tmp_path}/tuned")


@pytest.mark.parametrize(
    ("labels", "task"), [("rust rust|mould mould mould|rust", "multilabel"), ("1.5 2 0.25 2", "regress")]
)
def test_labels_that_look_like_no_classes_name_their_task(labels, task, tmp_path):
    table(tmp_path, "".join(f"{name},{label}\n" for name, label in zip(FOUR, labels.split(), strict=True)))
    flags = f"--root {tmp_path}/train.csv --val_root {tmp_path}/train.csv {NANO} --img_size 16 --batch_size 4 -accu 1"
    flags += f" --max_epoch 1 --num_workers 0 --output_dir {tmp_path}/run"
    assert f"--task {task}" in refused("finetune", flags)
    run("finetune", f"{flags} --task classify")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("image,labels\na0.png,b|a\na1.png, b \na2.png,\na3.png,-1", {}, [[1, 1], [0, 1], [-1, -1], [-1, -1]]),
        (
            "image,labels\na0.png,\"['a', 'b']\"\na1.png,['b' 'a']\na2.png,[]\na3.png,NA",
            {},
            [[1, 1], [1, 1], [0, 0], [-1, -1]],
        ),
        (
            '{"image": "a0.png", "labels": ["a", "b"]}\n{"image": "a1.png", "labels": []}',
            {"name": "train.jsonl"},
            [[1, 1], [0, 0]],
        ),
        ("image,tags\na0.png,b a\na1.png,b", {"separator": " "}, [[1, 1], [0, 1]]),
        ("image,a,b\na0.png,,1.0\na1.png,-1.0,0\na2.png,TRUE,false", {}, [[-1, 1], [-1, 0], [1, 0]]),
        ("image,b,view,a\na0.png,1,x,0", {"label_column": ["a", "b"]}, [[0, 1]]),
    ],
)
def test_several_labels(text, options, expected, tmp_path):
    train = table(tmp_path, text, holds="labels", **options).train
    assert train.classes == ("a", "b") and train.targets.sample().tolist() == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1,5|2|-0,25|", [1.5, 2, -0.25, np.nan]),
        ("1.5|2e3|NA|1.234", [1.5, 2000, np.nan, 1.234]),
        ("1,234|0,5", [1.234, 0.5]),
        ("1,234|12", "or a thousands separator"),
        ("1.234|12", "or a thousands separator"),
        ("1,5|2.5", "decimal mark"),
        ("1|5 kg", "line 3: '5 kg' is not a plain number"),
        ("1|1_000", "not a plain number"),
        ("1|inf", "not a plain number"),
    ],
)
def test_numbers(cells, expected, tmp_path):
    text = "path;weight\n" + "".join(f"{name};{cell}\n" for name, cell in zip(FOUR, cells.split("|"), strict=False))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            table(tmp_path, text, holds="numbers")
    else:
        np.testing.assert_array_equal(table(tmp_path, text, holds="numbers").train.targets.sample()[:, 0], expected)


def test_a_held_out_split_keeps_groups_whole_and_is_written(tiny, clothes, tmp_path):
    paths = sorted(clothes.glob("train/*/*"))
    patients = {str(path): number // 3 for number, path in enumerate(paths)}
    rows = "".join(f"{path},{path.parent.name},{patients[str(path)]:0{n % 3}d}\n" for n, path in enumerate(paths))
    (tmp_path / "list.csv").write_text(f"path,finding,Patient ID\n{rows}")
    flags = f"{tiny} {NANO} --root {tmp_path}/list.csv --max_epoch 1 --output_dir {tmp_path}/run --overwrite"
    assert "Groups: 22, by Patient ID" in run("finetune", f"{flags} --folds 0")
    header, *lines = (line.split(",") for line in (tmp_path / "run" / "split.csv").read_text().splitlines())
    train, val = ({patients[path] for path, split in lines if split == name} for name in ("train", "val"))
    held = sum(split == "val" for _, split in lines)
    assert header == ["path", "split"] and len(lines) == 65 and val and not train & val
    assert checkpoint(tmp_path / "run")["data"]["images"] == 65 - held
    run(
        "finetune",
        f"--eval --pretrained {tmp_path}/run/checkpoint_last.pth "
        f"--root {tmp_path}/list.csv --output_dir {tmp_path}/run",
    )
    assert metrics(tmp_path / "run")[-1]["val_images"] == held


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("split", ["", "train/"])
def test_a_metadata_file_gives_the_labels(name, split, tmp_path):
    root, rows = (
        make(tmp_path, f"{split}part_1/a.png", f"{split}part_2/b.png"),
        [("part_1/a.png", "elm"), ("part_2/b.png", "oak")],
    )
    lines = ["file_name,label", *map(",".join, rows)]
    if name.endswith("l"):
        lines = [json.dumps({"file_name": path, "label": label}) for path, label in rows]
    (tmp_path / split / name).write_text("\n".join(lines))
    assert contents(open_splits(root).train) == {0: "elm", 1: "oak"}


def test_a_class_named_train(tmp_path):
    assert contents(open_splits(make(tmp_path, "bus/0.png", "car/0.png", "train/0.png")).train) == {
        0: "bus",
        1: "car",
        2: "train",
    }


@pytest.mark.parametrize("layout", ["shard", "folders", "column", "pack"])
def test_masks_are_targets_and_no_images(layout, tmp_path):
    root = make(tmp_path / "data", "masks/b.png", "masks/a.png", "images/a.png", "images/b.png")
    if layout == "shard":
        root = shard(
            tmp_path / "part.tar", {"a.png": png(2), "a.mask.png": png(1), "b.mask.png": png(0), "b.png": png(3)}
        )
    if layout == "column":
        (root := tmp_path / "data" / "pairs.csv").write_text(
            "mask,image\nmasks/a.png,images/a.png\nmasks/b.png,images/b.png"
        )
    if layout == "pack":
        run("pack", f"--root {root} --output {tmp_path}/pack --num_workers 0")
        root = tmp_path / "pack"
    train = open_splits(str(root), table=TableOptions(holds="mask")).train
    assert [(train.decode(item).pixels.item(), train.targets.read(item).item()) for item in range(2)] == [
        (2, 1),
        (3, 0),
    ]
    if layout != "column":
        assert contents(open_splits(str(root)).train) == contents(open_everything(str(root))) == {2: None, 3: None}


def test_labels_elsewhere_in_a_shard_are_read_or_named(tmp_path):
    assert contents(open_splits(shard(tmp_path / "a.tar", {"s.png": png(0), "s.CLS": b"elm"})).train) == {0: "elm"}
    assert "KEY.json" in open_splits(shard(tmp_path / "b.tar", {"s.png": png(0), "s.json": b"{}"})).train.why_unlabelled
    assert (
        "KEY.output.cls"
        in open_splits(shard(tmp_path / "c.tar", {"s.input.png": png(0), "s.output.cls": b"1"})).train.why_unlabelled
    )


def test_knn_within_a_labelled_validation_set(tiny, clothes, tmp_path):
    run(
        "pretrain",
        f"{tiny} {NANO} --root {clothes}/val/bag --val_root {clothes}/train --batch_size 4 --output_dir {tmp_path}",
    )
    assert metrics(tmp_path)[0]["knn_acc1"] > 20


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("path,Edema,Mass\n,-,-\na0.png,1e+00,n/a\na1.png,0.0,1", ("Edema", "Mass"), [[1, -1], [0, 1]]),
        ("Findings,,\nimage,Edema,Mass\nname,0/1,0/1\na0.png,1,0", ("Edema", "Mass"), [[1, 0]]),
        ("path,Edema\na0.png,1\na1.png,0\na2.png,", ("Edema",), [[1], [0], [-1]]),
    ],
)
def test_columns_of_findings_keep_their_names(text, names, values, tmp_path):
    images = table(tmp_path, text, holds="labels").train
    assert (images.classes, images.targets.sample().tolist()) == (names, values)


def test_what_would_flatter_a_score_is_named(tmp_path):
    paths = [f"patient{number // 2:02d}/study{number % 2}/{number}.png" for number in range(20)]
    make(tmp_path, *paths)
    lines = [f"{path},{number % 2},{'1' * (number % 3 > 0)}\n" for number, path in enumerate(paths)]
    (tmp_path / "a.csv").write_text("Path,Edema,Normal\n" + "".join(lines))
    data = f"--root {tmp_path}/a.csv --task multilabel --num_workers 0"
    flags = f"{data} {NANO} --img_size 16 --config few_labels --max_epoch 1 --overwrite --output_dir {tmp_path}/run"
    checked = run("check_data", data)
    for words in ("Normal: 13 with it, 0 without, 7 unknown", "by folders such as patient00"):
        assert words in checked
    assert "no score for Normal" in run("finetune", f"{flags} --folds 0")
    held = [line for line in (tmp_path / "run" / "split.csv").read_text().splitlines() if line.endswith(",val")]
    assert len(held) == 2 and len({line.split("/")[-3] for line in held}) == 1
    assert checkpoint(tmp_path / "run")["settings"]["crop_min"] == 1

    (tmp_path / "a.csv").write_text("Path,Edema,Normal\n" + "".join(reversed(lines)))
    weights = f"--pretrained {tmp_path}/run/checkpoint_best.pth --output_dir {tmp_path}/run"
    assert "Left out of the 20 validation images: 18 that" in run("finetune", f"{data} --eval {weights}")
    (tmp_path / "a.csv").write_text("Path,Edema,Normal\n" + "".join(lines + lines[3:4]))
    assert "study1/3.png on several lines" in refused("finetune", flags)
    (tmp_path / "a.csv").write_text("path,time\n" + "".join(f"{path},{17e8 + n}\n" for n, path in enumerate(paths * 2)))
    printed = attempt("finetune", f"{flags} --task regress")[1]
    assert "Subtract an offset" in printed and "Copies: 20 training images repeat" in printed


def test_patients_on_both_sides_of_a_given_split_are_named(tmp_path):
    make(tmp_path, *FOUR)
    rows = "a0.png,p1,train,elm\na1.png,p2,train,oak\na2.png,p1,val,elm\na3.png,p3,val,oak"
    (tmp_path / "a.csv").write_text(f"Image,Patient ID,Split,label\n{rows}")
    data = f"--root {tmp_path}/a.csv --num_workers 0"
    probe = f"{data} {NANO} --pretrained random --img_size 16 --batch_size 2 --max_epoch 1 --output_dir {tmp_path}/run"
    for printed in (run("check_data", data), run("lincls", probe)):
        assert (
            "1 further images in val share a group with images in train" in printed
            or "1 from groups that are used" in printed
        )
    assert "share a group" not in run("check_data", f"{data} --group_column none")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["elm", "#N/A", "NA", "?"], ("elm",)),
        (["EU", "NA", "-", "nan"], ("EU", "NA")),
        (["+", "-", "+", ""], ("+", "-")),
        (["['elm']", "elm", "('oak',)", "[]"], ("elm", "oak")),
    ],
)
def test_a_spreadsheets_mark_for_unknown_is_no_class(labels, classes, tmp_path):
    text = "path,label\n" + "".join(f'a{number}.png,"{label}"\n' for number, label in enumerate(labels))
    assert table(tmp_path, text).train.classes == classes


def test_no_row_and_no_heading_alone_chooses_the_columns(tmp_path):
    for text in ("image,age,weight\na0.png,3,\na1.png,4,70", "image,x,y\na0.png,3,1\na1.png,4,2"):
        with pytest.raises(UserError, match="several columns"):
            table(tmp_path, text, holds="numbers")
    assert table(tmp_path, "image,notes,age\na0.png,blurred,3", holds="numbers").train.classes == ("age",)
    text = "image,rust,target,mould\na0.png,1,0,0\na1.png,0,1,1"
    assert table(tmp_path, text, holds="labels").train.classes == ("rust", "target", "mould")
    assert table(tmp_path, "Image,Id\na0.png,w1\na1.png,w2\na2.png,w1").train.classes == ("w1", "w2")
    assert table(tmp_path, "1 a0.png\n0 a1.png").train.labels.tolist() == [1, 0]
    table(tmp_path, "image,label,weight,notes\na0.png,elm,3,\na1.png,oak,4,")
    assert "Not used: weight, notes." in run("check_data", f"--root {tmp_path} --num_workers 0")


def test_cells_of_labels_and_a_row_of_totals(tmp_path):
    text = """image,labels\na0.png,"('rust', 'mould')"\na1.png,#N/A\na2.png,?\na3.png,"{'rust'}\""""
    assert table(tmp_path, text, holds="labels").train.targets.sample().tolist() == [[1, 1], [-1, -1], [-1, -1], [0, 1]]
    with pytest.raises(UserError, match="may mean no label or unknown"):
        table(tmp_path, "image,labels\na0.png,rust\na1.png,-", holds="labels")
    numbers = table(tmp_path, "id,weight\na0,3\na1,4\nTotal,7", holds="numbers").train.targets
    assert numbers.sample().tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("text", "flags", "holds"),
    [
        ("path,label\na0.png,elm\na1.png,\na2.png,oak", "", "class"),
        ("path,labels\na0.png,elm|oak\na1.png,\na2.png,oak", "", "labels"),
        ("path,elm,oak\na0.png,1,\na1.png,0,1\na2.png,0,0", "", "labels"),
        ("path;age;weight\na0.png;3;1,5\na1.png;;2,25\na2.png;5;3", "--label_column age weight", "numbers"),
        ("path,age\na0.png,30\na1.png,\na2.png,5", "", "numbers"),
    ],
)
def test_a_pack_holds_every_kind_of_target_and_the_unlabelled_rows(text, flags, holds, tmp_path):
    (tmp_path / "data").mkdir()
    listed = table(tmp_path / "data", text, holds=holds, label_column=flags.split()[1:]).train
    run("pack", f"--root {tmp_path}/data/train.csv {flags} --output {tmp_path}/pack --num_workers 0")
    packed = open_splits(str(tmp_path / "pack"), table=TableOptions(holds=holds)).train
    np.testing.assert_equal(packed.targets.sample(), listed.targets.sample())
    assert len(open_everything(str(tmp_path / "pack"))) == 3 and len(packed.classes) == len(listed.classes)


def test_masks_that_disagree(tmp_path):
    for split, names in (("train", "sky\nroad"), ("other", "road\nsky")):
        make(tmp_path / split, *(f"images/{number}.png" for number in range(3)))
        (tmp_path / split / "masks").mkdir()
        (tmp_path / split / "classes.txt").write_text(names)
        for number in range(3):
            for folder in ("images", "masks"):
                Image.fromarray(np.uint8([[0, 255]])).save(tmp_path / split / folder / f"{number}.png")
    splits = open_splits(f"{tmp_path}/train", f"{tmp_path}/other", table=TableOptions(holds="mask"))
    assert splits.train.targets.read(0).tolist() == [[0, 1]] and splits.val.targets.read(0).tolist() == [[1, 0]]
    (tmp_path / "train" / "classes.txt").unlink()
    Image.fromarray(np.uint8([[0, 255, 128]])).save(tmp_path / "train" / "masks" / "1.png")
    Image.new("L", (3, 1)).save(tmp_path / "train" / "images" / "1.png")
    with pytest.raises(UserError, match=r"masks/1\.png has 128 too"):
        open_splits(f"{tmp_path}/train", table=TableOptions(holds="mask"))


def test_validation_masks_of_0_and_255_beside_class_indices(tmp_path):
    for split, value in (("train", 1), ("val", 255)):
        make(tmp_path / split, "images/a.png")
        (tmp_path / split / "masks").mkdir()
        for folder in ("images", "masks"):
            Image.fromarray(np.uint8([[0, value]])).save(tmp_path / split / folder / "a.png")
    with pytest.raises(UserError, match=r"val/masks/a\.png .* only 0 and 255"):
        open_splits(str(tmp_path), table=TableOptions(holds="mask"))
    meant = open_splits(str(tmp_path), table=TableOptions(holds="mask"), target_options=TargetOptions(ignore_index=255))
    assert meant.val.targets.read(0).tolist() == [[0, -1]]


@pytest.mark.parametrize(("cell", "words"), [("[0, 1, 0]", "row of"), ("1|1|0", "row of"), ("[a, b]", "quoted")])
def test_cells_that_name_no_labels(cell, words, tmp_path):
    with pytest.raises(UserError, match=words):
        table(tmp_path, f'image,labels\na0.png,"{cell}"', holds="labels")


def test_two_separators_in_one_column(tmp_path):
    text = 'image,labels\na0.png,rust|mould\na1.png,"rust; {}"'
    with pytest.raises(UserError, match="'rust; mould' may be several"):
        table(tmp_path, text.format("mould"), holds="labels")
    assert table(tmp_path, text.format("mild"), holds="labels").train.classes == ("mould", "rust", "rust; mild")
    assert len(table(tmp_path, text.format("mould"), holds="labels", separator="|").train.classes) == 3


@pytest.mark.parametrize("options", [{}, {"label_column": ["weight"]}])
def test_an_unquoted_decimal_comma_is_not_cut_off(options, tmp_path):
    with pytest.raises(UserError, match="line 2: more cells than headings"):
        table(tmp_path, "path,weight\na0.png,3,5\na1.png,2,25", holds="numbers", **options)


def test_files_without_a_suffix_are_found_in_a_subfolder(tmp_path):
    (tmp_path / "dicom").mkdir()
    (tmp_path / "dicom" / "1.2.840.7").write_bytes(b"")
    assert table(tmp_path, "id,label\n1.2.840.7,x").train.name(0) == f"{tmp_path}/dicom/1.2.840.7"
