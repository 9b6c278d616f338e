"""Rewrite the recipes' defaults in --help, and most of docs/flags.md: python -m scripts.make_flags_page"""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

from selfsight import main_lincls, main_pretrain
from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.methods import METHODS
from selfsight.models.tasks.classify import Classify
from selfsight.utils.settings.cli import RECIPE_DEFAULTS, Parser
from selfsight.utils.settings.recipe import apply_recipe
from selfsight.utils.settings.settings import Source, show

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
MARK = "<!-- The rest is written by: python -m scripts.make_flags_page -->\n"
SCRIPTS = ("main_pretrain", "main_finetune", "main_lincls")
TOOLS = ("export", "predict", "pack", "check_data", "compare", "visualize")
PROGRAMS = (*SCRIPTS, *(f"tools.{name}" for name in TOOLS))


def parsers() -> dict[str, Parser]:
    return {name: importlib.import_module(f"selfsight.{name}").build_parser() for name in PROGRAMS}


def describe_flags() -> dict[str, dict[str, Any]]:
    return {
        program: {
            name: {
                "spellings": flag.option_strings,
                "default": parser.defaults[name],
                "values": flag.nargs,
                "choices": list(flag.choices or ()),
            }
            for name, flag in parser.flags.items()
        }
        for program, parser in parsers().items()
    }


def built_in_recipes() -> dict[str, dict[str, dict[str, Any]]]:
    """For each script, the recipe of each case that --help tells apart."""
    families = {"ViT": "vit_b", "ResNet": "resnet50", "ConvNeXt": "convnext_small"}
    probes = {"ViT": ("vit_b", "linear"), "ConvNet": ("resnet50", "linear"), "bn_linear": ("vit_b", "bn_linear")}
    return {
        "pretrain": {
            name: main_pretrain.RECIPE | kind.recipe(EncoderSpec("resnet50" if name == "spark" else "vit_b"), {})
            for name, kind in METHODS.items()
        },
        "finetune": {
            name: {"batch_size": 256} | Classify.fine_tuning_recipe(model) for name, model in families.items()
        },
        "lincls": {name: main_lincls.RECIPE | Classify.probing_recipe(*case) for name, case in probes.items()},
    }


def recipe_defaults() -> dict[str, dict[str, str]]:
    described: dict[str, dict[str, str]] = {
        "pretrain": {"method": "the weights', else mae for a ViT and spark for a ConvNet"},
        "finetune": {"eval_epoch": "a twentieth of --max_epoch"},
    }
    for script, recipes in built_in_recipes().items():
        cases = {name: parsers()[f"main_{script}"].parse([]) for name in recipes}
        for name, settings in cases.items():
            apply_recipe(settings, recipes[name], 1, 256)
        texts = described.setdefault(script, {})
        for flag in next(iter(cases.values())).names:
            if any(settings.source(flag) == Source.RECIPE for settings in cases.values()):
                texts[flag] = _by_case({name: settings.peek(flag) for name, settings in cases.items()})
        texts.pop("momentum", None)  # it goes by the optimiser
        if script != "lincls":
            texts["grad_accumulate"] = "256 / --batch_size, and at least 1"
    return described


def _by_case(values: dict[str, Any]) -> str:
    cases: dict[str, list[str]] = {}
    for name, value in values.items():
        if value is not None:
            cases.setdefault(show(value), []).append(name)
    if list(cases.values()) == [list(values)]:
        return next(iter(cases))
    return "; ".join(f"{value} for {', '.join(names)}" for value, names in cases.items())


def _row(flag: argparse.Action) -> str:
    value = " ".join(flag.metavar) if isinstance(flag.metavar, tuple) else flag.metavar or ""
    if flag.choices:
        value = ", ".join(flag.choices)
    elif flag.nargs == "+":
        value += " ..."
    return f"| {', '.join(f'`{spelling}`' for spelling in flag.option_strings)} | {value} | {flag.help} |"


def _tables(rows: list[tuple[str, str]]) -> str:
    text = ""
    for title in dict.fromkeys(title for title, _ in rows):
        text += f"\n**{title[0].upper()}{title[1:]}**\n\n| Flag | Value | Meaning |\n|---|---|---|\n"
        text += "".join(f"{row}\n" for group, row in rows if group == title)
    return text


def flags_page() -> str:
    rows = {
        program: [(title, _row(flag)) for title, group in parser.groups.items() for flag in group.flags]
        for program, parser in parsers().items()
    }
    shared = [row for row in rows[SCRIPTS[0]] if all(row in rows[script] for script in SCRIPTS)]
    text = PAGE.read_text().partition(MARK)[0] + MARK + "\n## All three scripts\n" + _tables(shared)
    for program in PROGRAMS:
        own = [row for row in rows[program] if program not in SCRIPTS or row not in shared]
        text += f"\n## {program + '.py' if program in SCRIPTS else program}\n" + _tables(own)
    return text


if __name__ == "__main__":
    RECIPE_DEFAULTS.write_text(json.dumps(recipe_defaults(), indent=1) + "\n")
    PAGE.write_text(flags_page())
