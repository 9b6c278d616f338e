"""selfsight from Python: `selfsight.load(SOURCE)`."""

import builtins
import importlib.util
import os
import sys
from typing import Any

__all__ = ["load"]

_FOLDERS = ("data", "models", "utils")


def load(source: str | os.PathLike[str], *, device: Any = None, plugin: Any = (), **flags: Any) -> Any:
    """A model with `.embed(images)`, `.predict(images)`, `.classes` and `.model`, the torch module.

    `source` is anything that --pretrained takes. `flags` are those of tools.predict that describe the model and its
    input, such as `img_size=448` or `pool="avg"`. `device` is a GPU if there is one; `plugin`, one file or several.
    """
    for file in [plugin] if isinstance(plugin, str | os.PathLike) else plugin or ():
        importlib.import_module(f"{__name__}.utils.plugins").import_plugin(file, _builtins())
    return _engine("engine_inference").load(os.fspath(source), device, flags)


def _engine(name: str) -> Any:
    if (full_name := f"{__name__}.{name}") not in sys.modules:
        spec = importlib.util.find_spec(full_name)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = _builtins()
        spec.loader.exec_module(module)
        sys.modules[full_name] = module
    return sys.modules[full_name]


def _builtins() -> dict[str, Any]:
    """The engines say `from utils import`, as scripts do. Here that must find this package's, and not the user's."""

    def import_own(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.startswith("engine_"):
            return _engine(name)
        is_own = level == 0 and fromlist and name.partition(".")[0] in _FOLDERS
        return builtins.__import__(f"{__name__}.{name}" if is_own else name, globals, locals, fromlist, level)

    return vars(builtins) | {"__import__": import_own}
