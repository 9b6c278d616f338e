"""metrics.jsonl: a line for each epoch of a run, and one for each --eval in its folder."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsight.utils.runs.file_names import METRICS


def as_line(metrics: Mapping[str, Any]) -> str:
    """JSON has no NaN, so that becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in metrics.items()
    }
    return json.dumps(finite) + "\n"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    lines = []
    file = folder / METRICS
    for text in file.read_bytes().splitlines() if file.exists() else ():
        try:
            lines.append(json.loads(text))
        except ValueError:  # a kill cut the line short
            continue
    return lines
