"""How a flag is declared: as a field of a frozen dataclass, which is called a section.

@dataclass(frozen=True)
class JigsawOptions(Section):
    pieces: int = flag("number of pieces along each side", 3, type=types.positive_count)
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar, get_args, get_type_hints

from selfsight.utils.settings import types


class Scope(enum.Flag):
    """How a flag's value passes from one command to the next."""

    RUN = 0  # saved with the run, inherited by a resume, and free to change
    LAUNCH = enum.auto()  # how this process was started: neither saved nor inherited
    MACHINE = enum.auto()  # where and how fast the run goes: saved, but a resume takes it from its own command
    FIXED = enum.auto()  # shapes the weights or the optimiser's state, so a resume cannot change it
    MODEL_INPUT = enum.auto()  # describes the model or its input, and travels with the weights
    THIS_RUN = enum.auto()  # a method's or task's flag that does not travel with the weights, as their others do
    FINE_TUNING = enum.auto()  # a task's flag that only main_finetune.py has
    INPUT_PATH = enum.auto()  # names something that is read: saved as an absolute path, and never written to


@dataclass(frozen=True)
class Flag:
    help: str
    default: Any
    scope: Scope
    aliases: Sequence[str]
    title: str  # of its part of --help
    arguments: Mapping[str, Any]  # for argparse's add_argument


@dataclass(frozen=True)
class Section:
    """The values of some flags.

    A field declares a flag by `flag` or `switch`, holds another section, or takes a flag that is declared elsewhere.
    """

    title: ClassVar[str] = ""


SomeSection = TypeVar("SomeSection", bound=Section)


def flag(
    help: str,
    default: Any = None,
    *,
    scope: Scope = Scope.RUN,
    aliases: Sequence[str] = (),
    title: str = "",
    **arguments: Any,
) -> Any:
    """`arguments` are those of argparse's add_argument, such as `type` and `choices`; or `is_positional`."""
    return field(default=default, metadata={Flag: Flag(help, default, scope, aliases, title, arguments)})


def switch(help: str, *, scope: Scope = Scope.RUN, aliases: Sequence[str] = (), title: str = "") -> Any:
    """An on/off flag. Its --no_ form overrides a recipe or a config file."""
    return flag(help, False, scope=scope, aliases=aliases, title=title, action="store_true")


def declared_flags(section: type[Section]) -> dict[str, Flag]:
    """With those of the sections that it holds."""
    declared: dict[str, Flag] = {}
    for each in fields(section):
        if isinstance(each.default, Section):
            declared |= declared_flags(type(each.default))
        elif own := each.metadata.get(Flag):
            declared[each.name] = replace(
                own, title=own.title or section.title, arguments=_with_type(own, section, each.name)
            )
    return declared


def _with_type(own: Flag, section: type[Section], name: str) -> Mapping[str, Any]:
    """Without a `type`, the field's annotation gives one. Else a number would arrive as text."""
    if own.arguments.keys() & {"type", "action"}:
        return own.arguments
    annotation = get_type_hints(section)[name]
    kinds = {annotation, *get_args(annotation)}
    by_kind: dict[type, dict[str, Any]] = {
        bool: {"action": "store_true"},
        float: {"type": types.real},
        int: {"type": types.integer},
    }
    return {**own.arguments, **next((found for kind, found in by_kind.items() if kind in kinds), {})}


def field_names(section: type[Section]) -> list[str]:
    return [each.name for each in fields(section)]


def fill(section: type[SomeSection], values: Mapping[str, Any]) -> SomeSection:
    """A field keeps its default where `values` has nothing, or None. Lists become tuples."""
    own: dict[str, Any] = {}
    for each in fields(section):
        if isinstance(each.default, Section):
            own[each.name] = fill(type(each.default), values)
        elif (value := values.get(each.name)) is not None:
            own[each.name] = tuple(value) if isinstance(value, list) else value
    return section(**own)
