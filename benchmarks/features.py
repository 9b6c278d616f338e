"""From JPEG files to DINOv2-S features at 224 pixels, with the loading of the model and with every core."""

from functools import partial

import numpy as np
import torch
from PIL import Image

from selfsight.benchmarks.loaders import as_class_folders
from selfsight.benchmarks.measure import Bench, Result
from selfsight.tools import predict

MODEL, IMAGES, BATCH_SIZE = "facebook/dinov2-small", 128, 32


def _by_predict(bench: Bench, precision: str) -> np.ndarray:
    root, output = as_class_folders(bench, IMAGES), bench.scratch / "features.npz"
    flags = [f"--root={root}", f"--output={output}", f"--precision={precision}", "--device=cpu", "--overwrite"]
    predict.main([f"--pretrained=hf-hub:{MODEL}", *flags])
    return np.load(output)["features"]


@torch.inference_mode()
def _by_transformers(bench: Bench) -> np.ndarray:
    import transformers

    transformers.logging.disable_progress_bar()
    processor, model = (
        transformers.AutoImageProcessor.from_pretrained(MODEL),
        transformers.AutoModel.from_pretrained(MODEL),
    )
    files, found = sorted(as_class_folders(bench, IMAGES).glob("*/*.jpg")), []
    for start in range(0, IMAGES, BATCH_SIZE):
        inputs = processor(
            [Image.open(file).convert("RGB") for file in files[start : start + BATCH_SIZE]], return_tensors="pt"
        )
        found.append(model(**inputs).pooler_output)
    return torch.cat(found).numpy()


def _compare(bench: Bench, ours: partial[np.ndarray], reference: partial[np.ndarray]) -> Result:
    cosines = torch.cosine_similarity(torch.from_numpy(ours()), torch.from_numpy(reference()))
    return bench.compare(ours, reference, IMAGES, warm_ups=0) | {"least cosine": float(cosines.min())}


def features(bench: Bench) -> Result:
    return _compare(bench, partial(_by_predict, bench, "fp32"), partial(_by_transformers, bench))


def features_by_default(bench: Bench) -> Result:
    """The default precision against fp32. They are the same on a CPU without bf16."""
    return _compare(bench, partial(_by_predict, bench, "auto"), partial(_by_predict, bench, "fp32"))
