"""The values of a script's flags. Each comes from the highest source that offers one, and knows which that was."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from enum import Flag, IntEnum, auto
from typing import Any, NamedTuple, TypeVar

from selfsight.utils.errors import UserError

Section = TypeVar("Section")


class Source(IntEnum):
    """A higher one overrules a lower one, whichever is offered first."""

    DEFAULT = auto()
    RECIPE = auto()  # the method's or the model family's own
    DATA = auto()
    TEACHER = auto()
    WEIGHTS = auto()
    CHECKPOINT = auto()
    SCRIPT = auto()  # through `replace`
    CONFIG = auto()
    COMMAND_LINE = auto()


class Scope(Flag):
    """A flag's traits, given where it is declared."""

    RUN = 0  # saved with the run, inherited by a resume, and free to change
    LAUNCH = auto()  # how this process was started: neither saved nor inherited
    MACHINE = auto()  # where and how fast the run goes: saved, but a resume takes it from its own command
    FIXED = auto()  # shapes the weights or the optimiser's state, so a resume cannot change it
    MODEL_INPUT = auto()  # describes the model or its input, and travels with the weights
    INPUT_PATH = auto()  # names something that is read: saved as an absolute path, and never written to


class Declared(NamedTuple):
    scope: Scope = Scope.RUN
    fallback: Any = None  # the default of a flag that weights, data or a recipe may set; see `fall_back`


class _Value(NamedTuple):
    value: Any
    source: Source


class SettingsError(Exception):
    """A fault in the code, not in the user's command."""


ORIGINS = {
    Source.DEFAULT: "the defaults",
    Source.RECIPE: "the built-in recipe",
    Source.DATA: "the data",
    Source.TEACHER: "the teacher",
    Source.WEIGHTS: "the weights",
    Source.CHECKPOINT: "the resumed checkpoint",
    Source.SCRIPT: "the script",
    Source.CONFIG: "--config",
    Source.COMMAND_LINE: "the command line",
}


class Settings:
    """Flag values as attributes."""

    def __init__(
        self,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        command: list[str],
        from_config: Collection[str] = (),
        declared: Mapping[str, Declared] | None = None,
    ) -> None:
        self._defaults = dict(defaults)
        self._declared = {name: Declared() for name in defaults} | dict(declared or {})
        self._values = {
            name: _Value(value, Source.CONFIG if name in from_config else Source.COMMAND_LINE)
            for name, value in given.items()
            if value is not None
        }
        self._final: set[str] = set()  # these take no more offers
        self._read: set[str] | None = None
        self.given = frozenset(self._values)  # on the command line or in the config file
        self.names = tuple(defaults)
        self.command = command

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._defaults:
            raise AttributeError(name)
        value = self.peek(name)
        if self._read is not None and value is not None:
            self._read.add(name)
        return value

    def __contains__(self, name: str) -> bool:
        return name in self._defaults

    def guard(self) -> None:
        """From now on, it is an error to change a value that has been read."""
        self._read = self._read or set()

    def peek(self, name: str) -> Any:
        """The value so far, for code that is still settling it."""
        self._require_known([name])
        return self._values[name].value if name in self._values else self._defaults[name]

    def source(self, name: str) -> Source:
        self._require_known([name])
        return self._values[name].source if name in self._values else Source.DEFAULT

    def is_set(self, name: str) -> bool:
        return name in self._values and self._values[name].source > Source.DEFAULT

    def outranks(self, name: str, other: str) -> bool:
        return self.source(name) > self.source(other)

    def in_scope(self, scope: Scope) -> list[str]:
        return [name for name, declared in self._declared.items() if declared.scope & scope]

    def default(self, name: str) -> Any:
        fallback = self._declared[name].fallback
        return self._defaults[name] if fallback is None else fallback

    def offer(self, source: Source, /, **values: Any) -> None:
        """None offers nothing. Of two offers from one source, the first stands."""
        self._require_known(values)
        for name, value in values.items():
            is_higher = name not in self._values or source > self.source(name)
            if value is not None and is_higher and name not in self._final:
                self._change(name, value, source)

    def fall_back(self, scope: Scope | None = None) -> None:
        """Offers the declared fallbacks. Until then, a flag that no source has set reads as None."""
        names = self.in_scope(scope) if scope else self._declared
        self.offer(Source.DEFAULT, **{name: self._declared[name].fallback for name in names})

    def adjust(self, **values: Any) -> None:
        """Brings values into their final form. They keep their source."""
        for name, value in values.items():
            self._change(name, value, self.source(name))

    def withdraw(self, *names: str) -> None:
        """These flags do not apply, whoever offers them."""
        self._require_known(names)
        for name in names:
            self._change(name, None, Source.DEFAULT)
            self._final.add(name)

    def decline(self, source: Source, names: Iterable[str]) -> None:
        """Drops what `source` gave these flags, which leaves them open to any later offer."""
        for name in names:
            if name in self._values and self.source(name) == source:
                self._change(name, self._defaults[name], Source.DEFAULT)  # an error, if it was read
                del self._values[name]

    def refuse(self, flags: Collection[str], *, because_of: str) -> None:
        """`flags` do not apply to the value of `because_of`. A config file's give way if that was typed."""
        for flag in sorted(flags):
            if self.source(flag) >= Source.CONFIG and not self.outranks(because_of, flag):
                raise UserError(f"--{flag} does not apply to --{because_of} {getattr(self, because_of)}. Leave it out.")
        self.withdraw(*flags)

    def replace(self, **values: Any) -> None:
        """Overrules every source, and is not checked: for facts of the machine, and for users' own scripts."""
        for name, value in values.items():
            self._values[name] = _Value(value, Source.SCRIPT)
            self._final.add(name)

    def as_dict(self) -> dict[str, Any]:
        """Every flag that has a value so far, as plain numbers, strings and lists."""
        return {name: _plain(value) for name in self._defaults if (value := self.peek(name)) is not None}

    def section(self, kind: type[Section], **others: Any) -> Section:
        """A frozen dataclass whose fields are named after flags; `others` gives the fields that are not."""
        names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
        values = {name: getattr(self, name) for name in names if name in self and name not in others}
        return kind(**{name: _plain(value) for name, value in values.items() if value is not None} | others)

    def describe_sources(self) -> list[str]:
        """A line for each source that decided something which the command does not show."""
        lines = []
        for source in (Source.CONFIG, Source.WEIGHTS, Source.TEACHER, Source.DATA, Source.RECIPE):
            values = [f"{name} {show(value)}" for name, value in self.as_dict().items() if self.source(name) == source]
            if values:
                lines.append(f"From {self._origin(source)}: {', '.join(values)}")
        return lines

    def blame(self, message: str) -> str:
        """Adds where the flags that `message` names have their values from, if the user did not type them."""
        origins: dict[str, list[str]] = {}
        for name in dict.fromkeys(re.findall(r"--(\w+)", message)):
            if name in self and self.source(name) not in (Source.DEFAULT, Source.SCRIPT, Source.COMMAND_LINE):
                origins.setdefault(self._origin(self.source(name)), []).append(f"{name} {show(self.peek(name))}")
        notes = "; ".join(f"from {origin}: {', '.join(values)}" for origin, values in origins.items())
        return f"{message} ({notes[0].upper()}{notes[1:]}.)" if notes else message

    def _origin(self, source: Source) -> str:
        return f"--config {self.peek('config')}" if source == Source.CONFIG else ORIGINS[source]

    def _change(self, name: str, value: Any, source: Source) -> None:
        if self._read and name in self._read and _plain(value) != _plain(self.peek(name)):
            raise SettingsError(f"--{name} was read as {self.peek(name)!r}, and would now become {value!r}")
        self._values[name] = _Value(value, source)

    def _require_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self]:
            raise SettingsError(f"This script has no flag --{unknown[0]}")


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def show(value: Any) -> str:
    """As one would type it."""
    if isinstance(value, list | tuple):
        return " ".join(map(show, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)
