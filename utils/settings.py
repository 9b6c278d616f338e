"""The values of a script's flags, filled in from the most specific source to the least."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from .errors import JobError

Section = TypeVar("Section")


class Settings:
    """Flag values as attributes. The first source to set a flag wins.

    The command line and the config file come first. A script then offers the resumed checkpoint's values, the
    weights', the data set's and the recipe's through `suggest`. What is still open has the flag's own default.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        command: list[str],
        from_config: Collection[str] = (),
    ) -> None:
        self._settled = {name: value for name, value in given.items() if value is not None}
        self._defaults = dict(defaults)
        self.given = frozenset(self._settled)
        self.on_command_line = self.given.difference(from_config)
        self.command = command

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._defaults:
            raise AttributeError(name)
        return self._settled.get(name, self._defaults[name])

    def is_set(self, name: str) -> bool:
        return name in self._settled

    def suggest(self, values: Mapping[str, Any]) -> None:
        """Fill the flags that are still open. Names that this script lacks are passed over."""
        for name, value in values.items():
            if name in self._defaults and value is not None:
                self._settled.setdefault(name, value)

    def replace(self, **values: Any) -> None:
        self._settled.update(values)

    def refuse(self, flags: Collection[str], *, because_of: str) -> None:
        """`flags` do not apply to the value of `because_of`. A config file's give way if that was typed."""
        for flag in sorted(self.given.intersection(flags)):
            if flag in self.on_command_line or because_of not in self.on_command_line:
                raise JobError(f"--{flag} does not apply to --{because_of} {getattr(self, because_of)}. Leave it out.")
            self._settled.pop(flag, None)

    def as_dict(self) -> dict[str, Any]:
        """Every flag that has a value, as plain numbers, strings and lists."""
        values = {name: getattr(self, name) for name in self._defaults}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value is not None
        }

    def section(self, kind: type[Section], **others: Any) -> Section:
        """A frozen dataclass whose fields are named after flags; `others` gives the fields that are not."""
        names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        values = {name: value for name, value in self.as_dict().items() if name in names}
        return kind(**values | others)
