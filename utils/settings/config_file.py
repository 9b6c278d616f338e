"""Reads a YAML file of flag values as text, so that each value passes through its flag's own type."""

import argparse
import difflib
from pathlib import Path
from typing import NamedTuple

import yaml

from selfsight.utils.errors import UserError
from selfsight.utils.paths import RECIPES

MAX_BYTES = 64 * 1024
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Entry(NamedTuple):
    key: str
    words: list[str]  # empty for null
    place: str  # file and line, for messages


def find_config(name: str) -> Path:
    for path in (Path(name), RECIPES / name, RECIPES / f"{name}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    nearest = difflib.get_close_matches(Path(name).stem, [path.stem for path in RECIPES.glob("*.yaml")], n=3)
    advice = f"Did you mean {' or '.join(nearest)}?" if nearest else f"The recipes are in {RECIPES}."
    raise UserError(f"--config {name} is neither a file nor the name of a recipe. {advice}")


def bundled_recipe(name: str | None) -> str | None:
    """Its plain name, if --config is one of ours, whether by that name or by its path."""
    path = name and find_config(name).resolve()
    return path.stem if path and path.parent == RECIPES else None


def read_config(path: Path) -> list[Entry]:
    root = _compose(path)
    if root is None:
        raise UserError(f"{path} is empty. Write one 'flag: value' on each line, or leave out --config.")
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is not a YAML mapping. Write one 'flag: value' on each line, a space after the colon.")
    entries = []
    for key, value in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise UserError(f"{place} has nested lists, mappings or aliases. A flag takes one value or a flat list.")
        is_null = isinstance(value, yaml.ScalarNode) and not value.style and value.value.lower() in ("", "~", "null")
        entries.append(Entry(key.value, [] if is_null else [item.value.strip() for item in items], place))
    return entries


def as_words(entry: Entry, action: argparse.Action) -> list[str]:
    """The entry as one would type it."""
    flag, words = f"--{action.dest}", entry.words
    if not words or isinstance(action, argparse._AppendAction):
        return [f"{flag}={word}" for word in words]
    if action.nargs not in (None, 0, "?"):
        if action.type:  # numbers, whereas a text may hold spaces
            words = [part for word in words for part in word.replace(", ", " ").split()]
        if isinstance(action.nargs, int) and len(words) != action.nargs:
            raise UserError(f"{entry.key} takes {action.nargs} values, not {len(words)}.")
        return [flag, *(f" {word}" if word.startswith("-") else word for word in words)]  # or it would pass for a flag
    if len(words) != 1:
        raise UserError(f"{entry.key} takes one value, not a list.")
    is_on = TRUTH.get(words[0].lower())
    if action.nargs == 0:
        if is_on is None:
            raise UserError(f"{entry.key}: {words[0]!r} is neither true nor false.")
        return [flag if is_on else f"--no_{action.dest}"]
    if action.nargs == "?" and is_on is not None and words[0].isalpha():
        return [flag] * is_on
    return [f"{flag}={words[0]}"]


def _compose(path: Path) -> yaml.Node | None:
    """The node graph. Aliases stay shared in it, so nesting them costs neither time nor memory."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KB, so it cannot be a config file. Check --config.")
    try:
        return yaml.compose(content, Loader=yaml.BaseLoader)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. A flag takes one value or a flat list.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}, line {line} is not valid YAML: {error.problem}. "
            "Write one 'flag: value' on each line, with spaces and no tabs."
        ) from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
