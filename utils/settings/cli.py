"""The argument parser of every script and tool. It imports nothing heavy, so that --help is quick."""

import argparse
import difflib
import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from selfsight.utils.errors import UserError
from selfsight.utils.log import log
from selfsight.utils.settings.config_file import Entry, as_words, find_config, read_config
from selfsight.utils.settings.declaration import Flag, Scope, Section, declared_flags, field_names
from selfsight.utils.settings.official_flags import NAMES_ONLY, OUR_NAME
from selfsight.utils.settings.sources import Source, Sources, show
from selfsight.utils.settings.types import is_number

# What --help needs from modules that import torch: the flags of the methods and tasks, and the recipes' defaults.
# scripts.make_flags_page writes it.
HELP_CACHE = Path(__file__).with_name("help_cache.json")
NEEDS_PLUGIN = " If a plugin declares this flag, add --plugin FILE.py."
FLAG = re.compile(r"--?[A-Za-z][\w-]*(=|$)")
WRITTEN_DEFAULT = re.compile(r"(.*) \(default: (.*)\)")


class Parser(argparse.ArgumentParser):
    def __init__(
        self,
        description: str,
        example: str,
        settings: type[Section],
        *,
        name: str = "",
        options: Callable[[], Iterable[type[Section]]] | None = None,
        leaves_out: Scope = Scope.RUN,
        aliases: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`options` imports the methods or tasks and gives their sections, of which it `leaves_out` a scope."""
        super().__init__(
            usage="%(prog)s [flags]",
            description=description,
            epilog=f"Long flags take _ or - between words. A switch --NAME is turned off by --no_NAME.\n\n"
            f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.name, self._options, self._leaves_out, self._aliases = name, options, leaves_out, aliases or {}
        self.flags: dict[str, Flag] = {}
        self.actions: dict[str, argparse.Action] = {}
        self._group = functools.cache(self.add_argument_group)
        self._read_config = functools.cache(read_config)  # a pipe can be read only once
        self._cache: dict[str, dict[str, dict[str, Any]]] = json.loads(HELP_CACHE.read_bytes())
        self._cached = self._cache.get(name, {"defaults": {}, "options": {}})
        own = declared_flags(settings)
        for flag_name, flag in own.items():
            self._add(flag_name, flag)
        self._flag_defaults = {flag_name: flag.default for flag_name, flag in own.items() if flag.default != ()}

    def parse_early(self, argv: Sequence[str] | None = None) -> Sources:
        """Before torch and the plugins are imported. It passes over the flags that those may declare."""
        words = list(sys.argv[1:] if argv is None else argv)
        if self._options is None:
            return self.parse(words)
        words = self._without_unknown(self._respell(words))
        if asked := {"-h", "--help"}.intersection(words):
            if not any(word.startswith("--plugin") for word in words):
                for name, cached in self._cached["options"].items():
                    self._add(name, Flag(**cached, scope=Scope.RUN, aliases=()))
                self.parse_args(["--help"])
            words = [word for word in words if word not in asked]  # `parse` answers, with the plugins' flags
        given = vars(self.parse_known_args(words)[0])
        entries = self._entries(given["config"]) if given.get("config") else []
        return self._sources(argv, given, self._convert([each for each in entries if self._action_of(each)]))

    def parse(self, argv: Sequence[str] | None = None) -> Sources:
        words = list(sys.argv[1:] if argv is None else argv)
        self.add_options()
        words = self._respell(words)
        # All at once, and before argparse can take one for an abbreviation.
        if unknown := dict.fromkeys(word.partition("=")[0] for word in words if self._is_unknown_flag(word)):
            is_official = self._options and any(map(self._our_name, unknown))
            raise UserError("\n".join([*map(self._describe_unknown, unknown), *([NAMES_ONLY] if is_official else [])]))
        parsed, left_over = self.parse_known_args(words)
        if left_over:
            raise UserError(self._describe_unknown(left_over[0]))
        given = vars(parsed)
        if folder := given.pop("DIR", None):
            if given.get("root") not in (None, folder):
                raise UserError(f"The data is given twice, as {folder} and as --root {given['root']}. Keep one.")
            given["root"] = folder
        if sum(word.partition("=")[0] == "--config" for word in words) > 1:
            raise UserError(
                "--config is given twice, and only one can be read. To combine two, copy them into one file."
            )
        return self._sources(argv, given, self._config(given["config"]) if given.get("config") else {})

    def add_options(self) -> dict[str, Flag]:
        """Adds the flags of the methods or tasks, and returns them. Their defaults wait until one is chosen."""
        added: dict[str, Flag] = {}
        sections = list(self._options()) if self._options else []
        for section in sections:
            for name, flag in declared_flags(section).items():
                if name in self.flags and self.flags[name].help != flag.help:
                    raise UserError(
                        f"{section.__name__} declares --{name}, which exists already. Rename it, or drop its flag()."
                    )
                if not flag.scope & self._leaves_out:
                    added.setdefault(name, flag)
                    if name not in self.flags:
                        self._add(name, flag)
        declared = {*self.flags, *(name for section in sections for name in declared_flags(section))}
        for section in sections:
            if plain := [name for name in field_names(section) if name not in declared]:
                raise UserError(f"{section.__name__}.{plain[0]} names no flag. Declare one: = flag(HELP, DEFAULT).")
        return added

    def meaning_and_default(self, name: str, flag: Flag) -> tuple[str, str]:
        """The two parts of a help line. The default may come from the recipes, the help text or the declaration."""
        written = WRITTEN_DEFAULT.fullmatch(flag.help)
        meaning, default = (written[1], written[2]) if written else (flag.help, "")
        if by_recipe := self._cached["defaults"].get(name):
            return meaning, f"{by_recipe}; otherwise {default}" if default else by_recipe
        if "(default" not in flag.help and flag.default not in (None, ()) and flag.default is not False:
            return meaning, show(flag.default)
        return meaning, default

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def _add(self, name: str, flag: Flag) -> None:
        arguments, hidden = dict(flag.arguments), argparse.SUPPRESS
        meaning, default = self.meaning_and_default(name, flag)
        help = f"{meaning} (default: {default})" if default else meaning
        if arguments.pop("is_positional", False):
            self.flags[name], self.usage = flag, f"%(prog)s {arguments['metavar']}... [flags]"
            self.add_argument(name, help=help, **arguments)
            return
        if "choices" in arguments:
            arguments.setdefault("type", str.lower)
        if isinstance(arguments.get("metavar"), list):  # as JSON has it
            arguments["metavar"] = tuple(arguments["metavar"])
        spellings = sorted([f"--{name}", *flag.aliases, *self._aliases.get(name, ())], key=lambda text: text[1] == "-")
        group = self._group(flag.title)
        self.flags[name] = flag
        self.actions[name] = group.add_argument(
            *spellings, dest=name, help=help.replace("%", "%%"), default=hidden, **arguments
        )
        if arguments.get("action") == "store_true":
            group.add_argument(f"--no_{name}", dest=name, action="store_false", default=hidden, help=hidden)

    def _sources(self, argv: Sequence[str] | None, given: Mapping[str, Any], config: Mapping[str, Any]) -> Sources:
        sources = Sources(dict(self.flags), [self.prog, *(sys.argv[1:] if argv is None else argv)])
        config = {name: value for name, value in config.items() if name not in given}  # `--root none` clears a config's
        sources = sources.add(Source.DEFAULT, **self._flag_defaults).add(Source.CONFIG, **config)
        return sources.add(Source.COMMAND_LINE, **sources.known(given))

    def _spellings(self) -> dict[str, argparse.Action]:
        return {spelling: action for action in self.actions.values() for spelling in action.option_strings}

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

    def _is_unknown_flag(self, word: str) -> bool:
        name, known = word.partition("=")[0], self._option_string_actions
        has_its_value_attached = name[:2] in known and not any(other.startswith(name) for other in known)  # as -j8 has
        return bool(FLAG.match(word)) and name not in known and not has_its_value_attached

    def _without_unknown(self, words: list[str]) -> list[str]:
        """Leaves out those flags and their values."""
        kept, is_kept = [], True
        for word in words:
            is_kept = not self._is_unknown_flag(word) if FLAG.match(word) else is_kept
            kept += [word] * is_kept
        return kept

    def _our_name(self, official: str) -> str | None:
        ours = OUR_NAME.get(official.lstrip("-"))
        return ours if ours in self.flags else None

    def _describe_unknown(self, word: str) -> str:
        if not word.startswith("-"):
            return f"{word!r} belongs to no flag. See --help."
        name = word.partition("=")[0]
        if ours := self._our_name(name):
            return f"{self.prog} has no flag {name}. Here it is --{ours}: {self.actions[ours].help}."
        if others := [script for script, cached in self._cache.items() if name[2:] in cached["defaults"]]:
            return f"{self.prog} has no flag {name}, which belongs to main_{others[0]}.py. See --help."
        nearest = difflib.get_close_matches(name, list(self._spellings()), n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "See --help."
        is_slip = difflib.get_close_matches(name, nearest, cutoff=0.8)
        return f"{self.prog} has no flag {name}. {advice}" + ("" if is_slip or not self._options else NEEDS_PLUGIN)

    def _entries(self, config: str) -> list[Entry]:
        return self._read_config(find_config(config))

    def _action_of(self, entry: Entry) -> argparse.Action | None:
        key = entry.key.lstrip("-").replace("-", "_")
        found = (action for spelling, action in self._spellings().items() if spelling.lstrip("-") == key)
        return None if key == "config" else next(found, None)

    def _config(self, config: str) -> dict[str, Any]:
        entries = self._entries(config)
        if unknown := [entry for entry in entries if not self._action_of(entry)][:20]:
            faults = (f"{entry.place}: {self._describe_unknown('--' + entry.key.lstrip('-'))}" for entry in unknown)
            raise UserError("\n".join(faults))
        for entry in entries:
            if not entry.words and (action := self._action_of(entry)) and action.dest in self._cached["defaults"]:
                log.warning(
                    f"{entry.place}: {entry.key} has no value, so its default is used. To turn it off, write 0 or none."
                )
        return self._convert(entries)

    def _convert(self, entries: Iterable[Entry]) -> dict[str, Any]:
        """Each entry is parsed as if it had been typed."""
        values: dict[str, Any] = {}
        for entry in entries:
            action = self._action_of(entry)
            assert action
            if action.dest in values:
                raise UserError(f"{entry.place}: {action.dest} is set a second time. Keep one of the two.")
            try:
                values[action.dest] = vars(self.parse_args(as_words(entry, action))).get(action.dest)
            except UserError as error:
                raise UserError(f"{entry.place}: {error}") from None
        return values
