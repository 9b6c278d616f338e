"""Folders, lists, shards and built-in sets: which images, with which labels."""

import gzip
import http.server
import os
import pickle
import shutil
import tarfile
import threading

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from image_files import contents, make, png, shard
from running import NANO, refused, run

from selfsight.data.readers.builtin import open_built_in
from selfsight.data.readers.layouts import open_splits
from selfsight.data.sets.image_set import ArrayImages, ImageSet
from selfsight.data.sets.targets import ClassLabels
from selfsight.utils.errors import UserError


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_splits_are_matched_by_name(val, tmp_path):
    splits = open_splits(
        make(tmp_path, "Train/dog/a.png", "Train/cat/deep/b.png", f"{val}/dog/c.png", "test/cat/d.png")
    )
    assert splits.train.classes == ("cat", "dog") and contents(splits.train) == {0: "dog", 1: "cat"}
    assert contents(splits.val) == {2: "dog"} and splits.val.labels.tolist() == [1]


def test_a_test_folder_validates_only_a_run_of_the_first_edition(tmp_path):
    make(tmp_path / "wrapper" / "set", "train/a/0.png", "train/b/1.png", "test/b/2.png")
    splits, first = open_splits(str(tmp_path)), open_splits(str(tmp_path), first_edition=True)
    assert contents(splits.test) == contents(first.val) == {2: "b"} and splits.val is first.test is None


def test_val_root(tmp_path):
    train = make(tmp_path / "train_here", "a/0.png", "b/1.png")
    assert open_splits(train).val is None
    assert open_splits(train, make(tmp_path / "elsewhere", "b/0.png")).val.labels.tolist() == [1]
    assert "'c'" in open_splits(train, make(tmp_path / "other", "b/0.png", "c/1.png")).val.why_unlabelled


@pytest.mark.parametrize("names", [("0.png", "1.png"), ("x/y/0.png", "x/y/1.png"), ("0.png", "a/1.png")])
def test_images_without_labels(names, tmp_path):
    train = open_splits(make(tmp_path, *names)).train
    assert contents(train) == {0: None, 1: None} and "Labels come from" in train.why_unlabelled


def test_a_flat_val_beside_labelled_train(tmp_path):
    root = make(tmp_path / "data", "train/a/0.png", "train/b/1.png", "val/2.png")
    flags = f"--root {root} {NANO} --img_size 16 --batch_size 2 -accu 1 --max_epoch 1 --output_dir {tmp_path}"
    assert "no k-NN" in run("pretrain", f"{flags}/a")
    assert f"{root}/val has no class folders" in refused("finetune", f"{flags}/b")


def test_links_clutter_and_a_read_only_folder(tmp_path):
    clutter = ["a/._0.png", "a/.DS_Store", "a/Thumbs.db", "__MACOSX/a/0.png", ".ipynb_checkpoints/0.png"]
    root = make(
        tmp_path / "data", "a/0.png", "../outside/1.png", *clutter, "run/pictures/x.png", "run/log.txt", "run/.lock"
    )
    os.symlink(tmp_path / "outside", f"{root}/b")
    for name, target in (("up", root), ("far", tmp_path), ("self", f"{root}/a/self")):
        os.symlink(target, f"{root}/a/{name}")
    os.chmod(root, 0o555)
    before = sorted(os.walk(root))
    train = open_splits(root).train
    assert contents(train) == {0: "a", 1: "b"} and train.classes == ("a", "b") and sorted(os.walk(root)) == before


def test_no_images(tmp_path):
    make(tmp_path, "scan.exr")
    with pytest.raises(UserError, match=r"no images.*\.jpg.*\.tar.*1 \.exr"):
        open_splits(str(tmp_path))


def test_a_listing_is_reused_until_the_folder_changes(tmp_path, monkeypatch):
    root = make(tmp_path / "data", "a/deep/0.png", "b/1.png")
    first = open_splits(root).train
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", None)
        assert contents(open_splits(root).train) == contents(first)
    assert len(pickle.dumps(first.source)) < 1000 and pickle.loads(pickle.dumps(first.source)).name(1) == first.name(1)
    first.source.file.with_suffix(".cut").write_bytes(first.source.file.read_bytes()[:-20])
    first.source.file.with_suffix(".cut").replace(first.source.file)
    assert len(open_splits(root).train) == 2
    shutil.copytree(root, tmp_path / "moved")
    assert open_splits(str(tmp_path / "moved")).train.fingerprint() == first.fingerprint()
    (tmp_path / "data" / "a" / "deep" / "9.png").write_bytes(png(9))
    assert contents(open_splits(root).train) == {0: "a", 9: "a", 1: "b"}
    assert open_splits(root).train.fingerprint() != first.fingerprint()


@pytest.mark.parametrize("damage", [lambda content: content[:-1] + b"x", lambda content: b"", None])
def test_a_listing_with_any_file_damaged_or_gone_is_made_again(damage, tmp_path):
    root = make(tmp_path / "data", "a/0.png", "b/1.png")
    for name in os.listdir(open_splits(root).train.source.file.parent):
        file = open_splits(root).train.source.file.with_name(name)
        content = file.read_bytes()
        file.unlink()
        if damage:
            file.write_bytes(damage(content))
        again = open_splits(root).train
        assert contents(again) == {0: "a", 1: "b"} and again.source.file.parent != file.parent


ENTRIES = [("pics/a b.png", "tabby cat"), ("pics/é,;.png", "dog"), ("pics/c.PNG", "tabby cat")]


@given(
    delimiter=st.sampled_from(",;\t "),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    heading=st.sampled_from([[], ["path{0}label"], ["My images{0}", "", "File{0}Class"], ["My images"], ["sep={0}"]]),
    blank=st.sampled_from([[], [""], ["{0}"], ["  "]]),
    slash=st.sampled_from("/\\"),
    quotes_all=st.booleans(),
    numbers=st.sampled_from([None, ("7", "0"), ("7.0", "00"), ("7.00E+00", "0.000000e+00")]),
)
def test_lists_as_people_save_them(
    tmp_path_factory, delimiter, newline, encoding, heading, blank, slash, quotes_all, numbers
):
    root = tmp_path_factory.mktemp("list")
    make(root, *(path for path, _ in ENTRIES))
    lines = list(heading)
    for path, label in ENTRIES:
        cells = [path.replace("/", slash), numbers[label == "dog"] if numbers else label]
        needs_quotes = [quotes_all or (delimiter in cell and delimiter != " ") for cell in cells]
        lines += ["{0}".join(f'"{c}"' if quoted else c for c, quoted in zip(cells, needs_quotes, strict=True)), *blank]
    (root / "list.csv").write_bytes(newline.join(lines).format(delimiter).encode(encoding))
    train = open_splits(str(root / "list.csv")).train
    assert contents(train) == ({0: "7", 1: "0", 2: "7"} if numbers else {0: "tabby cat", 1: "dog", 2: "tabby cat"})
    assert train.labels.tolist() == ([7, 0, 7] if numbers else [1, 0, 1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.png\nb, c.png\n", {0: None, 1: None}),
        ("b, c.png\na.png\n", {0: None, 1: None}),
        ("path\na.png\n", {0: None}),
        ("label,path\nx,a.png\n", {0: "x"}),
        (",path,width,label\n0,a.png,640,x\n", {0: "x"}),
        ("id;file\n1;a.png\n", {0: None}),
        ("# made by a.png\n a.png , x \n# b.png,y\n", {0: "x"}),
    ],
)
def test_other_lists(text, expected, tmp_path):
    make(tmp_path, "a.png", "b, c.png")
    (tmp_path / "list.txt").write_text(text)
    assert contents(open_splits(str(tmp_path / "list.txt")).train) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a.png\nb.png,1\n", "line 2"),
        (b"a.png,1\nb.png,1,5\n", "line 2: '5'"),
        (b"a.png,1\nb.png,cat\n", "line 2: .* mix class indices with names"),
        (b"a.png,1\nb.png,-2\n", "line 2: -2 is not a valid class index"),
        (b"a.png,cat\nb.png,Cat\n", "line 2: .* letter case"),
        (b"a.png,cat\nb.png,cat.\n", "line 2: .* how they are typed"),
        (b"path,label\na.png,1\nTotal,1\n", "line 3"),
        (b"0,a.png,1\n", "line 1: several columns"),
        (b"a.png,b.png\n", "line 1: this line names two images"),
        (b"a.png,1\n\xe9.png,2\n", "line 2, is not UTF-8"),
        (b"path,label\n", "names no image"),
    ],
)
def test_an_ambiguous_list_names_the_line(content, words, tmp_path):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(UserError, match=words):
        open_splits(str(tmp_path / "list.csv"))


def test_a_long_list_keeps_its_order_and_its_line_numbers(tmp_path):
    lines = [f"{number}.png,{number % 11}" for number in range(40_000)]
    (tmp_path / "list.csv").write_text("\n".join(lines))
    train = open_splits(str(tmp_path / "list.csv")).train
    assert np.array_equal(train.labels, np.arange(40_000) % 11) and train.name(33_333) == f"{tmp_path}/33333.png"
    lines[35_000] = "oops"
    (tmp_path / "list.csv").write_text("\n".join(lines))
    with pytest.raises(UserError, match="line 35001"):
        open_splits(str(tmp_path / "list.csv"))


def test_shards_of_the_webdataset_library(tmp_path):
    for split, numbers in (("train", range(5)), ("val", range(5, 7))):
        with webdataset.ShardWriter(f"{tmp_path}/set-{split}-%04d.tar", maxcount=2, verbose=0) as writer:
            for number in numbers:
                writer.write(
                    {"__key__": f"k{number}", "png": png(number), "cls": number % 3, "mask.png": png(99), "json": {}}
                )
    before = sorted(os.listdir(tmp_path))
    splits = open_splits(str(tmp_path))
    assert contents(splits.train) == {number: str(number % 3) for number in range(5)}
    assert contents(splits.val) == {5: "2", 6: "0"} and sorted(os.listdir(tmp_path)) == before


def test_a_plain_tar_and_its_damaged_forms(tmp_path, monkeypatch):
    make(tmp_path / "set", "train/a/0.png", "train/b/1.v2.png", "val/b/2.png", "train/a/._0.png")
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(tmp_path / "set", "./set")
    splits = open_splits(str(tmp_path / "set.tar"))
    assert (contents(splits.train), contents(splits.val)) == ({0: "a", 1: "b"}, {2: "b"})
    monkeypatch.setattr("selfsight.data.sets.index.STREAMED_FROM_BYTES", 0)
    assert contents(splits.train) == {0: "a", 1: "b"}

    whole = (tmp_path / "set.tar").read_bytes()
    for name in ("packed.tar.gz", "misnamed.tar"):
        (tmp_path / name).write_bytes(gzip.compress(whole))
        with pytest.raises(UserError, match="Unpack it"):
            open_splits(str(tmp_path / name))
    with tarfile.open(tmp_path / "set.tar") as archive:
        last = archive.getmembers()[-1]
    for length in (last.offset, last.offset_data + 10):
        (tmp_path / "cut.tar").write_bytes(whole[:length])
        with pytest.raises(UserError, match="is incomplete"):
            open_splits(str(tmp_path / "cut.tar"))


@given(counts=st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any), fraction=st.floats(0.01, 0.99))
def test_fixed_subsets_are_balanced_disjoint_and_nested(counts, fraction):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    images = ImageSet(
        ArrayImages("set", np.zeros((len(labels), 1, 1, 1))), np.arange(len(labels)), ClassLabels(labels, ())
    )
    rest, held = images.hold_out()
    assert sorted([*rest.rows, *held.rows]) == list(range(len(labels)))
    part = images.fraction(fraction)
    for label, count in enumerate(counts):
        assert (held.labels == label).sum() == (max(round(count / 10), 1) if count > 1 else 0)
        assert (part.labels == label).sum() == (max(round(count * fraction), 1) if count else 0)
    assert set(images.fraction(fraction / 2).rows) <= set(part.rows)


def test_the_sample(sample):
    assert (
        np.bincount(sample.train.labels).tolist() == [600] * 10
        and np.bincount(sample.val.labels).tolist() == [100] * 10
    )
    assert sample.train.classes[sample.train.labels[0]] == "Ankle boot"
    assert sample.train.source.pixels.mean() / 255 == pytest.approx(0.286, abs=0.005)


def test_fashion_mnist_through_torchvision(sample, tmp_path):
    (tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    for prefix, images in (("train", sample.train), ("t10k", sample.val)):
        for name, values in (
            ("images-idx3", images.source.pixels[..., 0]),
            ("labels-idx1", images.labels.astype(np.uint8)),
        ):
            header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
            (tmp_path / "FashionMNIST" / "raw" / f"{prefix}-{name}-ubyte").write_bytes(header + values.tobytes())
    splits = open_built_in("fashion_mnist", str(tmp_path))
    assert (splits.train.fingerprint(), splits.val.fingerprint()) == (
        sample.train.fingerprint(),
        sample.val.fingerprint(),
    )


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar_through_torchvision(name, tmp_path, monkeypatch):
    import torchvision

    kind, pixels = (
        getattr(torchvision.datasets, name),
        np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8),
    )
    (tmp_path / kind.base_folder).mkdir()
    for file, _ in kind.train_list + kind.test_list:
        (tmp_path / kind.base_folder / file).write_bytes(
            pickle.dumps({"data": pixels.reshape(2, -1), "labels": [1, 0]})
        )
    (tmp_path / kind.base_folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["a", "b"]}))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    val = open_built_in(name.lower(), str(tmp_path)).val
    assert np.array_equal(val.decode(1).pixels, pixels[1].transpose(1, 2, 0)) and val.classes[val.labels[1]] == "a"


def test_a_failed_download_says_where_the_files_go(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:  # answers 501
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr("torchvision.datasets.CIFAR10.url", f"{url}cifar.tar.gz")
        monkeypatch.setattr("torchvision.datasets.FashionMNIST.mirrors", [url])
        for name, place in (("cifar10", tmp_path), ("fashion_mnist", tmp_path / "FashionMNIST" / "raw")):
            message = refused("pretrain", f"--dataset {name} --root {tmp_path} -m vit_nano --output_dir {tmp_path}/run")
            assert f"into {place} " in message and url in message
        server.shutdown()


@pytest.mark.parametrize(("val", "test"), [("dev", "testing"), ("eval", "test")])
def test_shards_under_other_names_are_splits_and_a_test_shard_without_labels_costs_the_others_none(val, test, tmp_path):
    for number, (split, label) in enumerate((("train", b"0"), (val, b"0"), (test, b"-1"))):
        shard(tmp_path / f"{split}-000.tar", {"a.png": png(number), "a.cls": label})
    splits = open_splits(str(tmp_path))
    assert (contents(splits.train), contents(splits.val), splits.test) == ({0: "0"}, {1: "0"}, None)
