"""--plugin: a user's own Python file, which registers a timm model or adds a line to one of the tables."""

import importlib.util
import os
import sys
from pathlib import Path

from selfsight.utils.errors import UserError
from selfsight.utils.paths import ROOT
from selfsight.utils.settings.declaration import Section


def import_plugin(path: str | os.PathLike[str]) -> None:
    """As Python does for a script, it lets the file import the modules beside it."""
    file = Path(path)
    if not (file.is_file() and file.suffix == ".py"):
        raise UserError(f"--plugin {path} is no Python file. Give the path of a FILE.py.")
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
    except ImportError as error:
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

    return [kind.Options for kind in METHODS.values()]


def task_options() -> list[type[Section]]:
    from selfsight.models.tasks import TASKS

    return [kind.Options for kind in TASKS.values()]
