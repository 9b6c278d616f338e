import numpy as np
from PIL import Image
from running import run


def test_an_evaluation_of_fewer_images_than_the_recipes_batch_logs_its_progress(finetuned, tmp_path, monkeypatch):
    images, rng = tmp_path / "images", np.random.default_rng(0)
    for number in range(40):
        (folder := images / ("bag", "boot")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(folder / f"{number}.png")
    monkeypatch.setattr("selfsight.utils.log.PROGRESS_S", 0)
    flags = f"--eval --pretrained {finetuned}/checkpoint_best.pth --root {images} --num_workers 0"
    assert "evaluation  32/40" in run("finetune", f"{flags} --output_dir {tmp_path}/default")
    assert "evaluation  36/40" in run("finetune", f"{flags} --batch_size 36 --output_dir {tmp_path}/given")
