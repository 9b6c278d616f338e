"""The memory of k-NN and of a probe's validation features, each under a cap: python -m benchmarks.memory"""

import argparse
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from selfsight.data.images.pixels import PixelFormat
from selfsight.data.readers.builtin import open_built_in
from selfsight.data.views.transforms import CentreView
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks.classify import Classify
from selfsight.models.tasks.probes import LinearProbe
from selfsight.utils.cluster.device import Compute
from selfsight.utils.cluster.distributed import World
from selfsight.utils.cluster.preemption import StopRequest
from selfsight.utils.evaluation.features import features_of
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.evaluation.neighbours import knn_predict
from selfsight.utils.runs.run_folder import RunFolder
from selfsight.utils.training.job import Job

QUERIES, CLASSES, WIDTH = 50_000, 21_841, 768
KNN_CAP_MB, PROBE_TARGET_KB = 500, 8


def cap_growth(megabytes: int) -> None:
    """From here on, this process fails if it allocates more than that."""
    limit = psutil.Process().memory_info().data + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def knn(bank_images: int) -> str:
    torch.set_num_threads(1)
    queries, bank = torch.randn(QUERIES, WIDTH), torch.randn(bank_images, WIDTH, dtype=torch.float16).numpy()
    labels = np.arange(bank_images) % CLASSES
    before = psutil.Process().memory_info().rss
    cap_growth(KNN_CAP_MB)
    knn_predict(queries, bank, labels)
    return (
        f"k-NN of {QUERIES:,} queries among {bank_images:,} images of {CLASSES:,} classes: "
        f"{(peak_bytes() - before) / 2**20:.0f} MB beyond the features, under a cap of {KNN_CAP_MB} MB"
    )


def probe(images: int) -> str:
    torch.set_num_threads(1)
    val = open_built_in("sample").val
    assert val is not None
    model = LinearProbe(
        build_encoder(EncoderSpec("vit_b")), Normalise([0.5], [0.5]), Classify(val.classes), heads=1, batch_norm=False
    )
    job = Job(World(), Compute(torch.device("cpu")), RunFolder(Path(), writes=False), StopRequest())
    loader = EvaluationLoader(job, PixelFormat(3), CentreView(size=(224, 224)), batch_size=4, workers=0)
    cap_growth(KNN_CAP_MB)
    held = features_of(model.eval(), val.select(np.arange(images)), loader, "encoding")
    size = sum(tensor.untyped_storage().nbytes() for batch in held for tensor in batch.values()) / images / 1024
    return f"A ViT-B probe holds {size:.2f} KB for each of {images} validation images; the target is {PROBE_TARGET_KB}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bank_images", type=int, default=2 * CLASSES)
    parser.add_argument("--val_images", type=int, default=32)
    options = parser.parse_args()
    work: list[tuple[Callable[[int], str], int]] = [(knn, options.bank_images), (probe, options.val_images)]
    for measure, size in work:  # each in a fresh process, whose peak is its own
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, size).result(), flush=True)


if __name__ == "__main__":
    main()
