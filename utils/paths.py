"""Where selfsight's own files are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # of the clone, or of the installed package
RECIPES = ROOT / "configs"
