"""Each task from files to metrics, predictions and ONNX."""

import copy
import csv
import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from running import NANO, assert_same_run, checkpoint, metrics, refused, run, torchrun
from sklearn import metrics as reference

import selfsight
from selfsight.data.readers.layouts import open_splits
from selfsight.data.readers.table_options import TableOptions
from selfsight.data.sets.mask_rule import class_colours
from selfsight.data.sets.targets import TargetOptions
from selfsight.data.views.dense import DenseView
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks import TASKS
from selfsight.models.tasks.dense import DenseTask
from selfsight.models.tasks.supervised import Classifier
from selfsight.utils.evaluation.pictures import LINE
from selfsight.utils.evaluation.report import PREVIEW_WIDTH

COMMON = "--img_dim 1 --img_size 32 --batch_size 8 -accu 1 --max_epoch 2 --eval_epoch 1 --num_workers 0"
ROOTS = {
    "classify": "table.csv --label_column kind",
    "multilabel": "table.csv --label_column dark wide",
    "regress": "table.csv --label_column mean area",
    "segment": ".",
    "depth": ".",
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, sample):
    """24 training and 10 validation images, with every kind of target. Some are wider than the model's window."""
    root, rows = tmp_path_factory.mktemp("scenes"), ["path,split,kind,dark,wide,mean,area"]
    for item in range(34):
        split, size = "train" if item < 24 else "val", (32, 32) if item % 3 else (70, 40)
        grey = np.asarray(Image.fromarray(sample.train.decode(item).pixels[..., 0]).resize(size))
        mask = np.where(np.arange(size[0]) < item % 5, 255, grey // 90).astype(np.uint8)
        for folder, array in (
            ("images", grey),
            ("masks", mask),
            ("depth", np.where(grey < 9, 0, 500 + 9 * grey.astype(np.uint16))),
        ):
            (root / split / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(root / split / folder / f"{item}.png")
        wide, area = "" if item % 4 == 0 else int(size[0] > 32), "" if item % 7 == 0 else 1000 + int((grey > 0).sum())
        rows.append(
            f"{split}/images/{item}.png,{split},{'ab'[item % 3 > 0]},{int(grey.mean() < 70)},"
            f"{wide},{grey.mean():.2f},{area}"
        )
    (root / "table.csv").write_text("\n".join(rows))
    (root / "classes.txt").write_text("background\ngrey\nbright\n")
    return root


def flags_of(task, scenes):
    return f"--task {task} --root {scenes}/{ROOTS[task]} {COMMON}"


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for task in TASKS:
        run(
            "finetune",
            f"{flags_of(task, scenes)} {NANO} --base_lr 0.03 --ema 0.5 --output_dir {folder}/{task}",
            draws_confusion=True,
        )
    return folder


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def second_computation(task, scenes, predicted):
    """From what tools.predict wrote and the files themselves."""
    if task in ("segment", "depth"):
        rows, folder = read_csv(predicted / "predictions.csv"), "masks" if task == "segment" else "depth"
        truths = [np.asarray(Image.open(row["path"].replace("images", folder))) for row in rows]
        files = [predicted / row["file_predicted"] for row in rows]
        if task == "segment":
            truth, found = (
                np.concatenate([t.ravel() for t in truths]),
                np.concatenate([np.asarray(Image.open(f)).ravel() for f in files]),
            )
            truth, found = truth[truth != 255], found[truth != 255]
            ious = [((truth == c) & (found == c)).sum() / ((truth == c) | (found == c)).sum() for c in range(3)]
            return {"miou": 100 * np.mean(ious), "pixel_acc": 100 * (truth == found).mean()}
        pairs = [(t[t > 0] / 1000, np.load(f)[t > 0]) for t, f in zip(truths, files, strict=True)]
        return {
            "rmse": np.mean([np.sqrt(((p - t) ** 2).mean()) for t, p in pairs]),
            "abs_rel": np.mean([(abs(p - t) / t).mean() for t, p in pairs]),
            "delta1": 100 * np.mean([(np.maximum(p / t, t / p) < 1.25).mean() for t, p in pairs]),
        }
    table = {f"{scenes}/{row['path']}": row for row in read_csv(scenes / "table.csv")}
    rows = [row | table[row["path"]] for row in read_csv(predicted)]
    if task == "classify":
        truth, found = ([row[key] for row in rows] for key in ("kind", "class_1"))
        of_b = [float(row["probability_1" if row["class_1"] == "b" else "probability_2"]) for row in rows]
        scores = {
            "acc1": reference.accuracy_score(truth, found),
            "balanced_acc1": reference.balanced_accuracy_score(truth, found),
        }
        scores |= {
            "f1": reference.f1_score(truth, found, average="macro"),
            "auroc": reference.roc_auc_score(truth, of_b),
        }
        return {key: 100 * value for key, value in scores.items()}
    names = ROOTS[task].split()[2:]
    pairs = [np.array([(row[name], row[f"{name}_predicted"]) for row in rows if row[name]], float).T for name in names]
    if task == "regress":
        scores = {"rmse": lambda t, p: np.sqrt(((p - t) ** 2).mean()), "mae": lambda t, p: abs(p - t).mean()}
        scores["r2"] = lambda t, p: 1 - ((p - t) ** 2).mean() / t.var()
        return {key: np.mean([score(*pair) for pair in pairs]) for key, score in scores.items()}
    scores = {
        "map": reference.average_precision_score,
        "auroc": reference.roc_auc_score,
        "f1": lambda t, p: reference.f1_score(t, p > 0.5),
    }
    return {key: 100 * np.mean([score(*pair) for pair in pairs]) for key, score in scores.items()}


@pytest.mark.parametrize("task", TASKS)
def test_the_best_checkpoint_scores_what_a_second_computation_gives(task, trained, scenes, tmp_path):
    best, output = (
        checkpoint(trained / task, "best")["best"],
        tmp_path / ("maps" if issubclass(TASKS[task], DenseTask) else "found.csv"),
    )
    run(
        "predict",
        f"--pretrained {trained}/{task}/checkpoint_best.pth --root {scenes}/val --output {output} --num_workers 0",
    )
    expected, line = second_computation(task, scenes, output), metrics(trained / task)[best["epoch"] - 1]
    prefix = "ema_" if best["weights"] == "ema" else ""
    assert list(expected) == list(TASKS[task].directions)
    assert {key: line[prefix + key] for key in expected} == pytest.approx(expected, rel=1e-4)
    deciding, direction = next(iter(TASKS[task].directions.items()))
    assert direction * best[deciding] == max(
        direction * one[p + deciding] for one in metrics(trained / task) for p in ("", "ema_")
    )

    report = trained / task / "report"
    losses = [float(row["loss"]) for row in read_csv(report / "predictions.csv")]
    assert len(losses) == 10 and losses == sorted(losses, reverse=True)
    assert (report / "pictures.png").exists() == issubclass(TASKS[task], DenseTask)
    if task in ("classify", "segment"):
        confusion = np.array([list(row.values())[1:] for row in read_csv(report / "confusion.csv")], int)
        accuracy = expected["acc1" if task == "classify" else "pixel_acc"]
        assert (
            100 * confusion.trace() / confusion.sum() == pytest.approx(accuracy)
            and Image.open(report / "confusion.png").width > 100
        )


def test_three_ranks_give_the_metrics_of_one(trained, scenes, tmp_path):
    flags = [
        f"--eval --pretrained {trained}/{task}/checkpoint_best.pth --root {scenes}/{root} "
        f"--num_workers 0 --output_dir {tmp_path}/{task}"
        for task, root in ROOTS.items()
    ]
    dense = f"{flags_of('depth', scenes)} {NANO} --drop_path 0 --max_epoch 1 --output_dir {tmp_path}"
    torchrun(3, *(("finetune", one) for one in flags), ("finetune", f"{dense}/split --batch_size 6 -accu 2"))
    for task in ROOTS:
        best, (found,) = checkpoint(trained / task, "best")["best"], metrics(tmp_path / task)
        line, prefix = metrics(trained / task)[best["epoch"] - 1], "ema_" if best["weights"] == "ema" else ""
        assert found["val_images"] == 10
        keys = (*TASKS[task].directions, "val_loss")
        assert {key: found[key] for key in keys} == pytest.approx({key: line[prefix + key] for key in keys}, rel=1e-4)
    run("finetune", f"{dense}/whole --batch_size 12")
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "split")[0][key] == pytest.approx(metrics(tmp_path / "whole")[0][key], rel=1e-4)


@pytest.mark.parametrize(
    ("script", "task", "extra"),
    [
        ("finetune", "segment", "-m test_resnet --ema 0.5"),
        ("finetune", "regress", f"{NANO} --freeze_encoder 0.5 --encoder_lr 0.1"),
        ("lincls", "multilabel", f"{NANO} --cache_features --balance_classes --metric auroc"),
        ("lincls", "depth", f"{NANO} --cache_features --lr 0.1 1"),
        ("lincls", "segment", "-m test_convnext --scale_to native"),
        ("lincls", "classify", f"{NANO} --head attentive --balance_classes"),
    ],
)
def test_resume_is_exact_and_the_best_evaluates_alike(script, task, extra, scenes, tmp_path):
    flags = f"{flags_of(task, scenes)} {extra} --pretrained random --output_dir {tmp_path}"
    run(script, f"{flags}/whole")
    run(script, f"{flags}/broken", stop=4)
    run(script, f"{flags}/broken --resume auto")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    run(script, f"--eval --resume {tmp_path}/whole/checkpoint_best.pth --num_workers 0")
    best = checkpoint(tmp_path / "whole")["best"]
    assert metrics(tmp_path / "whole")[-1][best["metric"]] == pytest.approx(best[best["metric"]], rel=1e-4)


@given(
    st.integers(0, 10**6), st.integers(5, 90), st.integers(5, 90), st.sampled_from(["fit", "native"]), st.floats(0.1, 1)
)
def test_targets_stay_aligned_with_the_image(seed, height, width, scale_to, crop_min):
    """The image holds its own coordinates, as ramps, and its target the number of each pixel."""
    rows, columns = np.mgrid[:height, :width].astype(np.float32)
    number = rows * width + columns
    view = DenseView(
        size=(16, 24), crop_min=crop_min, scale_to=scale_to, interpolation="bilinear", has_sparse_channel=True
    )
    sample = view.pair(np.dstack([rows, columns, rows, number]), number, np.random.default_rng(seed))
    assert np.array_equal(sample["images"][..., 3], sample["targets"])
    for channel, expected in enumerate(np.divmod(sample["targets"], width)):
        assert (
            np.abs(sample["images"][..., channel] - expected).max()
            < 0.5 + 0.25 * view.pixels_per_pixel((height, width)) + 1e-3
        )


def test_a_loss_over_known_labels_does_not_depend_on_the_split():
    model = Classifier(
        build_encoder(EncoderSpec("vit_nano", (16, 16), 1, 8, "avg", 2)),
        Normalise([0], [1]),
        task=TASKS["multilabel"]("ab"),
    )
    torch.nn.init.normal_(model.encoder.head.weight)
    batch = {"images": torch.rand(4, 1, 16, 16), "targets": torch.tensor([[1.0, 0], [0, 1], [-1, -1], [-1, 1]])}
    halves = [{key: value[part] for key, value in batch.items()} for part in (slice(2), slice(2, 4))]
    found = []
    for parts in ([copy.copy(batch)], halves):
        model.before_step(parts, 0)
        found.append(np.mean([model(part)["loss"].item() for part in parts]))
    losses = torch.nn.functional.binary_cross_entropy_with_logits(
        model.logits(batch)[:, 0], batch["targets"], reduction="none"
    )
    assert found == pytest.approx([losses[batch["targets"] >= 0].mean().item()] * 2, rel=1e-5)


def pair(root, kind, target, name="a.png", **options):
    for folder in ("images", kind + "s" * (kind == "mask")):
        (root / folder).mkdir(exist_ok=True)
    Image.new("L", (2, 1)).save(root / "images" / "a.jpg")
    np.save(root / folder / name, target) if name.endswith("npy") else target.save(root / folder / name)
    return (
        open_splits(str(root), table=TableOptions(holds=kind), target_options=TargetOptions(**options))
        .train.targets.read(0)
        .tolist()
    )


def test_masks_and_depth_as_they_are_stored(tmp_path):
    def image(values, dtype=np.uint8):
        return Image.fromarray(np.array([values], dtype))

    palette = image([2, 255])
    palette.putpalette([9, 200, 30] * 256)
    assert pair(tmp_path, "mask", palette) == [[2, -1]]
    assert pair(tmp_path, "mask", image([0, 255])) == [[0, 1]]
    assert pair(tmp_path, "mask", image([0, 3]).convert("RGB"), ignore_index=0) == [[-1, 3]]
    assert pair(tmp_path, "depth", image([1500, 65535], np.uint16)) == [[1.5, 0]]
    assert pair(tmp_path, "depth", image([512, 9000], np.uint16), depth_scale=256, depth_range=(0, 10)) == [[2, 0]]
    (tmp_path / "depth" / "a.png").unlink()
    assert pair(tmp_path, "depth", np.array([[np.nan, 0.25]]), "a.npy") == [[0, 0.25]]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--task segment --mixup 0.5", "--mixup does not apply to --task segment"),
        ("--task depth --metric acc1", "rmse, abs_rel, delta1"),
        ("--task segment --ignore_index 7", "none of the 3 classes"),
        ("--task regress", "--label_column"),
        ("--task count", "no --task count"),
        ("--task segment --label_column kind", "applies only to a table"),
    ],
)
def test_mistakes(flags, words, scenes, tmp_path):
    assert words in refused("finetune", f"--root {scenes} {COMMON} {NANO} {flags} --output_dir {tmp_path}")


@pytest.mark.parametrize(
    ("script", "task", "extra", "kept"),
    [
        ("finetune", "multilabel", "--config finetune_vit_b_100ep", True),
        ("lincls", "regress", "", True),
        ("lincls", "multilabel", "--crop_mode center", False),
    ],
)
def test_the_edges_count_whatever_crop_the_encoder_came_with(script, task, extra, kept, pretrained, scenes, tmp_path):
    run("export", f"--pretrained {pretrained}/encoder --crop_pct 0.8 --output {tmp_path}/encoder")
    flags = f"{flags_of(task, scenes)} {NANO} --pretrained {tmp_path}/encoder --base_lr 0.03 --max_epoch 1 {extra}"
    run(script, f"{flags} --output_dir {tmp_path}/run")
    model = selfsight.load(tmp_path / "run" / "checkpoint_best.pth")
    plain = np.zeros((64, 32), np.uint8)
    at_the_bottom, at_the_side = plain.copy(), plain.copy()
    at_the_bottom[-2:], at_the_side[:, -1:] = 255, 255
    features = [model.embed(image) for image in (plain, at_the_bottom, at_the_side)]
    assert [not np.array_equal(features[0], marked) for marked in features[1:]] == [kept, True]


def test_few_labels_keeps_batch_norms_statistics_and_trains_its_gains(tiny, tmp_path):
    source = timm.create_model("test_resnet", in_chans=1, num_classes=0).state_dict()
    torch.save(source, tmp_path / "weights.pth")
    flags = f"{tiny} --config few_labels -m test_resnet --pretrained {tmp_path}/weights.pth --eval_epoch 1"
    flags += " --mean 0.5 --std 0.5"
    norm = "layer4.0.bn1"  # in a block that trains
    for name, extra in (("frozen", ""), ("moving", "--no_freeze_norm")):
        run("finetune", f"{flags} {extra} --output_dir {tmp_path}/{name}")
        state = checkpoint(tmp_path / name)["model"]
        assert torch.equal(state[f"encoder.{norm}.running_mean"], source[f"{norm}.running_mean"]) == (name == "frozen")
        assert not torch.equal(state[f"encoder.{norm}.weight"], source[f"{norm}.weight"])


def test_masks_that_are_replaced_under_their_names_are_read_again(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    flags = f"{flags_of('segment', data)} {NANO} --pretrained random --cache_features --output_dir {tmp_path}/run"
    run("lincls", flags, stop=5)
    for file in data.glob("*/masks/*"):
        Image.open(file).point(lambda value: min(value, 1)).save(file)
    assert "have been replaced" in refused("lincls", f"{flags} --resume auto")
    printed = run("lincls", f"{flags} --resume auto --accept_changed_data")
    assert "Encoding 24 images" in printed and "have been replaced" in printed and "of another set" in printed


def test_the_sheet_shows_the_tasks_crops(scenes, tmp_path, monkeypatch):
    sheets = []
    monkeypatch.setattr(
        "selfsight.utils.setup.sheet.lay_out",
        lambda columns, _: sheets.append(columns) or np.zeros((1, 1, 3), "u1"),
    )
    for task in ("regress", "classify"):
        flags = f"--task {task} --root {scenes}/{ROOTS[task]} --img_size 32 --hflip 0 --num_workers 0"
        run("check_data", f"{flags} --sheet {tmp_path}/{task}.png")
    for column, is_whole in (("evaluation", [True, True]), ("fine-tuning", [True, False])):
        assert [torch.equal(sheet[column], sheet["whole, squashed"]) for sheet in sheets] == is_whole


def test_check_data_counts_dense_targets_and_draws_them(tmp_path):
    flags = f"--root {tmp_path} --num_workers 0 --img_size 16 --hflip 0"
    pair(tmp_path, "depth", np.array([[1500.0, 500.0]]), "a.npy", depth_scale=1)
    assert "give --depth_scale 1000" in refused("check_data", f"{flags} --task depth")
    printed = run("check_data", f"{flags} --task depth --depth_scale 1000")
    assert "WARNING" not in printed and "100.0% of the pixels are valid, from 0.5 to 1.5 m" in printed

    (tmp_path / "masks").mkdir()
    Image.fromarray(np.uint8([[2, 2]])).save(tmp_path / "masks" / "a.png")
    printed = run("check_data", f"{flags} --task segment --sheet {tmp_path}/sheet.png")
    assert "1 0.00%, 2 100.00%" in printed
    image, overlay, mask = np.hsplit(np.asarray(Image.open(tmp_path / "sheet.png"))[LINE : LINE + PREVIEW_WIDTH], 3)
    assert not image.any() and (mask == class_colours(3)[2]).all() and (overlay == mask // 2).all()


def test_a_model_of_one_number_is_not_scored_on_another(scenes, tmp_path):
    data = f"--root {scenes}/table.csv --num_workers 0 --output_dir {tmp_path}"
    run(
        "lincls",
        f"--task regress {data}/run --label_column mean {NANO} --img_size 16 --pretrained random --max_epoch 1",
    )
    error = refused("lincls", f"--eval {data}/eval --label_column area --pretrained {tmp_path}/run/checkpoint_best.pth")
    assert "is 'area', and that of the model is 'mean'" in error


@given(st.integers(0, 10**6), st.integers(3, 9), st.integers(2, 30))
def test_the_metrics_of_classes_are_scikit_learns(seed, classes, count):
    truth, predicted = np.random.default_rng(seed).integers(classes, size=(2, count))
    task = TASKS["classify"](list(map(str, range(classes))))
    found = task.metrics({"truth": truth, "predicted": predicted, "in_five": truth == predicted})
    recall = reference.recall_score(truth, predicted, labels=np.unique(truth), average="macro")
    f1 = reference.f1_score(truth, predicted, average="macro")
    assert (found["balanced_acc1"], found["f1"]) == pytest.approx((100 * recall, 100 * f1))
