"""Makes a bare clone importable as `selfsight`, whatever its folder is called. An install uses __init__.py instead."""

import os

__path__ = [os.path.dirname(os.path.abspath(__file__))]  # a module with a __path__ is a package

from selfsight.utils.setup.load import load

__all__ = ["load"]
