"""--config adapt, from published weights to a plain encoder."""

import json
import math

import numpy as np
import pytest
import tifffile
import timm
import torch
from building import ALL, build_method, make_batch, shake
from running import assert_same_run, attempt, checkpoint, metrics, run, torchrun
from safetensors.torch import load_file

import selfsight
from selfsight.data.views.many_views import WholeAndCrop
from selfsight.models.methods.infonce import info_nce

MODELS = {"vit": "test_vit", "convnet": "test_resnet", "other": "test_efficientnet"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Folders as timm saves them."""
    folder = tmp_path_factory.mktemp("published")
    for name, model in MODELS.items():
        torch.manual_seed(0)
        timm.models._hub.save_for_hf(shake(timm.create_model(model)), folder / name, safe_serialization=True)
    return folder


def test_the_loss_is_each_views_log_odds_of_finding_the_other():
    z = torch.randn(5, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    odds = [[math.exp(torch.cosine_similarity(a, b, dim=0) / 0.3) for b in z[:, 1]] for a in z[:, 0]]
    losses = [-math.log(odds[i][i] / total) for i in range(5) for total in (sum(odds[i]), sum(row[i] for row in odds))]
    assert info_nce(z, 0.3).item() == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("case", ["infonce-vit", "infonce-resnet"])
def test_the_holding_terms_are_zero_at_the_start_and_grow_away_from_it(case):
    name, spec, chosen = ALL[case]
    method = build_method(name, spec, chosen)
    method.start.load_state_dict(shake(method.encoder).state_dict())
    method.train_partly(2)
    batch = make_batch(method.train(), spec)
    outputs = method(batch)
    assert outputs["loss"].item() == pytest.approx(outputs["contrast"].item(), abs=1e-5)
    shake(list(method.encoder.children())[-3] if "resnet" in case else method.encoder.blocks[-1])
    outputs = method(batch)
    assert outputs["loss"] > outputs["contrast"] + 0.01 and outputs["cosine"] < 0.99


def test_no_view_changes_a_colour_or_turns_the_image():
    image = np.zeros((64, 64, 3), np.uint8)
    image[..., 0], image[..., 1], image[..., 2] = np.arange(64)[:, None] * 4, np.arange(64) * 4, 77
    recipe = build_method(*ALL["infonce-vit"]).recipe(ALL["infonce-vit"][1], {})
    view = WholeAndCrop(size=(32, 32), crop_size=(16, 16), crop_min=recipe["crop_min"], hflip=recipe["hflip"])
    for seed in range(50):
        for pixels in view(image, np.random.default_rng(seed)).values():
            assert (pixels[..., 2] == 77).all()
            assert (pixels[0, 0, :2] < pixels[-1, -1, :2]).all()


@pytest.mark.parametrize("kind", MODELS)
def test_adapting_needs_no_labels_and_resumes_exactly_to_a_plain_encoder(kind, published, clothes, tmp_path):
    flags = f"--config adapt --root {clothes}/train/bag --pretrained {published}/{kind} --max_epoch 6 --num_workers 0"
    printed = run("pretrain", f"{flags} --output_dir {tmp_path}/whole")
    assert "No labels checked the result" in printed and "nothing shows" not in printed
    assert printed.count("Caching the frozen blocks") == (0 if kind == "other" else 5)
    for faults in ({"stop": 3}, {}):
        attempt("pretrain", f"{flags} --output_dir {tmp_path}/broken --resume auto", **faults)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert sorted(path.name for path in (tmp_path / "whole").glob("*.*[hn]")) == ["checkpoint_last.pth"]

    before = load_file(published / kind / "model.safetensors")
    after = timm.create_model(f"local-dir:{tmp_path}/whole/encoder", pretrained=True).state_dict()
    changed = [name for name in after if name != "pos_embed" and not torch.equal(after[name], before[name])]
    trained = {name.removeprefix("encoder.") for name in checkpoint(tmp_path / "whole")["optimizer"]}
    assert changed and set(changed) <= trained and next(iter(after)) not in trained


def test_images_of_16_bits_and_five_bands_adapt_on_two_ranks(published, tmp_path):
    (tmp_path / "images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 4096, (13, 40, 40, 5), np.uint16)):
        tifffile.imwrite(tmp_path / "images" / f"{number}.tif", pixels, photometric="minisblack", planarconfig="contig")
    flags = f"--root {tmp_path}/images --pretrained {published}/vit --img_dim 5 --value_range 0 4095 --max_epoch 5"
    flags += f" --num_workers 0 --output_dir {tmp_path}"
    broken = ("pretrain", f"{flags}/broken --resume auto")
    printed = torchrun(2, ("pretrain", f"{flags}/whole"), (*broken, {"stop": 2}), broken)
    assert "adapted as with --config adapt" in printed and "sees them at 112 pixels" in printed
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert selfsight.load(tmp_path / "whole/encoder").embed(tmp_path / "images/0.tif").shape == (1, 64)


def test_labels_that_find_the_result_worse_keep_the_start(pretrained, clothes, tmp_path):
    harmful = "--base_lr 300 --hold_features 0 --hold_patches 0 --weight_decay 0 --train_blocks 4"
    flags = f"--config adapt --root {clothes} --pretrained {pretrained}/encoder --max_epoch 4 --num_workers 0"
    printed = run("pretrain", f"{flags} {harmful} --output_dir {tmp_path}")
    assert metrics(tmp_path)[-1]["knn_acc1"] < metrics(tmp_path)[0]["knn_acc1"]
    assert printed.count("so encoder/ has the starting weights") == 1 and "on 25 labels" in printed
    start, result = (load_file(folder / "encoder/model.safetensors") for folder in (pretrained, tmp_path))
    torch.testing.assert_close(result, start, rtol=0, atol=0)
    assert json.loads((tmp_path / "encoder/config.json").read_text())["epoch"] == 0


def test_the_last_line_has_the_cosine_of_the_saved_encoder_and_warns_of_a_low_one(pretrained, clothes, tmp_path):
    flags = f"--config adapt --root {clothes}/train/bag --pretrained {pretrained}/encoder --max_epoch 2 --num_workers 0"
    printed = run("pretrain", f"{flags} --base_lr 30 --lora_rank 2 --output_dir {tmp_path}")
    images = sorted((clothes / "train/bag").iterdir())
    models = (selfsight.load(folder / "encoder", crop_pct=1) for folder in (pretrained, tmp_path))
    both = [torch.tensor(model.embed(images)) for model in models]
    cosine = torch.cosine_similarity(*(features - features.mean(0) for features in both)).mean().item()
    assert metrics(tmp_path)[-1]["cosine_to_start"] == pytest.approx(cosine, abs=0.01)
    assert "The result may be worse than the start" in printed


def test_labels_in_root_all_judge_if_val_root_has_none(pretrained, clothes, tmp_path):
    flags = f"--config adapt --root {clothes}/train --val_root {clothes}/val/bag --pretrained {pretrained}/encoder"
    assert "on 65 labels" in run("pretrain", f"{flags} --max_epoch 1 --num_workers 0 --output_dir {tmp_path}")


@pytest.mark.hub
def test_dinov2s_published_weights_are_adapted_without_a_flag(hub, clothes, tmp_path):
    flags = f"--root {clothes}/train/bag --pretrained {hub('facebook/dinov2-small')} --img_size 28 --num_workers 0"
    assert "_dinov2, infonce;" in run("pretrain", f"{flags} --dry_run --output_dir {tmp_path}")


@pytest.mark.parametrize(("flags", "method"), [("", "infonce"), ("--mask_ratio 0.5", "mae"), ("--method moco", "moco")])
def test_published_weights_are_adapted_unless_the_command_hints_at_a_method(flags, method, published, tiny, tmp_path):
    flags += " --moco_mlp_dim 8" * (method == "moco")
    printed = run("pretrain", f"{tiny} --pretrained {published}/vit {flags} --dry_run --output_dir {tmp_path}")
    assert f"Model: test_vit, {method};" in printed
