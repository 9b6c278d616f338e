"""Rewrite what --help caches, and most of docs/flags.md: python -m scripts.make_flags_page"""

import argparse
import importlib
import json
from collections.abc import Mapping
from typing import Any

from selfsight.models.encoders.build import EncoderSpec
from selfsight.models.methods import METHODS
from selfsight.models.tasks.classify import Classify
from selfsight.utils.paths import ROOT
from selfsight.utils.settings.cli import HELP_CACHE, Parser
from selfsight.utils.settings.declaration import Flag
from selfsight.utils.settings.sources import Source, show
from selfsight.utils.setup.rules import methods as method_rules
from selfsight.utils.setup.rules import tasks as task_rules
from selfsight.utils.setup.rules.recipes import with_recipe

PAGE = ROOT / "docs" / "flags.md"
MARK = "<!-- The rest is written by: python -m scripts.make_flags_page -->\n"
SCRIPTS = ("main_pretrain", "main_finetune", "main_lincls")
PROGRAMS = (*SCRIPTS, *sorted(f"tools.{path.stem}" for path in (ROOT / "tools").glob("[!_]*.py")))
EXAMPLE_MODELS = {"spark": "resnet50"}  # for a method that does not take vit_b
# Defaults that a rule works out, and no recipe holds.
ACCUMULATION = {"grad_accumulate": "256 / --batch_size, and at least 1"}
BY_RULE = {
    "pretrain": ACCUMULATION | {"method": "the weights', else mae for a ViT and spark for a ConvNet"},
    "finetune": ACCUMULATION | {"eval_epoch": "a twentieth of --max_epoch"},
}


def parsers() -> dict[str, Parser]:
    """Each with the flags of its methods or tasks."""
    found = {name: importlib.import_module(f"selfsight.{name}").build_parser() for name in PROGRAMS}
    for parser in found.values():
        parser.add_options()
    return found


def built_in_recipes() -> dict[str, dict[str, dict[str, Any]]]:
    """For each script, the recipe of each case that --help tells apart."""
    families = {"ViT": "vit_b", "ResNet": "resnet50", "ConvNeXt": "convnext_small"}
    probes = {"ViT": ("vit_b", "linear"), "ConvNet": ("resnet50", "linear"), "bn_linear": ("vit_b", "bn_linear")}
    methods = {name: (kind, EncoderSpec(EXAMPLE_MODELS.get(name, "vit_b"))) for name, kind in METHODS.items()}
    return {
        "pretrain": {
            name: method_rules.RECIPE
            | vars(kind.Options())
            | kind.recipe(spec, {"pretrained": "published"} if kind.adapts else {})
            for name, (kind, spec) in methods.items()
        },
        "finetune": {
            name: task_rules.FINE_TUNING_RECIPE | Classify.fine_tuning_recipe(model) for name, model in families.items()
        },
        "lincls": {name: task_rules.PROBING_RECIPE | Classify.probing_recipe(*case) for name, case in probes.items()},
    }


def help_cache() -> dict[str, dict[str, Any]]:
    recipes = built_in_recipes()
    return {
        parser.name: {
            "defaults": _recipe_defaults(parser, recipes.get(parser.name, {})) | BY_RULE.get(parser.name, {}),
            "options": {name: _as_json(flag) for name, flag in parser.add_options().items()},
        }
        for parser in parsers().values()
        if parser.name
    }


def _recipe_defaults(parser: Parser, recipes: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    cases = {name: with_recipe(parser.parse([]), recipe, ranks=1) for name, recipe in recipes.items()}
    return {
        flag: _by_case({name: sources[flag] for name, sources in cases.items()})
        for flag in parser.flags
        if flag != "momentum" and any(sources.source(flag) == Source.RECIPE for sources in cases.values())
    }


def _as_json(flag: Flag) -> dict[str, Any]:
    arguments = {name: value for name, value in flag.arguments.items() if name != "type"}
    return {"help": flag.help, "default": flag.default, "title": flag.title, "arguments": arguments}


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
        program: [(parser.flags[name].title, _row(action)) for name, action in parser.actions.items()]
        for program, parser in parsers().items()
    }
    shared = [row for row in rows[SCRIPTS[0]] if all(row in rows[script] for script in SCRIPTS)]
    text = PAGE.read_text().partition(MARK)[0] + MARK + "\n## All three scripts\n" + _tables(shared)
    for program in PROGRAMS:
        own = [row for row in rows[program] if program not in SCRIPTS or row not in shared]
        text += f"\n## {program + '.py' if program in SCRIPTS else program}\n" + _tables(own)
    return text


if __name__ == "__main__":
    HELP_CACHE.write_text(json.dumps(help_cache(), indent=1) + "\n")
    PAGE.write_text(flags_page())
