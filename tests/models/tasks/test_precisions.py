"""Every task gives the same answers at every stage and in every precision, though its targets lie far from zero."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from image_files import texture
from PIL import Image
from running import NANO, metrics, refused, run
from scipy.special import expit, softmax

import selfsight
from selfsight.models.tasks import TASKS

TOLERANCES = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.05}  # of the spread of the targets
COLUMNS = {"classify": "kind", "multilabel": "red green", "regress": "year", "segment": "mask", "depth": "depth"}
SPREADS = {"classify": 1, "multilabel": 1, "regress": 4, "depth": 8}
VALIDATION = range(16, 24)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Years from 2000 to 2004, where bf16 counts in eights, and depths from 50 to 58 m."""
    root, rows = tmp_path_factory.mktemp("far"), []
    for number in range(24):
        pixels = texture(number, 16) // 4 + np.uint8([number % 2, number // 2 % 2, number % 5 / 4] * np.array(160))
        Image.fromarray(pixels).save(root / f"{number}.png")
        Image.fromarray(np.uint8(pixels[..., 2] > 110)).save(root / f"mask{number}.png")
        Image.fromarray(np.uint16(50_000 + 36.0 * pixels[..., 2])).save(root / f"depth{number}.png")
        labels = {"kind": "ab"[number % 2], "red": number % 2, "green": number // 2 % 2, "year": 2000 + number % 5}
        rows.append(labels | {"mask": f"mask{number}.png", "depth": f"depth{number}.png"})
    for task, columns in COLUMNS.items():
        with (root / f"{task}.csv").open("w", newline="") as file:
            (table := csv.writer(file)).writerow(["path", "split", *columns.split()])
            for number, row in enumerate(rows):
                table.writerow(
                    [f"{number}.png", "val" if number in VALIDATION else "train", *map(row.get, columns.split())]
                )
    (root / "new.txt").write_text("".join(f"{number}.png\n" for number in VALIDATION))
    return root


def read_predictions(task, output):
    rows = list(csv.DictReader((output / "predictions.csv" if output.is_dir() else output).read_text().splitlines()))
    if task == "classify":
        return [[float(row[f"probability_{1 if row['class_1'] == name else 2}"]) for name in "ab"] for row in rows]
    if output.is_dir():
        return [(np.load if task == "depth" else Image.open)(output / row["file_predicted"]) for row in rows]
    return [[float(row[f"{name}_predicted"]) for name in COLUMNS[task].split()] for row in rows]


def run_export(kind, path, images):
    if kind == "onnx":
        return onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})[0]
    if kind == "timm":
        return timm.create_model(f"local-dir:{path}", pretrained=True).eval()(images).numpy()
    return transformers.AutoModelForImageClassification.from_pretrained(path).eval()(images).logits.numpy()


def assert_close(task, found, expected, tolerance):
    found, expected = np.array(found), np.array(expected)
    if task == "segment":
        assert np.mean(found != expected) <= tolerance
    else:
        assert found == pytest.approx(expected, abs=tolerance * SPREADS[task], rel=0)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("task", COLUMNS)
def test_every_stage_gives_the_same_answers(task, precision, root, tmp_path):
    assert COLUMNS.keys() == TASKS.keys()
    tolerance, is_dense = TOLERANCES[precision], task in ("segment", "depth")
    data, machine = f"--root {root}/{task}.csv", f"--precision {precision} --num_workers 0"
    training = f"--task {task} {NANO} --img_size 16 --batch_size 4 --base_lr 0.05 --max_epoch 3 --eval_epoch 3 --ema 0"
    run("finetune", f"{data} {machine} {training} --output_dir {tmp_path}/run")
    file, images = tmp_path / "run" / "checkpoint_best.pth", [root / f"{number}.png" for number in VALIDATION]
    expected, weights = selfsight.load(file).predict(images), f"--pretrained {file}"  # in fp32
    assert len(np.unique(expected)) >= (2 if task == "segment" else len(images))

    run("finetune", f"--eval {weights} {data} {machine} --output_dir {tmp_path}/eval")
    for metric in (*TASKS[task].directions, "val_loss"):
        assert metrics(tmp_path / "eval")[-1][metric] == pytest.approx(metrics(tmp_path / "run")[-1][metric], rel=2e-3)

    output = tmp_path / ("maps" if is_dense else "found.csv")
    run("predict", f"{weights} --root {root}/new.txt {machine} --output {output}")
    assert_close(task, read_predictions(task, output), expected, tolerance)

    pixels = torch.tensor(np.array([Image.open(image) for image in images])) / 255
    normalised = ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).movedim(3, 1)
    finish = {"classify": lambda x: softmax(x, 1), "multilabel": expit, "segment": lambda x: x.argmax(1)}
    # Weights are fp32 in every precision, so the slow ONNX export runs once for each task.
    for kind in ("timm", "transformers", "onnx")[: 3 if precision == "bf16" else 2]:
        flags = f"{weights} --format {kind} --output {tmp_path}/{kind}"
        if is_dense and kind != "onnx":
            assert "Use --format onnx" in refused("export", flags)
            continue
        run("export", flags)
        with torch.no_grad():
            outputs = run_export(kind, tmp_path / kind, normalised)
        assert_close(task, finish.get(task, np.array)(outputs), expected, TOLERANCES["fp32"])
        if kind == "timm":
            assert_close(task, selfsight.load(tmp_path / kind).predict(images), expected, TOLERANCES["fp32"])


@pytest.mark.parametrize("head", ["bn_linear", "attentive"])
def test_a_probe_predicts_far_from_zero_in_bf16(head, root, tmp_path):
    flags = f"--task regress --root {root}/regress.csv {NANO} --img_size 16 --pretrained random --num_workers 0"
    run("lincls", f"{flags} --head {head} --max_epoch 2 --precision bf16 --output_dir {tmp_path}/run")
    file, output = tmp_path / "run" / "checkpoint_best.pth", tmp_path / "found.csv"
    run("predict", f"--pretrained {file} --root {root}/new.txt --precision bf16 --num_workers 0 --output {output}")
    expected = selfsight.load(file).predict([root / f"{number}.png" for number in VALIDATION])
    assert_close("regress", read_predictions("regress", output), expected, TOLERANCES["bf16"])
    assert json.loads((tmp_path / "run" / "scores.json").read_text())["validation"]["rmse"]["value"] < 4
