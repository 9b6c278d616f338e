"""Every text file is read alike, or refused with the cause."""

import json

import pytest
from image_files import contents, make, png, shard

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.utils.errors import UserError
from selfsight.utils.text import read_lines


def labels_in_a_shard(root, encoding):
    members = {"a.png": png(0), "a.cls": "thé".encode(encoding), "b.png": png(1), "b.cls": "thè".encode(encoding)}
    return open_splits(shard(root / "a.tar", members)).train.classes


def labels_in_metadata(root, encoding):
    (root / "metadata.csv").write_text("file_name,label\na.png,thé\nb.png,thè", encoding)
    return open_splits(make(root, "a.png", "b.png")).train.classes


def names_of_mask_values(root, encoding):
    (root / "classes.txt").write_text("thè\r\nthé\r\n", encoding)
    return open_splits(make(root, "masks/a.png", "images/a.png"), table=TableOptions(holds="mask")).train.classes


@pytest.mark.parametrize("read", [labels_in_a_shard, labels_in_metadata, names_of_mask_values])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1", "utf-16-le"])
def test_labels_that_differ_in_an_accent_never_merge(read, encoding, tmp_path):
    if encoding in ("latin-1", "utf-16-le"):
        with pytest.raises(UserError, match="Save it as UTF-8"):
            read(tmp_path, encoding)
    else:
        assert read(tmp_path, encoding) == ("thè", "thé")


def test_metadata_without_labels_is_not_read_past_its_header(tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,text\na/0.png,thé", "latin-1")
    assert contents(open_splits(make(tmp_path, "a/0.png", "b/1.png")).train) == {0: "a", 1: "b"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("block_bytes", [1, 2, 3, 5, 100])
def test_lines_do_not_depend_on_where_a_block_ends(encoding, block_bytes, tmp_path):
    lines = ["é\r\n", "\r", "a\u2028b\n", "\n", "猫"]
    (tmp_path / "a.txt").write_bytes("".join(lines).encode(encoding))
    assert list(read_lines(tmp_path / "a.txt", block_bytes)) == lines


def test_json_lines_keep_their_own_line_numbers(tmp_path):
    entries = [json.dumps({"image": "a.png", "label": label}) for label in ("cat", "Cat")]
    (tmp_path / "a.jsonl").write_text("\n\n\n".join(entries))
    with pytest.raises(UserError, match=r"line 4: .* letter case"):
        open_splits(str(tmp_path / "a.jsonl"))
