"""What a run says about labels: which of the given ones look wrong, and which the unlabelled images would get."""

from functools import partial

import numpy as np
import torch

from selfsight.data.sets.image_set import ImageSet
from selfsight.models.tasks.familiarity import is_unfamiliar
from selfsight.models.tasks.supervised import Supervised
from selfsight.utils.evaluation.calibration import with_mean_at_most
from selfsight.utils.evaluation.loader import EvaluationLoader
from selfsight.utils.few_labels.contact_sheet import draw_contact_sheet
from selfsight.utils.few_labels.suspects import suspicion
from selfsight.utils.log import log
from selfsight.utils.runs.checkpoint import Calibration
from selfsight.utils.runs.manifest import Role
from selfsight.utils.runs.run_folder import png_writer
from selfsight.utils.spreadsheet import write_csv

MOST_SHOWN = 60


def write_suspects(loader: EvaluationLoader, train: ImageSet, probabilities: np.ndarray) -> None:
    """On rank 0. `probabilities` (N, K) are from heads that had not seen the image's label."""
    assert train.labels is not None
    labels, names, folder = train.labels, train.classes, loader.job.folder
    leads, rivals = suspicion(probabilities, labels)
    order = [item for item in np.argsort(-leads, kind="stable").tolist() if np.isfinite(leads[item])]
    rows = [
        (train.name(item), names[labels[item]], names[rivals[item]], round(float(leads[item]), 3), number)
        for number, item in enumerate(order, 1)
    ]
    header = ("path", "label", "likeliest_other", "suspicion", "rank")
    path = folder.write_optional("suspect_labels.csv", Role.LABELS, partial(write_csv, header=header, rows=rows))
    doubted = [row for row in rows if row[3] > 0]
    shown = (doubted or rows)[:MOST_SHOWN]
    captions = [f"rank {number}: {label}\nor {other}?" for _, label, other, _, number in shown]
    picture = draw_contact_sheet(train, order[: len(shown)], captions, loader.pixel_format)
    folder.write_optional("suspect_labels.png", Role.LABELS, png_writer(picture))
    log.info(
        f"For {len(doubted)} of the {len(rows)} labels, the other images suggest another class. Look at them again, "
        f"and change only those that you see to be wrong: {path}"
    )


@torch.no_grad()
def write_pool_labels(
    model: Supervised, images: ImageSet, loader: EvaluationLoader, calibration: Calibration | None, accuracy: float
) -> None:
    """A collective. `model` is as it was trained, without its calibration. Rank 0 has its `accuracy`, as a fraction."""
    job, known = loader.job, calibration and calibration.familiarity
    temperature = (calibration and calibration.temperature) or 1.0
    own: list[tuple[int, int, float, int | None]] = []
    for batch in loader.batches(images, "labelling"):
        with job.compute.autocast():
            outputs, summaries = model.summarised(batch, loader.view.size)
        confidence, labels = model.task.predict(outputs[:, 0] / temperature).cpu().max(1)
        marks = is_unfamiliar(summaries.cpu().numpy(), known).astype(int).tolist() if known else [None] * len(labels)
        own += zip(batch["items"].tolist(), labels.tolist(), confidence.tolist(), marks, strict=True)
    found = [row for of_rank in job.world.gather(own) for row in of_rank]
    # The head was fitted to its own guesses at these images, so it is surer of them than its calibration allows for.
    probabilities = with_mean_at_most(np.array([row[2] for row in found]), accuracy).round(6).tolist()
    rows = (
        (images.name(item), model.task.names[label], probability, mark)
        for (item, label, _, mark), probability in zip(found, probabilities, strict=True)
    )
    write = partial(write_csv, header=("path", "predicted", "probability", "unfamiliar"), rows=rows)
    if path := job.folder.write_optional("unlabelled_predictions.csv", Role.LABELS, write):
        log.info(f"The unlabelled images' predicted classes: {path}")
