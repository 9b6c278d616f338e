"""A program written against a released function or class keeps working.

released_names.json lists each one's parameters: `name=` has a default, and those after `*` are keywords only.
"""

import functools
import importlib
import inspect
import json

import pytest
from running import ROOT

RELEASED = json.loads((ROOT / "tests" / "released_names.json").read_text())


def takes_every_released_call(function, parameters):
    positional, _, keywords = (part.split() for part in parameters.partition("*"))
    signature = inspect.signature(function)
    names = [name.rstrip("=") for name in positional]
    try:
        signature.bind(**{name: 0 for name in positional + keywords if not name.endswith("=")})
        signature.bind(*names, **{name.rstrip("="): 0 for name in keywords})
    except TypeError:
        return False
    return list(signature.parameters)[: len(names)] == names


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_take_their_parameters(module):
    for name, parameters in RELEASED[module].items():
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        assert parameters is None or takes_every_released_call(found, parameters), name


def test_the_check_tells_a_break_from_an_addition():
    assert takes_every_released_call(lambda a, b=0, new=0, *, c: 0, "a b= * c")
    for broken in (lambda a, b, *, c: 0, lambda b=0, a=0, *, c: 0, lambda a, b=0: 0, lambda a, b=0, *, c, new: 0):
        assert not takes_every_released_call(broken, "a b= * c")
