"""The argument parser of every script and tool. It imports nothing heavy, so that --help is quick."""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.config_file import Entry, find_config, read_config
from selfsight.utils.settings.official_commands import OUR_NAME, translate
from selfsight.utils.settings.settings import Declared, Scope, Settings, show
from selfsight.utils.settings.types import is_number

# What each script's built-in recipes give, for --help. scripts.make_flags_page writes it, since they need torch.
RECIPE_DEFAULTS = Path(__file__).with_name("recipe_defaults.json")
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class OpenChoices(list[str]):
    """Those of a table that a plugin may add to, after the command is parsed. The table's owner checks the value."""

    def __contains__(self, value: object) -> bool:
        return True


class Group:
    """A titled part of --help."""

    def __init__(self, parser: "Parser", title: str) -> None:
        self._parser = parser
        self._group = parser.add_argument_group(title)
        self.flags: list[argparse.Action] = []

    def add(
        self,
        name: str,
        *aliases: str,
        help: str,
        default: Any = None,
        fallback: Any = None,
        scope: Scope = Scope.RUN,
        **options: Any,
    ) -> None:
        """Declare a flag. `fallback` stands in place of `default` for one that weights, data or a recipe may set."""
        dest = name.removeprefix("--")
        spellings = sorted([name, *aliases, *self._parser.aliases.get(dest, ())], key=lambda text: text[1] == "-")
        last_resort = default if fallback is None else fallback
        if by_recipe := self._parser.recipe_defaults.get(dest):
            help += f" (default: {by_recipe})"
        elif "(default" not in help and last_resort is not None and last_resort is not False:
            help += f" (default: {show(last_resort)})"
        if "choices" in options:
            options.setdefault("type", str.lower)
        flag = self._group.add_argument(*spellings, dest=dest, help=help, default=argparse.SUPPRESS, **options)
        self.flags.append(flag)
        self._parser.flags[dest] = flag
        self._parser.defaults[dest] = default
        self._parser.declared[dest] = Declared(scope, fallback)

    def switch(self, name: str, *aliases: str, help: str, default: bool | None = False, **traits: Any) -> None:
        """An on/off flag. Its --no_ form overrides a recipe or a config file."""
        self.add(name, *aliases, help=help, default=default, action="store_true", **traits)
        dest = name.removeprefix("--")
        hidden = argparse.SUPPRESS
        self._group.add_argument(f"--no_{dest}", dest=dest, action="store_false", default=hidden, help=hidden)


class Parser(argparse.ArgumentParser):
    def __init__(
        self, description: str, example: str, aliases: dict[str, list[str]] | None = None, *, script: str = ""
    ) -> None:
        super().__init__(
            usage="%(prog)s [flags]",
            description=description,
            epilog=f"Long flags take _ or - between words. A switch --NAME is turned off by --no_NAME.\n\n"
            f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.aliases, self.script = aliases or {}, script
        self.groups: dict[str, Group] = {}
        self.flags: dict[str, argparse.Action] = {}
        self.defaults: dict[str, Any] = {}
        self.declared: dict[str, Declared] = {}
        self._by_script: dict[str, dict[str, str]] = json.loads(RECIPE_DEFAULTS.read_bytes())
        self.recipe_defaults = self._by_script.get(script, {})

    def group(self, title: str) -> Group:
        if title not in self.groups:
            self.groups[title] = Group(self, title)
        return self.groups[title]

    def add_positional(self, name: str, **options: Any) -> None:
        """Any number of words."""
        self.add_argument(name, nargs="*", **options)
        self.defaults[name] = None
        self.usage = f"%(prog)s {options['metavar']}... [flags]"

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def parse(self, argv: Sequence[str] | None = None) -> Settings:
        words = list(sys.argv[1:] if argv is None else argv)
        names = {spelling.lstrip("-") for spelling in self._spellings()}
        if official := translate(words, self.script, names):
            raise UserError(official.describe(self.prog))
        respelled = self._respell(words)
        self._refuse_unknown(respelled)
        parsed, unknown = self.parse_known_args(respelled)
        if unknown:
            raise UserError(self._describe_unknown(unknown[0]))
        given = vars(parsed)
        if folder := given.pop("DIR", None):
            if given.get("root") not in (None, folder):
                raise UserError(f"The data is given twice, as {folder} and as --root {given['root']}. Keep one.")
            given["root"] = folder
        if sum(word.partition("=")[0] == "--config" for word in respelled) > 1:
            log.warning(f"Only the last --config, {given['config']}, is read. To combine two, copy them into one file.")
        config = self._read(given["config"]) if given.get("config") else {}
        from_config = config.keys() - given.keys()
        return Settings(config | given, self.defaults, [self.prog, *words], from_config, self.declared)

    def _spellings(self) -> dict[str, argparse.Action]:
        return {spelling: flag for flag in self.flags.values() for spelling in flag.option_strings}

    def _respell(self, words: list[str]) -> list[str]:
        """Turn --a-b into --a_b, and keep a list of numbers from swallowing a positional folder."""
        spellings = self._spellings()
        respelled: list[str] = []
        numbers_seen = None  # how many values the current list flag has had
        for word in words:
            if word.startswith("-") and not is_number(word):
                name, equals, value = word.partition("=")
                if name.startswith("--"):
                    name = "--" + name[2:].replace("-", "_")
                flag = spellings.get(name)
                # A flag whose number is optional is complete as it stands.
                numbers_seen = {"+": 0, "?": 1}.get(str(flag.nargs)) if flag and flag.type else None
                respelled.append(name + equals + value)
            elif numbers_seen and not is_number(word):
                respelled.insert(0, word)
            else:
                numbers_seen = None if numbers_seen is None else numbers_seen + 1
                # argparse takes -1e3 for a flag, but never a word with a space in it.
                respelled.append(f" {word}" if word.startswith("-") and "e" in word.lower() else word)
        return respelled

    def _refuse_unknown(self, words: list[str]) -> None:
        """All at once, and before argparse can take one for an abbreviation."""
        names = dict.fromkeys(word.partition("=")[0] for word in words if re.match(r"--?[A-Za-z][\w-]*(=|$)", word))
        known = self._option_string_actions

        def is_known(name: str) -> bool:
            has_its_value_attached = name[:2] in known and not any(other.startswith(name) for other in known)
            return name in known or has_its_value_attached  # as -j8 has

        if unknown := [name for name in names if not is_known(name)]:
            raise UserError("\n".join(map(self._describe_unknown, unknown)))

    def _describe_unknown(self, word: str) -> str:
        if not word.startswith("-"):
            return f"{word!r} belongs to no flag. See --help."
        name = word.partition("=")[0]
        if (ours := OUR_NAME.get(name.lstrip("-"))) in self.flags:
            return f"{self.prog} has no flag {name}. Here it is --{ours}: {self.flags[ours].help}."
        if others := [f"main_{script}.py" for script, flags in self._by_script.items() if name[2:] in flags]:
            return f"{self.prog} has no flag {name}, which is one of {others[0]}. See --help."
        nearest = difflib.get_close_matches(name, list(self._spellings()), n=1)
        return f"{self.prog} has no flag {name}. " + (f"Did you mean {nearest[0]}?" if nearest else "See --help.")

    def _read(self, config: str) -> dict[str, Any]:
        flags = {spelling.lstrip("-"): flag for spelling, flag in self._spellings().items() if flag.dest != "config"}
        values: dict[str, Any] = {}
        entries = [
            (entry, flags.get(entry.key.lstrip("-").replace("-", "_"))) for entry in read_config(find_config(config))
        ]
        if unknown := [entry for entry, flag in entries if flag is None]:
            raise UserError(
                "\n".join(
                    f"{entry.place}: {self._describe_unknown('--' + entry.key.lstrip('-'))}" for entry in unknown[:20]
                )
            )
        for entry, flag in entries:
            assert flag
            if flag.dest in values:
                raise UserError(f"{entry.place}: {flag.dest} is set a second time. Keep one of the two.")
            if not entry.words and flag.dest in self.recipe_defaults:
                log.warning(f"{entry.place}: {entry.key} has no value, so its default holds. For off, write 0 or none.")
            try:
                values[flag.dest] = _convert(flag, entry) if entry.words else None
            except argparse.ArgumentTypeError as error:
                raise UserError(f"{entry.place}: {entry.key}: {error}.") from None
        return values


def _convert(flag: argparse.Action, entry: Entry) -> Any:
    """A config file's value as the command line would have given it."""
    words = entry.words
    if isinstance(flag, argparse._AppendAction) and callable(flag.type):
        return [flag.type(word) for word in words]
    if flag.nargs in (None, 0, "?"):
        if len(words) != 1:
            raise argparse.ArgumentTypeError("takes one value, not a list")
        if flag.nargs == "?" and words[0].lower() in TRUTH and not is_number(words[0]):
            return flag.const if TRUTH[words[0].lower()] else None
    elif flag.type:  # numbers; a text may hold spaces
        words = [part for word in words for part in word.replace(", ", " ").split()]
        if isinstance(flag.nargs, int) and len(words) != flag.nargs:
            raise argparse.ArgumentTypeError(f"takes {flag.nargs} values, not {len(words)}")
    if flag.nargs == 0:
        if words[0].lower() not in TRUTH:
            raise argparse.ArgumentTypeError(f"{words[0]!r} is neither true nor false")
        return TRUTH[words[0].lower()]
    values = [flag.type(word) if callable(flag.type) else word for word in words]
    if flag.choices and values[0] not in flag.choices:
        raise argparse.ArgumentTypeError(f"{words[0]!r} is not one of {', '.join(flag.choices)}")
    return values[0] if flag.nargs in (None, "?") else values
