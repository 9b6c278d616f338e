"""No score is of images that the model has seen, or that chose it, and few labels are all used."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pydicom
import pytest
import timm
import torch
from image_files import texture
from PIL import Image
from running import assert_same_run, attempt, checkpoint, metrics, refused, run, torchrun

import selfsight

TINY = """-m vit_tiny_patch16_224 --patch_size 8 --model_args '{"embed_dim": 48, "depth": 1, "num_heads": 2}'"""
PROBE = f"{TINY} --img_size 32 --pretrained random --pool avg --num_workers 0 --max_epoch 10"
TUNE = f"{TINY} --img_size 32 --num_workers 0 --max_epoch 2 --batch_size 8 -accu 1"


def scores(folder):
    return json.loads((folder / "scores.json").read_text())


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def fill(folder, seeds):
    """Two classes that no model can tell apart."""
    for seed in seeds:
        save(folder / "ab"[seed % 2] / f"{seed}.png", texture(seed, 64))
    return folder


def scan(patient, number):
    """One patient's scans share a colour and a pattern, and are no copies."""
    colour = np.random.default_rng(patient).integers(0, 120, 3)
    return (colour + texture(patient, 32) * 0.45 + texture(1000 + 9 * patient + number, 32) * 0.1).astype(np.uint8)


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Twenty with six scans each, and a random label: in a table, in patients' folders and as DICOM."""
    root, lines = tmp_path_factory.mktemp("patients"), ["path,patient_id,label"]
    for patient, number in np.ndindex(20, 6):
        label, pixels = "ab"[patient % 2], scan(patient, number)
        save(root / "flat" / f"{patient}_{number}.png", pixels)
        lines.append(f"flat/{patient}_{number}.png,P{patient},{label}")
        save(root / "folders" / label / f"patient{patient:03d}" / f"{number}.png", pixels)
        file = pydicom.Dataset()
        file.SOPClassUID, file.PatientID = pydicom.uid.SecondaryCaptureImageStorage, f"P{patient}"
        file.set_pixel_data(pixels, "RGB", 8)
        (root / "dicom" / label).mkdir(parents=True, exist_ok=True)
        file.save_as(root / "dicom" / label / f"{patient}_{number}.dcm", enforce_file_format=True)
    (root / "table.csv").write_text("\n".join(lines))
    run("pack", f"--root {root}/table.csv --output {root}/table_pack --num_workers 0")
    run("pack", f"--root {root}/dicom --output {root}/dicom_pack --encoding raw --num_workers 0")
    return root


@pytest.fixture(scope="module")
def probed(clothes, pretrained, tmp_path_factory):
    """The default probe on 65 labels, with the validation images as its test set."""
    folder = tmp_path_factory.mktemp("probed")
    flags = f"--root {clothes}/train --test_root {clothes}/val --pretrained {pretrained}/encoder --num_workers 0"
    return folder, run("lincls", f"{flags} --output_dir {folder}")


def test_few_labels_all_train_and_the_default_probe_suits_them(probed, sample):
    folder, printed = probed
    found = scores(folder)
    assert checkpoint(folder, "best")["data"]["images"] == found["cross_validation"]["images"] == 65
    assert found.keys() == {"cross_validation", "test"} and "Cross-validation in 10 folds, stratified" in printed
    model, names = (
        selfsight.load(folder / "checkpoint_best.pth"),
        {1: "trouser", 3: "dress", 5: "sandal", 8: "bag", 9: "boot"},
    )
    others = np.concatenate([np.flatnonzero(sample.val.labels == label)[:60] for label in names])  # 25 are too few
    predicted = model.predict([sample.val.decode(item).pixels for item in others]).argmax(1)
    accuracy = 100 * np.mean(
        np.array(model.classes)[predicted] == [names[label] for label in sample.val.labels[others]]
    )
    assert found["cross_validation"]["acc1"]["low"] < accuracy > 60
    assert max(line["loss"] for line in metrics(folder)) < 2
    lines = rows_of(folder / "report" / "predictions.csv")
    assert len({line["path"] for line in lines}) == 65
    assert found["cross_validation"]["acc1"]["value"] == pytest.approx(
        100 * np.mean([line["truth"] == line["predicted"] for line in lines])
    )


@pytest.mark.parametrize("flags", ["", "-b 40", "--lr 0.1"])
def test_a_probe_runs_on_twenty_images_and_on_any_batch_that_fits(flags, tmp_path):
    root = fill(tmp_path / "images", range(50 if "-b" in flags else 20))
    run("lincls", f"{root} {PROBE} {flags} --output_dir {tmp_path}/run")
    assert metrics(tmp_path / "run")[-1]["loss"] < 1


def test_cross_validation_cannot_learn_noise_and_several_heads_do_not_choose_for_themselves(tmp_path):
    lrs = " ".join(f"{lr:.3g}" for lr in np.geomspace(0.01, 30, 8))
    flags = f"{fill(tmp_path / 'images', range(120))} {PROBE} --cache_features --head bn_linear -opt adamw -b 32"
    run("lincls", f"{flags} --lr {lrs} --output_dir {tmp_path}/run")
    found = scores(tmp_path / "run")["cross_validation"]["acc1"]
    assert found["low"] < 50 < found["high"]


def test_a_test_set_chooses_nothing_and_is_scored_once(tmp_path):
    fill(tmp_path / "data" / "train", range(24)), fill(tmp_path / "data" / "test", range(100, 116))
    flags = f"--root {tmp_path}/data {TUNE} --folds 2 --eval_epoch 1 --output_dir {tmp_path}"
    assert run("finetune", f"{flags}/one").count("Test, on 16 images") == 1
    for old, new in ("ac", "ba", "cb"):
        (tmp_path / "data" / "test" / old).rename(tmp_path / "data" / "test" / new)
    run("finetune", f"{flags}/swapped")
    assert_same_run(tmp_path / "one", tmp_path / "swapped")
    first, second = (scores(tmp_path / name) for name in ("one", "swapped"))
    assert first["test"]["acc1"]["value"] + second["test"]["acc1"]["value"] == 100
    assert first["cross_validation"] == second["cross_validation"]
    assert len(rows_of(tmp_path / "one" / "report_test" / "predictions.csv")) == 16


@pytest.mark.parametrize("root", ["table.csv", "folders", "dicom", "table_pack", "dicom_pack"])
def test_patients_are_kept_whole_without_a_flag(root, patients, tmp_path):
    run("lincls", f"{patients}/{root} {PROBE} --folds 4 --knn --output_dir {tmp_path}")
    assert scores(tmp_path)["cross_validation"]["groups"] == 20 and metrics(tmp_path)[0]["knn_acc1"] < 65


def test_group_column_none_lets_patients_leak(patients, tmp_path):
    run("lincls", f"{patients}/table.csv {PROBE} --knn --folds 4 --group_column none --output_dir {tmp_path}")
    found = scores(tmp_path)["cross_validation"]
    assert "groups" not in found and metrics(tmp_path)[0]["knn_acc1"] > 80


def test_the_monitor_splits_a_val_root_by_its_groups(patients, tmp_path):
    flags = f"--root {patients}/flat --val_root {patients}/table.csv --label_column label {TUNE} --max_epoch 1"
    flags += f" --decoder_dim 16 --decoder_heads 2 --decoder_depth 1 --output_dir {tmp_path}"
    run("pretrain", f"{flags}/grouped")
    run("pretrain", f"{flags}/leaking --group_column none")
    grouped, leaking = (metrics(tmp_path / name)[0]["knn_acc1"] for name in ("grouped", "leaking"))
    assert grouped < 65 and leaking > 70


def test_copies_and_groups_of_training_are_left_out_of_a_users_split(tmp_path):
    lines = ["path,label,split,patient"]
    for seed in range(40):
        save(tmp_path / f"{seed}.png", texture(seed, 64))
        lines.append(f"{seed}.png,{'ab'[seed % 2]},{'train' if seed < 20 else 'test'},{seed if seed < 38 else 0}")
    for seed in range(5):
        save(tmp_path / f"small{seed}.jpg", texture(seed, 40), quality=60)
        lines.append(f"small{seed}.jpg,{'ab'[seed % 2]},test,{100 + seed}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    printed = run("lincls", f"{tmp_path}/table.csv {PROBE} --folds 2 --output_dir {tmp_path}/run")
    found = scores(tmp_path / "run")["test"]
    assert (found["images"], found["left_out"]) == (18, 7) and printed.count("Left out") == 1


def test_a_validation_set_that_is_the_training_set_is_none(tmp_path):
    root = fill(tmp_path / "images", range(20))
    assert "leaves no validation set" in run("lincls", f"{root} --val_root {root} {PROBE} --output_dir {tmp_path}/run")
    assert scores(tmp_path / "run").keys() == {"cross_validation"}


def test_copies_stay_on_one_side_and_conflicting_labels_are_named(tmp_path):
    root = fill(tmp_path / "images", range(30))
    for seed in range(30):
        save(root / "ab"[(seed + (seed < 2)) % 2] / f"{seed}_again.jpg", texture(seed, 48))
    printed = run("lincls", f"{root} {PROBE} --folds 0 --output_dir {tmp_path}/run")
    assert "4 training images have a copy in another class" in printed
    sides = {
        (line["path"].rpartition("/")[2].split(".")[0].split("_")[0], line["split"])
        for line in rows_of(tmp_path / "run" / "split.csv")
    }
    assert len(sides) == 30 and {side for _, side in sides} == {"train", "val"}
    run("check_data", f"--root {root} --copies {tmp_path}/copies.csv --num_workers 0")
    listed = rows_of(tmp_path / "copies.csv")
    assert len(listed) == 60 and len({line["image"] for line in listed}) == 30
    conflicting = {line["path"].rpartition("/")[2] for line in listed if line["labels_conflict"] == "1"}
    assert conflicting == {"0.png", "0_again.jpg", "1.png", "1_again.jpg"}


def test_weights_know_their_training_images_wherever_both_have_moved(tmp_path):
    root = fill(tmp_path / "images", range(40))
    run("lincls", f"{root} {PROBE} --folds 0 --output_dir {tmp_path}/run")
    copied = shutil.copy(tmp_path / "run" / "checkpoint_best.pth", tmp_path / "copied.pth")
    run("export", f"--pretrained {copied} --output {tmp_path}/export")
    trained = [line["path"] for line in rows_of(tmp_path / "run" / "split.csv") if line["split"] == "train"]
    shutil.move(trained[0], tmp_path / "removed.png")
    shutil.move(trained[1], f"{trained[1]}.renamed.png")
    for name in ("copied.pth", "export"):
        run("lincls", f"{root} --eval --pretrained {tmp_path}/{name} --num_workers 0 --output_dir {tmp_path}/of_{name}")
        found = scores(tmp_path / f"of_{name}")["validation"]
        assert (found["images"], found["left_out"]) == (4, 35)
        assert found["acc1"] == scores(tmp_path / "run")["validation"]["acc1"]
    run("finetune", f"--root {root} {TUNE} --pretrained {copied} --folds 2 --output_dir {tmp_path}/again")
    assert scores(tmp_path / "again")["cross_validation"]["images"] == 4


def test_weights_that_have_seen_every_image_get_no_score(probed, clothes, tmp_path):
    flags = f"{clothes}/train --eval --pretrained {probed[0]}/checkpoint_best.pth --output_dir {tmp_path}"
    assert "trained on all of these images" in refused("lincls", flags)


def masks(root, seeds, values):
    for seed in seeds:
        save(root / "images" / f"{seed}.png", texture(seed, 32))
        save(root / "masks" / f"{seed}.bmp", np.resize(np.array(values, np.uint8), (32, 32)))


def test_a_class_that_cannot_be_scored_is_named(tmp_path):
    masks(tmp_path / "train", range(8), [0, 255]), masks(tmp_path / "val", range(8, 12), [0])
    assert "masks have no pixel of" in refused(
        "finetune", f"--task segment --root {tmp_path} {TUNE} --output_dir {tmp_path}/a"
    )
    table = tmp_path / "labels.csv"
    flags = f"--task multilabel --root {table} {TUNE} --folds 2 --output_dir {tmp_path}/b"
    paths = [*tmp_path.glob("*/images/*")]
    table.write_text("path,mould,rust\n" + "".join(f"{path},{at % 2 or ''},1\n" for at, path in enumerate(paths)))
    assert "hold no 0, and a blank or -1 means unknown" in refused("finetune", flags)
    table.write_text("path,mould,rust\n" + "".join(f"{path},{at % 2},1\n" for at, path in enumerate(paths)))
    assert "no score for rust" in run("finetune", flags)
    found, mould = scores(tmp_path / "b")["cross_validation"], rows_of(tmp_path / "b" / "report" / "per_class.csv")[0]
    assert found["unscored"] == ["rust"] and found["map"]["value"] == pytest.approx(float(mould["ap"]), abs=1e-3)


def test_replaced_masks_are_noticed_by_a_resume_and_by_compare(tmp_path):
    masks(tmp_path / "data" / "train", range(8), [0, 1, 2]), masks(tmp_path / "data" / "val", range(8, 12), [0, 1, 2])
    flags = f"--task segment --root {tmp_path}/data {TUNE} --max_epoch 1 --output_dir {tmp_path}"
    assert "IoU: 0 " in run("finetune", f"{flags}/a")
    run("finetune", f"{flags}/ignoring --seed 1 --ignore_index 0")
    masks(tmp_path / "data" / "val", range(8, 12), [2, 2, 1, 0])  # files of the same sizes
    run("finetune", f"{flags}/replaced --seed 2")
    for other in ("ignoring", "replaced"):
        assert len(run("compare", f"{tmp_path}/a {tmp_path}/{other} --format csv").splitlines()) >= 3
    assert "of another set" in run("finetune", f"{flags}/a --resume auto --max_epoch 2")


def test_compare_tells_a_real_difference_from_chance(probed, clothes, pretrained, tmp_path):
    flags = (
        f"--root {clothes}/train --test_root {clothes}/val --pretrained {pretrained}/encoder --num_workers 0 --folds 2"
    )
    run("lincls", f"{flags} --output_dir {tmp_path}/alike")
    run("lincls", f"{flags} --lr 1e-9 --max_epoch 1 --cache_features --output_dir {tmp_path}/untrained")
    alike, untrained = run("compare", f"{probed[0]} {tmp_path}/alike {tmp_path}/untrained").split("\n\n")[1:]
    assert "test_acc1" in alike and "may be chance" in alike and "really differ" in untrained
    both = run("compare", f"{tmp_path}/alike {tmp_path}/untrained --metric test_acc1 cv_acc1").split("\n\n")[1]
    assert [line.split(": ")[1].split()[0] for line in both.splitlines()] == ["test_acc1", "cv_acc1"]


def test_every_way_out_gives_the_calibrated_probabilities(probed, clothes, tmp_path):
    weights = probed[0] / "checkpoint_best.pth"
    report = rows_of(probed[0] / "report_test" / "predictions.csv")
    model, saved = selfsight.load(weights), checkpoint(probed[0], "best")
    assert model.predict([line["path"] for line in report]).max(1) == pytest.approx(
        [float(line["probability"]) for line in report], abs=1e-4
    )
    temperature, images = saved.pop("calibration")["temperature"], torch.randn(2, 1, 32, 32)
    torch.save(saved, tmp_path / "raw.pth")
    expected = selfsight.load(tmp_path / "raw.pth").model(images).detach() / temperature
    assert abs(temperature - 1) > 0.05
    run("export", f"--pretrained {weights} --output {tmp_path}/timm")
    run("export", f"--pretrained {weights} --format onnx --output {tmp_path}/model.onnx")
    by_onnx = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})[0]
    for found in (
        timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()(images),
        torch.tensor(by_onnx),
    ):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_strangers_are_marked_in_the_last_column_also_by_an_export(probed, clothes, tmp_path):
    images = shutil.copytree(clothes / "val", tmp_path / "images")
    for seed in range(20):
        save(images / "strange" / f"{seed}.png", np.random.default_rng(seed).integers(128, 256, (32, 32), np.uint8))
    run("export", f"--pretrained {probed[0]}/checkpoint_best.pth --output {tmp_path}/export")
    run("predict", f"--pretrained {tmp_path}/export --root {images} --output {tmp_path}/top.csv --num_workers 0")
    lines = rows_of(tmp_path / "top.csv")
    marks = np.array([int(list(line.values())[-1]) for line in lines])
    assert list(lines[0])[-1] == "unfamiliar"
    assert (
        selfsight.load(probed[0] / "checkpoint_last.pth").unfamiliar([line["path"] for line in lines]) == marks
    ).all()
    is_strange = np.array(["strange/" in line["path"] for line in lines])
    assert marks[is_strange].mean() >= 0.9 and marks[~is_strange].mean() <= 0.12


def test_a_stop_within_a_fold_resumes_exactly_and_two_ranks_score_every_image(tmp_path):
    flags = f"--root {fill(tmp_path / 'images', range(36))} {TUNE} --folds 3 --ema 0.5 --output_dir {tmp_path}"
    run("finetune", f"{flags}/whole")
    starts = [
        attempt("finetune", f"{flags}/broken --resume auto", **faults)[1] for faults in ({"stop": 4}, {"stop": 3}, {})
    ]
    assert [printed.count("  Fold ") for printed in starts] == [1, 2, 2]
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert scores(tmp_path / "whole") == scores(tmp_path / "broken") and not list(tmp_path.glob("*/.folds*"))
    torchrun(
        2, ("finetune", f"{flags}/ranks"), ("lincls", f"{tmp_path}/images {PROBE} --knn --output_dir {tmp_path}/probe")
    )
    assert [scores(tmp_path / name)["cross_validation"]["images"] for name in ("ranks", "probe")] == [36, 36]


def test_a_run_of_the_first_edition_keeps_the_split_that_it_had(patients, tmp_path, monkeypatch):
    """That edition knew no groups without a flag, and held out a tenth of any set."""
    flags = f"--root {patients}/table.csv {TUNE} --output_dir {tmp_path}"
    with monkeypatch.context() as patch:
        patch.setattr("selfsight.utils.setup.start._is_first_edition", lambda *_: True)
        run("finetune", flags, stop=3)
    saved = checkpoint(tmp_path)
    del saved["data"]["split_edition"], saved["data"]["contents"], saved["cross_validation"], saved["calibration"]
    torch.save(saved, tmp_path / "checkpoint_last.pth")
    for faults in ({"stop": 6}, {}):
        run("finetune", f"{flags} --resume auto", **faults)
    assert checkpoint(tmp_path)["data"]["images"] == 108 and scores(tmp_path)["validation"]["images"] == 12
    run("finetune", f"--eval --pretrained {tmp_path}/checkpoint_best.pth {flags}")
    assert metrics(tmp_path)[-1]["val_images"] == 12


def test_weights_recognise_shrunk_copies_and_new_images_of_their_patients(patients, tmp_path):
    header, *lines = (patients / "table.csv").read_text().splitlines()
    trained = [line for line in lines[:60] if "_5.png" not in line]
    for name, own in (("trained", trained), ("new", sorted(set(lines) - set(trained)))):
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *own]))
    flags = f"--image_root {patients} --num_workers 0 --output_dir {tmp_path}"
    run("lincls", f"{tmp_path}/trained.csv {PROBE} --folds 2 {flags}/run")
    run("lincls", f"{tmp_path}/new.csv --eval --pretrained {tmp_path}/run/checkpoint_best.pth {flags}/new")
    assert [scores(tmp_path / "new")["validation"][key] for key in ("images", "left_out")] == [60, 10]

    run("lincls", f"{fill(tmp_path / 'images', range(20))} {PROBE} --folds 2 --output_dir {tmp_path}/plain")
    run("export", f"--pretrained {tmp_path}/plain/checkpoint_best.pth --output {tmp_path}/export")
    root = fill(tmp_path / "images", range(20, 26))
    run("pack", f"--root {root} --output {tmp_path}/pack --short_side 40 --encoding jpeg --num_workers 0")
    run("lincls", f"{tmp_path}/pack --eval --pretrained {tmp_path}/export --output_dir {tmp_path}/shrunk")
    assert [scores(tmp_path / "shrunk")["validation"][key] for key in ("images", "left_out")] == [6, 20]


def test_a_patient_for_each_class_is_named_and_other_groups_are_not_paired(patients, tmp_path):
    (tmp_path / "two.csv").write_text("\n".join((patients / "table.csv").read_text().splitlines()[:13]))
    flags = f"{tmp_path}/two.csv --image_root {patients} {PROBE} --folds 2 --output_dir {tmp_path}"
    assert "One image or group holds all of a, b" in run("lincls", f"{flags}/grouped")
    assert checkpoint(tmp_path / "grouped")["calibration"]["temperature"] is None
    run("lincls", f"{flags}/single --group_column none")
    assert "cannot be paired" in run("compare", f"{tmp_path}/grouped {tmp_path}/single")
