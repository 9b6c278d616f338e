"""Adds today's public functions and classes to tests/released_names.json. Run it for a release; it drops nothing."""

import importlib
import inspect
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tests" / "released_names.json"
FOLDERS = ("benchmarks", "data", "models", "scripts", "tools", "utils")


def describe_parameters(function: Callable[..., Any]) -> str | None:
    """`name=` has a default, and those after `*` are keywords only. None if the record's notation cannot say them."""
    positional: list[str] = []
    keywords: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        word = parameter.name + ("" if parameter.default is parameter.empty else "=")
        if parameter.kind == parameter.POSITIONAL_ONLY:
            return None
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            positional.append(word)
        elif parameter.kind == parameter.KEYWORD_ONLY:
            keywords.append(word)
    return " ".join([*positional, "*", *keywords] if keywords else positional)


def public_names(module: ModuleType) -> Iterator[tuple[str, str | None]]:
    """Each with its parameters. None stands for a property, or a class without a constructor of its own."""
    for name, value in vars(module).items():
        if name.startswith("_") or getattr(value, "__module__", None) != module.__name__:
            continue
        if inspect.isclass(value):
            yield name, describe_parameters(value) if _has_constructor(value) else None
            for member, content in vars(value).items():
                if member.startswith("_"):
                    continue
                if isinstance(content, property | cached_property):
                    yield f"{name}.{member}", None
                elif inspect.isfunction(content) or isinstance(content, staticmethod | classmethod):
                    yield f"{name}.{member}", describe_parameters(getattr(value, member))
        elif inspect.isfunction(inspect.unwrap(value)):
            yield name, describe_parameters(value)


def _has_constructor(kind: type) -> bool:
    return "__init__" in vars(kind) or hasattr(kind, "_fields")


def main() -> None:
    released = json.loads(RECORD.read_text())
    files = [*ROOT.glob("*.py"), *(file for folder in FOLDERS for file in (ROOT / folder).glob("*.py"))]
    for file in files:
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        if names := dict(public_names(importlib.import_module(module))):
            known = released.setdefault(module, {})
            known |= {name: parameters for name, parameters in names.items() if parameters or name not in known}
    RECORD.write_text(json.dumps(dict(sorted(released.items())), indent=1) + "\n")


if __name__ == "__main__":
    main()
