"""Finds the files that --pretrained names, on disk or on the model hub, and reads them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from selfsight.utils.activity import waiting_for
from selfsight.utils.errors import DamagedFile, UserError
from selfsight.utils.runs.tensor_file import read_tensor_file

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
CONFIG_NAMES = ("preprocessor_config.json", "config.json")


def read_source(source: str, verify: bool = True) -> tuple[Any, dict[str, Any]]:
    """The content of a file, an exported folder or hf-hub:OWNER/NAME; and the JSON files beside it, merged.

    Of several ranks, one is enough to `verify` the checksums.
    """
    if source.startswith(("hf-hub:", "hf_hub:")):
        with waiting_for(f"the download of {source}", has_own_end=True):
            path = _download(source.partition(":")[2])
    else:
        path = Path(source.removeprefix("local-dir:"))
    if not path.exists():
        raise UserError(f"The weights {source} do not exist. Give a file, an exported folder or hf-hub:OWNER/NAME.")
    if not path.is_dir() and path.name not in WEIGHT_NAMES:
        return read_tensor_file(path, verify), {}
    weights = next((path / name for name in WEIGHT_NAMES if (path / name).exists()), None) if path.is_dir() else path
    if weights is None:
        raise UserError(
            f"{source} holds no {' or '.join(WEIGHT_NAMES)}. In a run folder, name encoder/ or one of the checkpoints."
        )
    config: dict[str, Any] = {}
    for beside in filter(Path.exists, map(weights.with_name, CONFIG_NAMES)):
        try:
            config |= json.loads(beside.read_bytes())
        except (ValueError, TypeError) as error:
            raise UserError(f"{beside} is not valid JSON ({error}). Copy or export it again.") from None
    content = read_tensor_file(weights, verify)
    if verify and "weights_sha256" in config:
        with weights.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != config["weights_sha256"]:
                raise DamagedFile(
                    f"{weights} is damaged: it is not the file that was exported. Copy or export it again. If you "
                    "changed it on purpose, remove weights_sha256 from config.json."
                )
    return content, config


class _TerminalBar(tqdm):
    """The hub's progress bars would otherwise fill a job's log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub's own keyword, which tqdm lacks
        options.update(disable=None, leave=False)
        super().__init__(*arguments, **options)


def _download(repository: str) -> Path:
    """Its folder in the hub's cache. Many repositories hold their weights in both forms, and one is enough."""
    from huggingface_hub import snapshot_download

    name, _, revision = repository.partition("@")
    for weights in WEIGHT_NAMES:
        try:
            folder = snapshot_download(
                name, revision=revision or None, allow_patterns=[weights, *CONFIG_NAMES], tqdm_class=_TerminalBar
            )
        except Exception as error:  # the hub client raises a different type for each thing that can go wrong
            raise UserError(
                f"hf-hub:{repository} could not be fetched: {str(error).strip().splitlines()[0]} Check the name, or "
                "download the repository on a machine with a network and give its folder."
            ) from None
        if Path(folder, weights).exists():
            break
    return Path(folder)
