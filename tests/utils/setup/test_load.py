"""selfsight.load, and tools.predict on the same code."""

import csv
import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from running import NANO, ROOT, refused, run

import selfsight


@pytest.fixture(scope="module")
def paths(clothes):
    return sorted(clothes.glob("val/*/*.png"))


def test_paths_pillow_images_and_arrays_give_what_the_tool_gives(finetuned, clothes, paths, tmp_path):
    weights = finetuned / "checkpoint_best.pth"
    for name in ("top.csv", "features.npz"):
        run("predict", f"--pretrained {weights} --root {clothes}/val --output {tmp_path}/{name} --num_workers 0")
    rows = list(csv.DictReader((tmp_path / "top.csv").read_text().splitlines()))
    state = torch.get_rng_state()
    model, arrays = selfsight.load(weights), np.stack([Image.open(path) for path in paths])
    assert torch.equal(state, torch.get_rng_state())
    model.model.train()
    for images in (
        paths,
        np.array(list(map(str, paths))),
        map(Image.open, paths),
        list(arrays),
        arrays[..., None],
        torch.from_numpy(arrays[:, None]),
    ):
        chances = model.predict(images)
        assert [model.classes[best] for best in chances.argmax(1)] == [row["class_1"] for row in rows]
        assert chances.max(1) == pytest.approx([float(row["probability_1"]) for row in rows], abs=1e-5)
    assert model.model.training and isinstance(model.model, timm.models.VisionTransformer)
    assert model.embed(str(paths[3])) == pytest.approx(np.load(tmp_path / "features.npz")["features"][3:4], abs=1e-5)


def test_the_manuals_example(finetuned, paths, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "tuned").symlink_to(finetuned)
    for name in "ab":
        Image.open(paths[0]).save(f"{name}.jpg")
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "weights.md").read_text(), re.DOTALL)[1], {})
    assert re.search(r"\[('\w+'), \1\]\n", capsys.readouterr().out)


def test_a_photo_is_turned_upright(pretrained, paths, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(paths[0]).rotate(90).save(tmp_path / "a.png", exif=exif)
    features = selfsight.load(pretrained / "encoder").embed([paths[0], Image.open(tmp_path / "a.png")])
    assert features[0] == pytest.approx(features[1], abs=1e-6)


def test_pooling(pretrained, tiny, clothes, paths, tmp_path):
    encoder = timm.create_model(f"local-dir:{pretrained}/encoder", pretrained=True).eval()
    config = encoder.pretrained_cfg
    Image.open(paths[0]).resize((32, 32)).save(tmp_path / "a.png")
    pixels = (np.asarray(Image.open(tmp_path / "a.png"), np.float32) / 255 - config["mean"][0]) / config["std"][0]
    tokens = encoder.forward_features(torch.from_numpy(pixels)[None, None]).detach().numpy()
    for pool, expected in (("token", tokens[:, 0]), ("avg", tokens[:, 1:].mean(1))):
        flags = f"--pretrained {pretrained}/encoder --root {tmp_path}/a.png --crop_pct 1 --pool {pool}"
        run("predict", f"{flags} --output {tmp_path}/{pool}.npz")
        assert np.load(tmp_path / f"{pool}.npz")["features"] == pytest.approx(expected, abs=1e-4)
    run("lincls", f"{tiny} --pretrained {pretrained}/encoder --max_epoch 1 --output_dir {tmp_path}/probe")
    flags = f"--pretrained {tmp_path}/probe/checkpoint_best.pth --root {tmp_path}/a.png --pool avg"
    assert "another way of pooling" in refused("predict", f"{flags} --output {tmp_path}/top.csv")


def test_faults_are_exceptions(pretrained, paths, tmp_path):
    model = selfsight.load(pretrained / "encoder", img_size=(32, 48), device="cpu")
    (tmp_path / "half.png").write_bytes(paths[0].read_bytes()[:100])
    for call, words in (
        (lambda: selfsight.load(tmp_path / "nothing.pth"), "nothing.pth"),
        (lambda: selfsight.load(pretrained / "encoder", help=True), "no keyword 'help'"),
        (lambda: selfsight.load(pretrained / "encoder", pool="max"), "invalid choice"),
        (lambda: model.predict(paths), "has no classifier"),
        (lambda: model.embed([*paths, tmp_path / "half.png"]), "half.png: it is half-copied"),
        (lambda: model.embed(tmp_path / "gone.png"), "gone.png"),
        (lambda: model.embed(tmp_path), "is a folder"),
        (lambda: model.embed([]), "no images"),
        (lambda: model.embed(None), "NoneType"),
        (lambda: model.embed(np.full((8, 8), 200.0)), "far outside 0 to 1"),
        (lambda: model.embed(np.full((8, 8), 200)), "int64 values"),
        (lambda: model.embed(torch.full((2, 1, 8, 8), -0.8)), "normalised"),
        (lambda: selfsight.load(pretrained / "encoder", model_args={"depth": 1}), "has a depth of 4"),
        (lambda: model.embed(np.zeros((5, 8, 8), np.uint8)), "5 channels"),
    ):
        with pytest.raises(Exception, match=words):
            call()


def test_a_mask_has_its_images_size(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
        for number in range(6):
            Image.fromarray(np.eye(16, 24, number, np.uint8) * 255).save(tmp_path / "data" / folder / f"{number}.png")
    flags = f"--root {tmp_path}/data {NANO} --img_size 16 --batch_size 4 --max_epoch 1 --num_workers 0"
    run("lincls", f"{flags} --task segment --pretrained random --output_dir {tmp_path}/run")
    model = selfsight.load(tmp_path / "run" / "checkpoint_best.pth")
    assert [mask.shape for mask in model.predict([np.zeros((20, 30), np.uint8), Image.new("RGB", (16, 40))])] == [
        (20, 30),
        (40, 16),
    ]
    assert model.model(torch.zeros(1, 3, 16, 16)).shape == (1, 2, 16, 16) and model.classes == [
        "background",
        "foreground",
    ]
