"""--closed_form and --unlabelled, through the scripts."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from building import shake
from image_files import texture
from PIL import Image
from running import NANO, assert_same_run, attempt, checkpoint, metrics, refused, run, torchrun
from test_manual import example

import selfsight
from selfsight.models.encoders.block_features import block_features, top_features, trunk_features
from selfsight.models.encoders.build import EncoderSpec, build_encoder
from selfsight.models.objective import Normalise
from selfsight.models.tasks import unimatch
from selfsight.models.tasks.heads import build_head
from selfsight.models.tasks.segment import Segment
from selfsight.utils.evaluation.calibration import with_mean_at_most
from selfsight.utils.few_labels.spreading import Spreader

NAMES = {1: "trouser", 5: "sandal", 8: "bag"}


def rows_of(file):
    return list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def pool(tmp_path_factory, sample):
    """Forty images of each of three classes in one folder, each named after its class."""
    root = tmp_path_factory.mktemp("pool")
    for label, name in NAMES.items():
        for item in np.flatnonzero(sample.train.labels == label)[100:140]:
            Image.fromarray(sample.train.decode(item).pixels[..., 0]).save(root / f"{name}_{item}.png")
    return root


def table_of(file, paths, labelled, **more):
    rows = [[path, path.name.split("_")[0] * (path in labelled), *(of(path) for of in more.values())] for path in paths]
    file.write_text("".join(",".join(map(str, row)) + "\n" for row in [["path", "label", *more], *rows]))
    return file


@pytest.fixture(scope="module")
def few(pretrained):
    return (
        f"--config few_labels --pretrained {pretrained}/encoder --max_epoch 2 --fixed_views 1 --folds 3 --num_workers 0"
    )


@pytest.mark.parametrize(
    ("name", "depth"), [("test_vit", 4), ("test_resnet", 6), ("test_convnext", 5), ("test_efficientnet", 0)]
)
def test_block_features_are_timms_own_wherever_the_trunk_ends(name, depth):
    encoder = shake(timm.create_model(name, num_classes=0)).eval()
    images = torch.rand(2, *encoder.pretrained_cfg["input_size"])
    blocks, last = block_features(encoder, images)
    torch.testing.assert_close([blocks, last], top_features(encoder, depth, *trunk_features(encoder, depth, images)))
    if name == "test_vit":  # its final norm follows the pooling
        tokens = torch.nn.functional.layer_norm(encoder.get_intermediate_layers(images, [2])[0], [64])
        torch.testing.assert_close(blocks[:, 128:192], tokens.mean(1), atol=1e-4, rtol=1e-4)
    else:
        deepest = encoder.forward_intermediates(images, intermediates_only=True)[-1].mean((2, 3))
        torch.testing.assert_close(blocks[:, -deepest.shape[1] :], deepest)
    if name != "test_convnext":  # its features are those before the final norm
        torch.testing.assert_close(last, encoder(images), atol=1e-4, rtol=1e-4)


def test_from_picking_through_a_spreadsheet_to_an_onnx_file(pool, pretrained, few, tmp_path, monkeypatch):
    picking = f"--root {pool} --pretrained {pretrained}/encoder --num_workers 0"
    run("pick", f"{picking} --count 15 --output {tmp_path}/to_label.csv --copy_to {tmp_path}/copies")
    rows = rows_of(table := tmp_path / "to_label.csv")
    assert len({row["path"] for row in rows}) == 15 and not any(row["label"] for row in rows)
    assert sorted(path.name for path in (tmp_path / "copies").glob("*.png")) == [
        f"{number:04d}_{row['path'].rpartition('/')[2]}" for number, row in enumerate(rows, 1)
    ]
    assert "Fill in the table" in refused("finetune", f"{few} --root {table} --output_dir {tmp_path}/run")

    def save(rows):  # as a German Excel does. The first image was too hard to tell.
        filled = [row | {"label": row["path"].rpartition("/")[2].split("_")[0] * (row["no"] != "1")} for row in rows]
        table.write_text("".join(";".join(row) + "\r\n" for row in [rows[0], *map(dict.values, filled)]), "utf-8-sig")

    save(rows)
    typed = table.read_bytes()
    assert "has been changed" in refused("pick", f"{picking} --count 5 --output {table} --overwrite")
    printed = run(
        "pick",
        f"{picking} --count 10 --labelled {table} --output {tmp_path}/more.csv --copy_to {tmp_path}/copies --overwrite",
    )
    assert len(list((tmp_path / "copies").glob("*.png"))) == 25
    assert "is inside --root" in refused("pick", f"{picking} --count 1 --output {pool}/inside.csv")
    more = rows_of(tmp_path / "more.csv")
    assert table.read_bytes() == typed and not {row["path"] for row in more} & {row["path"] for row in rows}
    assert [row["split"] for row in more] == ["train_only"] * 8 + ["train"] * 2 and more[0]["no"] == "16"
    save(rows + more)

    printed = run("finetune", f"{few} --root {table} --unlabelled {pool} --output_dir {tmp_path}/run")
    assert "24 training" in printed and "Unlabelled: 96 images" in printed
    assert json.loads((tmp_path / "run/scores.json").read_text())["cross_validation"]["images"] == 16
    guesses, best = rows_of(tmp_path / "run/unlabelled_predictions.csv"), tmp_path / "run/checkpoint_best.pth"
    assert np.mean([f"/{row['predicted']}_" in row["path"] for row in guesses]) > 0.85
    model = selfsight.load(best)
    expected = model.predict([row["path"] for row in guesses])
    assert [row["predicted"] for row in guesses] == [model.classes[label] for label in expected.argmax(1)]
    accuracy = json.loads((tmp_path / "run/scores.json").read_text())["cross_validation"]["acc1"]["value"] / 100
    lowered = with_mean_at_most(expected.max(1).astype(float), accuracy)
    assert [float(row["probability"]) for row in guesses] == pytest.approx(lowered, abs=1e-3)

    assert "--format onnx" in refused("export", f"--pretrained {best} --output {tmp_path}/timm")
    run("export", f"--pretrained {best} --output {tmp_path}/timm --encoder_only")
    run("export", f"--pretrained {best} --format onnx --output {tmp_path}/model.onnx")
    monkeypatch.chdir(tmp_path)
    shutil.copy(guesses[0]["path"], "a.jpg")
    exec(example("weights.md", "InferenceSession").replace('"RGB"', '"L"'), names := {})
    assert names["chances"] == pytest.approx(expected[0], abs=0.02) and names["about"]["num_classes"] == 3
    images = torch.rand(2, 1, 32, 32)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, model.model(images).detach(), atol=1e-2)


def test_the_pool_is_labelled_with_no_more_confidence_than_the_score_bears_out(sample, few, tmp_path):
    """On shirts, coats and pullovers, which are hard to tell apart."""
    paths = []
    for label in (2, 4, 6):
        for item in np.flatnonzero(sample.train.labels == label)[:30]:
            paths.append(tmp_path / f"c{label}_{item}.png")
            Image.fromarray(sample.train.decode(item).pixels[..., 0]).save(paths[-1])
    table = table_of(tmp_path / "labels.csv", paths, paths[::3])
    run("finetune", f"{few} --root {table} --output_dir {tmp_path}/run")
    accuracy = json.loads((tmp_path / "run/scores.json").read_text())["cross_validation"]["acc1"]["value"] / 100
    guesses = rows_of(tmp_path / "run/unlabelled_predictions.csv")
    unlowered = selfsight.load(tmp_path / "run/checkpoint_best.pth").predict([row["path"] for row in guesses]).max(1)
    probabilities = np.array([float(row["probability"]) for row in guesses])
    assert unlowered.mean() > accuracy + 0.01, "this case must be one that needs lowering"
    assert probabilities.mean() == pytest.approx(accuracy, abs=1e-4)
    assert (np.diff(probabilities[unlowered.argsort()]) > -1e-4).all()


@pytest.mark.parametrize(("accuracy", "expected"), [(0.5, [0.25, 0.75]), (0.9, [0.5, 0.9]), (0, [0, 0])])
def test_probabilities_are_lowered_by_one_factor_of_their_odds_and_never_raised(accuracy, expected):
    assert with_mean_at_most(np.array([0.5, 0.9]), accuracy) == pytest.approx(expected, abs=1e-6)
    assert with_mean_at_most(np.ones(3), accuracy) == pytest.approx([accuracy] * 3, abs=1e-6)


def test_no_fit_sees_an_image_that_scores_it_nor_its_copy_nor_its_group(pool, few, tmp_path, monkeypatch):
    paths = sorted(shutil.copytree(pool, tmp_path / "images").glob("*.png"))
    patient = {path: number % 10 for number, path in enumerate(paths)}
    labelled = [path for number, path in enumerate(paths) if number % 40 < 10]
    split = {path: "val" if patient[path] == 0 and path in labelled else "train" for path in paths}
    table = table_of(tmp_path / "all.csv", paths, labelled, patient=patient.get, split=split.get)
    (tmp_path / "more").mkdir()
    shutil.copy(paths[0], tmp_path / "more/copy_of_val.png")
    fit, fits = Spreader.fit, []
    monkeypatch.setattr(Spreader, "fit", lambda self, *given: fits.append(given) or fit(self, *given))
    flags = f"{few} --root {table} --output_dir {tmp_path}/run --unlabelled {tmp_path}/more"
    assert "may hold images of the groups that are scored" in refused("finetune", flags)
    (tmp_path / "more.csv").write_text("path,patient\nmore/copy_of_val.png,new\n")
    printed = run("finetune", f"{flags}.csv")
    assert "Unlabelled: 81 images. Left out: 10 validation or test images" in printed

    in_pool = [row["path"] for row in rows_of(tmp_path / "run/unlabelled_predictions.csv")]
    of_rows = np.array([patient[path] for path in labelled if patient[path]] + [patient[tmp_path / p] for p in in_pool])
    assert 0 not in of_rows and len({len(given) for given, _, _ in fits}) > 1
    assert all(set(of_rows[given]) == set(of_rows[unlabelled]) for given, _, unlabelled in fits)
    assert metrics(tmp_path / "run")[0]["epoch"] == 0 and "acc1" in metrics(tmp_path / "run")[0]


def test_changed_labels_lead_the_suspects(pool, few, tmp_path):
    paths = sorted(pool.glob("*.png"))[::2]
    table = table_of(tmp_path / "labels.csv", paths, paths)
    text = table.read_text().replace(f"{paths[0]},bag", f"{paths[0]},trouser")
    table.write_text(text.replace(f"{paths[-1]},trouser", f"{paths[-1]},sandal"))
    run("finetune", f"{few} --root {table} --max_epoch 1 --output_dir {tmp_path}/run")
    suspects = rows_of(tmp_path / "run/suspect_labels.csv")
    leading = {row["path"]: row["likeliest_other"] for row in suspects[:3]}  # a twentieth of the labels
    assert (leading[str(paths[0])], leading[str(paths[-1])]) == ("bag", "trouser")
    assert len(suspects) == 60 and Image.open(tmp_path / "run/suspect_labels.png").width >= 2 * 192


def test_a_head_that_training_cannot_beat_ends_the_run_and_a_stop_or_two_ranks_change_nothing(pool, few, tmp_path):
    paths = sorted(pool.glob("*.png"))
    table = table_of(tmp_path / "labels.csv", paths, paths[::4])
    flags = f"{few} --root {table} --batch_size 10 --base_lr 0 --resume auto --output_dir {tmp_path}"
    assert "Training did not beat" in run("finetune", f"{flags}/whole") and checkpoint(tmp_path / "whole")["step"] == 0
    assert "Saved step 0" in attempt("finetune", f"{flags}/stopped", stop=3)[1]
    run("finetune", f"{flags}/stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    assert "has finished" in run("finetune", f"{flags}/stopped") and "cv_acc1" in run("compare", f"{tmp_path}/whole")
    assert "not those that this run began with" in refused(
        "finetune", f"{flags}/stopped --unlabelled {_one_more(tmp_path)}"
    )
    changed = f"{flags}/stopped --unlabelled {tmp_path}/more.png --accept_changed_data"
    assert "would learn nothing" in refused("finetune", changed)
    torchrun(2, ("finetune", f"{flags}/ranks"))
    scores = [json.loads((tmp_path / name / "scores.json").read_text()) for name in ("whole", "stopped", "ranks")]
    assert scores[0] == scores[1] == scores[2]
    assert len(rows_of(tmp_path / "ranks/unlabelled_predictions.csv")) == 90


def _one_more(folder):
    Image.fromarray(texture(0, 28)).save(folder / "more.png")
    return folder / "more.png"


def test_masks_learn_from_rows_without_one_and_resume_to_the_bit(tmp_path):
    lines = ["path,mask,split"]
    for number in range(20):
        Image.fromarray(image := texture(number, 32)).save(tmp_path / f"{number}.png")
        Image.fromarray((image[..., 0] > 80).astype(np.uint8)).save(tmp_path / f"mask{number}.png")
        lines.append(f"{number}.png,{f'mask{number}.png' * (number < 8)},{'val' if number < 2 else 'train'}")
    (tmp_path / "masks.csv").write_text("\n".join(lines))
    flags = (
        f"--task segment --root {tmp_path}/masks.csv {NANO} --img_size 16 --batch_size 4 --base_lr 0.3 --max_epoch 4"
    )
    flags += f" --eval_epoch 4 --num_workers 0 --resume auto --output_dir {tmp_path}"
    assert "4 epochs of 3 steps" in run("finetune", f"{flags}/whole")
    assert metrics(tmp_path / "whole")[-1]["confident"] > 0
    attempt("finetune", f"{flags}/stopped", stop=5)
    run("finetune", f"{flags}/stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    torchrun(2, ("finetune", f"{flags}/ranks --max_epoch 1"))
    assert selfsight.load(tmp_path / "ranks/checkpoint_best.pth").predict(tmp_path / "9.png")[0].shape == (32, 32)
    weights = tmp_path / "whole/checkpoint_best.pth"
    run(
        "pick",
        f"--root {tmp_path}/masks.csv --task segment --pretrained {weights} --count 3 --output {tmp_path}/next.csv",
    )
    assert [row["mask"] for row in rows_of(tmp_path / "next.csv")] == [""] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task regress --unlabelled {pool}", "cannot learn from --unlabelled"),
        ("--no_closed_form --unlabelled {pool}", "--closed_form"),
        ("--unlabelled {clothes}/val", "All images of --unlabelled"),
        ("--unlabelled {pool}/nowhere", "--unlabelled"),
    ],
)
def test_a_pool_that_cannot_serve_is_refused(flags, message, few, pool, clothes, tmp_path):
    flags = flags.format(pool=pool, clothes=clothes)
    assert message in refused("finetune", f"{few} --root {clothes} {flags} --output_dir {tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_the_loss_for_unlabelled_masks_equals_a_plain_second_computation(monkeypatch):
    torch.manual_seed(0)
    spec = EncoderSpec("vit_nano", (16, 16), patch_size=8, pool="token")
    encoder = shake(build_encoder(spec))
    head = build_head("pyramid", encoder, spec, 3)
    head.out[3].weight.data *= 30  # so that it is confident of some pixels
    model = unimatch.UniMatch(encoder, Normalise([0], [1]), Segment(["a", "b", "c"]), head=head, spec=spec)
    monkeypatch.setattr(unimatch, "_channel_scales", lambda maps: 1)
    views = ("images", "weak_images", "strong_images", "second_strong_images")
    batch = {name: torch.rand(2, 3, 16, 16) for name in views} | {"targets": torch.randint(3, (2, 16, 16))}
    batch["boxes"] = torch.zeros(2, 2, 16, 16, dtype=torch.bool)
    batch["boxes"][0, 1, :8] = True
    model.before_step([batch], 0)

    def logits(images):
        return F.interpolate(model.logits({"images": images})[:, 0], 16, mode="bilinear")

    confidence, guess = logits(batch["weak_images"]).softmax(1).max(1)
    expected = F.cross_entropy(logits(batch["images"]), batch["targets"]) / 2
    for view in views[2:]:
        images, labels, is_sure = batch[view].clone(), guess.clone(), confidence >= 0.95
        for tensor in (images, labels, is_sure) if view == "second_strong_images" else ():
            tensor[0, ..., :8, :] = tensor[1, ..., :8, :]
        expected = expected + (F.cross_entropy(logits(images), labels, reduction="none") * is_sure).mean() / 4
    found = model(batch)
    assert 0 < found["confident"] < 1
    torch.testing.assert_close(found["loss"], expected)


def test_a_pools_own_validation_set_is_spared_and_a_damaged_file_in_it_is_passed_over(
    clothes, pretrained, few, tmp_path
):
    data = shutil.copytree(clothes, tmp_path / "data")
    (data / "train/bag/damaged.png").write_text("junk")
    run("pick", f"--root {data} --pretrained {pretrained}/encoder --num_workers 0 --count 20 --output {tmp_path}/t.csv")
    paths = [row["path"] for row in rows_of(tmp_path / "t.csv")]
    (tmp_path / "labels.csv").write_text("".join(f"{path},{path.split('/')[-2]}\n" for path in paths))
    run("finetune", f"{few} --root {tmp_path}/labels.csv --unlabelled {data} --max_epoch 1 --output_dir {tmp_path}/run")
    paths += [row["path"] for row in rows_of(tmp_path / "run/unlabelled_predictions.csv")]
    assert len(paths) == 65 and all("/train/" in path for path in paths)
