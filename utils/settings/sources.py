"""Where the values of a command's flags come from. Each source gives a dict, and `resolve` merges them."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any, NamedTuple, Self

from selfsight.utils.errors import UserError
from selfsight.utils.settings.declaration import Flag, Scope, SomeSection, fill


class Source(IntEnum):
    """A later one takes precedence."""

    DEFAULT = auto()
    RECIPE = auto()  # the method's, the task's or the model family's own
    DATA = auto()
    TEACHER = auto()
    WEIGHTS = auto()
    CHECKPOINT = auto()
    CONFIG = auto()
    COMMAND_LINE = auto()


ORIGINS = {
    Source.RECIPE: "the built-in recipe",
    Source.DATA: "the data",
    Source.TEACHER: "the teacher",
    Source.WEIGHTS: "the weights",
    Source.CHECKPOINT: "the resumed checkpoint",
}


class Found(NamedTuple):
    value: Any
    source: Source


@dataclass(frozen=True)
class Sources:
    """It never changes: a rule takes one, and returns another that knows more."""

    flags: Mapping[str, Flag]
    command: Sequence[str]
    layers: Mapping[Source, Mapping[str, Any]] = field(default_factory=dict)
    overrides: Mapping[str, Found] = field(default_factory=dict)  # final, whatever a source adds later

    def resolve(self, section: type[SomeSection]) -> SomeSection:
        return fill(section, self.values())

    def __getitem__(self, name: str) -> Any:
        """The value so far; None if there is none."""
        return self._find(name).value

    def __contains__(self, name: str) -> bool:
        return name in self.flags

    def values(self) -> dict[str, Any]:
        """Every flag that has a value, as plain numbers, strings and lists."""
        return {name: value for name in self.flags if (value := self[name]) is not None}

    def require(self, name: str) -> str:
        if self[name] is None:
            raise UserError(f"--{name} is needed. See --help.")
        return self[name]

    def source(self, name: str) -> Source:
        return self._find(name).source

    def is_set(self, name: str) -> bool:
        """By any source but the flag's default."""
        return self.source(name) > Source.DEFAULT

    def is_given(self, name: str) -> bool:
        """By the user, on the command line or in --config."""
        return self.source(name) >= Source.CONFIG

    def outranks(self, name: str, other: str) -> bool:
        return self.source(name) > self.source(other)

    def in_scope(self, scope: Scope) -> list[str]:
        return [name for name, declared in self.flags.items() if declared.scope & scope]

    def known(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """For values that serve several programs: those for which this one has a flag."""
        return {name: value for name, value in values.items() if name in self}

    def add(self, source: Source, /, **values: Any) -> Self:
        """None adds nothing. Where the source has a value already, that stands."""
        added = {self._checked(name): _plain(value) for name, value in values.items() if value is not None}
        return replace(self, layers={**self.layers, source: {**added, **self.layers.get(source, {})}})

    def without(self, source: Source, names: Iterable[str]) -> Self:
        """Ignores what this source says about these flags."""
        dropped = set(map(self._checked, names))
        kept = {name: value for name, value in self.layers.get(source, {}).items() if name not in dropped}
        return replace(self, layers={**self.layers, source: kept})

    def override(self, **values: Any) -> Self:
        """Gives values their final form. Each still counts as coming from its source."""
        found = {name: Found(_plain(value), self.source(name)) for name, value in values.items()}
        return replace(self, overrides={**self.overrides, **found})

    def clear(self, *names: str) -> Self:
        """These flags do not apply, whichever source has them."""
        found = {self._checked(name): Found(None, Source.DEFAULT) for name in names}
        return replace(self, overrides={**self.overrides, **found})

    def refuse(self, names: Iterable[str], *, because_of: str) -> Self:
        """As `clear`, but an error if the user gave one: unless that was in --config, and `because_of` was typed."""
        for name in (names := sorted(names)):
            if self.is_given(name) and not self.outranks(because_of, name):
                raise UserError(f"--{name} does not apply to --{because_of} {self[because_of]}. Leave it out.")
        return self.clear(*names)

    def describe(self) -> list[str]:
        """A line for each source that decided something which the command does not show."""
        shown = (Source.CONFIG, Source.WEIGHTS, Source.TEACHER, Source.DATA, Source.RECIPE)
        return [f"From {origin}" for origin in self._origins(self.values(), shown)]

    def origins_in(self, message: str) -> str:
        """A sentence on where the flags that `message` names have their values from, if they were not typed."""
        named = [name for name in dict.fromkeys(re.findall(r"--(\w+)", message)) if name in self]
        origins = self._origins(named, (Source.CONFIG, *reversed(ORIGINS)))
        return f" (From {'; from '.join(origins)}.)" if origins else ""

    def _origins(self, names: Iterable[str], sources: Iterable[Source]) -> list[str]:
        origins = []
        for source in sources:
            if values := [f"{name} {show(self[name])}" for name in names if self.source(name) == source]:
                origin = ORIGINS.get(source) or f"--config {self['config']}"
                origins.append(f"{origin}: {', '.join(values)}")
        return origins

    def _find(self, name: str) -> Found:
        if self._checked(name) in self.overrides:
            return self.overrides[name]
        found = (Found(values[name], source) for source, values in self.layers.items() if name in values)
        return max(found, key=lambda each: each.source, default=Found(None, Source.DEFAULT))

    def _checked(self, name: str) -> str:
        if name not in self.flags:
            raise KeyError(f"This program has no flag --{name}")
        return name


@contextlib.contextmanager
def naming_origins(latest: Callable[[], Sources]) -> Iterator[None]:
    """An error that names flags also says where their values came from, by the sources at that moment."""
    try:
        yield
    except UserError as error:
        error.origins = error.origins or latest().origins_in(str(error))
        raise


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def show(value: Any) -> str:
    """As one would type it."""
    if isinstance(value, list | tuple):
        return " ".join(map(show, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)
