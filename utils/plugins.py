"""--plugin: a user's own Python file, which registers a timm model or adds a line to one of the tables."""

import importlib.util
import sys
from pathlib import Path

from .errors import JobError


def import_plugin(path: str) -> None:
    file = Path(path)
    if not (file.is_file() and file.suffix == ".py"):
        raise JobError(f"--plugin {path} is no Python file. Give the path of a FILE.py.")
    name = f"selfsight_plugin_{file.stem}"  # its own name might be that of one of our modules
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)  # timm and pickle look for it there
    spec.loader.exec_module(sys.modules[name])
