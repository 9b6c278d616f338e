"""Pre-train, fine-tune, probe and export vision encoders. From Python, start with `selfsight.load`."""

from selfsight.utils.setup.load import load

__all__ = ["load"]
