"""--plugin: a user's own Python file, which registers a timm model or adds a line to one of the tables."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from .errors import JobError


def import_plugin(path: str, builtins: dict[str, Any] | None = None) -> None:
    """`builtins` can give it another way to import."""
    file = Path(path)
    if not (file.is_file() and file.suffix == ".py"):
        raise JobError(f"--plugin {path} is no Python file. Give the path of a FILE.py.")
    name = f"selfsight_plugin_{file.stem}"  # its own name might be that of one of our modules
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)  # timm and pickle look for it there
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the modules beside it, which must not hide ours
    if builtins:
        vars(sys.modules[name])["__builtins__"] = builtins
    try:
        spec.loader.exec_module(sys.modules[name])
    except (ImportError, AttributeError) as error:
        for hidden in ("data", "models", "utils"):
            if f"'{hidden}" in str(error) and any(file.with_name(hidden + end).exists() for end in (".py", "")):
                error.add_note(f"In a plugin, {hidden} is selfsight's, not the one beside {path}. Rename yours.")
        raise
