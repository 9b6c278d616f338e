"""tools.pack."""

import numpy as np
import pytest
import tifffile
import torch
import webdataset
from PIL import Image
from running import NANO, checkpoint, refused, run

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.packing.shard_writer import ShardWriter
from selfsight.data.readers.layouts import open_splits


@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_shards_train_and_resume_to_the_very_weights_of_the_folder(encoding, clothes, tiny, pretrained, tmp_path):
    run("pack", f"--root {clothes} --output {tmp_path}/shards --encoding {encoding} --num_workers 2")
    flags = f"{tiny} {NANO} --root {tmp_path}/shards --output_dir {tmp_path}/run --resume auto"
    run("pretrain", flags, stop=3)
    run("pretrain", flags)
    ours, theirs = checkpoint(tmp_path / "run"), checkpoint(pretrained)
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert ours["classes"] == theirs["classes"]

    shards = [str(path) for path in sorted((tmp_path / "shards" / "val").iterdir())]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("l8"))
    val = open_splits(str(clothes)).val
    assert len(shards) == 2 and [sample["cls"] for sample in samples] == val.labels.tolist()
    assert np.array_equal(samples[7]["npy" if encoding == "raw" else "png"].squeeze(), val.decode(7).pixels.squeeze())


@pytest.mark.parametrize("encoding", ["keep", "jpeg", "raw"])
def test_shrinking(encoding, tmp_path):
    (tmp_path / "data").mkdir()
    ramp = Image.fromarray(np.dstack([*np.mgrid[:120, :200], np.full((120, 200), 240)]).astype(np.uint8))
    ramp.save(tmp_path / "data" / "a.jpg", quality=98)
    ramp.resize((20, 12)).save(tmp_path / "data" / "b.png")
    run("pack", f"--root {tmp_path}/data --output {tmp_path}/shards --short_side 60 --encoding {encoding}")
    packed = open_splits(str(tmp_path / "shards")).train
    assert np.abs(packed.decode(0).pixels - np.asarray(ramp.resize((100, 60)), float)).mean() < 1.5
    assert packed.decode(1).pixels.shape == (12, 20, 3) and packed.labels is None


def test_depth_bands_and_transparency_survive_packing(tmp_path):
    (tmp_path / "data").mkdir()
    tifffile.imwrite(tmp_path / "data" / "a.tif", np.full((40, 40, 13), np.arange(1001, 1014), np.uint16))
    Image.new("RGBA", (40, 40)).save(tmp_path / "data" / "b.png")
    flags = f"--root {tmp_path}/data --output {tmp_path}/shards --short_side 20"
    assert "--encoding keep or raw" in refused("pack", f"{flags} --encoding jpeg")
    run("pack", f"{flags} --encoding raw")
    packed = open_splits(str(tmp_path / "shards")).train
    assert np.array_equal(packed.decode(0).pixels, np.full((20, 20, 13), np.arange(1001, 1014)))
    assert (PixelFormat(3).convert(packed.decode(1)) == 255).all()


def test_an_interrupted_or_half_copied_pack_is_never_taken_for_a_whole_one(clothes, tmp_path, monkeypatch):
    flags, write = f"--root {clothes} --output {tmp_path} --num_workers 0", ShardWriter.__getitem__

    def interrupt_at_val(self, shard):
        if shard.path.parent.name == "val":
            raise KeyboardInterrupt
        return write(self, shard)

    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "__getitem__", interrupt_at_val)
        assert "Interrupted" in refused("pack", flags)
    for root in (tmp_path, tmp_path / "train", tmp_path / "train" / "shard-000000.tar"):
        assert "interrupted" in refused("check_data", f"--root {root}")
    run("pack", f"{flags} --num_workers 2")
    assert "65 images in 5 classes" in run("check_data", f"--root {tmp_path}")
    assert "--overwrite" in refused("pack", flags)
    (tmp_path / "train" / "shard-000001.tar").unlink()
    for root in (tmp_path, tmp_path / "train"):
        assert "shard-000001.tar is missing" in refused("check_data", f"--root {root}")
