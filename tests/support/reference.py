"""The known answers in tests/reference/."""

from pathlib import Path

import pytest

REFERENCE = Path(__file__).parents[1] / "reference"


def assert_matches(tensor, expected):
    found = tensor.detach().double().flatten()
    assert found.square().mean().sqrt().item() == pytest.approx(expected["rms"], rel=1e-3)
    assert found[expected["index"]].tolist() == pytest.approx(expected["values"], abs=1e-3 * expected["rms"])
