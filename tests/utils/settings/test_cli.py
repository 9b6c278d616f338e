"""Flags, config files, recipes, and the rules that the code base keeps."""

import importlib
import json
import os
import re
import sys

import pytest
import torch
from building import build_method
from hypothesis import given
from hypothesis import strategies as st
from running import ROOT, finish, refused

from selfsight import main_lincls, main_pretrain
from selfsight.models.encoders.build import build_encoder
from selfsight.scripts.make_flags_page import PROGRAMS, flags_page, help_cache, parsers
from selfsight.utils.errors import UserError
from selfsight.utils.settings.cli import HELP_CACHE
from selfsight.utils.settings.input_flags import ModelSettings
from selfsight.utils.settings.sources import Source
from selfsight.utils.setup.inputs import encoder_spec
from selfsight.utils.setup.rules.inputs import with_dataset, with_final_input, with_model
from selfsight.utils.setup.rules.methods import before_weights, pretraining_rules
from selfsight.utils.setup.rules.tasks import fine_tuning_rules, probing_rules
from selfsight.utils.setup.run import StartingPoint


def parse(flags, script=main_pretrain):
    return script.build_parser().parse(flags.split() if isinstance(flags, str) else flags)


def test_no_released_flag_or_default_is_lost():
    """Nothing in released_flags.json may change. A default of null there left the value to weights or a recipe."""
    current = parsers()
    for program, flags in json.loads((ROOT / "tests" / "released_flags.json").read_text()).items():
        for name, old in flags.items():
            action, default = current[program].actions[name], current[program].flags[name].default
            is_counted = name == "num_workers" and program.startswith("main_")  # 4 stood there, and was never used
            assert old["default"] in (None, json.loads(json.dumps(default))) or is_counted, name
            assert action.nargs == old["values"] or (old["values"], action.nargs) == (2, "+"), name
            assert set(action.option_strings) >= set(old["spellings"]), name
            assert set(action.choices or old["choices"]) >= set(old["choices"]), name


def test_the_flags_page_is_current():
    assert HELP_CACHE.read_text() == json.dumps(help_cache(), indent=1) + "\n", "run: python -m scripts.make_flags_page"
    assert (ROOT / "docs" / "flags.md").read_text() == flags_page(), "run: python -m scripts.make_flags_page"


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_quick_help_is_the_whole_one(program, capsys):
    parser = importlib.import_module(f"selfsight.{program}").build_parser()
    with pytest.raises(SystemExit):
        parser.parse_early(["--help"])
    assert capsys.readouterr().out == parsers()[program].format_help()


def test_help_loads_nothing_heavy():
    code = (
        "import contextlib, importlib, sys\n"
        f"for name in {list(PROGRAMS)}:\n"
        "    with contextlib.suppress(SystemExit): importlib.import_module('selfsight.' + name).main(['--help'])\n"
        "assert not {'torch', 'cv2', 'timm'} & sys.modules.keys()"
    )
    printed = finish([sys.executable, "-c", code], cwd=ROOT)
    assert printed.count("example:") == len(PROGRAMS) and "(default: 42)" in printed


def test_the_log_survives_a_locale_without_its_characters():
    code = "from selfsight.utils.log import log, start_log; start_log(); log.info('Zo\\xeb')"
    printed = finish([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert printed.endswith("] Zo\\xeb\n")


@given(st.lists(st.sampled_from("-_"), min_size=2, max_size=2), st.sampled_from([" ", "="]), st.floats(0, 1e6))
def test_long_flags_take_either_separator(marks, equals, value):
    assert parse(f"--max{marks[0]}grad{marks[1]}norm{equals}{value!r}")["max_grad_norm"] == value


@pytest.mark.parametrize("word", ["", "None", "NONE", "none"])
def test_a_path_can_be_left_blank(word):
    assert parse(["--resume", word, "--root", "my-data_x"]).values().keys() & {"resume", "root"} == {"root"}


def test_the_probes_folder_may_follow_a_list_of_rates():
    settings = parse("--lr 0.1 3 data -e --wd 1e-4 --learning-rate 2 5", main_lincls)
    assert [settings[flag] for flag in ("root", "base_lr", "eval", "weight_decay")] == ["data", [2, 5], True, 1e-4]
    for flags, value in (("--value_range -1e3 5", [-1000, 5]), ("--vflip", 0.5), ("--vflip 1", 1)):
        settings = parse(f"{flags} data", main_lincls)
        assert (settings["root"], settings[flags.split()[0][2:]]) == ("data", value)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch 8", "--batch_size"),
        ("-acc 2", "-accu"),
        ("--seed x", "whole number"),
        ("--base_lr nan", "a number"),
        ("x", "no flag"),
    ],
)
def test_bad_flags(flags, words):
    assert words in refused("pretrain", flags)


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    rate=st.sampled_from(["1e-3", "0.001", "'1E-3'", "1.0e-03  # a note"]),
    truth=st.sampled_from(["true", "True", "YES", "on"]),
    size=st.sampled_from(["[64, 96]", "64 96", "\n  - 64\n  - 96"]),
    start=st.sampled_from(["", "---\n", "# é\n\n"]),
)
def test_a_config_gives_what_the_flags_would(tmp_path_factory, encoding, newline, rate, truth, size, start):
    file = tmp_path_factory.mktemp("config") / "my run.yml"
    text = (
        f"{start}base-lr: {rate}\nnorm_pix_loss: {truth}\nimg_size: {size}\nroot: 007\nresume: null\nopt: Adam\nseed: 1"
    )
    file.write_bytes(text.replace("\n", newline).encode(encoding))
    expected = parse("--base_lr 0.001 --norm_pix_loss --img_size 64 96 --root 007 -opt adamw --seed 2").values()
    assert parse(["--seed", "2", "--config", str(file)]).values() == expected | {"config": str(file)}
    assert parse(["--config", str(file), "--no-norm-pix-loss"])["norm_pix_loss"] is False


BOMB = "seed: &a0 1\n" + "".join(f"k{n}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("batchsize: 8", "line 1: .* Did you mean --batch_size"),
        ("seed: 1\n\tmodel: x", "line 2 is not valid YAML"),
        ("seed: [1", "not valid YAML"),
        ("seed: 1\nseed: 2", "line 2: seed is set a second time"),
        ("base_lr: 0,001", "line 1: argument --base_lr: '0,001' is not a number"),
        ("betas: 0.9", "takes 2 values"),
        ("seed: [1, 2]", "one value"),
        ("compile: maybe", "neither true nor false"),
        ("decoder: big", "line 1: .* invalid choice: .*cross"),
        ("seed:1", "not a YAML mapping"),
        ("", "is empty"),
        (BOMB, "line 3 has nested"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        ("#" * 70_000, "larger than 64 KB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_configs(text, words, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=words):
        parse(f"--config {tmp_path}/bad.yaml")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.stem)
def test_every_recipe_parses_and_builds_its_model(path):
    script = next((name for name in ("finetune", "lincls") if name in path.stem), "pretrain")
    script = {"few_labels": "finetune", "small_segment": "lincls", "small_depth": "lincls"}.get(path.stem, script)
    sources = parse(f"--config {path.stem}", importlib.import_module(f"selfsight.main_{script}"))
    if sources["pretrained"] == "hf-hub:facebook/dinov2-small":  # as its weights would say
        sources = sources.add(Source.WEIGHTS, model="vit_small_patch14_dinov2", patch_size=14, img_size=[224])
        sources = sources.add(Source.WEIGHTS, **sources.known({"method": "dinov2"}))
    sources = before_weights(sources) if script == "pretrain" else sources
    rules = {"pretrain": pretraining_rules, "finetune": fine_tuning_rules, "lincls": probing_rules}[script]
    sources = rules(with_final_input(with_model(with_dataset(sources), None)), StartingPoint(is_resumed=True))
    if published := re.fullmatch(r"\w+_(\d+)ep", path.stem):
        assert sources["max_epoch"] == int(published[1]) and sources["model"] in path.stem
    with torch.device("meta"):
        spec = encoder_spec(sources.resolve(ModelSettings))
        model = build_encoder(spec, sources["drop_path"])
        if script == "pretrain" and not sources["teacher"]:
            model = build_method(sources["method"], spec, sources.values(), model)
    assert any(parameter.requires_grad for parameter in model.parameters())


def test_a_config_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"seed: 7\nmask_ratio: 0.5")
    os.close(writing)
    parser, words = main_pretrain.build_parser(), ["--config", f"/dev/fd/{reading}"]
    assert (parser.parse_early(words)["seed"], parser.parse(words)["mask_ratio"]) == (7, 0.5)
    os.close(reading)


def test_a_help_line_gives_its_default_once():
    programs = parsers()
    for parser in programs.values():
        assert [name for name, action in parser.actions.items() if action.help.count("(default") > 1] == []
    line = programs["main_pretrain"].actions["keep_checkpoints"].help
    assert line.endswith("(default: 0 for infonce; otherwise all)")


def test_the_flags_page_lists_a_shared_flag_once_with_each_default():
    page = flags_page()
    assert page.count("| `--root` PATH |") == 1
    (row,) = (line for line in page.splitlines() if line.startswith("| `--print_freq`"))
    assert row.endswith("| *pretrain, finetune:* 20<br>*lincls:* 10 | scripts |")
