"""Choosing bands and their ranges, from check_data's advice to an export."""

import json

import numpy as np
from PIL import Image
from running import NANO, checkpoint, metrics, refused, run

STEP = "--batch_size 4 -accu 1 --max_epoch 1 --num_workers 0"


def test_bands_and_their_ranges_go_from_check_data_through_training_to_an_export(tmp_path):
    import torch
    import transformers

    rng, tops = np.random.default_rng(0), np.array([16383, 255, 9, 4095, 127])
    cubes = rng.integers(0, tops + 1, (8, 16, 16, 5)).astype(np.uint16)
    for number, cube in enumerate(cubes):
        (tmp_path / "data" / "ab"[number == 7]).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "data" / "ab"[number == 7] / f"{number}.npy", cube)
    data = f"--root {tmp_path}/data --num_workers 0"
    printed = run("check_data", f"{data} --bands 4 1 2 --sheet {tmp_path}/sheet.png --img_size 16 --rot90")
    flags = printed.splitlines()[-1].partition("from scratch: ")[2]
    scaled = cubes[..., [3, 0, 1]] / tops[[3, 0, 1]]
    mean, std = (
        " ".join(f"{value:.4g}" for value in values) for values in (scaled.mean((0, 1, 2)), scaled.std((0, 1, 2)))
    )
    assert flags == f"--img_dim 3 --bands 4 1 2 --value_range 0 4095 0 16383 0 255 --mean {mean} --std {std}"
    assert "uneven: a has 7 times" in printed and "WARNING" not in printed
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert np.abs(sheet[22:166:9, 2:146:9] - scaled[0] * 255).max() <= 0.51

    assert "WARNING" not in run(
        "pretrain", f"{data} {flags} {NANO} --img_size 16 --crop_pct 1 {STEP} --output_dir {tmp_path}/run"
    )
    run("predict", f"{data} --pretrained {tmp_path}/run/encoder --output {tmp_path}/features.npz")
    run("export", f"--pretrained {tmp_path}/run/encoder --format transformers --output {tmp_path}/export")
    processor = json.loads((tmp_path / "export" / "preprocessor_config.json").read_text())
    inputs = (cubes[..., [3, 0, 1]] * processor["rescale_factor"] - processor["image_mean"]) / processor["image_std"]
    model = transformers.AutoModel.from_pretrained(tmp_path / "export", add_pooling_layer=False)
    expected = model(torch.from_numpy(inputs).float().permute(0, 3, 1, 2)).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(np.load(tmp_path / "features.npz")["features"], expected, atol=1e-4)
    run("lincls", f"{tmp_path}/data --pretrained {tmp_path}/export {STEP} --output_dir {tmp_path}/probe")
    assert checkpoint(tmp_path / "probe")["settings"]["bands"] == [4, 1, 2] and metrics(tmp_path / "probe")

    assert "for each of the 3 channels" in refused("check_data", f"{data} --bands 1 2 3 --value_range 0 1 0 1")
    assert "--bands asks for number 6" in refused(
        "pretrain", f"{data} {NANO} --bands 6 {STEP} --output_dir {tmp_path}/b"
    )
    Image.new("L", (4, 4)).save(tmp_path / "mine.png")
    assert "not written by selfsight" in refused("check_data", f"{data} --sheet {tmp_path}/mine.png --overwrite")
    run("check_data", f"{data} --sheet {tmp_path}/sheet.png --overwrite --img_size 16")


def test_the_advised_mean_is_for_the_advised_range(tmp_path):
    """The one image of 14 bits is not among those that are looked at first."""
    images = np.random.default_rng(0).integers(0, 4096, (100, 4, 4), np.uint16)
    images[1, 0, 0] = 16000
    for number, image in enumerate(images):
        np.save(tmp_path / f"{number:03d}.npy", image)
    printed = run("check_data", f"--root {tmp_path} --num_workers 0")
    assert printed.endswith(
        f"--value_range 0 16383 --mean {images.mean() / 16383:.4g} --std {images.std() / 16383:.4g}\n"
    )
