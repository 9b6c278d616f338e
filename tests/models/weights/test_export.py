"""An export predicts what its checkpoint does, with only its own library and what it says about itself."""

import csv
import json
import random

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from running import checkpoint, refused, run

from selfsight.utils.setup.inputs import read_weights

FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
SEEDS = range(6)


def random_settings(seed):
    """The seeds between them have each choice, whatever else they draw."""
    draw, channels = random.Random(seed), (3, 1)[seed % 2]
    return {
        "img_size": [(32, 32), (24, 24), (24, 40)][seed % 3],
        "img_dim": [channels],
        "mean": [round(draw.uniform(0.2, 0.6), 3) for _ in range(channels)],
        "std": [round(draw.uniform(0.2, 0.6), 3) for _ in range(channels)],
        "crop_pct": [draw.choice([0.8, 0.95, 1.0])],
        "crop_mode": ["squash" if seed in (3, 5) else "center"],
        "interpolation": [["bicubic", "bilinear"][seed // 2 % 2]],
        "pool": [["avg", "token"][seed >= 2]],
        **({"value_range": [100, 4000]} if seed == 1 else {}),
    }


def write_images(folder, sample, settings):
    """Three classes of images in three shapes, each a collage of real pictures."""
    for item in range(18):
        planes = [sample.train.decode(3 * item + plane).pixels[..., 0] for plane in range(settings["img_dim"][0])]
        size = [(64, 64), (96, 48), (50, 100)][item % 3]
        image = Image.fromarray(np.dstack(planes).squeeze()).resize(size, Image.BICUBIC)
        if "value_range" in settings:
            image = Image.fromarray(np.asarray(image).astype(np.uint16) * 14 + 300)
        (folder / f"kind {item // 6}").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"kind {item // 6}" / f"{item}.png")


def scaled(image, described):
    """Values from 0 to 1, for an image of high bit depth."""
    if not described["value_range"]:
        return image
    low, high = described["value_range"]
    return Image.fromarray(np.clip((np.asarray(image, np.float32) - low) / (high - low), 0, 1))


def with_timm(path, images):
    model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    described = json.loads((path / "config.json").read_text())["selfsight"]
    return model(torch.stack([transform(scaled(image, described)) for image in images])), model.pretrained_cfg[
        "label_names"
    ]


def with_transformers(path, images):
    model = transformers.AutoModelForImageClassification.from_pretrained(path)
    images = [np.asarray(image, np.float32)[None] if image.mode == "I;16" else image for image in images]
    inputs = transformers.AutoImageProcessor.from_pretrained(path)(images, return_tensors="pt")
    return model(**inputs).logits, list(model.config.id2label.values())


def with_onnx(path, images):
    """As docs/weights.md describes it."""
    session = onnxruntime.InferenceSession(path)
    described = json.loads(session.get_modelmeta().custom_metadata_map["selfsight"])
    (height, width), batch = described["img_size"], []
    for image in images:
        box = [int(side / described["crop_pct"]) for side in (width, height)]
        if described["crop_mode"] == "center":
            ratio, rounded = min(image.width / box[0], image.height / box[1]), int if height == width else round
            box = [rounded(side / ratio + 1e-9) for side in image.size]
        image = scaled(image, described).resize(box, FILTERS[described["interpolation"]])
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        pixels = np.atleast_3d(np.asarray(image, np.float32))[top : top + height, left : left + width]
        pixels = pixels / (1 if described["value_range"] else 255)
        batch.append(((pixels - described["mean"]) / described["std"]).transpose(2, 0, 1))
    return torch.from_numpy(session.run(None, {"images": np.float32(batch)})[0]), described["classes"]


def transformers_crops_alike(image, settings):
    """It rounds half a pixel of margin down, where torchvision rounds to even."""
    height, width = settings["img_size"]
    box = [int(side / settings["crop_pct"][0]) for side in (width, height)]
    if settings["crop_mode"] == ["center"]:
        box = [box[0] * side // min(image.size) for side in image.size]
    return all((side - kept) % 4 != 3 for side, kept in zip(box, (width, height), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_every_format_predicts_from_files_what_the_checkpoint_does(seed, sample, tmp_path):
    settings = random_settings(seed)
    write_images(tmp_path / "images", sample, settings)
    flags = " ".join(f"--{flag} {' '.join(map(str, values))}" for flag, values in settings.items())
    with torch.enable_grad():
        run(
            "finetune",
            f"--root {tmp_path}/images -m vit_nano --patch_size 8 {flags} --batch_size 15 -accu 1 --max_epoch 1 "
            f"--num_workers 0 --folds 0 --output_dir {tmp_path}/run",
        )
    saved, source = checkpoint(tmp_path / "run"), tmp_path / "sharp.pth"
    saved["model"]["encoder.head.weight"].normal_(std=0.15, generator=torch.Generator().manual_seed(seed))
    saved["calibration"] = None  # it was fitted to the other head
    torch.save(saved, source)  # a head that tells images apart, so that a wrong crop shows
    run("predict", f"--pretrained {source} --root {tmp_path}/images --output {tmp_path}/top.csv --num_workers 0")
    rows = list(csv.DictReader((tmp_path / "top.csv").read_text("utf-8-sig").splitlines()))
    images = [Image.open(row["path"]) for row in rows]

    for kind, predict in (("timm", with_timm), ("transformers", with_transformers), ("onnx", with_onnx)):
        flags = f"--pretrained {source} --format {kind} --output {tmp_path}/{kind}"
        if (kind, seed) == ("transformers", 2):
            assert "cannot crop to a size that is not square" in refused("export", flags)
            continue
        run("export", flags)
        logits, names = predict(tmp_path / kind, images)
        compared = 0
        for row, image, found in zip(rows, images, logits.softmax(1).tolist(), strict=True):
            if kind != "transformers" or transformers_crops_alike(image, settings):
                expected = {row[f"class_{n}"]: float(row[f"probability_{n}"]) for n in (1, 2, 3)}
                assert dict(zip(names, found, strict=True)) == pytest.approx(expected, abs=3e-3), kind
                compared += 1
        assert compared >= 6
        if kind != "onnx":
            assert read_weights(f"{tmp_path}/{kind}").io == read_weights(str(source)).io
    assert read_weights(str(source)).io.held_out_of and read_weights(str(source)).io.crop_pct == settings["crop_pct"][0]
