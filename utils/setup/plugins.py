"""--plugin: a user's own Python file, which registers a timm model or adds a line to one of the tables."""

import importlib.util
import inspect
import math
import os
import sys
from pathlib import Path

from selfsight.utils.errors import UserError
from selfsight.utils.paths import ROOT
from selfsight.utils.settings.declaration import Section, field_names

REPLACED_BY_OPTIONS = ("flags", "also_takes", "of_one_run", "rate_factor", "is_dense")


def import_plugin(path: str | os.PathLike[str]) -> None:
    """As Python does for a script, it lets the file import the modules beside it."""
    file = Path(path)
    if not (file.is_file() and file.suffix == ".py"):
        raise UserError(f"--plugin {path} is not a Python file. Give the path of a FILE.py.")
    name = f"selfsight_plugin_{file.stem}"  # its own name might be that of a library
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)  # timm and pickle look for it there
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    # In a bare clone, our `utils` would hide a neighbour of that name which has no __init__.py.
    clone = [entry for entry in sys.path if Path(entry).resolve() == ROOT and entry != folder]
    sys.path[:] = [entry for entry in sys.path if entry not in clone]
    try:
        spec.loader.exec_module(sys.modules[name])
    except SyntaxError as error:
        raise UserError(f"--plugin {path}: {error.filename}, line {error.lineno}: {error.msg}.") from None
    except ImportError as error:
        if (error.name or "").startswith("selfsight"):
            raise UserError(f"--plugin {path}: {error.msg}. CHANGELOG.md lists what has moved.") from None
        if (missing := (error.name or "").partition(".")[0]) not in ("data", "models", "utils"):
            raise
        raise UserError(
            f"--plugin {path} cannot import {error.name}. If that is meant to be selfsight's, import it from "
            f"selfsight.{missing}; CHANGELOG.md lists the modules."
        ) from None
    finally:
        sys.path[1:1] = clone  # loader workers that are spawned import selfsight anew


def method_options() -> list[type[Section]]:
    """For a parser, which asks only once the plugins have added theirs. This imports torch."""
    from selfsight.models.methods import METHODS

    return [_checked_options(kind, kind.Options, fixed_arguments=3) for kind in METHODS.values()]


def task_options() -> list[type[Section]]:
    from selfsight.models.tasks import TASKS

    return [_checked_options(kind, kind.Options) for kind in TASKS.values()]


def _checked_options(kind: type, options: type[Section], fixed_arguments: int | None = None) -> type[Section]:
    """Refuses what Python would pass over in silence, or report only once the model is built."""
    if unread := [name for name in REPLACED_BY_OPTIONS if name in vars(kind)]:
        raise UserError(f"{kind.__name__}.{unread[0]} has no effect any more. CHANGELOG.md says what to write instead.")
    if "__dataclass_fields__" not in vars(options):
        raise UserError(
            f"{options.__name__} needs @dataclass(frozen=True) above it, or its fields do not become flags."
        )
    if fixed_arguments and field_names(options) and _most_arguments(kind) <= fixed_arguments:
        raise UserError(f"{kind.__name__} has Options, so its constructor needs them as a fourth argument.")
    return options


def _most_arguments(kind: type) -> float:
    parameters = inspect.signature(kind).parameters.values()
    return math.inf if any(each.kind == each.VAR_POSITIONAL for each in parameters) else len(parameters)
