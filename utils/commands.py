"""Entry points of the installed commands.

The scripts import `models`, `data` and `utils` as top-level names. Installed, those live inside the `selfsight`
package, so each command puts that folder on the path of its own process first.
"""

import importlib
import sys
from functools import partial
from pathlib import Path


def _run(module: str) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    importlib.import_module(module).main()


pretrain = partial(_run, "main_pretrain")
finetune = partial(_run, "main_finetune")
lincls = partial(_run, "main_lincls")
export = partial(_run, "tools.export")
predict = partial(_run, "tools.predict")
pack = partial(_run, "tools.pack")
check_data = partial(_run, "tools.check_data")
compare = partial(_run, "tools.compare")
visualize = partial(_run, "tools.visualize")
