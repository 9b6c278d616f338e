"""Where a setting comes from, and that it is neither dropped nor overruled on its way."""

import ast
import dataclasses
import json
import re
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from resolving import COMMANDS, STORED, resolve
from running import NANO, ROOT, checkpoint, metrics, refused, run

from selfsight import main_pretrain
from selfsight.models.weights.model_io import ModelFlags
from selfsight.scripts.make_flags_page import parsers
from selfsight.utils.optim import OPTIMIZERS
from selfsight.utils.settings.declaration import Scope
from selfsight.utils.settings.script_flags import PretrainSettings
from selfsight.utils.settings.sources import Source, Sources

RELEASED = json.loads((ROOT / "tests" / "released_settings.json").read_text())
# Where a published recipe has been corrected to its authors' values.
CORRECTED = {"pretrain_moco_resnet50_100ep": {"interpolation": "bilinear"}}
PARSERS = parsers()
FLAGS = {flag for parser in PARSERS.values() for flag in parser.flags}
SOURCE_FILES = [
    *ROOT.glob("*.py"),
    *(path for name in ("models", "data", "utils", "tools", "benchmarks") for path in (ROOT / name).rglob("*.py")),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_typical_command_has_the_settings_that_it_had_in_the_release(command):
    """released_settings.json has what 89319ef resolved. The number of classes is counted later, from the data."""
    found = resolve(command)
    released = RELEASED[command] | CORRECTED.get(found.get("config"), {})
    released.pop("num_classes", None)
    released |= {"decoding": "plain"} if "--resume" in command else {}  # as that release read images
    assert {flag: found.get(flag) for flag in released} == released
    flags, added = PARSERS[f"main_{command.split()[0]}"].flags, found.keys() - released.keys()
    assert {flag: found[flag] for flag in added} == {flag: flags[flag].default for flag in added}


def only_seed():
    return Sources({"seed": PARSERS["main_pretrain"].flags["seed"]}, [])


@given(st.permutations(list(Source)), st.integers(1, len(Source)))
def test_precedence_decides_and_not_the_order(layers, count):
    sources = only_seed()
    for source in layers[:count]:
        sources = sources.add(source, seed=source.name)
    assert (sources["seed"], sources.source("seed")) == (max(layers[:count]).name, max(layers[:count]))


def test_an_unknown_name_is_an_error_and_nothing_changes_in_place():
    sources = only_seed().add(Source.RECIPE, seed=2)
    for call in (lambda: sources.add(Source.RECIPE, sed=2), lambda: sources.override(sed=2), lambda: sources["sed"]):
        with pytest.raises(KeyError, match="no flag --sed"):
            call()
    final = sources.override(seed=3).add(Source.COMMAND_LINE, seed=4)
    assert (final["seed"], final.source("seed"), sources["seed"]) == (3, Source.RECIPE, 2)
    settings = sources.resolve(PretrainSettings)
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.run.seed = 3


def names_of_flags(tree):
    """Each name that the code takes for a flag: the keywords and strings that it gives to `sources` or `chosen`."""

    def is_named(node, *names):
        return getattr(node, "id", getattr(node, "attr", None)) in names

    def strings(nodes):
        return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if is_named(node.func.value, "sources"):
                yield from (keyword.arg for keyword in node.keywords if keyword.arg not in (None, "because_of"))
            if is_named(node.func.value, "sources", "chosen"):
                yield from strings(node.args[:1] if node.func.attr == "get" else node.args)
        elif isinstance(node, ast.Subscript) and is_named(node.value, "sources", "chosen"):
            yield from strings([node.slice])
        elif isinstance(node, ast.Compare) and is_named(node.comparators[0], "sources", "chosen"):
            yield from strings([node.left])


def test_no_flag_is_misspelt_in_a_rule():
    """Elsewhere the code reads typed sections, which mypy checks."""
    for path in SOURCE_FILES:
        assert set(names_of_flags(ast.parse(path.read_text()))) <= FLAGS, path
    typos = 'run.sources["a"]; sources.add(S, b=1); chosen.get("c"); "d" in sources; sources.is_given("e")'
    assert set(names_of_flags(ast.parse(typos))) == set("abcde")


def test_help_names_every_optimiser_and_its_momentum():
    flags = PARSERS["main_pretrain"].flags
    for name, kind in OPTIMIZERS.items():
        assert name in flags["optimizer"].help
        if "momentum" in kind.defaults:
            assert name in flags["momentum"].help and str(kind.defaults["momentum"]) in flags["momentum"].help


@pytest.mark.parametrize("program", ["main_pretrain", "main_finetune", "main_lincls", "tools.export", "tools.predict"])
def test_the_flags_that_describe_a_model_are_those_that_weights_carry(program):
    declared = PARSERS[program].parse([]).in_scope(Scope.MODEL_INPUT)
    assert set(declared) == {field.name for field in dataclasses.fields(ModelFlags)}


def test_help_shows_the_value_of_each_default():
    text = " ".join(PARSERS["main_pretrain"].format_help().split())
    for words in ("(default: 0.875)", "(default: 0.485 0.456 0.406)", "0.75 for mae, fastmim; 0.6 for simmim, spark"):
        assert words in text
    for command in COMMANDS:
        parser = PARSERS[f"main_{command.split()[0]}"]
        untyped = [flag for flag, value in RELEASED[command].items() if value and f"--{flag}" not in command]
        assert [flag for flag in untyped if "(default" not in parser.actions[flag].help and flag != "root"] in (
            [],
            ["cache_features"],
        )


def test_a_typed_root_wins_over_a_recipes_data_set(clothes, pretrained, tmp_path):
    flags = f"--config quickstart_finetune --root {clothes} --pretrained {pretrained}/encoder --label_fraction 1"
    printed = run("finetune", f"{flags} --max_epoch 1 --output_dir {tmp_path}")
    assert checkpoint(tmp_path)["data"]["images"] == 65 and metrics(tmp_path)[-1]["val_images"] == 25
    assert "takes the place of the data set sample" in printed
    assert re.search(r"From --config quickstart_finetune: .*base_lr 0.005", printed)
    assert re.search(r"From the weights: .*patch_size 8, .*img_size 32 32", printed)
    assert re.search(r"From the built-in recipe: .*optimizer adamw", printed)


def test_a_root_stays_the_place_of_a_download(tmp_path, clothes):
    (tmp_path / "recipe.yaml").write_text(f"dataset: cifar10\nval_root: {clothes}")
    (tmp_path / "old.yaml").write_text(f"dataset: custom\nroot: {clothes}")
    flags = f"--config {tmp_path}/recipe.yaml --root {tmp_path}/downloads --output_dir {tmp_path}/run"
    assert "--dataset cifar10 has its own validation set" in refused("pretrain", flags)
    assert "root" not in resolve(f"pretrain --config {tmp_path}/old.yaml --dataset sample -m vit_nano")


def test_a_moved_root_keeps_the_validation_set_and_an_evaluation_of_other_images_does_not(tiny, clothes, tmp_path):
    moved, folder = shutil.copytree(clothes / "train", tmp_path / "moved"), tmp_path / "run"
    run("finetune", f"{tiny} {NANO} --root {clothes}/train --val_root {clothes}/val --output_dir {folder}", stop=2)
    run("finetune", f"--resume auto --root {moved} --output_dir {folder} --num_workers 0")
    assert metrics(folder)[-1]["val_images"] == 25
    other = shutil.copytree(clothes / "val" / "bag", tmp_path / "other" / "bag").parent
    run("finetune", f"--eval --resume {folder}/checkpoint_last.pth --root {other} --num_workers 0")
    assert metrics(folder)[-1]["val_images"] == 5


@pytest.mark.parametrize(("typed", "expected"), [("", 0.95), ("--crop_pct 0.9", 0.9)])
def test_only_a_chosen_crop_overrules_the_recipe_of_fine_tuning(typed, expected, tiny, tmp_path):
    run(
        "pretrain",
        f"{tiny} -m test_resnet --method simmim --max_epoch 1 --knn_images 0 {typed} --output_dir {tmp_path}",
    )
    for source in ("encoder", "checkpoint_last.pth"):
        assert resolve(f"finetune --root PACK --pretrained {tmp_path}/{source}")["crop_pct"] == expected


def test_config_yaml_holds_the_defaults_too(pretrained):
    values = yaml.safe_load((pretrained / "config.yaml").read_text())
    expected = {"crop_pct": 0.875, "drop_path": 0, "ema": 0, "max_grad_norm": 0, "sbn": False, "lr_update": "step"}
    assert {flag: values[flag] for flag in expected} == expected


def test_a_message_names_the_source_of_a_value_that_was_not_typed(tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text("mask_ratio: 0.99")
    flags = f"{tiny} {NANO} --output_dir {tmp_path}/run"
    assert f"(From --config {tmp_path}/mine.yaml: mask_ratio 0.99.)" in refused(
        "pretrain", f"{flags} --config {tmp_path}/mine.yaml"
    )
    assert "From" not in refused("pretrain", f"{flags} --mask_ratio 0.99")


def test_a_stored_run_does_not_take_up_what_its_recipe_has_gained(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "pretrain", tmp_path / "run")
    (tmp_path / "revised.yaml").write_text("interpolation: bilinear\ndrop_path: 0.1\nmax_batch_per_gpu: 1\nhflip: 0.25")
    monkeypatch.setattr("selfsight.utils.settings.config_file.RECIPES", tmp_path)
    before, step = checkpoint(folder)["settings"], checkpoint(folder)["step"]
    for stop in (step + 2, step + 4):  # the checkpoint that the first restart saves must still know its age
        printed = run("pretrain", f"--config revised --resume auto --output_dir {folder} --num_workers 0", stop=stop)
        assert "before its recipe had --interpolation bilinear" in printed
    after = checkpoint(folder)["settings"]
    assert (after["interpolation"], after["drop_path"], after["hflip"]) == ("bicubic", 0, 0.25)
    assert after["batch_size"] == before["batch_size"]


def test_negative_numbers_may_have_exponents():
    settings = main_pretrain.build_parser().parse(["--value_range", "-1e3", "3e3", "--mean", "-1E-2", "-.5"])
    assert (settings["value_range"], settings["mean"]) == ([-1000, 3000], [-0.01, -0.5])


def test_what_a_command_says_in_vain_gets_a_word(tiny, tmp_path):
    (tmp_path / "own.yaml").write_text("aa: null\nwp_epoch: 5\n")
    flags = f"{tiny} {NANO} --config {tmp_path}/own.yaml --value_range 0 400"
    assert "--config is given twice" in refused("finetune", f"--config few_labels {flags}")
    printed = run("finetune", f"{flags} --output_dir {tmp_path}/run")
    for words in ("aa has no value", "The 5 epochs of warm-up", "so it is not applied"):
        assert words in printed
    weights = f"--pretrained {tmp_path}/run/checkpoint_last.pth"
    assert "timm's transform knows no such range" in run("export", f"{weights} --output {tmp_path}/timm")
