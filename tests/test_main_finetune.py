"""main_finetune.py, and the evaluation that it shares with main_lincls.py."""

import csv
import re
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from running import NANO, assert_same_run, checkpoint, metrics, refused, resumed_steps, run


def classify_with_timm(export, folder):
    """An answer that owes nothing to our loader or our evaluation."""
    model = timm.create_model(f"local-dir:{export}", pretrained=True).eval()
    config = model.pretrained_cfg
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(folder.glob("*/*.png"))
    with torch.no_grad():
        logits = model(torch.stack([prepare(Image.open(path)) for path in paths]))
    return logits, torch.tensor([config["label_names"].index(path.parent.name) for path in paths])


def test_reported_scores_are_those_of_the_exported_model(tiny, sample, tmp_path):
    for split, images in (("train", sample.train), ("val", sample.val)):  # ten classes, so that top-5 can be missed
        for label in range(10):
            (tmp_path / "data" / split / f"c{label}").mkdir(parents=True)
            for item in np.flatnonzero(images.labels == label)[:5]:
                Image.fromarray(images.decode(item).pixels[..., 0]).save(tmp_path / f"data/{split}/c{label}/{item}.png")
    folder = tmp_path / "run"
    flags = f"{tiny} {NANO} --root {tmp_path}/data --crop_pct 0.7 --interpolation bilinear --base_lr 0.02"
    printed = run("finetune", f"{flags} --output_dir {folder}")
    run("export", f"--pretrained {folder}/checkpoint_last.pth --output {tmp_path}/export")
    logits, labels = classify_with_timm(tmp_path / "export", tmp_path / "data" / "val")
    line, right = metrics(folder)[-1], logits.argmax(1) == labels
    in_five = ((logits > logits[range(50), labels][:, None]).sum(1) < 5).sum().item()
    assert (line["val_images"], line["acc1"], line["acc5"]) == (50, 2 * right.sum().item(), 2 * in_five)
    assert line["acc1"] < line["acc5"] < 100
    as_trained = logits * checkpoint(folder)["calibration"]["temperature"]
    assert line["val_loss"] == pytest.approx(torch.nn.functional.cross_entropy(as_trained, labels).item(), abs=1e-3)
    rows = list(csv.DictReader((folder / "per_class.csv").read_text().splitlines()))
    assert [(row["images"], int(row["correct"])) for row in rows] == [
        ("5", right[labels == n].sum()) for n in range(10)
    ]
    assert re.search(rf"\]  \* Acc@1 \d+\.\d{{3}} Acc@5 {2 * in_five}\.000", printed)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("finetune", f"{NANO} --ema 0.5 --base_lr 0.02 --batch_size 7 -accu 2 --rep_aug 3"),
        ("finetune", "-m test_resnet --ema 0.5 --base_lr 0.1"),
        ("lincls", f"{NANO} --ema 0.5 --lr 0.3 3"),
        ("lincls", f"{NANO} --head bn_linear --cache_features --knn"),
    ],
)
def test_resume_is_exact_with_averages_and_the_best_score(script, flags, tiny, tmp_path):
    flags = f"{tiny} {flags} --pretrained random --max_epoch 3"
    run(script, f"{flags} --output_dir {tmp_path}/whole")
    run(script, f"{flags} --output_dir {tmp_path}/broken", stop=6)
    printed = run(script, f"{flags} --output_dir {tmp_path}/broken --resume auto")
    assert resumed_steps(printed) == [6] and "Encoding" not in printed
    assert_same_run(tmp_path / "whole", tmp_path / "broken")

    scores = [
        (line[key], -line["epoch"], key == "acc1")
        for line in metrics(tmp_path / "whole")
        for key in ("acc1", "ema_acc1")
        if key in line
    ]
    accuracy, epoch, is_live = max(scores)
    best = checkpoint(tmp_path / "broken", "best")
    assert (best["best"]["acc1"], best["epoch"], best["best"]["weights"]) == (
        accuracy,
        -epoch,
        "model" if is_live else "ema",
    )
    run(script, f"--eval --resume {tmp_path}/broken/checkpoint_best.pth --num_workers 0")
    assert metrics(tmp_path / "broken")[-1]["acc1"] == accuracy
    assert not list(tmp_path.glob("*/features_*"))
    assert bool(list(tmp_path.glob("*/checkpoint_0*"))) == (script == "finetune")


def test_the_averaged_weights_are_used_when_they_won(tiny, tmp_path):
    run("finetune", f"{tiny} {NANO} --ema 0.5 --output_dir {tmp_path}/run --max_epoch 1")
    saved = checkpoint(tmp_path / "run")
    saved["winner"]["weights"], saved["calibration"] = "ema", None
    torch.save(saved, tmp_path / "won.pth")
    assert "EMA weights" in run("export", f"--pretrained {tmp_path}/won.pth --output {tmp_path}/export")
    head = timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True).head.weight
    assert torch.equal(head, saved["ema"]["encoder.head.weight"]) and not torch.equal(
        head, saved["model"]["encoder.head.weight"]
    )


def test_an_evaluation_takes_only_what_was_not_trained_on(tiny, clothes, tmp_path):
    flags = f"--root {clothes}/train --num_workers 0 --output_dir {tmp_path}"
    assert "tenth is held out: 5 images" in run(
        "finetune", f"{tiny} {NANO} {flags} --batch_size 8 --label_fraction 0.5 --folds 0"
    )
    assert checkpoint(tmp_path)["data"]["images"] == 30
    for root, count in (("train", 65 - 30), ("val", 25)):
        run("finetune", f"--eval --pretrained {tmp_path}/checkpoint_last.pth {flags} --root {clothes}/{root}")
        assert metrics(tmp_path)[-1]["val_images"] == count


def test_evaluation_matches_classes_by_name_and_never_replaces_an_image(finetuned, clothes, tmp_path):
    shutil.copytree(clothes / "val" / "sandal", tmp_path / "val" / "sandal")
    (tmp_path / "val" / "sandal" / "empty.png").touch()
    flags = f"--eval --pretrained {finetuned}/checkpoint_last.pth --root {tmp_path}/val --output_dir {tmp_path}/run"
    printed = run("finetune", flags)
    assert "empty.png" in printed and "on 5 images, without 1 unreadable" in printed
    assert (tmp_path / "run" / "per_class.csv").read_text().splitlines()[1] in (finetuned / "per_class.csv").read_text()
    shutil.copytree(clothes / "val" / "bag", tmp_path / "val" / "hat")
    assert "'hat'" in refused("finetune", flags)


def test_top_5_is_left_out_below_five_classes(tiny, clothes, tmp_path):
    for name in ("bag", "boot"):
        shutil.copytree(clothes / "train" / name, tmp_path / "two" / name)
    printed = run("lincls", f"{tiny} {NANO} --root {tmp_path}/two --pretrained random --output_dir {tmp_path}/run")
    assert "Acc@1" in printed and "Acc@5" not in printed and "acc5" not in metrics(tmp_path / "run")[-1]


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("lincls", "", "--pretrained random"),
        ("lincls", "--pretrained random --root {clothes}/train/bag", "Labels are needed"),
        ("lincls", "--pretrained random -a resnet10t --pool avg", "applies to ViTs"),
        ("lincls", "--resume {pretrained}/checkpoint_last.pth", "Use --pretrained"),
        ("finetune", "--root {clothes}/train/bag", "class folders (train/CLASS/"),
        ("finetune", "--num_classes 4", "too small"),
        ("finetune", "--aa original", "rand-m9-mstd0.5-inc1"),
        ("finetune", "--eval --pretrained {pretrained}/encoder", "no classifier"),
        ("finetune", "--eval --pretrained {finetuned}/checkpoint_last.pth --pool token", "Leave out --pool"),
    ],
)
def test_mistakes(script, flags, words, tiny, clothes, pretrained, finetuned, tmp_path):
    flags = flags.format(clothes=clothes, pretrained=pretrained, finetuned=finetuned)
    assert words in refused(script, f"{tiny} {flags} --path_to_save {tmp_path}")


@pytest.mark.parametrize(("decay", "warns"), [(0.9999, True), (0.5, False)])
def test_an_average_too_slow_for_the_run_is_named(decay, warns, tiny, tmp_path):
    printed = run("finetune", f"{tiny} {NANO} --max_epoch 1 --ema {decay} --output_dir {tmp_path}")
    assert ("of the starting weights" in printed) == warns


def test_spare_outputs_take_no_name_of_a_class(tiny, clothes, tmp_path):
    for split in ("train", "val"):
        for number, name in enumerate(("bag", "boot", "trouser"), 1):
            shutil.copytree(clothes / split / name, tmp_path / "data" / split / str(number))
    flags = f"{tiny} --root {tmp_path}/data --output_dir {tmp_path}/run"
    assert "outputs stay unused" in run("finetune", f"{flags} {NANO} --num_classes 4 --base_lr 0.02")
    saved = checkpoint(tmp_path / "run", "best")
    assert saved["classes"] == ["1", "2", "3", "unused_3"]
    saved["model"]["encoder.head.bias"][2] = 1e4  # always the class "3"
    for classes in (saved["classes"], ["1", "2", "3", "3"]):  # the second as the first release stored them
        torch.save(saved | {"classes": classes}, tmp_path / "sure.pth")
        run("finetune", f"{flags} --eval --pretrained {tmp_path}/sure.pth")
        assert metrics(tmp_path / "run")[-1]["acc1"] == pytest.approx(100 / 3)
