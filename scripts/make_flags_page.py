"""Rewrite the generated part of docs/flags.md from the parsers: python -m scripts.make_flags_page"""

import argparse
import importlib
from pathlib import Path
from typing import Any

from utils.cli import Parser

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
MARK = "<!-- The rest is written by: python -m scripts.make_flags_page -->\n"
SCRIPTS = ("main_pretrain", "main_finetune", "main_lincls")
PROGRAMS = (*SCRIPTS, "tools.export", "tools.predict", "tools.pack", "tools.check_data")


def parsers() -> dict[str, Parser]:
    return {name: importlib.import_module(name).build_parser() for name in PROGRAMS}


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


def _row(flag: argparse.Action) -> str:
    value = " ".join(flag.metavar) if isinstance(flag.metavar, tuple) else flag.metavar or ""
    value = ", ".join(flag.choices) if flag.choices else value + " ..." * (flag.nargs == "+")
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
    shared = [row for row in rows[SCRIPTS[0]] if row in rows[SCRIPTS[1]]]
    text = PAGE.read_text().partition(MARK)[0] + MARK + "\n## All three scripts\n" + _tables(shared)
    for program in PROGRAMS:
        own = [row for row in rows[program] if program not in SCRIPTS or row not in shared]
        text += f"\n## {program + '.py' if program in SCRIPTS else program}\n" + _tables(own)
    return text


if __name__ == "__main__":
    PAGE.write_text(flags_page())
