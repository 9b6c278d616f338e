"""The known answers in tests/reference/."""

import json
from pathlib import Path

import pytest
from cases import noise

REFERENCE = Path(__file__).parents[1] / "reference"


def assert_matches(tensor, expected):
    found = tensor.detach().double().flatten()
    assert found.square().mean().sqrt().item() == pytest.approx(expected["rms"], rel=1e-3)
    assert found[expected["index"]].tolist() == pytest.approx(expected["values"], abs=1e-3 * expected["rms"])


def lejepa_parts():
    """The known answers, with the embeddings and the directions that they are for."""
    z = 0.7 * noise("image", [1, 8, 6]) + 0.4 * noise("view", [4, 8, 6]) + 0.2
    directions = noise("directions", [6, 5])
    known = json.loads((REFERENCE / "lejepa_parts.json").read_text())
    return known, z.requires_grad_(), directions / directions.norm(dim=0)
