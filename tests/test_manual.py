"""The manual's code runs as it is printed."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from running import NANO, ROOT, assert_same_losses, assert_same_run, checkpoint, finish, metrics, refused, run, torchrun

import selfsight
from selfsight.benchmarks.race_runs import recipe_entry
from selfsight.models.methods import METHODS
from selfsight.models.tasks import TASKS
from selfsight.utils.optim import OPTIMIZERS


def example(page, start):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if start in block)


def benchmark_flags(name, root):
    """Those of the manual's command for this benchmark."""
    (flags,) = re.findall(
        rf"^python -m benchmarks\.{name} (.*)", (ROOT / "docs/benchmarks.md").read_text(), re.MULTILINE
    )
    return re.sub("IMAGES|PHOTOS", str(root), flags).split()


@pytest.fixture
def rotation(tmp_path):
    (tmp_path / "rotation.py").write_text(example("extending.md", "class Rotation"))
    yield tmp_path / "rotation.py"
    METHODS.pop("rotation", None)


def test_the_rotation_method_trains_alone_and_under_fsdp(rotation, tiny, tmp_path):
    flags = f"{tiny} {NANO} --method rotation --turns 2 --plugin {rotation} --output_dir {tmp_path}"
    run("pretrain", f"{flags}/alone")
    torchrun(
        2, ("pretrain", f"{flags}/sharded --fsdp"), ("pretrain", f"{tiny} {MEAN_POOLING} --output_dir {tmp_path}/mae")
    )
    assert_same_losses(tmp_path / "alone", tmp_path / "sharded")
    assert (tmp_path / "alone" / "encoder" / "config.json").exists() and metrics(tmp_path / "mae")[-1]["step"] == 8


def test_a_plugins_flag_is_like_any_other(rotation, tiny, tmp_path):
    flags = f"{tiny} {NANO} --plugin {rotation} --output_dir {tmp_path}/run"
    assert "--turns {2,4}" in run("pretrain", f"--plugin {rotation} --help")
    assert "--turns does not apply to --method mae" in refused("pretrain", f"{flags} --turns 2")
    (tmp_path / "mine.yaml").write_text(f"plugin: {rotation}\nmethod: rotation\nturns: 2")
    run("pretrain", f"{flags} --config {tmp_path}/mine.yaml", stop=3)
    assert "has --turns 2, and this command 4" in refused("pretrain", f"{flags} --resume auto --turns 4")
    run("pretrain", f"{flags} --resume auto")
    assert len(checkpoint(tmp_path / "run")["model"]["head.weight"]) == 2
    METHODS.pop("rotation")
    assert "the --plugin that began" in refused("pretrain", f"--resume auto --output_dir {tmp_path}/run")


def test_a_race_knows_the_flags_of_its_recipes_plugin(rotation):
    assert recipe_entry(f"race_long --plugin {rotation} --method rotation --turns 2 --max_epoch 7").epochs == 7


def test_the_tool_finds_a_copied_image(pretrained, clothes, tmp_path):
    images = shutil.copytree(clothes / "val", tmp_path / "images")
    original = next(images.glob("bag/*"))
    shutil.copy(original, images / "dress" / "copy.png")
    (tmp_path / "twins.py").write_text(example("extending.md", "def list_twins"))
    flags = ["--pretrained", pretrained / "encoder", "--root", images, "--above", "0.999999", "--num_workers", "0"]
    printed = finish([sys.executable, tmp_path / "twins.py", *flags], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert printed.splitlines()[-1:] == [f"{original} {images}/dress/copy.png"] and printed.count(".png") == 2


MEAN_POOLING = "-m test_vit2 --patch_size 8 --decoder_dim 32 --decoder_depth 1"  # DDP must not wait for its fc_norm


def test_a_model_a_task_and_an_optimiser_of_the_users_own(clothes, tiny, tmp_path, request):
    request.addfinalizer(lambda: (TASKS.pop("count", None), OPTIMIZERS.pop("rmsprop", None)))
    plugins = ""
    for name, start in (("wide", "def resnet_wide8"), ("count", "class Count"), ("rmsprop", "def rmsprop")):
        (tmp_path / f"{name}.py").write_text(example("extending.md", start))
        plugins += f" --plugin {tmp_path}/{name}.py"
    paths = sorted(clothes.glob("train/*/*.png"))
    (tmp_path / "counts.csv").write_text(
        "path,count\n" + "".join(f"{path},{n // 13}\n" for n, path in enumerate(paths))
    )
    flags = f"{tiny} --root {tmp_path}/counts.csv -m resnet_wide8 --task count --most 1.001"
    flags += " --optimizer rmsprop --base_lr 1e-3 --folds 0"
    assert "There is no --optimizer rmsprop" in refused("finetune", f"{tiny} -opt rmsprop --output_dir {tmp_path}/a")
    run("finetune", f"{flags} {plugins} --output_dir {tmp_path}/whole")
    for faults in ({"stop": 2}, {}):
        run("finetune", f"{flags} {plugins} --output_dir {tmp_path}/broken --resume auto", **faults)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    weights = f"--pretrained {tmp_path}/whole/checkpoint_best.pth"
    reported = np.loadtxt(tmp_path / "whole" / "report" / "predictions.csv", str, delimiter=",", skiprows=1)
    model = selfsight.load(weights.split()[1], plugin=plugins.split()[1::2])
    assert model.predict(reported[:, 0])[:, 0] == pytest.approx(reported[:, 3].astype(float), rel=1e-4)
    assert model.objective.task.options.most == 1.001
    run("export", f"{weights} {plugins} --output {tmp_path}/export")
    count = TASKS["count"]  # It is a kind of regression, whatever its name.
    assert count.problem_type == "regression"
    assert count.probing_recipe("vit_b", "linear") == TASKS["regress"].probing_recipe("vit_b", "linear")


@pytest.mark.parametrize(("model", "channels"), [("resnet18", 3), ("resnet10t", 1)])
def test_a_fine_tuned_resnet_reaches_torchvisions_detector(model, channels, tmp_path, monkeypatch):
    source = timm.create_model(model, in_chans=channels, num_classes=4, zero_init_last=False).eval()
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    monkeypatch.chdir(tmp_path)
    run("export", f"--pretrained weights.pth -m {model} --mean 0.3 --std 0.2 --output runs/resnet/encoder")
    exec(example("weights.md", "FasterRCNN"), names := {})
    detector, images = names["detector"].eval(), torch.rand(1, channels, 64, 64)
    detector.transform.min_size, detector.transform.max_size = (64,), 64
    found = detector.backbone.body(detector.transform(images)[0].tensors)["3"]
    torch.testing.assert_close(found, source.forward_features((images - 0.3) / 0.2), atol=1e-3, rtol=1e-3)
    assert "boxes" in detector(images)[0]


@pytest.mark.parametrize("model", ["resnet18", "convnext_atto", "vit_tiny_patch16_224"])
def test_an_encoder_reaches_timm_and_transformers(model, tmp_path, monkeypatch):
    source, images = timm.create_model(model, num_classes=0).eval(), torch.randn(1, 3, 224, 224)
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    monkeypatch.chdir(tmp_path)
    run("export", f"--pretrained weights.pth -m {model} --mean 0.5 --std 0.5 --output runs/own/encoder")
    exec(example("weights.md", "create_transform") + example("weights.md", "TimmBackbone"), names := {})
    torch.testing.assert_close(names["model"].eval()(images), source(images))
    expected = source.forward_intermediates(images, indices=4, intermediates_only=True)
    torch.testing.assert_close(list(names["backbone"].eval()(images).feature_maps), expected)


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (
                    page.name,
                    anchor,
                )
