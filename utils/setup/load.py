"""`selfsight.load`. Every command imports this module, so torch is imported only when it is called."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from selfsight.utils.setup.plugins import import_plugin

if TYPE_CHECKING:
    import torch

    from selfsight.utils.setup.trained_model import TrainedModel

StrPath = str | os.PathLike[str]


def load(
    source: StrPath,
    *,
    device: "str | torch.device | None" = None,
    plugin: StrPath | Iterable[StrPath] | None = None,
    **flags: Any,
) -> "TrainedModel":
    """A model with `.embed(images)`, `.predict(images)`, `.classes` and `.model`, the torch module.

    `source` is anything that --pretrained takes. `flags` are those of tools.predict that describe the model and its
    input, such as `img_size=448` or `pool="avg"`. `device` is a GPU if there is one; `plugin`, one file or several.
    """
    from selfsight.utils.setup.trained_model import load_model

    for file in [plugin] if isinstance(plugin, str | os.PathLike) else plugin or ():
        import_plugin(file)
    return load_model(os.fspath(source), device, flags)
