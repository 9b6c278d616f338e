"""From a labelling tool's polygons to predicted masks: what the log, the pictures and the files tell."""

import json
import re

import numpy as np
import pytest
from label_files import save, write_lines
from matplotlib.figure import Figure
from PIL import Image
from running import NANO, checkpoint, run

from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.mask_rule import class_colours
from selfsight.utils.evaluation.pictures import LINE
from selfsight.utils.evaluation.report import PREVIEW_WIDTH
from selfsight.utils.training.trainer import Trainer

NAMES = ("background", "car", "sky")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("polygons"), np.random.default_rng(0)
    boxes = {"sky": [[0, 0], [15, 4]], "car": [[2, 8], [9, 13]]}
    shapes = [{"label": name, "points": box, "shape_type": "rectangle"} for name, box in boxes.items()]
    for number in range(7):
        save(root / f"{number}.png", random.integers(0, 256, (16, 16, 3), np.uint8))
        (root / f"{number}.json").write_text(json.dumps({"shapes": shapes}))
    return f"--task segment --root {root} --img_size 16 --num_workers 0"


@pytest.fixture(scope="module")
def training(flags):
    return f"{flags} {NANO} --config few_labels --batch_size 4 --folds 2 --max_epoch 2"


@pytest.fixture(scope="module")
def trained(training, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run("finetune", f"{training} --output_dir {folder}")


def test_predicted_masks_name_their_classes_and_read_back(trained, tmp_path):
    save(tmp_path / "images/a.png", np.arange(768, dtype=np.uint8).reshape(16, 16, 3))
    weights, output = trained[0] / "checkpoint_best.pth", tmp_path / "predicted"
    printed = run("predict", f"--pretrained {weights} --root {tmp_path}/images --output {output} --num_workers 0")
    assert "0 = background, 1 = car, 2 = sky" in printed
    with Image.open(file := output / "000000_a.png") as mask:
        predicted, colours = np.array(mask), np.reshape(mask.getpalette(), (-1, 3))
        mask.convert("RGB").save(file)
    lines = [f"{name}:{red},{green},{blue}" for name, (red, green, blue) in zip(NAMES, colours, strict=True)]
    assert (output / "classes.txt").read_text().splitlines() == lines
    masks = open_splits(str(output), table=TableOptions(holds="mask", needs_targets=True)).train.targets
    assert masks.names == NAMES and np.array_equal(masks.read(0), predicted)

    file.unlink()  # A corrected mask beside polygons would be refused.
    write_lines(tmp_path / "labels/a.txt", ["0 0 0 1 0 0 1"])  # YOLO's 0 is not that list's
    as_yolo = open_splits(str(tmp_path), table=TableOptions(holds="mask", needs_targets=True)).train
    assert as_yolo.classes == ("background", "class 0")


@pytest.mark.parametrize("unlabelled", [0, 12])
def test_a_dry_run_counts_the_steps_that_the_folds_and_the_run_then_take(unlabelled, training, tmp_path, monkeypatch):
    for number in range(unlabelled):
        save(tmp_path / f"pool/{number}.png", np.random.default_rng(number + 1).integers(0, 256, (16, 16, 3), np.uint8))
    flags = f"{training} --max_epoch 1 --output_dir {tmp_path}/run" + f" --unlabelled {tmp_path}/pool" * bool(
        unlabelled
    )
    foretold = re.search(r"for (\d+) steps", run("finetune", f"{flags} --dry_run"))[1]
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: steps.append(1) or step(*arguments))
    run("finetune", flags)
    assert int(foretold) == len(steps)


def test_the_log_has_no_closed_form_for_masks_and_the_same_command_resumes(trained, training):
    folder, printed = trained
    assert "closed_form" not in printed and "closed_form" not in checkpoint(folder)["settings"]
    assert "The final weights, trained on every label" in printed
    assert "Resuming" in run("finetune", f"{training} --output_dir {folder} --resume auto")


def test_the_sheet_and_the_report_have_headings_and_a_legend(trained, flags, tmp_path, monkeypatch):
    legends, legend = [], Figure.legend
    monkeypatch.setattr(Figure, "legend", lambda *own, **options: legends.append(legend(*own, **options)))
    run("check_data", f"{flags} --sheet {tmp_path}/sheet.png")
    assert [text.get_text() for text in legends[0].get_texts()] == [*NAMES, "ignored"]
    for file in (tmp_path / "sheet.png", trained[0] / "report/pictures.png"):
        picture = np.asarray(Image.open(file))
        assert all(column.min() < 128 < np.median(column) for column in np.hsplit(picture[:LINE], 3))
        below = picture[LINE + (len(picture) - LINE) // PREVIEW_WIDTH * PREVIEW_WIDTH :]
        places = [np.flatnonzero((below == colour).all(2).any(0))[0] for colour in class_colours(3)]
        assert places == sorted(places)
