"""Rewrite what --help caches, and most of docs/flags.md: python -m scripts.make_flags_page"""

import argparse
import importlib
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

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
SHARED_INTRODUCTION = """
## Shared flags

Several programs take these flags. In the tables, "scripts" means `main_pretrain.py`, `main_finetune.py` and
`main_lincls.py`. A flag that only one program takes is listed under that program, further down.
"""
SCRIPTS = ("main_pretrain", "main_finetune", "main_lincls")
PROGRAMS = (*SCRIPTS, *sorted(f"tools.{path.stem}" for path in (ROOT / "tools").glob("[!_]*.py")))
EXAMPLE_MODELS = {"spark": "resnet50"}  # for a method that does not take vit_b
MOST_CASES_NAMED = 4  # for one default; more are called "the others"
# Defaults that a rule works out, and no recipe holds.
ACCUMULATION = {"grad_accumulate": "256 / --batch_size, and at least 1"}
BY_RULE = {
    "pretrain": ACCUMULATION | {"method": "that of the weights, otherwise mae for a ViT and spark for a ConvNet"},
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
    parts = {value: f"{value} for {', '.join(names)}" for value, names in cases.items()}
    commonest = max(cases, key=lambda value: len(cases[value]))
    if None not in values.values() and len(cases[commonest]) > MOST_CASES_NAMED:
        del parts[commonest]
        parts[commonest] = f"{commonest} for the others"
    return "; ".join(parts.values())


class Row(NamedTuple):
    """What is the same about a flag in every program that takes it."""

    group: str
    usage: str
    meaning: str


def _defaults_by_row(parsers: Mapping[str, Parser]) -> dict[Row, dict[str, str]]:
    """For each flag, the programs that take it, with their defaults."""
    rows: dict[Row, dict[str, str]] = {}
    for program, parser in parsers.items():
        for name, action in parser.actions.items():
            flag = parser.flags[name]
            meaning, default = parser.meaning_and_default(name, flag)
            spellings = ", ".join(f"`{spelling}`" for spelling in (f"--{name}", *flag.aliases))
            row = Row(flag.title, f"{spellings} {_value(action)}".strip(), meaning)
            rows.setdefault(row, {})[program] = default
    return rows


def _value(action: argparse.Action) -> str:
    if action.choices:
        return "{" + ", ".join(action.choices) + "}"
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar or ""
    return f"{value} ..." if action.nargs == "+" else value


def _short_name(program: str) -> str:
    return program.removeprefix("main_").removeprefix("tools.")


def _listed(programs: Collection[str]) -> str:
    names = [_short_name(program) for program in programs]
    return ", ".join(["scripts", *names[len(SCRIPTS) :]] if set(SCRIPTS) <= set(programs) else names)


def _default_cell(defaults: Mapping[str, str]) -> str:
    programs: dict[str, list[str]] = {}
    for program, default in defaults.items():
        programs.setdefault(default, []).append(program)
    if len(programs) == 1:
        return next(iter(programs))
    return "<br>".join(f"*{_listed(names)}:* {default}" for default, names in programs.items() if default)


def _capitalised(text: str) -> str:
    return text if text.startswith("data2vec") else text[0].upper() + text[1:]


def _heading_and_note(group: str) -> tuple[str, str]:
    """A group's title may end in a note in brackets."""
    heading, _, note = group.removesuffix(")").partition(" (")
    return _capitalised(heading), f"{_capitalised(note)}.\n\n" if note else ""


def _tables(rows: Mapping[Row, Mapping[str, str]], *, are_shared: bool) -> str:
    text = ""
    for group in dict.fromkeys(row.group for row in rows):
        heading, note = _heading_and_note(group)
        text += f"\n### {heading}\n\n{note}" if are_shared else f"\n**{heading}**\n\n{note}"
        header = ["Flag", "Meaning", "Default", "Taken by"][: 4 if are_shared else 3]
        table = [header, ["---"] * len(header)]
        for row, defaults in rows.items():
            if row.group == group:
                table.append([row.usage, row.meaning, _default_cell(defaults), _listed(defaults)][: len(header)])
        for cells in table:
            text += "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"
    return text


def _introduction(program: str, parser: Parser, shared: Mapping[Row, Mapping[str, str]]) -> str:
    headings = dict.fromkeys(_heading_and_note(row.group)[0] for row, programs in shared.items() if program in programs)
    links = ", ".join(f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})" for heading in headings)
    text = f"\n{parser.description}\n\nIts shared flags are listed under: {links}.\n"
    others = [
        f"`{spelling}` for `--{name}`"
        for name, action in parser.actions.items()
        for spelling in action.option_strings
        if spelling not in (f"--{name}", *parser.flags[name].aliases)
    ]
    return text + (f"It also accepts {', '.join(others)}.\n" if others else "")


def flags_page() -> str:
    found = parsers()
    rows = _defaults_by_row(found)
    shared = {row: defaults for row, defaults in rows.items() if len(defaults) > 1}
    text = PAGE.read_text().partition(MARK)[0] + MARK + SHARED_INTRODUCTION + _tables(shared, are_shared=True)
    for program, parser in found.items():
        own = {row: defaults for row, defaults in rows.items() if list(defaults) == [program]}
        text += f"\n## {program + '.py' if program in SCRIPTS else program}\n"
        text += _introduction(program, parser, shared) + _tables(own, are_shared=False)
    return text


if __name__ == "__main__":
    HELP_CACHE.write_text(json.dumps(help_cache(), indent=1) + "\n")
    PAGE.write_text(flags_page())
